"""The allowance follows the mathematics of a reference, and not how it is written."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import faults, randn, run_one, truncated

import harness

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def inner(x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


TANH_GELUS = {
    "tanh": lambda x: 0.5 * x * (1 + torch.tanh(inner(x))),
    "sigmoid": lambda x: x * torch.sigmoid(2 * inner(x)),
    "quotient": lambda x: x / (1 + torch.exp(-2 * inner(x))),
}
ERF_GELUS = {
    "erf": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "erfc": lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2)),
}


def in_fp32(function):
    return lambda x: function(x.float()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("spellings, other", [(TANH_GELUS, ERF_GELUS["erf"]), (ERF_GELUS, TANH_GELUS["tanh"])])
def test_every_spelling_of_a_gelu_passes_the_others_and_fails_the_other_gelu(spellings, other, dtype):
    x = torch.linspace(-8, 8, 4001).to(dtype)
    for reference in spellings.values():
        for kernel in spellings.values():
            result = harness.check(in_fp32(kernel), x, reference=reference)
            assert result.status == "passed", result
        assert ("out", "accuracy") in faults(harness.check(in_fp32(other), x, reference=reference))


def test_a_sigmoid_that_gates_nothing_keeps_its_tight_bound():
    result = harness.check(lambda x: (1 + torch.tanh(x / 2)) / 2, torch.linspace(-16, 0, 99), reference=torch.sigmoid)
    assert ("out", "accuracy") in faults(result)


def added(rows):
    total = rows[0]
    for row in rows[1:]:
        total = total + row
    return total


def added_in_place(rows):
    total = torch.zeros_like(rows[0])
    for row in rows:
        total += row
    return total


@each_half
@pytest.mark.parametrize("reference", [added, added_in_place, sum])
def test_a_loop_of_additions_buys_no_narrow_accumulator(reference, dtype):
    rows, keys = randn(300, 64, dtype=dtype).abs(), {"reference": reference, "intermediates": "low", "backward": False}
    assert harness.check(lambda rows: rows.sum(0), rows, **keys).status == "passed"
    assert faults(harness.check(added, rows, **keys)) == {("out", "accuracy")}


def llama_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@each_half
def test_a_cast_that_the_reference_spells_is_allowed_and_named(dtype):
    inputs = randn(30, 64, dtype=dtype), randn(64, dtype=dtype, seed=1)
    result = harness.check(llama_norm, *inputs)
    assert result.status == "passed", result
    line = llama_norm.__code__.co_firstlineno + 2
    assert any(
        f"where the reference casts or computes in 16 bits, at test_spelling.py:{line};" in note
        for note in result.notes
    )
    assert ("out", "accuracy") in faults(harness.check(llama_norm, *inputs, intermediates="fp32"))


@each_half
def test_a_spelled_cast_allows_no_other_rounding(dtype):
    def unrounded(x, weight):
        return (weight * F.rms_norm(x.float(), (64,), eps=1e-6)).to(x.dtype)

    def truncating(x, weight):
        return weight * truncated(F.rms_norm(x.float(), (64,), eps=1e-6), x.dtype)

    def narrow_scale(x, weight):
        return weight * (x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).to(x.dtype))

    inputs, keys = (randn(30, 64, dtype=dtype), randn(64, dtype=dtype, seed=1)), {"reference": llama_norm}
    assert harness.check(unrounded, *inputs, **keys).status == "passed"
    for kernel in (truncating, narrow_scale):
        assert ("out", "accuracy") in faults(harness.check(kernel, *inputs, **keys))


def test_a_cast_of_the_output_is_its_one_rounding():
    def reference(x):
        return (x.double() * 0.3).to(x.dtype).mT.contiguous()

    def kernel(x):
        return (x.float() * 0.3002).to(x.dtype).mT.contiguous()

    result = run_one("bf16", op=kernel, reference=reference, inputs={"x": [40, 40]}, backward=False)
    assert faults(result) == {("out", "accuracy")}


def normed_and_turned(x, weight, angle):
    first, second = llama_norm(x, weight).chunk(2, -1)
    return first * angle.cos() - second * angle.sin()


def fused_turn(x, weight, angle, narrow=torch.Tensor.to):
    """It keeps the reference's roundings in the norm, and makes none in the rotation."""
    normed = F.rms_norm(x.float(), (64,), eps=1e-6).to(x.dtype).float()
    first, second = narrow(normed * weight, x.dtype).float().chunk(2, -1)
    return (first * angle.float().cos() - second * angle.float().sin()).to(x.dtype)


@each_half
def test_a_kernel_may_keep_some_of_the_16_bit_steps_of_a_mixed_reference(dtype):
    inputs = randn(30, 64, dtype=dtype), randn(64, dtype=dtype, seed=1), randn(30, 32, dtype=dtype, seed=2)
    keys = {"reference": normed_and_turned, "backward": False}
    assert harness.check(fused_turn, *inputs, **keys).status == "passed"
    truncating = harness.check(lambda *given: fused_turn(*given, narrow=truncated), *inputs, **keys)
    assert ("out", "accuracy") in faults(truncating)


