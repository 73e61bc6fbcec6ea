"""The verdict on stated values and bounds, on each side of each limit in docs/error-model.md.

Most values are near 1500, where an ulp of fp16 is 1.
"""

from dataclasses import replace
from math import inf, nan

import pytest
import torch
from stated import expectation, flat, signs, verdict

from harness.numerics import pieces
from harness.oracle.roundoff import LOW_WITHOUT_UNDERFLOW, OPERANDS
from harness.spec.parts import Tolerance
from harness.verdict.distance import difference
from harness.verdict.judge import against_fp32
from harness.verdict.ratios import is_loose
from harness.verdict.scores import Scorer
from harness.verdict.statistics import evidence_of

LOW = {"promise": "low"}


def assert_ratio(found, ratio):
    assert (found.ratio, bool(found.misses)) == (pytest.approx(ratio), ratio > 1)


@pytest.mark.parametrize(
    ("got", "want", "bound", "keys", "ratio"),
    [
        (1503, 1500, 2.5, {}, 1),
        (1503, 1500, 2, {}, 1.25),
        ([1503, 1500], [1500, 1500.5], [5, 0], {}, 0.5),
        ([1503, nan], [1500, 1500], 2, {}, inf),
        ([1503, inf], [1500, inf], 2, {}, 1.25),
        ([1503, 1500], [1500, 1500], [inf, 0], {}, 0),
        (nan, 1500, inf, {}, 0),
        (nan, nan, inf, {}, 0),
        (1, nan, inf, {}, inf),
        (1, nan, inf, {"spreads_nan": False}, 0),
        (1, nan, 0, {"spreads_nan": False}, 0),
        (inf, 65500, 20, {}, 1),
        (inf, 65500, 10, {}, inf),
        (inf, 32768, 1, {}, inf),
        (inf, 32768, 1, LOW, 0),
        (-inf, -32768, 1, LOW, 0),
        (inf, 32752, 1, LOW, inf),
        (-inf, 32768, 1, LOW, inf),
        (1501, 1500.1, 0, {"stochastic": True}, 0),
        (1501, 1500, 0, {"stochastic": True}, inf),
        (1, 1 + 0.9 * 2**-23, 0, {"stochastic": True, "dtype": torch.float32}, inf),
        (5, 3, 2, {"dtype": torch.int64}, 1),
        (-1, 3, 2, {"dtype": torch.int64}, 2),
        (6, 0, 0, {"dtype": torch.int64, "other": 6}, 0),
        (44, 300, 0, {"dtype": torch.uint8, "wraps_integers": True, "other": 45}, inf),
        (2**60 + 1, 2**60, 0.5, {"dtype": torch.int64}, 2),
        (9, 0, 3, {"dtype": torch.int64, "other": 6}, 0.5),
        (44, 300, 0, {"dtype": torch.uint8}, inf),
        (44, 300, 0, {"dtype": torch.uint8, "wraps_integers": True}, 0),
    ],
)
def test_the_ratio_against_a_bound(got, want, bound, keys, ratio):
    assert_ratio(verdict(got, want, bound, **keys), ratio)


@pytest.mark.parametrize(
    ("dtype", "got", "want", "passes"),
    [
        (torch.float8_e4m3fn, 448, 1000, True),
        (torch.float8_e4m3fn, -448, -1000, True),
        (torch.float8_e4m3fn, 416, 1000, False),
        (torch.float8_e4m3fn, nan, 1000, True),
        (torch.float8_e4m3fn, nan, 225, True),
        (torch.float8_e4m3fn, nan, -225, True),
        (torch.float8_e4m3fn, nan, 224, False),
        (torch.float8_e5m2, nan, 1e6, False),
        (torch.float16, 65504, 1e6, False),
        (torch.float8_e8m0fnu, 4, -4, True),
    ],
)
def test_how_a_small_format_may_overflow(dtype, got, want, passes):
    assert bool(verdict(got, want, dtype=dtype, **LOW).misses) is not passes


