"""The stored heat map of an output's errors."""

import math
import re

import pytest
import torch
from support import output, randn, run_one

import harness
from harness.checks.result import maps

BF16 = torch.bfloat16


def cells_of(found, letters):
    """The elements whose cells have one of these letters, as a mask."""
    counts = [math.ceil(length / step) for length, step in zip(found.shape, found.steps, strict=True)]
    mask = torch.tensor([bool(re.match(f"[{letters}]", cell)) for cell in found.cells]).view(counts)
    for dim, step in enumerate(found.steps):
        mask = mask.repeat_interleave(step, dim).narrow(dim, 0, found.shape[dim])
    return mask


def spoilt(shape, place, factor=1.1):
    def op(x):
        out = x.exp()
        if x.shape == shape:
            out[place] *= factor
        return out

    return op


@pytest.mark.parametrize(
    ("shape", "place"),
    [
        ((256, 384), (slice(64, 128), slice(128, 192))),
        ((30, 500), (17,)),
        ((2, 8, 70, 16), (slice(None), 5)),
        ((5, 4099), (slice(None), slice(4096, None))),
        ((130,), (slice(128, None),)),
        ((), ()),
    ],
    ids=["tile", "row", "head", "tail", "vector", "scalar"],
)
def test_the_cells_that_fail_are_just_those_of_the_fault(shape, place):
    x = randn(math.prod(shape), dtype=BF16).view(shape)
    result = harness.check(spoilt(shape, place), x, reference=torch.exp, backward=False)
    found, failure, wanted = output(result, "out").error_map, result.failures[0], torch.zeros(shape, dtype=torch.bool)
    wanted[place] = True
    assert torch.equal(cells_of(found, "A-Z!"), wanted)
    assert (found.index, found.got, found.reference) == (failure.index, failure.got, failure.want)
    assert found.beside == pytest.approx(1.1 * found.reference)
    assert ord(max(found.cells)) - ord("A") == math.floor(math.log2(abs(failure.got - failure.want) / failure.allowed))


def test_nan_is_infinitely_far_and_an_undefined_reference_is_not_judged():
    x = torch.tensor([-1.0, 2.0, 3.0, 4.0])
    result = harness.check(lambda x: x.sqrt() / (x != 3), x, reference=torch.sqrt, backward=False)
    assert re.fullmatch(r"-[.a-z]!\.", output(result, "out").error_map.cells)


def test_a_large_samples_parts_make_one_map_over_its_own_rows():
    x = randn(3000, 130, dtype=BF16)
    result = harness.check(spoilt(x.shape, ([0, 2999],)), x, reference=torch.exp, backward=False, max_memory="8MiB")
    found = output(result, "out").error_map
    assert "too large for the reference" in str(result)
    assert (found.shape, found.index) == ([3000, 130], result.failures[0].index)
    assert (cells_of(found, "A-Z").any(1).nonzero().flatten() // found.steps[0]).unique().tolist() == [0, 2999 // 64]


def test_it_shows_the_sample_of_a_new_failure_before_that_of_a_known_one():
    known = [{"reason": "long", "where": "N > 100"}]
    keys = {"inputs": {"x": ["N"]}, "reference": torch.exp, "backward": False, "layouts": "contiguous"}
    result = run_one(op=lambda x: x.exp() * len(x), known=known, **keys)
    assert output(result, "out").error_map.sample == result.failures[0].sample
    assert result.failures[0].sample["sizes"] == {"N": 7}


def test_a_pass_draws_its_map_only_when_asked(monkeypatch):
    calls, error_map = [], maps.error_map
    monkeypatch.setattr(maps, "error_map", lambda *args, **keys: calls.append(None) or error_map(*args, **keys))
    result = harness.check(torch.mm, randn(70, 33), randn(33, 90), backward=False)
    assert (result.status, calls) == ("passed", [])
    found = output(result, "out").error_map
    assert (len(calls), found.shape) == (1, [70, 90])
    assert re.fullmatch("[.a-z]{100,520}", found.cells)
