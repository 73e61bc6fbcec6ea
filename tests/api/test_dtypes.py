"""Factories, outputs whose dtype the op chooses, and complex inputs."""

import pytest
import torch
from support import faults, randn, run_one
from torch.nn import functional as F

import harness

BF16 = torch.bfloat16


@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "fp32"), (BF16, "bf16")])
def test_a_factory_is_tested_in_the_dtype_that_it_makes(dtype, name):
    def window(n, dtype, periodic=True):
        return torch.hann_window(n, periodic).to(dtype)

    def check(op):
        return harness.check(op, 64, args={"dtype": dtype}, reference=torch.hann_window)

    assert (check(window).id, check(window).status) == (f"window[{name}-cpu]", "passed")
    assert faults(check(lambda n, dtype: window(n, dtype, periodic=False))) == {("out", "accuracy")}
    assert faults(check(lambda n, dtype: window(n, torch.float16))) == {("out", "dtype")}
    assert harness.check(lambda: window(64, dtype)).id == f"lambda[{name}-cpu]"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_dtype_argument_must_be_honoured_and_so_must_its_precision(dtype):
    def check(op, reference=torch.sum):
        return harness.check(op, randn(8, 65, dtype=BF16), 1, args={"dtype": dtype}, reference=reference)

    def late(x, dim, dtype):
        return x.sum(dim, dtype=dtype).bfloat16().to(dtype) + 0

    assert [check(torch.sum).status, check(torch.sum, None).status] == ["passed", "passed"]
    assert faults(check(lambda x, dim, dtype: x.sum(dim))) == {("out", "dtype")}
    assert faults(check(late)) == {("out", "accuracy")}


def test_an_output_that_is_cast_up_at_the_end_is_judged_in_16_bits():
    def check(gain):
        def op(x, gain=gain):
            return (x.softmax(-1) * gain).float()

        return run_one("bf16", op=op, reference=lambda x: op(x, 1), inputs={"x": [8, 65]}, backward=False)

    assert (check(1).status, faults(check(1.02))) == ("passed", {("out", "accuracy")})
    assert harness.check(lambda x: x.softmax(-1).float(), randn(8, 65, dtype=BF16)).status == "passed"


def test_an_output_may_be_narrower_if_the_reference_says_so():
    def halved(x):
        return x.exp().half()

    assert harness.check(halved, randn(65), reference=lambda x: halved(x)).status == "passed"
    assert faults(harness.check(halved, randn(65), reference=torch.exp)) == {("out", "dtype")}


@pytest.mark.parametrize(("gain", "wrong"), [(1.0, set()), (1.02, {("out", "accuracy")})])
def test_a_loss_may_be_in_fp32_though_a_plain_reference_leaves_it_in_16_bits(gain, wrong):
    def fused(logits, labels):
        return F.cross_entropy(logits.float(), labels) * gain

    inputs = randn(8, 65, dtype=BF16), torch.arange(8)
    result = harness.check(fused, *inputs, reference=F.cross_entropy, backward=False)
    assert (result.status, faults(result)) == ("failed" if wrong else "passed", wrong)
    assert "out is fp32, as is usual for a loss or a statistic, though the reference's is bf16" in result.notes
    stated = harness.check(fused, *inputs, reference=F.cross_entropy, outputs={"out": {"dtype": "bf16"}})
    assert faults(stated) == {("out", "dtype")}


def test_a_statistic_of_each_row_may_be_in_fp32_and_the_rows_may_not():
    def reference(x):
        return x.softmax(-1), x.logsumexp(-1)

    x = randn(8, 65, dtype=BF16)
    assert harness.check(lambda x: (x.softmax(-1), x.float().logsumexp(-1)), x, reference=reference).status == "passed"
    assert faults(harness.check(lambda x: reference(x.float()), x, reference=reference)) == {("out.0", "dtype")}
    assert faults(harness.check(lambda x: x.float().sum(-1), x, reference=lambda x: x.sum(-1))) == {("out", "dtype")}