@pytest.mark.parametrize(
    ("got", "want", "bound", "without_underflow", "keys", "ratio"),
    [
        (nan, 1500, inf, 1, {}, inf),
        (nan, 1500, inf, 1, {"special": True}, 0),
        (1500, 1500, inf, 1, {"other": nan}, inf),
        ([nan, 1600], [1500, 1500], inf, [inf, 1], {}, 0),
        ([nan, nan], [1500, inf], inf, [inf, 1], {}, 0),
        ([1500] * 127 + [nan], [1500] * 128, inf, 1, {}, inf),
    ],
)
def test_underflow_does_not_excuse_a_nan(got, want, bound, without_underflow, keys, ratio, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 64)
    bounds = {"low": bound, LOW_WITHOUT_UNDERFLOW: without_underflow}
    assert_ratio(verdict(got, want, bounds=bounds, **LOW, **keys), ratio)


@pytest.mark.parametrize(
    ("got", "other", "want", "bound", "keys", "ratio"),
    [
        (1502, 1498, 1500, 2, {}, 0.75),
        (1501, 1500, 1500, 2, {}, 0),
        (1022, 1024, 1023, 2, {}, 1.5 / 4),
        (1510, 1510, 1500, 2, {}, 0),
        (1511, 1505, 1500, 3, {}, 5 / 6),
        (1510, 1505, 1500, 2, {}, 4.75),
        (1498, 1504, 1500, 2, {}, 1.75),
        (1503, 1497, 1500, 2.5, {}, 1),
        (1503, 1497, 1500, 2.25, {"stochastic": True}, 1),
        (nan, nan, 1500, 2, {}, 0),
        (nan, 1500, 1500, 2, {}, inf),
        (1500, nan, 1500, 2, {}, inf),
        (1, 5, nan, 2, {"spreads_nan": False}, 0),
        (1, 5, nan, 2, {}, inf),
        (inf, 40000, 40000, 0, LOW, 0),
    ],
)
def test_two_devices_may_be_as_far_apart_as_two_values_that_pass(got, other, want, bound, keys, ratio):
    assert_ratio(verdict(got, want, bound, other=other, **keys), ratio)


@pytest.mark.parametrize(
    ("tolerance", "got", "want", "keys", "ratio", "verified"),
    [
        ({"rtol": 0.001}, 1503, 1500, {}, 2, 1),
        ({"rtol": 0.001}, -1503, -1500, {}, 2, 1),
        ({"atol": 3}, 1503, 1500, {}, 1, 1),
        ({"atol": 3}, 1503, 1500, {"other": 1500}, 0.5, 1),
        ({"atol": 3}, 3, 3, {}, 0, 0),
        ({"ulp": 0.25}, 1500, 1500.5, {}, 2, 1),
        ({"ulp": 0.25}, [1500, inf], [1500.5, inf], {}, 2, 2),
        ({"rtol": 0.1}, 0, 0, {}, 0, 1),
        ({"rtol": 0.1}, inf, 1500, {}, inf, 1),
        ({"rtol": 0.1}, nan, 1500, {}, inf, 1),
        ({"rtol": 0.1}, inf, 1e6, {}, 0, 1),
        ({"rtol": 0.1}, [inf, 1], [1e6, 1], {}, 0, 2),
        ({"atol": 3}, [nan, 5, 1], [nan, 5, 1], {}, 0, 2),
        ({"atol": 3}, 1, nan, {}, inf, 1),
        ({"rtol": 0.1}, 1, nan, {"spreads_nan": False}, 0, 0),
        ({"atol": 3}, 4, 3, {"dtype": torch.int64}, inf, 1),
        ({"atol": 3}, 2**60 + 1, 2**60, {"dtype": torch.int64}, inf, 1),
        ({"exact": True}, 1500, 1500.4, {}, 0, 1),
        ({"exact": True}, 1501, 1500, {}, inf, 1),
        ({"exact": True}, -nan, nan, {}, 0, 1),
        ({"exact": True}, -0.0, 0.0, {}, inf, 1),
        ({"exact": True}, -0.0, 0.0, {"gradient": True}, 0, 1),
        ({"exact": True}, -0.0, 0.0, {"findings": {"only_moves": False}}, 0, 1),
        ({"exact": True}, 0.0, -0.0, {"dtype": torch.float8_e4m3fnuz}, 0, 1),
    ],
)
def test_the_ratio_against_an_explicit_tolerance(tolerance, got, want, keys, ratio, verified):
    found = verdict(got, want, tolerance=Tolerance(**tolerance), **keys)
    assert_ratio(found, ratio)
    assert (found.verified, found.level) == (verified, "explicit")


