"""The mean error in ulps: a truncating cast under `low`, and rounding that is not as stochastic as it claims."""

import math
from types import SimpleNamespace

import pytest
import torch
from support import faults, output, randn, run_one, truncated

import harness
from harness.verdict.means import Bias, BiasTest, bias_of, biases

BIASED = {("out", "bias")}
each_half = pytest.mark.parametrize("dtype", ["fp16", "bf16"])
each_shape = pytest.mark.parametrize("shape", [[130], [4099], ["N"], [3, 130]], ids=str)


def curve(x):
    return 0.7 * x * x + x.tanh()


def rms_norm(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3)


def to_nearest(values, dtype):
    return values.to(dtype)


def at_random(values, dtype, generator=None):
    inner = truncated(values, dtype)
    outer = inner.nextafter(torch.full_like(inner, math.inf).copysign(values.to(dtype)))
    share = (values - inner.float()) / (outer.float() - inner.float())
    return torch.where(torch.rand(values.shape, generator=generator) < share, outer, inner)


def cast_by(cast, function=curve):
    return lambda x: cast(function(x.float()), x.dtype)


def run(dtype, op, shape, reference=curve, **keys):
    keys = {"values": ["normal", "positive"], "backward": False, "depth": "standard", **keys}
    return run_one(dtype, op=op, reference=reference, inputs={"x": shape}, **keys)


@each_half
@each_shape
def test_truncation_fails_at_every_shape_and_rounding_at_each_step_passes(dtype, shape):
    result = run(dtype, cast_by(truncated), shape, intermediates="low")
    assert faults(result) == BIASED
    assert output(result, "out").bias_ulp == pytest.approx(-0.5, abs=0.07)
    assert run(dtype, curve, shape, intermediates="low").status == "passed"


@each_half
@each_shape
def test_only_stochastic_rounding_passes_as_stochastic(dtype, shape):
    assert run(dtype, cast_by(at_random), shape, rounding="stochastic").status == "passed"
    assert faults(run(dtype, cast_by(to_nearest), shape, rounding="stochastic")) == BIASED
    assert faults(run(dtype, cast_by(truncated), shape, rounding="stochastic")) == BIASED


@each_half
def test_truncation_shows_in_a_single_row_that_shares_its_norm(dtype):
    assert faults(run(dtype, cast_by(truncated, rms_norm), [4099], rms_norm, intermediates="low")) == BIASED
    assert run(dtype, rms_norm, [4099], rms_norm, intermediates="low").status == "passed"


@each_half
def test_a_truncated_gradient_fails_at_a_fixed_size(dtype):
    def scale(cast):
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 1.3)
            backward = staticmethod(lambda ctx, grad: cast(grad.float() * 1.3, grad.dtype))

        return run(dtype, Scale.apply, [4099], lambda x: x * 1.3, backward=True)

    assert faults(scale(truncated)) == {("grad.x", "bias")}
    assert scale(to_nearest).status == "passed"


@pytest.mark.parametrize("length", [130, 100_000])
def test_one_given_sample_is_enough(length):
    x, keys = randn(length, dtype=torch.bfloat16), {"reference": curve, "intermediates": "low", "backward": False}
    assert faults(harness.check(cast_by(truncated), x, **keys)) == BIASED
    assert harness.check(curve, x, **keys).status == "passed"


@each_half
def test_a_value_that_fills_most_of_an_output_counts_once(dtype):
    def floored(x):
        return (x.clamp(min=1) + 0.3).log()

    assert run(dtype, floored, [16, 130], floored, intermediates="low").status == "passed"
    assert faults(run(dtype, cast_by(truncated, floored), [16, 130], floored, intermediates="low")) == BIASED


def test_exact_rounding_passes_though_it_leans():
    x = torch.linspace(1, 1.99, 128).bfloat16()
    result = harness.check(lambda x: x + 0.0035, x, intermediates="low", backward=False)
    assert (result.status, result.outputs[0].bias_ulp) == ("passed", pytest.approx(-0.45, abs=0.01))


def test_a_rounded_constant_leans_unless_the_reference_marks_it():
    def scaled(x, mark=lambda constant: constant):
        return x * mark(x.new_tensor(130**-0.5))

    assert faults(run("bf16", scaled, [4099], scaled, intermediates="low")) == BIASED
    assert run("bf16", scaled, [4099], lambda x: scaled(x, harness.low), intermediates="low").status == "passed"


