"""Samples that are too large for their reference: judged by rows where those are independent, and else refused."""

import re

import pytest
import torch
from support import cli, faults, randn, scaled, write
from torch.nn import functional as F

import harness
from harness.checks.op.probes import PROBES
from harness.inputs.choice import choose
from harness.inputs.rows import Cut

BF16 = torch.bfloat16
LIMIT = "16MiB"
ROWS = 3000


def check(op, *inputs, **keys):
    return harness.check(op, *inputs, max_memory=keys.pop("max_memory", LIMIT), **keys)


def notes(result):
    return " ".join(result.notes)


def softmax(x):
    return x.softmax(-1)


def spoilt(row, by):
    def op(x):
        factor = torch.ones(len(x), 1, dtype=x.dtype)
        factor[row] = by
        return softmax(x) * factor

    return op


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def logits_and_targets():
    targets = torch.randint(200, (ROWS,), generator=torch.Generator().manual_seed(0))
    targets[::3] = -100
    return randn(ROWS, 200, dtype=BF16), targets


def in_fp32(loss):
    return lambda x, targets: loss(x.float(), targets)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_subject_runs_at_full_size_and_the_result_says_what_was_judged(dtype, monkeypatch):
    shapes = set()

    def op(x):
        shapes.add(tuple(x.shape))
        return softmax(x)

    # That probe takes only the first rows of a large sample.
    monkeypatch.delitem(PROBES, "between_calls")
    result = check(op, randn(ROWS, 130, dtype=dtype), reference=softmax)
    assert result.status == "passed"
    assert shapes == {(ROWS, 130)}
    assert [output.name for output in result.outputs] == ["out", "grad.x"]
    assert "of its 3,000 rows (dimension 0 of x) were judged, with the first and the last" in notes(result)


def test_a_sample_that_fits_is_judged_whole():
    result = check(softmax, randn(64, 130, dtype=BF16), reference=lambda x: softmax(x))
    assert (result.status, result.notes) == (
        "passed",
        ["the reference has roundings that add up, so emulated kernels set its tolerance"],
    )


@pytest.mark.parametrize("row", [0, 127, 128, 2943, 2944, ROWS - 1])
def test_a_fault_in_a_row_at_an_edge_is_found_and_placed_in_the_whole_output(row):
    result = check(spoilt(row, 1.1), randn(ROWS, 130, dtype=BF16), reference=softmax, backward=False)
    assert result.status == "failed"
    assert result.failures[0].index[0] == row


def test_a_nan_is_found_in_any_row():
    result = check(spoilt(1777, torch.nan), randn(ROWS, 130, dtype=BF16), reference=softmax, backward=False)
    assert result.status == "failed"
    assert result.failures[0].index[0] == 1777


def test_a_gradient_that_sums_over_the_rows_is_judged_for_the_chosen_ones():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, w: w.clone())
        backward = staticmethod(lambda ctx, grad: grad * 1.1)

    x, w = randn(ROWS, 64, dtype=BF16), randn(32, 64, dtype=BF16, seed=1)

    def linear(x, w):
        return F.linear(x, w)

    right = check(linear, x, w)
    assert right.status == "passed"
    assert "over all rows, only the rms error of grad.w was judged" in notes(right)
    wrong = check(lambda x, w: linear(x, Doubled.apply(w)), x, w, reference=linear)
    assert {name for name, _ in faults(wrong)} == {"grad.w"}


def test_causal_attention_is_cut_by_heads_and_not_by_tokens():
    q, k, v = (randn(1, 48, 64, 16, dtype=BF16, seed=seed) for seed in range(3))
    result = check(attention, q, k, v)
    assert result.status == "passed"
    assert "48 rows (dimension 1 of q)" in notes(result)
    assert check(lambda q, k, v: attention(q * 1.1, k, v), q, k, v, reference=attention).status == "failed"


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_is_put_together_from_all_rows(reduction):
    def loss(x, targets):
        return F.cross_entropy(x, targets, reduction=reduction)

    result = check(in_fp32(loss), *logits_and_targets(), reference=in_fp32(loss))
    assert result.status == "passed"
    assert "3,000 rows" in notes(result)