@pytest.mark.parametrize(
    ("got", "promise", "keys", "grade", "passes"),
    [
        (1500, "fp32", {}, "exact", True),
        (1501, "fp32", {}, "fp32", True),
        (1502, "fp32", {"tf32": True}, "tf32", False),
        (1502, "tf32", {"tf32": True}, "tf32", True),
        (1502, "tf32", {}, "low", False),
        (1502, "low", {"tf32": True, "dtype": torch.float32}, "tf32", True),
        (1504, "low", {}, "low", True),
        (1504, "low", {"dtype": torch.float32}, "outside", False),
        (1500, OPERANDS, {}, "exact", True),
        (1503, OPERANDS, {}, "low", True),
        (1504, OPERANDS, {}, "outside", False),
    ],
)
def test_the_grade_is_the_tightest_bound_that_is_met(got, promise, keys, grade, passes):
    found = verdict(got, 1500, bounds={"fp32": 1, "tf32": 2, OPERANDS: 3, "low": 4}, promise=promise, **keys)
    assert (found.grade, not found.misses, found.is_clear_pass) == (grade, passes, passes)
    assert found.level in ("fp32", "tf32", "low")


@pytest.mark.parametrize("keys", [{}, LOW, {"tolerance": Tolerance(atol=1)}])
def test_the_worst_element_may_lie_in_any_block(keys, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 64)
    (miss,) = verdict([1503] + [1500] * 126 + [1509], [1500] * 128, 1, **keys).misses
    assert (miss.index, miss.symptoms.elements) == ([127], 2)


def test_each_part_of_a_complex_number_is_an_element():
    (miss,) = verdict([1 + 2j, 3 + 5j], [1, 2, 3, 4], 0.5, dtype=torch.complex64).misses
    assert (miss.index, miss.got, miss.want) == ([1, 1], 5, 4)


@pytest.mark.parametrize(
    ("got", "want", "kinds"),
    [
        ([nan, 1503], [1500, 1500], ["nonfinite"]),
        ([nan, 1504], [1500, 1500], ["nonfinite", "accuracy"]),
        (65504, 1e6, ["nonfinite"]),
    ],
)
def test_a_miss_is_nonfinite_if_the_value_or_the_rounded_reference_is(got, want, kinds):
    assert [miss.kind for miss in verdict(got, want, 2.5).misses] == kinds


@pytest.mark.parametrize(
    ("first", "second", "apart"),
    [
        ([nan, inf, 0.0], [nan, inf, -0.0], 0),
        ([1, 1], [1, 1.5], 0.5),
        ([nan, 1, 1], [nan, 1, 1.5], 0.5),
        ([nan, 1], [1, 1], inf),
        ([2] + [1] * 127, [1] * 128, 1),
    ],
)
def test_two_runs_differ_in_anything_but_a_nans_bits_or_a_zeros_sign(first, second, apart, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 64)
    assert difference(flat(first), flat(second)) == apart


@pytest.mark.parametrize(
    ("got", "want", "keys", "grade"),
    [
        ([1501] + [1500] * 127, [1500] * 128, {}, "fp32"),
        (1501, 1500.1, {"stochastic": True}, "fp32"),
        (1500, 1500, {"other": 1501}, "fp32"),
        ([1500, inf], [1500, inf], {}, "exact"),
        (1, 1 + 2**-11, {}, "exact"),
        (1 + 2**-10, 1 + 2**-11, {}, "fp32"),
        ([1, 1 + 2**-10], [1, 1 + 2**-11], {}, "fp32"),
        ([1501, 1500], [1500.1, 1500], {"stochastic": True}, "fp32"),
    ],
)
def test_only_the_correctly_rounded_is_exact(got, want, keys, grade, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 64)
    assert verdict(got, want, 2, **keys).grade == grade


@pytest.mark.parametrize(
    ("want", "bound", "keys", "verified"),
    [
        ([10, 10], [1, 1], {}, 2),
        ([10, 10], [1, 1.01], {}, 1),
        ([0, 0, 0, -20], [1.01, 1.01, 1.01, 2], {}, 1),
        ([0, 0, 0, -20], [1.01, 1.01, 1.01, 2], {"stochastic": True}, 1),
        ([0, 0, 0, 20], [1, 1.01, 0, 2], {}, 3),
        ([10, nan], [0, inf], {}, 2),
        ([10, nan], [0, inf], {"spreads_nan": False}, 1),
        ([10, nan], [0, 0], {"spreads_nan": False}, 1),
        ([100, 100, 100], [0, 0, 1], {"dtype": torch.int64}, 2),
    ],
)
def test_an_element_is_verified_if_its_bound_is_within_a_tenth(want, bound, keys, verified):
    assert verdict(want, want, bound, **keys).verified == verified


