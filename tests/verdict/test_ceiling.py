"""On unusual values a deep reference's bound is wider than its values. Not everything may pass there."""

import pytest
import torch
import torch.nn.functional as F
from support import faults, invoke, run_one, write

from harness.verdict.ceiling import TIMES_THE_WORST

HEAD = {"inputs": {"x": [21, 40], "w": [37, 40]}, "layouts": "contiguous", "intermediates": "low"}


def normaliser(x, w):
    return F.linear(x.float(), w.float()).logsumexp(-1).div(256).to(x.dtype)


def with_maximum(x, w):
    logits = F.linear(x.float(), w.float())
    peak = logits.detach().amax(-1)
    return ((logits - peak[:, None]).exp().sum(-1).log() + peak).div(256).to(x.dtype)


def without_maximum(x, w):
    return F.linear(x.float(), w.float()).exp().sum(-1).log().div(256).to(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "suite"), [("bf16", "large"), ("bf16", "offset"), ("fp16", "wide"), ("fp32", "large")]
)
def test_a_softmax_behind_a_matmul_must_subtract_its_maximum(dtype, suite):
    keys = HEAD | {"values": ["normal", suite], "reference": normaliser}
    assert run_one(dtype, op=with_maximum, **keys).status == "passed"
    assert ("out", "nonfinite") in faults(run_one(dtype, op=without_maximum, **keys))


def test_the_message_does_not_blame_16_bits_for_a_nan_that_fp32_has_too():
    result = run_one("bf16", op=without_maximum, reference=normaliser, values=["normal", "large"], **HEAD)
    assert {failure.control for failure in result.failures} == {"fails"}


def test_a_nan_that_the_reference_has_in_that_dtype_too_is_not_judged():
    result = run_one("bf16", op=without_maximum, values=["normal", "wide"], backward=False, **HEAD)
    assert result.status == "passed"


def attention(q, k, v):
    return (q.float() @ k.float().T / 4).softmax(-1).to(v.dtype) @ v


def clamped(q, k, v):
    """No normal value reaches the clamp."""
    return (q.float() @ k.float().T / 4).clamp(max=8).softmax(-1).to(v.dtype) @ v


def tiled(q, k, v):
    scores = q.float() @ k.float().T / 4
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    parts = [
        part.to(v.dtype).float() @ rows.float() for part, rows in zip(weights.split(8, 1), v.split(8), strict=True)
    ]
    return (sum(parts) / weights.sum(-1, keepdim=True)).to(v.dtype)


ATTENTION = HEAD | {"inputs": {name: [37, 16] for name in "qkv"}, "reference": attention}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_another_algorithm_stays_under_the_ceiling_on_all_values(dtype):
    assert run_one(dtype, op=tiled, **ATTENTION).status == "passed"


def test_a_finite_error_far_beyond_those_of_correct_kernels_fails():
    result = run_one("fp16", op=clamped, values=["normal", "spiked"], backward=False, **ATTENTION)
    assert faults(result) == {("out", "accuracy")}
    (failure,) = result.failures
    assert failure.sample["values"] == "spiked"


def test_the_ceiling_is_a_multiple_of_the_worst_correct_error():
    def one_wrong(q, k, v):
        out = attention(q, k, v).clone()
        if q.abs().max() > 100:
            out[5, 3] += 2 * TIMES_THE_WORST * v.abs().max()
        return out

    result = run_one("bf16", op=one_wrong, values=["normal", "large"], backward=False, **ATTENTION)
    (failure,) = [failure for failure in result.failures if failure.sample["values"] == "large"]
    assert (failure.kind, failure.index, failure.control) == ("accuracy", [5, 3], "fails")


def test_a_relu_of_a_sum_that_cancels_exactly_may_fall_either_way():
    def mlp(x, up, down):
        return (x @ up).relu() @ down

    def scaled_first(x, up, down):
        return ((x.float() * 0.3 @ up.float() / 0.3).relu() @ down.float()).to(x.dtype)

    keys = HEAD | {"inputs": {"x": [21, 16], "up": [16, 24], "down": [24, 8]}, "values": ["normal", "exact"]}
    assert run_one("fp16", op=scaled_first, reference=mlp, **keys).status == "passed"


def test_a_norm_of_values_that_round_to_one_number_has_no_ceiling():
    def reference(x, w):
        return F.layer_norm(x.float() @ w.float(), (8,)).to(x.dtype)

    def stores_product(x, w):
        return F.layer_norm((x @ w).float(), (8,)).to(x.dtype)

    keys = HEAD | {"inputs": {"x": [21, 300], "w": [300, 8]}, "values": ["normal", "offset"]}
    assert run_one("bf16", op=stores_product, reference=reference, **keys).status == "passed"


def plain_attention(q, k, v):
    return (q @ k.T / 4).softmax(-1) @ v


def with_narrow_scores(q, k, v):
    """Only large scores are rounded, so that ordinary values show nothing."""
    scores = q.float() @ k.float().T / 4
    scores = torch.where(scores.abs() > 100, scores.to(q.dtype).float(), scores)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


@pytest.mark.parametrize(
    ("op", "promise", "status"),
    [
        (with_narrow_scores, {}, "failed"),
        (with_narrow_scores, {"intermediates": "low"}, "passed"),
        (tiled, {}, "passed"),
        (lambda *inputs: plain_attention(*inputs), {}, "passed"),
    ],
)
def test_large_scores_may_be_rounded_only_by_promise_or_as_the_reference_does(op, promise, status):
    keys = {"inputs": {"q": [200, 16], "k": [600, 16], "v": [600, 16]}, "layouts": "contiguous", "backward": False}
    assert (
        run_one("bf16", op=op, reference=plain_attention, values=["normal", "large"], **keys, **promise).status
        == status
    )


def test_such_a_failure_is_replayed_until_it_is_mended(tmp_path, monkeypatch):
    kernels = """
        import torch

        def reference(q, k, v):
            return (q @ k.T / 4).softmax(-1) @ v

        def kernel(q, k, v):
            scores = q.float() @ k.float().T / 4
            scores = torch.where(scores.abs() > LIMIT, scores.to(q.dtype).float(), scores)
            return (scores.softmax(-1) @ v.float()).to(q.dtype)
    """
    case = """
        c:
          op: score_kernels.py:kernel
          reference: score_kernels.py:reference
          inputs: {q: [200, 16], k: [600, 16], v: [600, 16]}
          values: [normal, large]
          layouts: contiguous
          backward: false
    """
    monkeypatch.chdir(write(tmp_path, {"score_kernels.py": kernels.replace("LIMIT", "100"), "c.yaml": case}))
    assert invoke("run", "c.yaml", "--dtype", "bf16", "--device", "cpu", "--out", "out").exit_code == 1
    assert invoke("replay", "out/failures/c-bf16-cpu").exit_code == 1
    write(tmp_path, {"score_kernels.py": kernels.replace("LIMIT", "float('inf')")})
    assert invoke("replay", "out/failures/c-bf16-cpu").exit_code == 0