def test_a_mean_that_counts_ignored_tokens_fails():
    def wrong(x, targets):
        return F.cross_entropy(x, targets, reduction="none").mean()

    result = check(in_fp32(wrong), *logits_and_targets(), reference=in_fp32(F.cross_entropy))
    assert {name for name, _ in faults(result)} == {"out", "grad.x"}


def test_a_loss_that_leaves_out_a_row_that_is_not_judged_fails():
    def wrong(x, targets):
        losses = F.cross_entropy(x, targets, reduction="none")
        return losses.sum() - losses[1777]

    def loss(x, targets):
        return F.cross_entropy(x, targets, reduction="sum")

    result = check(in_fp32(wrong), *logits_and_targets(), reference=in_fp32(loss), backward=False)
    assert {name for name, _ in faults(result)} == {"out"}


def test_rows_that_affect_each_other_are_refused_if_even_a_plain_run_is_too_large():
    result = check(lambda x: x / x.norm(), randn(ROWS, 130, dtype=BF16), max_memory="12MiB")
    assert result.status == "error"
    assert "no rows were found that can be judged on their own; even a plain run" in result.reason
    assert "max_memory raises the limit" in result.reason


def spelled_attention(q, k, v):
    is_later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(is_later, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("shape", [(400, 16), (2, 400, 16)], ids=["whole", "by heads"])
def test_a_refusal_names_a_limit_that_is_enough(shape):
    def one_size(q, k, v):
        return spelled_attention(q, k, v) * torch.ones(400, 1)

    inputs = [randn(*shape, seed=seed) for seed in range(3)]
    refused = check(one_size, *inputs, max_memory="24MiB")
    assert (refused.status, "no call with fewer tokens can take its place" in refused.reason) == ("error", True)
    enough = re.search(r"and (\d+MiB) should be enough", refused.reason)[1]
    assert check(one_size, *inputs, max_memory=enough).status == "passed"


def test_cuts_that_do_not_hold_are_ruled_out_with_fewer_tokens():
    with_all_tokens = set()

    def reference(q, k, v):
        if q.shape[1] == k.shape[1] == v.shape[1] == 2048:
            with_all_tokens.add((q.shape, k.shape))
        return spelled_attention(q, k, v)

    inputs = [randn(2, 2048, 16, seed=seed) for seed in range(3)]
    result = check(spelled_attention, *inputs, reference=reference, max_memory="512MiB")
    assert (result.status, "judged in a smaller call" in notes(result)) == ("passed", True), result
    assert with_all_tokens == {((heads, 2048, 16), (heads, 2048, 16)) for heads in (1, 2)}


def test_a_norm_over_the_batch_is_cut_by_columns():
    result = check(lambda x: F.batch_norm(x, None, None, training=True), randn(130, ROWS))
    assert result.status == "passed"
    assert "(dimension 1 of x)" in notes(result)


def test_tensors_that_cannot_be_afforded_are_refused_before_the_subject_runs():
    calls = []
    result = check(calls.append, torch.zeros(1).expand(2**20, 2**20), max_memory="4GiB")
    assert (result.status, calls) == ("error", [])
    assert "more than the limit of 4 GiB" in result.reason


def add_and_norm(x, residual, weight):
    total = x.float() + residual.float()
    return (F.rms_norm(total, (130,), eps=1e-6) * weight).to(x.dtype), total.to(x.dtype)


def add_and_norm_in_place(x, residual, weight, rows=slice(None)):
    normed, total = add_and_norm(x.clone(), residual.clone(), weight)
    x.copy_(normed)
    residual[rows] = total[rows]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("reference", [add_and_norm, add_and_norm_in_place])
@pytest.mark.parametrize(("rows", "status"), [(slice(None), "passed"), (slice(-1), "failed")], ids=["all", "not_last"])
def test_an_op_that_overwrites_its_inputs_is_judged_by_rows(rows, status, reference, backward):
    def op(x, residual, weight):
        add_and_norm_in_place(x, residual, weight, rows)

    inputs = randn(ROWS, 130, dtype=BF16), randn(ROWS, 130, dtype=BF16, seed=1), randn(130, dtype=BF16, seed=2)
    result = check(op, *inputs, reference=reference, mutates=["x", "residual"], backward=backward, max_memory="32MiB")
    assert (result.status, "3,000 rows" in notes(result)) == (status, True), result


def test_such_an_op_may_return_what_it_wrote():
    result = check(lambda x: x.mul_(2), randn(ROWS, 130, dtype=BF16), mutates="x", backward=False)
    assert (result.status, "3,000 rows" in notes(result)) == ("passed", True), result


@pytest.mark.parametrize(("shift", "status"), [(0, "passed"), (1, "failed")])
def test_a_cache_that_all_tokens_write_to_is_cut_by_heads(shift, status):
    def store(keys, cache, slots):
        cache[slots] = keys * 2

    def op(keys, cache, slots):
        store(keys, cache, slots + shift)

    inputs = randn(40, 64, 32, dtype=BF16), randn(100, 64, 32, dtype=BF16, seed=1), torch.arange(0, 80, 2)
    result = check(op, *inputs, reference=store, mutates="cache", backward=False)
    assert (result.status, "64 rows (dimension 1" in notes(result)) == (status, True), result


def loss_with_counts(x, targets, z_scale=0.0, ignored=-100):
    x, is_counted = x.float(), targets != -100
    z_loss = z_scale * (x.logsumexp(-1).square() * is_counted).sum() / is_counted.sum()
    accuracy = (x.argmax(-1) == targets).sum() / is_counted.sum()
    return F.cross_entropy(x, targets), z_loss, accuracy, (targets != ignored).sum()


@pytest.mark.parametrize(
    ("fault", "status"), [({}, "passed"), ({"z_scale": 1e-2}, "failed"), ({"ignored": -1}, "failed")], ids=str
)
def test_a_loss_may_come_with_a_zero_and_with_counts(fault, status):
    def op(x, targets):
        return loss_with_counts(x, targets, **fault)

    result = check(op, *logits_and_targets(), reference=loss_with_counts)
    assert (result.status, "3,000 rows" in notes(result)) == (status, True), result


def test_a_count_that_a_tie_in_an_unjudged_row_may_explain_is_inconclusive():
    def with_hits(x, targets):
        return F.cross_entropy(x.float(), targets), (x.argmax(-1) == targets).sum()

    def from_the_end(x, targets):
        return F.cross_entropy(x.float(), targets), (199 - x.flip(-1).argmax(-1) == targets).sum()

    x, targets = logits_and_targets()
    x[:, 7] = 8.0
    x[1501, 9], targets[1501] = 8.0, 7
    assert with_hits(x, targets)[1] != from_the_end(x, targets)[1]
    result = check(from_the_end, x, targets, reference=with_hits)
    assert result.status == "inconclusive", result


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (14 / 13, "inconclusive"), (1.5, "failed")])
def test_an_accuracy_that_ties_leave_in_doubt_passes_only_if_it_is_the_references(factor, status):
    """The reference has 13 hits, and another order among ties gives 14."""

    def op(x, targets, factor=1):
        return F.cross_entropy(x.float(), targets), (x.argmax(-1) == targets).float().mean() * factor

    result = harness.check(lambda x, targets: op(x, targets, factor), *logits_and_targets(), reference=op)
    assert result.status == status, result


