"""A pick at one end of a slice is in doubt exactly where a sort of the whole slice says so."""

import math

import pytest
import torch
from support import randn

from harness.oracle.expectation import Expectation
from harness.oracle.rules import ordering

PICKS = {
    "argmax": lambda x: x.argmax(-1),
    "argmin over the first": lambda x: x.argmin(0),
    "argmax of all": lambda x: x.argmax(),
    "max": lambda x: x.max(-1).indices,
    "min": lambda x: x.min(-1, keepdim=True).indices,
    "the largest": lambda x: x.topk(3).indices,
    "the smallest": lambda x: x.topk(3, largest=False).indices,
}
VALUES = {
    "close": 1 + randn(60, 12) / 8,
    "tied": randn(60, 12).round(),
    "masked": randn(60, 12).masked_fill(randn(60, 12, seed=1) > -0.7, -math.inf),
    "infinite": randn(60, 12).masked_fill(randn(60, 12, seed=1) > 1.2, math.inf),
}


def doubts(pick, values):
    inputs = {"x": values.bfloat16()}
    return Expectation(lambda wide: {"out": pick(wide["x"] * 1.1)}, inputs, torch.bfloat16).bound("out", "low") > 0


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_the_nearest_rival_stands_for_all(pick, values, monkeypatch):
    quick = doubts(pick, values)
    monkeypatch.setattr(ordering, "_AT_ONE_END", ())
    assert torch.equal(quick, doubts(pick, values))


def test_close_values_leave_some_picks_in_doubt():
    assert 0 < doubts(PICKS["argmax"], VALUES["close"]).sum() < 60
