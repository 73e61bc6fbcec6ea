"""A loop over slices gets the gradient's bound of the same formula without a loop."""

import random

import pytest
import torch
import torch.utils.checkpoint
from support import randn

from harness.oracle import quick_values, slices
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


@pytest.mark.parametrize("level", ["fp32", "low"])
def test_an_input_that_is_used_after_the_loop_too_gets_about_the_bound_of_one_addition(level):
    ours = expectation(lambda x: by_index(x) + x.mT.cos().mT)
    whole = expectation(lambda x: x.sin() + x.mT.cos().mT)
    ratios = ours.bound("grad", level) / whole.bound("grad", level)
    # The first slice's gradient is added as a whole, which counts as one more rounding.
    assert 0.999 <= ratios.min() <= ratios.max() <= 1.5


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
    monkeypatch.setattr(slices, "READS", {})
    long_way = expectation(looped)
    assert torch.equal(ours.values["grad"], long_way.values["grad"])
    ratios = bound / long_way.bound("grad", "low")
    assert 0.6 <= ratios.min() <= ratios.max() <= 1.5
    assert 0.7 <= sigma.mean() / long_way.spreads["grad"].sigma.mean() <= 1.3


def by_writes_that_are_read(x):
    out = torch.zeros_like(x)
    for t in range(STEPS):
        out[:, t] = (x[:, t] + out[:, t - 1]).sin()
    return out + x


def in_a_residual(x):
    """The first gradient of the buffer is also that of `x`, so the copy of it must stay a copy."""
    return by_writes(x) + x


def beside_a_residual(x):
    """A sum of slices' gradients reaches two steps, and more are added on the way to each."""
    first, second = x.sin(), x.cos()
    early = by_index(first) + by_index(second)
    return by_index(first + second) + early


def twice_through_a_buffer(x):
    """The gradient that one buffer's writes leave also goes to the other's."""
    first, second = by_writes(x), by_writes(x * 2)
    out = first + second
    for t in range(0, STEPS, 2):
        out[:, t] = x[:, t].cos()
    return out


def with_a_hook(x):
    doubled = x.clone()
    doubled.register_hook(lambda grad: grad * 2)
    return by_index(doubled)


def with_an_inner_gradient(x):
    """As in test-time training, whose backward goes through another one."""
    (slope,) = torch.autograd.grad(by_writes(x).square().sum(), x, create_graph=True)
    return by_index(slope)


def with_two_inner_gradients(x):
    out = by_writes(x).sum()
    first, second = (torch.autograd.grad(out, x, retain_graph=True)[0] for _ in range(2))
    return x * first + second


def with_the_gradient_of_a_buffer(x):
    buffer = by_writes(x)
    of_buffer, of_x = torch.autograd.grad(by_index(buffer).sum(), [buffer, x], retain_graph=True)
    return x * of_buffer + of_x


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(by_writes, x, use_reentrant=False)


def along_two_dimensions(x):
    wide = x.repeat(3, 1, 1)
    return by_index(wide[:3]) + torch.stack([wide[row].cos() for row in range(3)]) + by_index(wide)[3:6]


LOOPS = [
    *(by_index, by_negative_index, by_slices, by_writes, twice_each, first_in_all, in_windows, along_two_dimensions),
    *(by_writes_that_are_read, in_a_residual, beside_a_residual, twice_through_a_buffer, with_a_hook),
    *(with_an_inner_gradient, with_two_inner_gradients, with_the_gradient_of_a_buffer, checkpointed),
]


def writing_over(first, second, rng):
    out = rng.choice([torch.zeros_like(first), first + second, first.mT.contiguous().mT * 2])
    for t in rng.sample(range(STEPS), 6):
        out[:, t] += rng.choice([second[:, t], out[:, t - 1] * 0.5])
    return out


def at_random(seed):
    """A few loops and sums, each of which takes any two of the earlier results."""
    steps = [
        lambda first, second, rng: first + second,
        lambda first, second, rng: torch.stack([first[:, t] * second[:, rng.choice([0, t])] for t in range(STEPS)], 1),
        lambda first, second, rng: first + sum(second[:, t : t + 1] for t in rng.choices(range(STEPS), k=6)),
        lambda first, second, rng: first.view_as(first) - second[:, 1::STEPS] - second[:, 2::STEPS],
        writing_over,
    ]

    def forward(x):
        rng, results = random.Random(seed), [x]
        for step in rng.choices(steps, k=5):
            results.append(step(rng.choice(results), rng.choice(results), rng))
        return results[-1] + rng.choice(results)

    return pytest.param(forward, id=f"random {seed}")


@pytest.mark.parametrize("looped", [*LOOPS, *map(at_random, range(20))])
def test_the_code_and_its_tape_give_the_gradient_of_plain_torch(looped):
    x = randn(3, STEPS, 5, dtype=torch.bfloat16).double().requires_grad_()
    (want,) = torch.autograd.grad(looped(x), x, randn(3, STEPS, 5, seed=1).double())
    expected = expectation(looped)
    assert expected.replays
    assert torch.equal(expected.outputs["grad"], want)
    assert torch.equal(expected._tracer.values()["grad"], want)


@pytest.mark.parametrize("looped", LOOPS)
def test_writes_in_place_give_the_bounds_that_copies_give(looped, monkeypatch):
    def figures():
        expected = expectation(looped)
        return [expected.bound("grad", "fp32"), expected.bound("grad", "low"), expected.spreads["grad"].sigma]

    # Both are to be played in one precision.
    monkeypatch.setattr(quick_values, "LEAST_WORK", 0)
    in_place = figures()
    monkeypatch.setattr(slices.Slices, "_room_for_copy", lambda self, tracker, *call: tracker.handle(*call[:-1]))
    torch.testing.assert_close(in_place, figures(), rtol=0, atol=0)


def test_no_step_of_a_loop_makes_a_tensor_as_large_as_the_input():
    """Apart from the first read and the first write."""
    tape = expectation(by_writes)._tracer.tape
    backward = tape.steps[tape.backward_start :]
    large = [step.op.name for step in backward for _, _, (_, shape, _) in step.fills if shape == (3, STEPS, 5)]
    assert sorted(large) == ["clone", "new_empty_strided", "select_backward"]
