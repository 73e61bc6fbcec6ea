"""The smallest error that would have failed, for stated bounds. An ulp of fp16 is 1 at the value that they use."""

from math import inf

import pytest
import torch
from stated import expectation, flat

from harness.oracle.roundoff import OPERANDS
from harness.spec.parts import Tolerance
from harness.verdict.judge import judge
from harness.verdict.resolution import resolution

VALUE = 1500


def measured(expected, widest="fp32", *, error=0, tolerance=None, start=None, **manner):
    got = (expected.values["out"] + error).half()
    found = judge(got, "out", expected, tolerance or Tolerance(), widest, **manner)
    assert not found.misses
    return resolution(found, got, "out", expected, widest, start=start, **manner)


@pytest.mark.parametrize(
    ("want", "bound", "keys", "share"),
    [
        (VALUE, 2, {}, 3 / VALUE),
        ([-VALUE, VALUE], [2, 5], {}, 3 / VALUE),
        ([0, VALUE], [0, 2], {}, 3 / VALUE),
        ([32752, -32768], [1000, 0], {}, 1016 / 32752),
        (VALUE, 2, {"stochastic": True}, 4 / VALUE),
        (VALUE, 2, {"other": flat(VALUE, torch.float16)}, 6 / VALUE),
        (VALUE, 2, {"start": flat(VALUE + 10)}, 3 / 10),
        (VALUE, VALUE - 2, {}, 1 - 1 / VALUE),
        (VALUE, VALUE - 1, {}, None),
        (VALUE, 2, {"tolerance": Tolerance(atol=VALUE - 2)}, 1 - 1 / VALUE),
        (VALUE, 2, {"tolerance": Tolerance(atol=VALUE - 1)}, None),
        ([VALUE] * 4095, [5, 2] + [5] * 4093, {}, 3 / VALUE),
        ([VALUE] * 4096, [9, 2, 5] + [9] * 4093, {}, 6 / VALUE),
    ],
)
def test_an_error_fails_once_it_takes_one_element_past_its_bound_and_an_ulp(want, bound, keys, share):
    assert measured(expectation(want, bound), **keys) == pytest.approx(share)


def test_an_empty_output_has_no_resolution():
    assert measured(expectation([])) is None


@pytest.mark.parametrize("error", [0, 2])
def test_a_wrong_output_would_be_held_to_the_widest_bound(error):
    assert measured(expectation(VALUE, bounds={"low": 5}), "low", error=error) == 6 / VALUE


def wide(count=20, fp32=0.0, low=149, **keys):
    """Its emulated kernels are so nearly right that the statistics resolve an eps."""
    return expectation([VALUE] * count, low, bounds={"fp32": fp32}, **{"sigma": 1e-9} | keys)


@pytest.mark.parametrize(
    ("expected", "widest", "keys", "share"),
    [
        (wide(), "low", {}, 2**-10),
        (wide(), OPERANDS, {}, 2**-10),
        (wide(), "tf32", {}, 150 / VALUE),
        (wide(low=29), "low", {}, 30 / VALUE),
        (wide(low=29, is_deep=True, is_rough=True), "low", {"error": 1}, 2**-10),
        (wide(sigma=1000.0), "low", {}, 150 / VALUE),
        (wide(), "low", {"start": flat([0] * 20)}, 150 / VALUE),
        (wide(is_deep=True, is_rough=True), "low", {"error": 1, "start": flat([0] * 20)}, 150 / VALUE),
        # The statistics are asked only beyond the fp32 bound, unless that says nothing.
        (wide(fp32=59), "low", {}, 30 / VALUE),
        (wide(fp32=[inf] * 11 + [59] * 9), "low", {}, 2**-10),
        (wide(fp32=59, findings={"marked_eps": 0.125}), "low", {}, 0.125 / 32),
    ],
)
def test_the_ensemble_may_resolve_more_than_a_wide_bound(expected, widest, keys, share):
    assert measured(expected, widest, **keys) == pytest.approx(share)


@pytest.mark.parametrize(("count", "flags", "bound"), [(15, {}, 8), (16, {}, 5), (15, {"affords_ensemble": False}, 5)])
def test_a_few_elements_are_measured_by_the_whole_ensemble(count, flags, bound):
    rough = expectation([VALUE] * count, bounds={"low": 5}, is_rough=True, **flags)
    rough.thorough_for = lambda level: expectation([VALUE] * count, bounds={"low": 8})
    assert measured(rough, "low", error=2) == measured(rough, "low") == (bound + 1) / VALUE


@pytest.mark.parametrize(("has_tape", "bound"), [(True, 8), (False, 5)])
def test_a_router_is_measured_by_the_whole_ensemble_if_that_can_wait(has_tape, bound):
    rough = expectation([VALUE] * 16, bounds={"low": 5}, is_rough=True, may_select_others=True)
    rough.thorough_for = lambda level: expectation([VALUE] * 16, bounds={"low": 8})
    rough.replays_at = lambda level: has_tape
    assert measured(rough, "low") == (bound + 1) / VALUE
