"""Memory that a case hands over to its kernel, and parts of outputs that nobody reads."""

import pytest
import torch
from support import faults, randn, run_one

import harness
from harness.errors import CaseError


class Square(torch.autograd.Function):
    """As Liger's kernels do, it keeps the derivative in its input, and the gradient in the upstream one."""

    @staticmethod
    def forward(ctx, x, slope):
        out = x * x
        ctx.slopes = x.data.mul_(slope)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad.data.mul_(ctx.slopes), None


def square(x, slope=2):
    return Square.apply(x, slope)


def test_a_write_fails_with_the_key_that_allows_it():
    result = harness.check(square, randn(4, 9), reference=torch.square)
    assert faults(result) == {("x", "mutation"), ("upstream", "mutation")}
    assert "mutates or scratch" in str(result) and "scratch: [upstream]" in str(result)
    assert faults(harness.check(square, randn(4, 9), reference=torch.square, scratch=0)) == {("upstream", "mutation")}


@pytest.mark.parametrize("reference", [torch.square, None])
def test_scratch_may_be_overwritten(reference):
    keys = {"reference": reference, "scratch": ["x", "upstream"]}
    assert harness.check(square, randn(4, 9, dtype=torch.bfloat16), **keys).status == "passed"
    assert run_one(op=square, inputs={"x": [3, 5]}, depth="standard", values=["normal"], **keys).status == "passed"


def test_the_gradient_of_scratch_is_still_judged():
    result = harness.check(lambda x: square(x, 3), randn(4, 9), reference=torch.square, scratch=["x", "upstream"])
    assert faults(result) == {("grad.x", "accuracy")}


def test_torch_may_write_to_scratch_that_needs_a_gradient():
    assert harness.check(lambda x: x.mul_(2).sin(), randn(9), scratch="x").status == "passed"


def padding(x, lengths):
    return torch.arange(x.shape[1]) >= lengths[:, None]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, lengths):
        ctx.lengths, out = lengths.tolist(), torch.empty_like(x)
        for row, length in enumerate(ctx.lengths):
            out[row, :length] = 2 * x[row, :length]
        return out

    @staticmethod
    def backward(ctx, grad):
        return Doubled.apply(grad, torch.tensor(ctx.lengths)), None


RAGGED = {"x": [5, 9], "lengths": {"shape": [5], "integers": [1, 9]}}
PADDED = {"out": {"undefined": padding}, "grad.x": {"undefined": padding}}


def doubled(x, lengths):
    return Doubled.apply(x, lengths)


def ragged(op, dtype="fp32", **keys):
    return run_one(dtype, op=op, reference=lambda x, lengths: 2 * x, inputs=RAGGED, **keys)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_only_the_undefined_part_may_be_unwritten(dtype):
    unsaid = ragged(doubled, dtype)
    assert unsaid.status == "failed" and "outputs: {out: {undefined: " in str(unsaid)
    assert ragged(doubled, dtype, outputs=PADDED).status == "passed"
    short = ragged(lambda x, lengths: doubled(x, lengths - 1), dtype, outputs=PADDED)
    assert {name for name, _ in faults(short)} == {"out", "grad.x"}


def test_an_undefined_part_gets_no_upstream_gradient():
    def sums(x, lengths):
        return x.cumsum(1)

    def masked(x, lengths):
        return x.masked_fill(padding(x, lengths), 0).cumsum(1)

    x, lengths = randn(3, 9, dtype=torch.bfloat16), torch.tensor([9, 1, 4])
    keys = {"reference": sums, "intermediates": "low"}
    assert harness.check(masked, x, lengths, outputs={"out": {"undefined": padding}}, **keys).status == "passed"
    assert ("grad.x", "accuracy") in faults(harness.check(masked, x, lengths, **keys))


def test_an_output_that_is_all_undefined_shows_nothing():
    outputs = {"out": {"undefined": lambda: torch.tensor(True)}}
    assert harness.check(torch.sin, randn(40), reference=torch.cos, outputs=outputs).status == "inconclusive"


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda lenghts: lenghts, "did you mean 'lengths'"),
        (lambda x: x, "must return a tensor of booleans"),
        (lambda lengths: lengths > 2, "does not broadcast to out"),
    ],
)
def test_a_wrong_mask_is_a_mistake_in_the_case(function, words):
    result = ragged(doubled, outputs={"out": {"undefined": function}})
    assert (result.status, result.kind) == ("error", "case") and words in result.reason


@pytest.mark.parametrize("keys", [{"scratch": "y"}, {"scratch": "x", "mutates": "x"}])
def test_scratch_names_an_input_that_is_not_checked(keys):
    with pytest.raises(CaseError, match="scratch"):
        harness.check(square, randn(4), **keys)