@pytest.mark.parametrize(("extra", "status"), [(0, "passed"), (1, "failed")])
def test_a_count_of_labels_is_exact(extra, status):
    def loss(x, targets, extra=0):
        return F.cross_entropy(x.float(), targets, reduction="sum"), (targets != -100).sum() + extra

    result = check(lambda x, targets: loss(x, targets, extra), *logits_and_targets(), reference=loss)
    assert result.status == status, result


@pytest.mark.parametrize(("op", "status"), [(softmax, "passed"), (spoilt(-1, 1.1), "failed")])
def test_a_case_is_judged_by_rows_too(op, status):
    case = harness.Case(name="case", op=op, reference=softmax, inputs={"x": [ROWS, 130]})
    (result,) = harness.run(case, dtype="bf16", device="cpu", depth="quick", max_memory=LIMIT, isolate=False)
    assert result.status == status
    assert "3,000 rows" in notes(result)


def test_the_rows_around_an_offset_of_two_to_the_31_are_chosen():
    x = torch.empty(20_000, 128_256, device="meta")
    rows = choose(Cut(20_000, {"x": 0}), {"x": x}, 16).tolist()
    edge = 2**31 // 128_256
    assert len(rows) == 16
    assert {0, edge - 1, edge, edge + 1, 19_999} <= set(rows)