@each_half
def test_a_plain_formula_allows_no_16_bit_step(dtype):
    def reference(x, y, z):
        return (x * y * z + x).to(x.dtype)

    def kernel(x, y, z):
        """It rounds a product that the reference lacks, so no compiler makes this of the reference."""
        return (x * (y * z).float() + x).to(x.dtype)

    inputs = [randn(30, 64, dtype=dtype, seed=seed) for seed in range(3)]
    assert faults(harness.check(kernel, *inputs, reference=reference, backward=False)) == {("out", "accuracy")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_convolution_may_be_an_fft(dtype):
    def direct(x, w):
        return F.conv1d(x, w.flip(-1)[:, None], padding=511, groups=4)[..., :512]

    def by_fft(x, w):
        return torch.fft.irfft(torch.fft.rfft(x.float(), 1024) * torch.fft.rfft(w.float(), 1024))[..., :512].to(x.dtype)

    def wraps(x, w):
        return torch.fft.irfft(torch.fft.rfft(x.float(), 1022) * torch.fft.rfft(w.float(), 1022))[..., :512].to(x.dtype)

    inputs = randn(2, 4, 512, dtype=dtype), randn(4, 512, dtype=dtype, seed=1)
    assert harness.check(by_fft, *inputs, reference=direct).status == "passed"
    assert ("out", "accuracy") in faults(harness.check(wraps, *inputs, reference=direct))


@pytest.mark.parametrize("gate", [torch.sigmoid, lambda scores: scores.tanh() + 1], ids=["sigmoid", "tanh"])
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.001, "failed")])
def test_a_mask_of_minus_infinity_may_come_before_a_gate(gate, factor, status):
    is_past = torch.ones(24, 24, dtype=torch.bool).tril()

    def reference(q, k, v):
        return gate((q @ k.T).masked_fill(~is_past, -math.inf)) @ v

    def op(q, k, v):
        return (gate(q @ k.T) * is_past) @ v * factor

    inputs = [randn(24, 8, seed=seed) / 2 for seed in range(3)]
    assert harness.check(op, *inputs, reference=reference).status == status


@pytest.mark.parametrize(
    "as_bias",
    [lambda mask: (1.0 - mask) * -1e9, lambda mask: 1e9 * (mask - 1), lambda mask: (torch.ones(24) - mask) * -65504],
    ids=["1 - mask", "mask - 1", "ones - mask"],
)
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.001, "failed")])
def test_a_mask_of_ones_and_zeros_may_be_turned_into_a_bias(as_bias, factor, status):
    def reference(scores, mask):
        return (scores + as_bias(mask.to(scores.dtype))).softmax(-1)

    def op(scores, mask):
        return (scores * factor).masked_fill(mask == 0, -math.inf).softmax(-1)

    assert harness.check(op, randn(8, 24), (torch.arange(24) < 17).long(), reference=reference).status == status


@pytest.mark.parametrize(("extra", "status"), [(0, "passed"), (1, "inconclusive")])
def test_a_count_that_ties_leave_without_a_bound_passes_only_if_it_is_the_references_own(extra, status):
    def route(logits):
        return logits.topk(2).indices.flatten().bincount(minlength=8)

    logits = (4 * randn(256, 8)).round()
    assert harness.check(lambda logits: route(logits) + extra, logits, reference=route).status == status


@each_half
@pytest.mark.parametrize(("returns_it", "status"), [(True, "passed"), (False, "failed")])
def test_a_kernel_may_go_on_with_the_rounded_residual_that_it_returns(returns_it, status, dtype):
    def op(x, residual):
        total = x + residual
        return (F.rms_norm(total.float(), (130,), eps=1e-6).to(dtype), total)[: 1 + returns_it]

    def spelled(x, residual):
        total = x + residual
        return (total * (total.square().mean(-1, True) + 1e-6).rsqrt(), total)[: 1 + returns_it]

    inputs = randn(64, 130, dtype=dtype), randn(64, 130, dtype=dtype, seed=1)
    assert harness.check(op, *inputs, reference=spelled, backward=False).status == status


def test_an_inconclusive_result_names_the_step_that_is_in_doubt():
    def bucketed(table):
        distances = 2.0 ** torch.arange(1, 9)
        return table[(distances.log() / math.log(2)).long()] * 2

    result = harness.check(lambda table: table[1:9] * 3, randn(10, 16), reference=bucketed, backward=False)
    assert result.status == "inconclusive"
    assert any("a cast to an integer in bucketed, at test_spelling.py:" in note for note in result.notes), result.notes


@pytest.mark.parametrize(
    ("op", "reference", "hint"),
    [
        (lambda x: x.topk(20).values.flip(-1), lambda x: x.topk(20, sorted=False).values, "sorted=False in <lambda>"),
        (lambda x: x / (x.abs() + 2.0**-23), lambda x: x / (x.abs() + torch.finfo(x.dtype).eps), "a limit of float64"),
    ],
    ids=["topk", "finfo"],
)
def test_a_failure_says_what_the_reference_leaves_open(op, reference, hint):
    result = harness.check(op, randn(8, 64) / 1e6, reference=reference, backward=False)
    assert (result.status, hint in " ".join(result.notes)) == ("failed", True), result.notes