@pytest.mark.parametrize("seed", range(12))
def test_the_same_random_numbers_in_every_sample_raise_no_alarm(seed):
    def cast(values, dtype):
        return at_random(values, dtype, torch.Generator().manual_seed(seed))

    keys = {"sweep": {"N": list(range(16, 48))}, "layouts": "contiguous", "rounding": "stochastic"}
    assert run("bf16", cast_by(cast), ["N"], **keys).status == "passed"


def sample(outward, roundings):
    return Bias(outward, to_nearest=0.0, unsigned=abs(outward), outward_if_exact=0.0, roundings=roundings)


@pytest.mark.parametrize("kind", [{}, {"gradient": True}, {"stochastic": True}], ids=str)
def test_tiny_samples_do_not_hide_a_large_one(kind):
    bias = biases([sample(-0.5, 4099), sample(0.3, 1), sample(0.2, 1)], **kind)[0]
    assert bias.mean < -bias.limit


def test_the_longest_sample_does_not_speak_for_all():
    (bias,) = biases([sample(0.4, 4099), sample(-0.1, 130), sample(0.0, 67)])
    assert abs(bias.mean) < bias.limit


@pytest.mark.parametrize("params", [[[4099]], [[1], [7], [3, 130]]], ids=str)
def test_an_optimizer_is_judged_by_its_large_parameters(params):
    def check(cast, **keys):
        class Descent(torch.optim.SGD):
            @torch.no_grad()
            def step(self, closure=None):
                loss = closure and torch.enable_grad()(closure)()
                for group in self.param_groups:
                    for param in group["params"]:
                        if param.grad is not None:
                            param.copy_(cast(param.float() - group["lr"] * param.grad.float(), param.dtype))
                return loss

        return harness.check_optimizer(Descent, reference=descent, dtype="bf16", params=params, steps=2, **keys)

    def descent(param, grad, state, *, lr):
        return param - lr * grad, {}

    assert check(at_random, rounding="stochastic").status == check(to_nearest, intermediates="low").status == "passed"
    assert ("param", "bias") in faults(check(to_nearest, rounding="stochastic"))
    assert ("param", "bias") in faults(check(truncated, intermediates="low"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("op", "value"), [(torch.sin, 1.0), (torch.sigmoid, 1.5625), (torch.tanh, 0.75), (torch.exp, 3.0)]
)
def test_equal_inputs_share_one_rounding(op, value, dtype):
    assert harness.check(op, torch.full((3, 70), value, dtype=dtype)).status == "passed"


def test_a_wrong_formula_is_not_blamed_on_rounding():
    def wrong_if_short(x):
        return truncated(x.double().exp(), x.dtype) if len(x) > 100 else x.exp() * 2

    keys = {"reference": torch.exp, "inputs": {"x": ["N"]}, "values": "normal", "intermediates": "low"}
    result = run_one("bf16", op=wrong_if_short, backward=False, **keys)
    assert faults(result) == {("out", "accuracy"), *BIASED}
    assert "truncating cast" not in str(result)


def test_a_fault_that_fp32_has_too_gets_no_advice_to_allow_16_bits():
    result = harness.check(lambda x: (x.float().exp() * 1.002).to(x.dtype), randn(500).bfloat16(), reference=torch.exp)
    assert (result.status, result.failures[0].control) == ("failed", "fails")
    assert "write intermediates: low" not in str(result)


def test_a_lone_sample_whose_errors_scatter_widely_may_lean_by_chance():
    def limit(scatter):
        return biases([Bias(-0.26, 0.0, 0.55, 0.0, 60, standard_error=scatter / 60**0.5)])[0].limit

    assert (limit(0.29), limit(0.7)) == (0.25, pytest.approx(5 * 0.7 / 60**0.5))


@pytest.mark.parametrize(("tight", "is_measured"), [(16, False), (64, True)])
def test_the_zeros_of_padded_tokens_do_not_make_a_few_tight_bounds_many(tight, is_measured):
    reference = torch.cat([randn(128, dtype=torch.float64), torch.zeros(128)])
    bound = reference.abs() * 2**-13
    bound[:tight] = 0
    found = bias_of(SimpleNamespace(got=reference.half()), BiasTest(reference, bound, math.inf, is_deep=True))
    assert (found is not None) == is_measured