def test_a_failure_in_some_rows_can_be_replayed(tmp_path):
    kernel = "def op(x):\n    out = x.tanh()\n    out[-1] *= 1.1\n    return out"
    case = "c: {op: k.py:op, reference: torch.tanh, inputs: {x: [3000, 130]}, backward: false, dtypes: bf16}"
    write(tmp_path, {"cases/k.py": kernel, "cases/c.yaml": case})
    first = cli(tmp_path, "run", "--device", "cpu", "--depth", "quick", "--max-memory", LIMIT, "-n", "0")
    again = cli(tmp_path, "replay", "reports/latest/failures/c-bf16-cpu")
    for done in (first, again):
        assert done.returncode == 1, done.output
        assert "[2999, " in done.output
        assert done.output.count("3,000 rows") == 1


def linear_loss(x, w, targets, x_gain=1.0, w_gain=1.0):
    def steeper(tensor, gain):
        return tensor.float() * gain - tensor.float().detach() * (gain - 1)

    return F.cross_entropy(F.linear(steeper(x, x_gain), steeper(w, w_gain)), targets)


def plain_linear_loss(x, w, targets):
    return F.cross_entropy(F.linear(x, w).float(), targets)


def head_inputs(classes=300):
    targets = torch.arange(ROWS) % classes
    targets[::7] = -100
    return randn(ROWS, 16, dtype=BF16), randn(classes, 16, dtype=BF16, seed=1) / 4, targets


def test_a_fused_linear_cross_entropy_gets_its_weights_gradient_from_a_smaller_call():
    result = check(linear_loss, *head_inputs())
    assert result.status == "passed"
    assert {output.name for output in result.outputs} == {"out", "grad.x", "grad.w"}
    assert "3,000 rows (dimension 0 of x)" in notes(result)
    assert "grad.w came from a smaller call" in notes(result)


def test_both_calls_tell_the_subject_of_every_gradient_that_is_wanted(two_calls_a_sample):
    told = set()

    def op(x, w, targets):
        told.add((len(x) == ROWS, x.requires_grad, w.requires_grad))
        return linear_loss(x, w, targets)

    assert check(op, *head_inputs(), reference=linear_loss).status == "passed"
    assert told == {(True, True, True), (False, True, True)}


def test_a_weight_that_gets_no_gradient_beside_a_frozen_input_fails_for_just_that():
    def op(x, w, targets):
        return linear_loss(x, w, targets, w_gain=1.0 if x.requires_grad else 0.0)

    result = check(op, *head_inputs(), reference=linear_loss)
    assert (result.status, len(result.failures)) == ("failed", 1), result
    assert "when w is the only input that needs a gradient" in result.reason, result


@pytest.mark.parametrize("name", ["x", "w"])
def test_a_gain_in_either_gradient_of_a_fused_linear_cross_entropy_fails(name):
    def wrong(x, w, targets):
        return linear_loss(x, w, targets, **{f"{name}_gain": 1.04})

    assert faults(check(wrong, *head_inputs(), reference=linear_loss)) == {(f"grad.{name}", "accuracy")}


@pytest.mark.parametrize(("x_gain", "w_gain", "wanted"), [(1, 1, set()), (1, 1.04, {"grad.w"}), (1.04, 1, {"grad.x"})])
def test_a_weight_that_is_too_large_by_itself_is_narrower_in_the_smaller_call(x_gain, w_gain, wanted):
    shapes = set()

    def op(x, w, targets):
        shapes.add(tuple(w.shape))
        return linear_loss(x, w, targets, x_gain, w_gain)

    inputs = randn(64, 512, dtype=BF16), randn(600, 512, dtype=BF16, seed=1) / 22, torch.arange(64) * 13 % 600
    result = harness.check(op, *inputs, reference=plain_linear_loss, max_memory="40MiB")
    assert (result.status, {name for name, _ in faults(result)}) == ("failed" if wanted else "passed", wanted), result
    assert "grad.w came from a smaller call, with x of shape [64, 128] and w of shape [600, 128]" in notes(result)
    assert {(600, 512), (600, 128)} <= shapes


