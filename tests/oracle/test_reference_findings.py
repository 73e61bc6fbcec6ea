"""What the oracle reports about a reference, and that it reads nothing from an output's key."""

import dataclasses

import pytest
import torch
from support import randn

from harness.oracle.expectation import Expectation
from harness.spec.parts import Tolerance
from harness.verdict.judge import judge


def expectation(function, key="out", x=None):
    x = randn(4, 9) if x is None else x
    return Expectation(lambda inputs: {key: function(inputs["x"])}, {"x": x}, x.dtype)


def test_notes_are_told_apart_by_kind_and_not_by_their_words():
    def not_random(x):
        return torch.from_numpy(x.numpy().astype("float32"))

    narrow, random = expectation(not_random).findings, expectation(lambda x: x + torch.rand_like(x)).findings
    assert (len(narrow.narrowings), narrow.narrowings[0] in narrow.notes, narrow.random_note) == (1, True, None)
    assert (random.notes, random.narrowings) == ((random.random_note,), ())
    with pytest.raises(dataclasses.FrozenInstanceError):
        narrow.notes = ()


def test_the_shape_of_the_computation():
    elementwise, picking = expectation(torch.exp).findings, expectation(lambda x: x.argmax(1)).findings
    assert (elementwise.is_elementwise, elementwise.selected_dim) == (True, None)
    assert (picking.is_elementwise, picking.selected_dim) == (False, 1)


@pytest.mark.parametrize("key", ["out", "grad.x", (0, None)], ids=str)
@pytest.mark.parametrize("gradient", [False, True])
def test_only_the_caller_says_what_is_a_gradient(key, gradient):
    """A copy must keep the sign of a zero, and a gradient need not."""
    expected = expectation(torch.clone, key, torch.zeros(3))
    verdict = judge(-torch.zeros(3), key, expected, Tolerance.model_validate("exact"), "fp32", gradient=gradient)
    assert len(verdict.misses) == (0 if gradient else 1)
