"""A message of `harness.check` names each setting as its caller would write it."""

import pytest
import torch
from support import randn

import harness

X = randn(8, 64, dtype=torch.bfloat16)
KEEP = torch.arange(8) < 6


def masked_sum(x, keep):
    return x.float()[keep].sum(0).to(x.dtype)


def times_mask(factor):
    return lambda x, keep: (factor * x.float() * keep[:, None]).sum(0).to(x.dtype)


def cube(x):
    return x.float().pow(3).add(x).to(x.dtype)


ADVICE = {
    'intermediates="low"': (lambda x: x * x * x + x, cube, [X]),
    'padding="finite"': (times_mask(1.0), masked_sum, [X, KEEP]),
    'outputs={"out": {"dtype": "fp32"}}': (lambda x: x.float().pow(3).add(x), cube, [X]),
    "backward=False": (lambda x: cube(x).detach(), lambda x: cube(x).detach(), [X]),
}


@pytest.mark.parametrize("advice", ADVICE)
def test_its_advice_can_be_pasted_into_the_call(advice):
    op, reference, inputs = ADVICE[advice]
    assert f"in a call, that is {advice}" in str(harness.check(op, *inputs, reference=reference))
    assert harness.check(op, *inputs, reference=reference, **eval(f"dict({advice})")).status == "passed"


def test_a_wrong_value_comes_before_the_padding_that_a_kernel_reads():
    def with_wrong_gradient(x, keep):
        return times_mask(1.0)(x + (x - x.detach()) / 4, keep)

    result = harness.check(with_wrong_gradient, X, KEEP, reference=masked_sum)
    assert [(failure.output, failure.probe) for failure in result.failures] == [
        ("grad.x", None),
        ("out", "unused_elements"),
    ]