def test_the_smaller_call_gets_fewer_rows_where_narrower_weights_are_not_enough():
    inputs = randn(256, 256, dtype=BF16), randn(1100, 256, dtype=BF16, seed=1) / 16, torch.arange(256) * 13 % 1100
    result = harness.check(linear_loss, *inputs, reference=plain_linear_loss, max_memory="56MiB")
    assert result.status == "passed", result
    assert "x of shape [128, 128] and w of shape [1100, 128]" in notes(result), result


@pytest.mark.parametrize(("gain", "wanted"), [(1, set()), (1.05, {"grad.down"})])
def test_a_block_whose_weights_are_too_large_gets_their_gradients_from_a_smaller_call(gain, wanted):
    def mlp(x, up, down):
        return F.linear(F.linear(x.float(), up.float()).tanh(), down.float()).to(x.dtype)

    x, up, down = randn(48, 256, dtype=BF16), randn(1024, 256, dtype=BF16, seed=1), randn(256, 1024, dtype=BF16, seed=2)
    inputs = x, up / 16, down / 32
    result = harness.check(
        lambda x, up, down: mlp(x, up, scaled(gain)(down)), *inputs, reference=mlp, max_memory="64MiB"
    )
    assert (result.status, {name for name, _ in faults(result)}) == ("failed" if wanted else "passed", wanted), result
    assert "grad.up, grad.down came from a smaller call" in notes(result)


def test_a_dimension_that_indices_may_point_into_keeps_its_length():
    def routed(x, experts, chosen):
        weights = F.one_hot(chosen, 512)[:, : len(experts)].float() @ experts.float()
        return (x.float() * weights).softmax(-1).to(x.dtype)

    inputs = randn(32, 384, dtype=BF16), randn(512, 384, dtype=BF16, seed=1), torch.arange(32) * 16
    result = harness.check(lambda *inputs: routed(*inputs), *inputs, reference=routed, max_memory="28MiB")
    assert result.status == "passed", result
    assert "input1 of shape [512, 128]" in notes(result), result


@pytest.mark.parametrize("grad", [None, ["w"]], ids=str)
@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.1, "failed")])
def test_a_weight_that_cannot_be_narrower_gets_the_coarse_verdict(gain, status, grad):
    def op(x, w, targets):
        return linear_loss(x, w, targets, w_gain=gain)

    result = check(op, *head_inputs(classes=4000), reference=linear_loss, grad=grad, max_memory="24MiB")
    assert (result.status, "smaller call" in notes(result)) == (status, False), result


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (0.0, "failed")])
def test_a_wrong_row_of_small_values_is_found_among_those_that_were_not_chosen(factor, status):
    x = randn(ROWS, 130)
    x[1234] *= 1e-5

    def op(x):
        factors = torch.ones(len(x), 1).index_fill(0, torch.tensor(1234), factor)
        return (F.silu(x.float()) * factors).to(x.dtype)

    assert check(op, x.to(BF16), reference=F.silu, backward=False).status == status


def test_an_exact_result_claims_nothing_for_the_rows_without_a_tolerance():
    assert "Every element that got a tolerance of its own is as near" in str(check(torch.neg, randn(ROWS, 130)))


def test_a_wrong_slice_is_placed_in_the_whole_output():
    def reference(x, a, b, c):
        return ((x @ a / 4).tanh() @ b / 4).tanh() @ c

    def op(x, *weights):
        signs = 1 - 2 * (torch.arange(16) % 2)
        is_last = torch.arange(len(x))[:, None] == 19999
        return (reference(x.float(), *(one.float() for one in weights)) + 0.04 * signs * is_last).to(x.dtype)

    weights = [randn(16, 16, dtype=BF16, seed=seed) for seed in (1, 2, 3)]
    result = check(op, randn(20000, 16, dtype=BF16), *weights, reference=reference, backward=False)
    assert [failure.pattern for failure in result.failures] == ["that slice is at index 19999 of dimension 0"], result
