"""The verdict on stated elements and scales of a quantised output, on each side of each limit."""

from math import inf, nan

import pytest
import torch

from harness.spec.quantisation import Quantisation
from harness.verdict import quantised, quantised_output
from harness.verdict.quantised_output import QuantisedOutput


def block(elements, scale, reference, bound, name="int8", scale_dtype=torch.float32):
    """One block, and its bound."""
    elements, reference = (torch.as_tensor(values, dtype=torch.float64)[None] for values in (elements, reference))
    scales = torch.tensor([[scale]], dtype=torch.float64).to(scale_dtype)
    (piece,) = QuantisedOutput(elements, scales, reference, Quantisation(name, (reference.numel(),))).pieces()
    return piece, torch.full_like(reference, bound)


def of_elements(elements, scale, reference, bound=0.0, *, stochastic=False, bias=True):
    piece, bounds = block(elements, scale, reference, bound)
    return quantised.judge_elements("out", piece, bounds, "fp32", stochastic=stochastic, bias=bias)


@pytest.mark.parametrize(
    ("elements", "scale", "reference", "bound", "grade", "ratio", "verified"),
    [
        ([50], 2, [100.8], 0, "exact", 0, 1),
        ([51], 2, [100], 1, "fp32", 1, 1),
        ([51], 2, [100], 0.8, "outside", 1.25, 1),
        ([-51, -50], -2, [100, 100], 0.8, "outside", 1.25, 2),
        ([51, 50], 2, [100, 100], 1, "fp32", 1, 2),
        ([50], 2, [100], 11, "exact", 0, 0),
        ([127, -127, -128], 2, [300, -300, -300], 0, "exact", 0, 3),
        ([-128], 2, [-254], 0, "outside", inf, 1),
        ([5], 0, [0], 0, "exact", 0, 0),
        ([5], 2.0**-126, [0], 0, "exact", 0, 0),
        ([nan], 0, [0], 0, "outside", inf, 0),
        ([5], inf, [1], 0, "exact", 0, 0),
        ([nan, 5], 1, [nan, 1], 0, "exact", 0, 0),
    ],
)
def test_an_element_is_its_reference_over_the_scale_rounded(elements, scale, reference, bound, grade, ratio, verified):
    found = of_elements(elements, scale, reference, bound)
    assert (found.grade, found.ratio, found.verified, bool(found.misses)) == (grade, ratio, verified, ratio > 1)


@pytest.mark.parametrize(
    ("count", "rounded_up", "keys", "limit"),
    [
        (256, 256, {}, 3 / 16),
        (256, 0, {}, 3 / 16),
        (256, 128, {}, None),
        (255, 0, {}, None),
        (256, 0, {"bias": False}, None),
        (256, 0, {"stochastic": False}, None),
        (10_000, 4600, {}, None),
        (10_000, 4400, {}, 0.05),
    ],
)
def test_stochastic_rounding_must_not_lean(count, rounded_up, keys, limit):
    # All distinct, and just below the middle of 100 and 101.
    reference = 100.5 - torch.arange(1, count + 1, dtype=torch.float64) * 1e-9
    elements = 100 + (torch.arange(count) < rounded_up)
    found = of_elements(elements, 1, reference, **{"stochastic": True} | keys)
    mean = rounded_up / count - 0.5
    want = [] if limit is None else [("bias", limit, pytest.approx(abs(mean) / limit, rel=1e-3))]
    assert [(miss.kind, miss.allowed, miss.ratio) for miss in found.misses] == want


@pytest.mark.parametrize("rounding", [torch.round, lambda values: 201 - values.round()], ids=["nearer", "further"])
def test_rounding_that_always_picks_one_neighbour_is_not_stochastic(rounding):
    reference = 100.25 + torch.arange(256, dtype=torch.float64) * 1e-9 + torch.arange(256) % 2 / 2
    assert [miss.kind for miss in of_elements(rounding(reference), 1, reference, stochastic=True).misses] == ["bias"]


