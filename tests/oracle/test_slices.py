"""A loop over slices gets the gradient's bound of the same formula without a loop."""

import pytest
import torch
from support import randn

from harness.oracle import quick_values, recorder, slices
from harness.oracle.expectation import Expectation
from harness.oracle.gradients import attach, wide_upstream

STEPS = 40


def expectation(forward):
    x, upstream = randn(3, STEPS, 5, dtype=torch.bfloat16), randn(3, STEPS, 5, seed=1).double()

    def program(inputs):
        leaf = attach(inputs["x"])
        out = forward(inputs["x"])
        (grad,) = torch.autograd.grad(out, leaf, wide_upstream({"out": upstream}, {"out": out}))
        return {"grad": grad}

    return Expectation(program, {"x": x}, x.dtype, typical=True)


def by_index(x):
    return torch.stack([x[:, t].sin() for t in range(STEPS)], 1)


def by_negative_index(x):
    return torch.stack([x.select(-2, t - STEPS).sin() for t in range(STEPS)], 1)


def by_slices(x):
    return torch.cat([x[:, t : t + 2].sin() for t in range(0, STEPS, 2)], 1)


def by_writes(x):
    out = torch.zeros_like(x)
    for t in range(STEPS):
        out[:, t] = x[:, t].sin()
    return out


@pytest.mark.parametrize("level", ["fp32", "low"])
@pytest.mark.parametrize("looped", [by_index, by_negative_index, by_slices, by_writes])
def test_the_other_slices_add_nothing_to_a_bound(looped, level):
    ours, whole = expectation(looped), expectation(torch.sin)
    assert torch.equal(ours.values["grad"], whole.values["grad"])
    ratios = ours.bound("grad", level) / whole.bound("grad", level)
    assert 0.999 <= ratios.min() <= ratios.max() <= 1.001


def twice_each(x):
    return torch.stack([x[:, t].sin() * x[:, t].cos() for t in range(STEPS)], 1)


def first_in_all(x):
    return torch.stack([x[:, t].sin() * x[:, 0] for t in range(STEPS)], 1)


def in_windows(x):
    return torch.stack([x[:, t : t + 5].sin().sum(1) for t in range(STEPS)], 1)


@pytest.mark.parametrize("looped", [twice_each, first_in_all, in_windows])
def test_slices_that_overlap_get_about_the_bound_of_the_long_way(looped, monkeypatch):
    ours = expectation(looped)
    bound, sigma = ours.bound("grad", "low"), ours.spreads["grad"].sigma
    monkeypatch.setattr(slices, "OPS", ())
    long_way = expectation(looped)
    assert torch.equal(ours.values["grad"], long_way.values["grad"])
    ratios = bound / long_way.bound("grad", "low")
    assert 0.6 <= ratios.min() <= ratios.max() <= 1.5
    assert 0.7 <= sigma.mean() / long_way.spreads["grad"].sigma.mean() <= 1.3


@pytest.mark.parametrize("looped", [by_index, by_slices, twice_each, first_in_all, in_windows])
def test_a_tape_that_adds_in_place_gives_what_copies_give(looped, monkeypatch):
    ours = expectation(looped)
    bound, sigma = ours.bound("grad", "low"), ours.spreads["grad"].sigma
    monkeypatch.setattr(slices.Slices, "is_total", lambda self, tensor: False)
    with_copies = expectation(looped)
    assert torch.equal(bound, with_copies.bound("grad", "low"))
    assert torch.equal(sigma, with_copies.spreads["grad"].sigma)


def by_writes_that_are_read(x):
    out = torch.zeros_like(x)
    for t in range(STEPS):
        out[:, t] = (x[:, t] + out[:, t - 1]).sin()
    return out + x


def in_a_residual(x):
    """The first gradient of the buffer is also that of `x`, so the copy of it must stay a copy."""
    return by_writes(x) + x


LOOPS = [by_index, by_slices, by_writes, twice_each, first_in_all, by_writes_that_are_read, in_a_residual]


@pytest.mark.parametrize("looped", LOOPS)
def test_a_shortened_tape_gives_what_the_whole_one_gives(looped, monkeypatch):
    def figures(expected):
        return [expected._tracer.values()["grad"], expected.bound("grad", "low"), expected.spreads["grad"].sigma]

    # Both are to be played in one precision.
    monkeypatch.setattr(quick_values, "LEAST_WORK", 0)
    short = expectation(looped)
    monkeypatch.setattr(recorder, "shortened", lambda steps, regions: steps)
    whole = expectation(looped)
    assert len(short._tracer.tape.steps) < len(whole._tracer.tape.steps)
    torch.testing.assert_close(figures(short), figures(whole), rtol=0, atol=0)


def test_no_step_of_a_loop_makes_a_tensor_as_large_as_the_input():
    tape = expectation(by_writes)._tracer.tape
    names = [step.op.name for step in tape.steps]
    assert (names.count("select_backward"), names.count("new_empty_strided")) == (1, 1)