@pytest.mark.parametrize(("wide", "eps", "loose"), [(10, 1.6, True), (10, 1.5, False), (9, 1.6, False)])
def test_a_bound_is_loose_if_over_nine_in_ten_values_have_room_for_a_fault(wide, eps, loose):
    reference = flat([1, -1] * 5 + [0] * 10)
    bound = flat([eps * 2**-10] * wide + [0] * (20 - wide))
    assert is_loose(bound, reference, torch.float16) is loose


def noisy(error=2, low=10, fp32=0.0, sigma=2.0, **keys):
    """Twenty values that are all that far off, in turn too large and too small."""
    return verdict(1500 + error * signs(20), [1500] * 20, bounds={"fp32": fp32, "low": low}, sigma=sigma, **LOW | keys)


@pytest.mark.parametrize(
    ("keys", "asked"),
    [
        ({}, True),
        ({"low": 2}, False),
        ({"rounds_coarsely": False}, False),
        ({"fp32": 10}, False),
        ({"fp32": 10, "findings": {"marked_eps": 0.125}}, True),
        ({"fp32": 2, "findings": {"marked_eps": 0.125}}, False),
        ({"fp32": [inf] * 11 + [2] * 9}, True),
        ({"fp32": [inf] * 10 + [2] * 10}, False),
        ({"fp32": inf, "dtype": torch.int64}, False),
        ({"error": 20}, False),
        ({"error": flat([1] * 11 + [0] * 9)}, True),
        ({"error": flat([1] * 10 + [0] * 10)}, False),
        ({"error": flat([1] * 10 + [0] * 10), "is_deep": True}, True),
        ({"error": flat([1] * 10 + [0] * 10), "low": [200] * 11 + [10] * 9}, True),
        ({"error": flat([1] * 10 + [0] * 10), "low": [200] * 10 + [10] * 10}, False),
        ({"tested": torch.bfloat16, "low": 100, "is_deep": True}, False),
        ({"tested": torch.float16, "dtype": torch.float32}, True),
    ],
)
def test_the_ensemble_is_asked_only_where_the_bound_could_hide_a_fault(keys, asked):
    assert (noisy(**keys).evidence is not None) is asked


def test_only_the_whole_ensemble_can_fail_an_output():
    whole, rough = noisy(sigma=0.25), noisy(sigma=0.25, is_rough=True)
    assert (whole.grade, [miss.pooled for miss in whole.misses], whole.is_clear_pass) == ("outside", ["rms"], False)
    assert (rough.grade, rough.misses, rough.is_clear_pass) == ("low", [], False)
    assert noisy(is_rough=True).is_clear_pass


@pytest.mark.parametrize(("other", "scale"), [({}, 1), ({"other": [1500] * 20}, 2**0.5)])
def test_errors_are_scored_in_standard_deviations(other, scale):
    evidence = noisy(flat([6] + [0] * 19), is_deep=True, **other).evidence
    rms, gain, gain_error, noise = 3 / 20**0.5 / scale, 6 / 20 / 1500 / scale, 2 / 1500 / 20**0.5, 2 / 1500
    assert evidence.subject == pytest.approx((rms, 0, gain, gain_error, noise))
    assert (evidence.scale, evidence.eps, evidence.least_noise) == (scale, 2**-10, 0)
    assert not evidence.is_coarse
    assert not evidence.is_shaky
    assert [one.rms for one in evidence.correct] == pytest.approx([1, 1, 1])


def test_two_devices_are_scored_by_how_far_they_are_apart():
    assert noisy(other=1500 + 2 * signs(20), fp32=inf).evidence.subject.rms == 0


@pytest.mark.parametrize("odd", [nan, inf, -inf])
def test_the_statistics_leave_what_is_not_finite_to_the_bound(odd):
    assert noisy(flat([odd] + [0] * 19), fp32=inf).evidence.subject.rms == 0


def test_a_lone_emulated_kernel_is_scored_by_its_own_spread():
    assert [one.rms for one in noisy(kernels=1, is_rough=True).evidence.correct] == pytest.approx([1])


def test_an_emulated_kernel_is_scored_by_the_others_alone():
    expected = expectation([1500] * 20, sigma=1.0)
    expected.spreads["out"].errors[0].mul_(3)
    assert evidence_of(flat([1500] * 20, torch.float16), None, "out", expected).correct[0].rms == pytest.approx(3)


