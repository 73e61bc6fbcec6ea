"""A quantiser that adds a zero point to what it has rounded is held to the very integers, except at a tie."""

import pytest
import torch
from support import randn

import harness


def affine(to_integers):
    def op(x):
        x = x.float()
        low, high = x.aminmax(dim=-1, keepdim=True)
        scale = (high - low) / 255
        return to_integers(x / scale, (-low / scale).round()), scale

    return op


def afterwards(steps, zero):
    return (steps.round() + zero).clamp(0, 255).to(torch.uint8)


def before(steps, zero):
    return (steps + zero).round().clamp(0, 255).to(torch.uint8)


def in_place(steps, zero):
    return steps.round_().add_(zero.int()).clamp_(0, 255).to(torch.uint8)


def into_a_buffer(steps, zero):
    return torch.empty(steps.shape, dtype=torch.uint8).copy_((steps.round() + zero).clamp(0, 255))


def downwards(steps, zero):
    return (steps + zero).floor().clamp(0, 255).to(torch.uint8)


def nearly(steps, zero):
    return afterwards(steps + 0.01, zero)


@pytest.mark.parametrize("reference", [afterwards, before, in_place, into_a_buffer])
@pytest.mark.parametrize(
    ("op", "status"), [(afterwards, "passed"), (before, "passed"), (downwards, "failed"), (nearly, "failed")]
)
def test_an_affine_quantiser_gets_a_firm_verdict(op, status, reference):
    x = randn(512, 1024, dtype=torch.bfloat16)
    result = harness.check(affine(op), x, reference=affine(reference), backward=False)
    assert result.status == status, result


def test_a_kernel_may_add_the_zero_point_first_where_that_makes_a_tie():
    def quantiser(to_integers):
        return lambda x: to_integers(x * 0.75, 128.0)

    x = randn(1000) * 20
    x[0] = (0.5 + 5e-6) / 0.75
    assert before(x * 0.75, 128.0)[0] != afterwards(x * 0.75, 128.0)[0]
    assert harness.check(quantiser(before), x, reference=quantiser(afterwards), backward=False).status == "passed"


def test_a_copy_into_integers_is_in_doubt_where_a_cast_would_be():
    def reference(x):
        return torch.zeros(x.shape, dtype=torch.int32).copy_(x / 3 * 3)

    x = randn(1000) * 20
    x[:100] = torch.arange(100)
    result = harness.check(lambda x: (x * (1 - 2e-7)).int(), x, reference=reference, backward=False)
    assert result.status == "passed", result
