"""A GPU's compiler fuses a 16-bit product into the sum that reads it. That must not fail a kernel."""

import pytest
import torch
from support import faults, randn

import harness
from harness.oracle.contraction import Contracted

DTYPES = [torch.bfloat16, torch.float16]


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def compiled_rope(x, cos, sin):
    """It fuses the first product in one half, and the second in the other."""
    first, second = x.chunk(2, -1)
    return torch.cat([first.float() * cos - second * sin, second * cos + first.float() * sin], -1).to(x.dtype)


def inputs(dtype):
    angles = randn(33, 32, seed=1)
    return randn(33, 64, dtype=dtype), angles.cos().to(dtype), angles.sin().to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_kernel_that_fuses_the_references_products_passes(dtype):
    result = harness.check(compiled_rope, *inputs(dtype), reference=rope)
    assert result.status == "passed", result
    assert any("its products are fused into its sums" in note for note in result.notes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_stated_promise_forbids_that(dtype):
    result = harness.check(compiled_rope, *inputs(dtype), reference=rope, intermediates="fp32", backward=False)
    assert faults(result) == {("out", "accuracy")}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_kernel_with_other_roundings_still_fails(dtype):
    def regrouped(x, cos, sin):
        first, second = x.chunk(2, -1)
        shared = cos * (first + second)
        return torch.cat([shared - second * (cos + sin), shared + first * (sin - cos)], -1)

    assert faults(harness.check(regrouped, *inputs(dtype), reference=rope, backward=False)) == {("out", "accuracy")}


def test_a_product_that_was_overwritten_is_not_fused():
    x = randn(64, dtype=torch.bfloat16)
    with Contracted(prefers_second=False) as mode:
        total = (x * x).zero_() + x
    assert (total.equal(x), mode.has_fused) == (True, False)