@pytest.mark.parametrize(
    ("name", "scale", "peak", "bound", "scale_dtype", "passes"),
    [
        # An integer's largest value must fill its range.
        ("int8", 3, 3 * 127, 0, torch.float32, True),
        ("int8", 3, 3 * 128, 0, torch.float32, True),
        ("int8", -3, 3 * 127, 0, torch.float32, True),
        ("int8", 3, -3 * 128.6, 0, torch.float32, False),
        ("int8", 3, 3 * 126.4, 0, torch.float32, False),
        ("int8", 3, 3 * 128.6, 0, torch.float32, False),
        ("int8", 3, 3 * 126.4, 2, torch.float32, True),
        ("int8", 3, 3 * 128.6, 2, torch.float32, True),
        # The scale's own rounding is allowed for.
        ("int8", 3, 3 * 126.4, 0, torch.bfloat16, True),
        ("int8", 3, 3 * 128.6, 0, torch.bfloat16, True),
        # A float may spare a binade.
        ("e4m3fn", 3, 3 * 225, 0, torch.float32, True),
        ("e4m3fn", 3, 3 * 223, 0, torch.float32, False),
        ("e4m3fn", 3, 3 * 449, 0, torch.float32, False),
        # A power of two may come from any of the usual recipes, unless it is one by chance.
        ("e4m3fn", 4, 4 * 129, 0, torch.float32, True),
        ("e4m3fn", 4, 4 * 127, 0, torch.float32, False),
        ("e4m3fn", 4, 4 * 512, 0, torch.float8_e8m0fnu, True),
        ("e4m3fn", 4, 4 * 513, 0, torch.float8_e8m0fnu, False),
        ("e4m3fn", 4, 4 * 136, 0, torch.float8_e4m3fn, False),
        ("e4m3fn", 4, 4 * 136, 0, torch.float16, True),
        ("int8", 2e-5, 1e-9, 0, torch.float32, True),
        ("int8", 3e-5, 1e-9, 0, torch.float32, False),
        ("int8", 0, 1e-37, 0, torch.float32, True),
        ("int8", 1e30, 0, 0, torch.float32, True),
        ("int8", inf, 0, 0, torch.float32, False),
        ("int8", nan, 1, 0, torch.float32, False),
        ("int8", nan, nan, 0, torch.float32, True),
        ("int8", 1, 1e39, 0, torch.float32, True),
    ],
)
def test_a_scale_suits_the_largest_value_of_its_block(name, scale, peak, bound, scale_dtype, passes):
    piece, bounds = block([1], scale, [peak], bound, name, scale_dtype)
    found = quantised.judge_scales("out", piece, bounds, "fp32", "fp32")
    assert (found.grade, not found.misses, found.ratio <= 1) == ("fp32" if passes else "outside", passes, passes)


@pytest.mark.parametrize(("scale", "ratio"), [(0.25, 4 * 127 / 128), (5, 5), (1, 0)])
def test_the_ratio_of_a_scale_is_how_many_times_it_is_off(scale, ratio):
    reference, scales = torch.full((1, 2), 3.0 * 127), torch.tensor([[3.0, 3.0 * scale]])
    (piece,) = QuantisedOutput(reference, scales, reference, Quantisation("int8", (1,))).pieces()
    found = quantised.judge_scales("out", piece, torch.zeros_like(piece.reference), "fp32", "fp32")
    assert found.ratio == pytest.approx(ratio, rel=1e-4)


@pytest.mark.parametrize(("others", "passes"), [(3 * 32, True), (0, False)])
def test_a_scale_may_clip_an_outlier_only_if_that_serves_its_block(others, passes):
    piece, bounds = block([1] * 64, 3, [3 * 129] + [others] * 63, 0.0)
    assert bool(quantised.judge_scales("out", piece, bounds, "fp32", "fp32").misses) is not passes


def test_the_pieces_of_an_output_hold_each_of_its_rows_once(monkeypatch):
    monkeypatch.setattr(quantised_output, "SPAN", 16)
    reference = torch.arange(40.0).reshape(2, 5, 4)
    scales = reference[..., :1] + 1
    pieces = list(QuantisedOutput(reference, scales, reference, Quantisation("int8", (4,))).pieces())
    assert [len(piece.reference) for piece in pieces] == [4, 4, 2]
    assert torch.cat([piece.values for piece in pieces]).tolist() == (reference * scales).reshape(10, 4).tolist()


def test_without_scales_all_but_nan_is_judged():
    reference = torch.tensor([[1, nan, 3, 4]])
    how = Quantisation("int8", (1,))
    (piece,) = QuantisedOutput(torch.tensor([[1, 9, 3, 9]]), None, reference, how).pieces()
    found = quantised.judge_elements("out", piece, torch.zeros(1, 4), "fp32", stochastic=False, bias=False)
    assert (found.verified, [miss.index for miss in found.misses]) == (3, [[0, 3]])


@pytest.mark.parametrize(("peak", "bound", "verified"), [(3, 1, 1), (3, 1.1, 0), (0, 0.1, 0), (nan, 0, 0)])
def test_a_scale_is_verified_if_its_blocks_largest_value_is_known_within_a_factor_of_two(peak, bound, verified):
    piece, bounds = block([1], 3 / 127, [peak], bound)
    assert quantised.judge_scales("out", piece, bounds, "fp32", "fp32").verified == verified


def test_an_output_takes_the_worst_of_its_pieces_and_all_their_elements():
    pieces = [of_elements([51], 2, [100], 1), of_elements([52], 2, [100], 1), of_elements([50], 2, [100], 11)]
    found = quantised.merged(pieces)
    assert (found.grade, found.ratio, found.misses) == ("outside", 3, pieces[1].misses)
    assert (found.elements, found.verified) == (3, 2)
    assert quantised.merged(pieces[::2]).elements == 2