@pytest.mark.parametrize(("width", "worst"), [(16, 4), (15, (16 / 20) ** 0.5)])
def test_the_worst_slice_has_at_least_sixteen_elements(width, worst):
    errors = torch.zeros(1, 20, width, dtype=torch.float64)
    errors[0, 3] = 4
    scorer = Scorer(torch.zeros_like(errors[0]))
    scorer.add((), errors, torch.ones_like(errors[0]))
    # A reference of zeros shows no gain.
    assert scorer.scores() == [pytest.approx(((16 / 20) ** 0.5, worst, 0, inf, 0))]


def test_one_element_counts_for_at_most_eight_deviations():
    assert noisy(flat([6] + [0] * 19), sigma=0.1, is_deep=True).evidence.subject.rms == pytest.approx(8 / 20**0.5)


def test_a_small_marked_format_or_a_shared_step_widens_the_gain():
    coarse = noisy(findings={"marked_eps": 0.125}).evidence
    assert (coarse.eps, coarse.is_coarse) == (0.125 / 32, True)
    for steps, share in ((9, 0.5), (0.25, 1.5)):
        rough = noisy(is_rough=True, findings={"fewest_with_backward": steps}).evidence
        assert (rough.least_noise, rough.is_shaky) == (share * 2**-10, False)
    assert noisy(findings={"fewest_with_backward": 9}).evidence.least_noise == 0


@pytest.mark.parametrize(
    ("got", "bound", "keys", "shares"),
    [
        ([1502, -1501], 2, {}, (2, 0.5, 0.5)),
        ([1502, -1499], 2, {}, (2, 0.5, 0.25)),
        ([1501, -1500], 2, {}, (2, 0.125, 0.125)),
        ([1502, -1500], [2, 0], {}, (1, 0.75, 0.75)),
        ([1502, -1600], [2, 200], {}, (1, 0.75, 0.75)),
        ([1502, nan], [2, inf], {}, (1, 0.75, 0.75)),
        ([1502, -1501], 2, {"input_elements": 8192}, (2, 0.5, 0.5)),
        ([1502, -1501], 2, {"input_elements": 8193}, (2, 0.5, None)),
        ([1500, -1500], 0, {}, None),
        ([1502, -1501], 1, {}, None),
        ([1502, -1501], 2, {"other": [1500, -1500]}, None),
        ([1502, -1501], 2, {"dtype": torch.int64}, None),
        ([1502, -1501], 2, {"findings": {"marked_eps": 0.125}}, None),
        ([1502, -1501], 2, {"tolerance": Tolerance(ulp=2)}, None),
        ([1502, -1501], 2, {"promise": OPERANDS, "bounds": {"fp32": 0}}, None),
    ],
)
def test_mean_shares_are_of_the_verified_elements_that_may_err(got, bound, keys, shares):
    assert verdict(got, [1500, -1500], bound, **keys).shares == shares


def bias(want, error=-0.75, doubt=0.0, **keys):
    """By default each value is a quarter below one that fp16 holds, and is cut towards zero."""
    want = flat(want)
    return verdict(want + error, want, bounds={"fp32": doubt, "low": 100}, **LOW | {"bias": True} | keys).bias


EIGHT = [1500.75 + step for step in range(8)]
SHARED = {"findings": {"fewest_roundings": 2, "fewest_with_backward": 1}}


def test_a_samples_bias_is_in_ulps():
    found = bias(EIGHT)
    assert (found.outward, found.to_nearest, found.unsigned, found.outward_if_exact) == (-0.75, -0.75, 0.75, 0.25)
    assert (bias(EIGHT, 5.25).outward, bias(EIGHT, -5.75).outward) == (2, -2)
    assert (found.truncated, bias(EIGHT, 0.25).truncated, bias(EIGHT, -1.75).truncated) == (1, 0, 0)
    assert bias(flat(EIGHT) * -4, 3.0, doubt=0.2) == found
    assert bias([value - 0.5 for value in EIGHT], 0.75).truncated == 0


def test_bits_that_an_earlier_sample_had_show_no_bias_again():
    found = verdict(flat(EIGHT) - 0.75, EIGHT, bounds={"low": 100}, bias=True, **LOW)
    assert found.bias is not None
    assert replace(found, is_repeat=True).bias is None