@pytest.mark.parametrize(
    "results",
    [
        lambda x, wide: (wide.logsumexp(-1), x.softmax(-1)),
        lambda x, wide: (x.softmax(-1), wide.logsumexp(-1, keepdim=True)),
        lambda x, wide: (x.softmax(-1), wide.logsumexp(-1).mT),
        lambda x, wide: wide.logsumexp(-1).mean().view(1),
    ],
    ids=["first", "kept_dimension", "transposed", "loss_in_a_vector"],
)
def test_a_statistic_may_be_in_fp32_in_any_place_and_shape(results):
    x = randn(3, 8, 65, dtype=BF16)
    result = harness.check(lambda x: results(x, x.float()), x, reference=lambda x: results(x, x))
    assert result.status == "passed", result


def test_the_output_of_a_step_is_no_statistic_of_its_state():
    def step(x, state):
        state = state * 0.5 + x[..., None]
        return state.sum(-1), state

    def op(x, state):
        out, state = step(x.float(), state.float())
        return out, state.to(x.dtype)

    result = harness.check(op, randn(4, 32, dtype=BF16), randn(4, 32, 16, dtype=BF16, seed=1), reference=step)
    assert faults(result) == {("out.0", "dtype")}


def complex_randn(*shape, seed=0):
    return torch.view_as_complex(randn(*shape, 2, seed=seed))


@pytest.mark.parametrize(
    "op", [torch.exp, torch.abs, torch.fft.fft, lambda z: z @ z.mH, lambda z: torch.view_as_real(z).square().sum(-1)]
)
def test_a_complex_input_is_judged(op):
    z = complex_randn(33, 8).t().conj()
    right = harness.check(lambda z: op(z), z, reference=op)
    assert (right.id, right.status) == ("lambda[fp32-cpu]", "passed")
    assert faults(harness.check(lambda z: op(z) * 1.0001, z, reference=op)) == {
        ("out", "accuracy"),
        ("grad.z", "accuracy"),
    }


def product(conjugate):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, w):
            ctx.save_for_backward(z, w)
            return z * w

        @staticmethod
        def backward(ctx, grad):
            z, w = ctx.saved_tensors
            return grad * conjugate(w), grad * z.conj()

    return Product.apply


def test_a_backward_that_forgets_to_conjugate_fails_in_a_case():
    def check(conjugate):
        inputs = {name: {"shape": [4, 33], "dtype": "complex64"} for name in "zw"}
        return run_one(op=product(conjugate), reference=torch.mul, inputs=inputs)

    assert (check(torch.conj).status, faults(check(torch.clone))) == ("passed", {("grad.z", "accuracy")})


def test_a_complex_table_may_stand_beside_16_bit_inputs():
    def rope(x, turns):
        return (
            torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).type_as(x)
        )

    inputs = randn(16, 32, dtype=BF16), complex_randn(16, 16, seed=1).sgn()
    assert harness.assert_accurate(rope, *inputs).id == "rope[bf16-cpu]"
    wrong = harness.check(lambda x, turns: rope(x, turns.conj()), *inputs, reference=rope, backward=False)
    assert faults(wrong) == {("out", "accuracy")}


def test_a_complex_output_may_not_be_narrower_than_its_inputs():
    assert faults(harness.check(torch.Tensor.chalf, complex_randn(33), reference=torch.clone)) == {("out", "dtype")}


def test_a_real_output_in_place_of_a_complex_one_has_the_wrong_dtype():
    assert faults(harness.check(lambda z: z.real * 1, complex_randn(33), reference=torch.clone)) == {("out", "dtype")}


@pytest.mark.parametrize("reference", [torch.softmax, lambda x, dim, dtype: x.softmax(dim, dtype)])
def test_a_dtype_may_be_given_by_position(reference):
    def check(op):
        return harness.check(op, randn(8, 65, dtype=BF16), -1, torch.float32, reference=reference)

    assert check(lambda x, dim, dtype: x.to(dtype).softmax(dim)).status == "passed"
    assert faults(check(lambda x, dim, dtype: x.softmax(dim))) == {("out", "dtype")}


def test_an_output_that_is_narrower_than_the_tested_dtype_never_passes_in_silence():
    own = harness.assert_accurate(lambda x: x.exp().sum().bfloat16(), randn(65))
    assert "out is bf16, which was taken to be the op's own choice" in own.notes
    of_integers = harness.assert_accurate(lambda n: (n / 7).bfloat16(), torch.arange(65), reference=lambda n: n / 7)
    assert of_integers.notes == ["out is bf16, and was judged in that dtype"]
