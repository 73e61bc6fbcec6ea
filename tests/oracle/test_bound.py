"""The bound admits every legitimate way to compute a result, and little else."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, faults, output, randn, run_one, truncated

import harness
from harness.numerics.formats import Format, rounded_tensor
from harness.spec.suites import SUITES, Request

ORDINARY_SUITES = [name for name, suite in SUITES.items() if not suite.special]


def in_turn(terms):
    return np.cumsum(terms, dtype=np.float32)[-1]


def as_a_random_tree(terms, rng):
    if len(terms) <= 8:
        return in_turn(terms)
    cut = rng.randint(1, len(terms))
    return as_a_random_tree(terms[:cut], rng) + as_a_random_tree(terms[cut:], rng)


ORDERS = {
    "in turn": lambda terms, rng: in_turn(terms),
    "shuffled": lambda terms, rng: in_turn(rng.permutation(terms)),
    "rising": lambda terms, rng: in_turn(np.sort(terms)),
    "largest first": lambda terms, rng: in_turn(terms[np.argsort(-np.abs(terms))]),
    "pairwise": lambda terms, rng: terms.sum(dtype=np.float32),
    "eight lanes": lambda terms, rng: in_turn([in_turn(terms[lane::8]) for lane in range(min(8, len(terms)))]),
    "random tree": as_a_random_tree,
}
vectors = {
    "seed": st.integers(0, 2**16),
    "length": st.one_of(st.integers(1, 70), st.integers(1000, 6000)),
    "suite": st.sampled_from(ORDINARY_SUITES),
    "dtype": st.sampled_from(list(DTYPES.values())),
}


def draw(rng, length, suite, dtype):
    return rounded_tensor(SUITES[suite].floats(Request(rng, (length,), Format.of(dtype))), dtype)


@pytest.mark.parametrize("order", ORDERS)
@given(**vectors)
def test_any_order_of_a_sum_stays_inside(order, seed, length, suite, dtype):
    rng = np.random.RandomState(seed)

    def total(x):
        return torch.tensor(ORDERS[order](x.float().numpy(), rng)).to(x.dtype)

    result = harness.check(total, draw(rng, length, suite, dtype), reference=torch.sum, backward=False)
    assert result.status in ("passed", "inconclusive"), result
    assert result.outputs[0].ratio <= 1


@given(order=st.sampled_from(list(ORDERS)), **vectors)
def test_any_order_of_a_dot_product_stays_inside(order, seed, length, suite, dtype):
    rng = np.random.RandomState(seed)

    def dot(a, b):
        return torch.tensor(ORDERS[order]((a.float() * b.float()).numpy(), rng)).to(a.dtype)

    a, b = (draw(rng, length, suite, dtype) for _ in range(2))
    result = harness.check(dot, a, b, reference=torch.dot, backward=False)
    assert result.status in ("passed", "inconclusive"), result
    assert result.outputs[0].ratio <= 1


@given(seed=st.integers(0, 2**16), length=st.integers(2, 300))
def test_a_dropped_term_falls_outside(seed, length):
    x = 0.5 + draw(np.random.RandomState(seed), length, "positive", torch.float32)
    assert faults(harness.check(lambda x: x[:-1].sum(), x, reference=torch.sum, backward=False)) == {
        ("out", "accuracy")
    }


def in_fp32(function):
    return lambda *tensors: function(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)


def softmax_by_exp2(x):
    powers = torch.exp2((x - x.amax(-1, keepdim=True)) * math.log2(math.e))
    return powers * powers.sum(-1, keepdim=True).reciprocal()


def one_pass_variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def bf16_accumulator(x):
    total = torch.zeros_like(x[:, 0]).bfloat16()
    for column in x.unbind(-1):
        total = total + column.bfloat16()
    return total


PAIRS = {
    "softmax": (lambda x: x.softmax(-1), softmax_by_exp2, lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
    "sum": (lambda x: x.sum(-1), lambda x: x.flip(-1).cumsum(-1)[:, -1], bf16_accumulator),
    "gelu": (F.gelu, lambda x: x * torch.special.ndtr(x), lambda x: F.gelu(x, approximate="tanh")),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PAIRS)
def test_the_default_suites_tell_a_fault_from_its_twin(name, dtype):
    reference, right, wrong = PAIRS[name]
    keys = {"reference": reference, "inputs": {"x": [7, 130]}, "layouts": "contiguous", "depth": "standard"}
    assert run_one(dtype, op=in_fp32(right), **keys).status == "passed"
    assert run_one(dtype, op=in_fp32(wrong), **keys).status == "failed"


def test_the_offset_suite_exposes_a_one_pass_variance():
    keys = {"reference": lambda x: x.var(-1, correction=0), "inputs": {"x": [7, 130]}, "depth": "standard"}
    assert run_one(op=lambda x: (x - x.mean(-1, True)).square().mean(-1), **keys).status == "passed"
    assert run_one(op=one_pass_variance, **keys).failures[0].sample["values"] in ("offset", "constant")


def rms_norm(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_grades_name_the_best_promise_that_was_met(dtype):
    x = randn(64, 130, dtype=dtype)

    def grade(op, **keys):
        result = harness.check(op, x, reference=rms_norm, backward=False, **keys)
        return result.status, result.outputs[0].grade

    assert grade(lambda x: rounded_tensor(rms_norm(x.double()).numpy(), dtype)) == ("passed", "exact")
    assert grade(in_fp32(lambda x: rms_norm(x) * (1 + 2.0**-20))) in (("passed", "fp32"), ("passed", "exact"))
    assert grade(rms_norm, intermediates="fp32") == ("failed", "low")
    # With no promise stated, it may round as its reference does.
    assert grade(rms_norm) == ("passed", "low")
    assert grade(rms_norm, intermediates="low") == ("passed", "low")
    assert grade(lambda x: rms_norm(x) * 1.1, intermediates="low") == ("failed", "outside")


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_truncating_cast_fails_under_fp32_and_shows_as_bias_under_low(dtype):
    def truncating(x):
        return truncated(rms_norm(x.float()), x.dtype)

    keys = {"reference": rms_norm, "inputs": {"x": ["B", "D"]}, "backward": False}
    assert faults(run_one(dtype, op=truncating, **keys)) == {("out", "accuracy")}
    biased = run_one(dtype, op=truncating, intermediates="low", **keys)
    assert faults(biased) == {("out", "bias")}
    assert output(biased, "out").bias_ulp == pytest.approx(-0.5, abs=0.05)
    assert run_one(dtype, op=rms_norm, intermediates="low", **keys).status == "passed"


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_truncating_cast_in_the_backward_shows_as_bias(dtype):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1.3)
        backward = staticmethod(lambda ctx, grad: truncated(grad.float() * 1.3, grad.dtype))

    assert faults(run_one(dtype, op=Scale.apply, reference=lambda x: x * 1.3, inputs={"x": ["N"]})) == {
        ("grad.x", "bias")
    }


@given(seed=st.integers(0, 2**16))
def test_one_shared_rounding_is_not_a_bias(seed):
    x = randn(500, dtype=torch.bfloat16, seed=seed).abs()
    harness.assert_accurate(lambda x: x / x.sum(), x, intermediates="low", backward=False)


def test_the_marker_allows_a_rounding_where_it_stands_and_nowhere_else():
    a, b = randn(16, 64, dtype=torch.bfloat16), randn(16, 64, dtype=torch.bfloat16, seed=1)

    def status(op, reference):
        return harness.check(op, a, b, reference=reference, backward=False).status

    def rounds_the_product(a, b):
        return ((a * b).float() + a.float().exp()).to(a.dtype)

    def rounds_the_exponential(a, b):
        return (a.float() * b.float() + a.exp().float()).to(a.dtype)

    assert status(rounds_the_product, lambda a, b: a * b + a.exp()) == "failed"
    assert status(rounds_the_product, lambda a, b: harness.low(a * b) + a.exp()) == "passed"
    assert status(rounds_the_exponential, lambda a, b: harness.low(a * b) + a.exp()) == "failed"
    assert harness.low(a) is a


def test_the_marker_can_name_its_format():
    x = randn(130)
    assert harness.check(lambda x: x.half().float(), x).status == "failed"
    harness.assert_accurate(lambda x: x.half().float(), x, reference=lambda x: harness.low(x, torch.float16))


def test_tf32_is_allowed_only_where_it_is_promised():
    def chopped(x):
        return (x.view(torch.int32) & -(2**13)).view(torch.float32)

    keys = {"op": lambda a, b: chopped(a) @ chopped(b), "reference": torch.mm, "backward": False}
    keys["inputs"] = {"a": [9, "K"], "b": ["K", 5]}
    assert run_one(**keys).status == "failed"
    promised = run_one(intermediates="tf32", **keys)
    assert (promised.status, promised.outputs[0].grade) == ("passed", "tf32")


def test_a_bound_that_says_nothing_is_inconclusive():
    result = run_one(op=torch.zeros_like, reference=lambda x: (x + 1e9) - 1e9, inputs={"x": ["N"]}, backward=False)
    assert result.status == "inconclusive"
    assert output(result, "out").unverified == 1


def test_random_references_are_inconclusive_and_not_alarms():
    result = harness.check(lambda x: x * torch.randn_like(x), randn(130))
    assert result.status == "inconclusive"
    assert "random" in str(result)


def narrow_sum(x):
    return x.float().square().sum(-1).to(x.dtype)


def narrow_accumulator(x):
    total = torch.zeros(x.shape[:-1], dtype=torch.float32)
    total += x.square().sum(-1)
    return total


@pytest.mark.parametrize("reference", [narrow_sum, narrow_accumulator])
def test_a_reference_in_float32_is_exact_and_gets_no_lecture(reference):
    x = randn(7, 4099)
    result = harness.check(lambda x: x.square().sum(-1), x, reference=reference)
    assert (result.status, result.reason, result.notes) == ("passed", "", [])
    clean = harness.check(lambda x: x.square().sum(-1), x)
    assert result.outputs[0].max_abs == clean.outputs[0].max_abs


def test_a_cast_to_16_bits_in_a_reference_is_named_only_beside_a_failure():
    def rounding(x):
        return x.half().float().exp()

    assert harness.check(torch.exp, randn(33), reference=rounding).notes == []
    failed = harness.check(rounding, randn(33), reference=rounding)
    assert (failed.status, "cast to float16 in rounding, at test_bound.py:" in str(failed)) == ("failed", True)


@pytest.mark.parametrize(("dtype", "narrow"), [(np.float64, False), (np.float32, True)])
def test_a_reference_in_numpy_gets_a_sampled_bound(dtype, narrow):
    def reference(x):
        return np.tanh(x.numpy().astype(dtype)).sum(-1)

    x = randn(16, 130)
    result = harness.check(lambda x: x.tanh().sum(-1), x, reference=reference, backward=False)
    assert result.status == "passed"
    assert "outside torch" in str(result)
    assert ("less than float64" in str(result)) == narrow
    assert harness.check(lambda x: x.tanh().sum(-1) * 1.001, x, reference=reference, backward=False).status == "failed"


def test_errors_follow_views_writes_and_python_numbers():
    def reference(x):
        y = x.exp().t().contiguous()
        y[::2] += y[::2].sum(0)
        torch.mul(y[1], 3.1, out=y[3])
        return (y - y.mean().item()).t()

    harness.assert_accurate(reference, randn(130, 7), backward=False)
    wrong = harness.check(lambda x: reference(x) * 1.001, randn(130, 7), reference=reference, backward=False)
    assert wrong.status == "failed"


@pytest.mark.parametrize("fill", [lambda dtype: -math.inf, lambda dtype: torch.finfo(dtype).min])
def test_a_mask_does_not_blind_the_bound(fill):
    def masked_softmax(x):
        scores = x + torch.full_like(x, fill(x.dtype)).triu(1)
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    result = harness.assert_accurate(masked_softmax, randn(16, 16))
    assert [summary.unverified for summary in result.outputs] == pytest.approx([0, 0], abs=0.02)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (lambda x: x.clamp(min=0), torch.relu),
        (lambda x: torch.where(x >= 0, x, -x), torch.abs),
        (lambda x: x.max(-1).values, lambda x: x.amax(-1)),
        (lambda x: x.flip(-1).topk(2).values, lambda x: x.topk(2).values),
        (lambda x: F.max_pool1d(x.flip(-1), 2).flip(-1), lambda x: F.max_pool1d(x, 2)),
        (lambda x: x.clamp(0.15, 0.3), None),
    ],
)
def test_knife_edges_raise_no_alarm(op, reference, dtype):
    keys = {"inputs": {"x": [16, 130]}, "values": ["normal", "constant", "zeros"], "layouts": "contiguous"}
    result = run_one(dtype, op=op, reference=reference, **keys)
    assert result.status == "passed", result
    assert [summary.name for summary in result.outputs] == ["out", "grad.x"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_comparison_that_is_always_on_a_knife_edge_is_inconclusive(dtype):
    keys = {"reference": lambda x: (x * 3 / 3 > x) * x, "inputs": {"x": [16, 130]}, "layouts": "contiguous"}
    result = run_one(dtype, op=lambda x: (x.float() * 3 / 3 > x) * x, values=["normal", "constant", "zeros"], **keys)
    assert (result.status, len(result.outputs)) == ("inconclusive", 2), result


def test_a_relu_that_forgets_its_mask_is_still_caught():
    result = harness.check(lambda x: x + (x.relu() - x).detach(), randn(130), reference=torch.relu)
    assert faults(result) == {("grad.x", "accuracy")}


def test_nan_must_spread_as_in_the_reference():
    keys = {"reference": lambda x: x.clamp(-1, 1), "inputs": {"x": [67]}, "values": ["normal", "nonfinite", "extreme"]}
    assert run_one(op=lambda x: x.clamp(-1, 1), **keys).status == "passed"
    dropped = run_one(op=lambda x: x.nan_to_num(0.0).clamp(-1, 1), **keys)
    assert faults(dropped) == {("out", "nonfinite")}
    assert dropped.failures[0].sample["values"] == "nonfinite"


def test_an_output_that_overflows_is_rightly_infinite_and_must_not_saturate():
    x = torch.linspace(-3, 13, 200).half()
    harness.assert_accurate(torch.exp, x)
    saturating = harness.check(lambda x: x.exp().clamp(max=65504), x, reference=torch.exp, backward=False)
    assert faults(saturating) == {("out", "nonfinite")}


def test_low_does_not_excuse_a_division_by_an_underflowed_zero():
    x = randn(7, 16, dtype=torch.float16)
    x[0] = 0
    result = harness.check(lambda x: x / (x.square().sum(-1, True) + 1e-9), x, intermediates="low", backward=False)
    assert faults(result) == {("out", "nonfinite")}


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), (2, 2, 130, 7)),
        (lambda x: F.batch_norm(x, None, None, training=True), (16, 3, 5)),
        (lambda x: F.avg_pool2d(F.pad(x, (1, 2, 2, 1), mode="reflect"), 3), (2, 3, 9, 9)),
        (lambda x: F.softshrink(x).logsumexp(-1), (7, 130)),
        (lambda x: x.prod(-1) + x.std(-1), (7, 16)),
        (lambda x: torch.stack(torch._foreach_norm([x, 2 * x])), (130,)),
    ],
)
def test_torch_in_fp32_passes_and_a_small_factor_does_not(op, shape):
    x = randn(*shape)
    harness.assert_accurate(op, x)
    assert ("out", "accuracy") in faults(harness.check(lambda x: op(x) * 1.001, x, reference=op))


def test_an_op_without_a_rule_is_named():
    result = harness.check(lambda x: torch.cdist(x, x.flip(0) + 1, p=3), randn(4, 4))
    assert result.status == "passed"
    assert "_cdist_forward has no error rule" in str(result)


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.02, "failed")])
def test_a_loss_over_millions_of_terms_gets_a_firm_verdict(gain, status):
    def squared_error(x, y):
        return (x.float() - y.float()).square().mean()

    def by_rows(x, y):
        return (x.float() - y.float()).square().sum(-1).sum() * (gain / x.numel())

    x, y = (randn(128, 32_000, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
    assert harness.check(by_rows, x, y, reference=squared_error, backward=False).status == status