@pytest.mark.parametrize(
    ("want", "keys", "roundings"),
    [
        (EIGHT * 2, {}, 8),
        (EIGHT[:4], {}, 4),
        (EIGHT[:3], {}, None),
        (EIGHT[:3] * 2, {}, None),
        (EIGHT, {"doubt": [0.06] * 5 + [1 / 16] * 3}, 5),
        (EIGHT, {"bias": False}, None),
        (EIGHT, {"bias": False, "sigma": 1.0, "is_deep": True}, None),
        (EIGHT, {"other": EIGHT}, None),
        (flat(EIGHT) + 2**-15, {"dtype": torch.float32}, None),
        (EIGHT, {"dtype": torch.int16}, None),
        (EIGHT, {"findings": {"has_fixed_weights": True}}, None),
        (EIGHT, SHARED, 2),
        (EIGHT, SHARED | {"gradient": True}, 1),
        (EIGHT, SHARED | {"stochastic": True}, 2),
        (EIGHT, SHARED | {"stochastic": True, "promise": "fp32"}, 8),
        (EIGHT, SHARED | {"promise": "fp32"}, 2),
        (EIGHT, {"sigma": [4.1] * 4 + [3.9] * 4}, 8),
        (EIGHT, {"sigma": [4.1] * 5 + [3.9] * 3}, None),
        (EIGHT * 2, {"doubt": [0.06] * 4 + [1 / 16] * 12, "is_deep": True}, 4 * (3 / 5) ** 2),
        (EIGHT * 3, {"doubt": [0.06] * 5 + [1 / 16] * 19, "is_deep": True}, None),
        (EIGHT + [1500] * 25, {"doubt": [0.06] * 8 + [1 / 16] * 25, "is_deep": True}, None),
        (EIGHT + [1500] * 25, {"doubt": [0.06] * 8 + [1 / 16] * 25}, 8),
    ],
)
def test_how_many_independent_roundings_stand_behind_a_bias(want, keys, roundings):
    found = bias(want, **keys)
    assert (found and found.roundings) == (roundings and pytest.approx(roundings))


@pytest.mark.parametrize(
    ("count", "small", "last", "doubt", "roundings"),
    [
        (256, 65, 0.75, 0, 256),
        (255, 65, 0.75, 0, 2),
        (256, 64, 0.75, 0, 2),
        (256, 192, 0.75, 0, 256),
        (256, 193, 0.75, 0, 2),
        (256, 65, 1.01, 0, 256),
        (256, 65, 1.02, 0, 2),
        (256, 65, 1.06, 0.4, 256),
        (256, 65, 1.07, 0.4, 2),
        (256, 65, 0.75, 0.5, 2),
    ],
)
def test_plain_truncation_of_unlike_sizes_shares_no_rounding(count, small, last, doubt, roundings):
    """The first values are a quarter of the others' size. The last is `last` ulps too small, and has that `doubt`."""
    ulps = flat([0.25] * small + [1] * (count - small))
    errors = -ulps * flat([0.75] * (count - 1) + [last])
    want = (1500 + torch.arange(count)) * ulps - errors
    assert bias(want, errors, [0] * (count - 1) + [doubt], **SHARED).roundings == roundings


@pytest.mark.parametrize(
    ("got", "bound", "keys", "allowed"),
    [(1510, 2, {}, 2.5), (1510, 0, {}, 0), (1510, 2, {"other": 1500}, 5)],
)
def test_a_miss_allows_the_bound_and_half_an_ulp_on_each_device(got, bound, keys, allowed):
    (miss,) = verdict(got, 1500, bound, **keys).misses
    assert (miss.got, miss.want, miss.allowed) == (got, 1500, allowed)


def test_a_miss_shows_the_element_that_is_furthest_over_its_tolerance():
    (miss,) = verdict([1510, 1100], [1500, 1120], 2).misses
    assert miss.index == [1]


def test_an_error_in_fp64_is_not_lost_in_float32():
    assert_ratio(verdict(1 + 2**-40, 1, 2**-45, dtype=torch.float64), 32 - 2**-8)


def test_a_control_is_not_held_to_the_bound_of_low():
    expected = expectation(1500, 0.0, bounds={"fp32": 1, "tf32": 2, OPERANDS: 3, "low": 4}, tested=torch.float16)
    assert against_fp32(flat(1504, torch.float16), "out", expected) == (3.5, 4.0)
