"""The limits on stated statistics and mean errors, as docs/fused-kernels.md and docs/error-model.md give them."""

from dataclasses import replace
from math import inf, nan, sqrt

import pytest

from harness.verdict.means import Bias, biases
from harness.verdict.scores import Scores
from harness.verdict.statistics import Evidence, Statistic, failing_statistic

# A false alarm in 10,000 checks of 200 tests each, on either side.
SIGMAS = 5.026313


def scores(rms=1.0, slice=1.0, gain=0.0, gain_error=0.0, noise=0.0):
    return Scores(rms, slice, gain, gain_error, noise)


def evidence(correct=({},), eps=1.0, scale=1.0, least_noise=0.0, is_shaky=False, is_coarse=False, **subject):
    """Of 16 elements. Its eps is usually 1, so that gains are in eps."""
    members = [scores(**member) for member in correct]
    return Evidence(scores(**subject), members, 16, eps, scale, least_noise, is_shaky, is_coarse)


@pytest.mark.parametrize(
    ("name", "keys", "limit"),
    [
        ("rms", {"correct": [{"rms": 0.5}]}, 3),
        ("rms", {"correct": [{"rms": 0.5}, {"rms": 3}]}, 7),
        ("slice", {}, 3.75),
        ("slice", {"correct": [{"slice": 2}]}, 5),
        ("gain", {}, 1),
        ("gain", {"noise": 8}, 2),
        ("gain", {"noise": 100}, 3),
        ("gain", {"noise": 100, "eps": 0.5}, 1.5),
        ("gain", {"gain_error": 1}, 1 + SIGMAS),
        ("gain", {"correct": [{"gain": 1}, {"gain": -1}, {"gain": nan}]}, 1 + 0.8 * SIGMAS),
        ("gain", {"correct": [{"gain": nan}]}, 1),
        ("gain", {"least_noise": 2, "scale": 2}, 6),
    ],
)
def test_the_limit_for_one_sample(name, keys, limit):
    assert evidence(**keys).statistic(name).limit == pytest.approx(limit)


@pytest.mark.parametrize(("noise", "resolution"), [(0.16, 0.09), (0.2, 0.06), (0.4, 0.21)])
def test_sixteen_samples_count_where_only_they_make_a_pass_conclusive(noise, resolution):
    assert evidence(eps=0.01, least_noise=noise).resolution == pytest.approx(resolution)


def test_a_gain_that_only_sixteen_samples_resolve_fails_on_those():
    found = evidence(eps=0.01, gain=0.08, gain_error=0.2 / SIGMAS)
    failing = failing_statistic(found, lambda count: [found] * count)
    assert (failing.name, failing.limit) == ("gain", pytest.approx(0.06, rel=1e-3))


def test_fresh_samples_halve_the_noise_unless_they_round_alike():
    assert evidence(least_noise=4, scale=2).resolution == 6
    assert evidence(least_noise=4, scale=2, is_coarse=True).resolution == 10
    assert evidence(gain=3, scale=2).statistic("gain").value == 6


@pytest.mark.parametrize(
    ("keys", "is_fine"),
    [
        ({"rms": 1.5, "slice": 3, "gain": 0.75}, True),
        ({"rms": 1.6}, False),
        ({"slice": 3.1}, False),
        ({"gain": -0.8}, False),
        ({"gain": 0.4, "eps": 0.5}, False),
        ({"gain": 6.75, "gain_error": 3}, True),
        ({"gain": 6.8, "gain_error": 3}, False),
        ({"gain": 0.8, "gain_error": 3, "is_shaky": True}, False),
    ],
)
def test_what_one_emulated_kernel_may_pass(keys, is_fine):
    assert evidence(**keys).is_clearly_fine is is_fine


@pytest.mark.parametrize(
    ("own", "subject", "is_fine"),
    [((1, 1, 1), 3.4, True), ((1, 1, 9), 3.5, False), ((4, 5, 6), 5, True), ((4, 5, 6), 5.1, False)],
)
def test_the_slice_that_three_emulated_kernels_may_pass(own, subject, is_fine):
    assert evidence(correct=[{"slice": one} for one in own], slice=subject).is_clearly_fine is is_fine


@pytest.mark.parametrize(
    ("first", "fresh", "failing"),
    [
        ({"gain": 1, "rms": 3, "slice": 3.75}, [{"gain": 9, "rms": 9, "slice": 9}], None),
        ({"gain": -2.1}, [{}], "gain"),
        ({"gain": 2}, [{}], None),
        ({"gain": 1.1}, [], "gain"),
        ({"gain": 1.1}, [{"gain": 1.1}], "gain"),
        ({"gain": 0.11, "eps": 0.1}, [{"gain": 0.11, "eps": 0.1}], "gain"),
        ({"gain": 1.1}, [{"gain": 1}], None),
        ({"gain": 1.1}, [{"gain": -1.1}], None),
        ({"rms": 6.1}, [{}], "rms"),
        ({"rms": 6}, [{}], None),
        ({"rms": 3.1}, [], "rms"),
        ({"rms": 3.1}, [{"rms": 3.1}, {"rms": 3.1}, {}], "rms"),
        ({"rms": 3.1}, [{"rms": 9}, {"rms": 3}, {}], None),
        ({"rms": 6.1, "slice": 8}, [{}], "slice"),
        ({"rms": 6.1, "gain": 1.1}, [{"gain": 1.1}], "gain"),
        ({"rms": 6.1, "gain": 1.1}, [{}], "rms"),
        ({"rms": 6.1, "gain": 1, "least_noise": 0.001}, [{"gain": 1.1}], "rms"),
        ({"rms": 6.1, "gain": 3, "least_noise": 2}, [{"gain": 3}], "rms"),
        ({"rms": 6, "gain": 3, "least_noise": 2}, [{"gain": 3}], "gain"),
        # The mean of four samples has half the noise, but for what the emulated kernels show to recur.
        ({"gain": 1.1}, [{"gain": 3.6, "gain_error": 1}] * 4, "gain"),
        ({"gain": 1.1}, [{"gain": 3.5, "gain_error": 1}] * 4, None),
        ({"gain": 1.1}, [{"gain": 3.1, "correct": [{"gain": sign}]} for sign in (1, -1, 1, -1)], "gain"),
        ({"gain": 1.1}, [{"gain": 3.0, "correct": [{"gain": sign}]} for sign in (1, -1, 1, -1)], None),
        ({"gain": 1.1}, [{"gain": 5.0, "correct": [{"gain": 1}]}] * 4, None),
    ],
)
def test_twice_a_limit_fails_at_once_and_less_is_settled_on_fresh_samples(first, fresh, failing):
    found = failing_statistic(evidence(**first), lambda count: [evidence(**one) for one in fresh])
    assert (found and found.name) == failing


@pytest.mark.parametrize(
    ("first", "fresh", "asked", "failing"),
    [
        (0.012, 0.02, [], None),
        (0.02, 0.012, [4], None),
        (0.02, -0.02, [4], None),
        (0.02, 0.018, [4], "gain"),
        (0.02, 0.015, [4, 16], "gain"),
        (0.013, 0.015, [4, 16], "gain"),
    ],
)
def test_a_gain_that_four_samples_leave_in_doubt_is_settled_on_sixteen(first, fresh, asked, failing):
    """The limit is 1.75% for four samples, and 1.27% for sixteen."""
    counts, keys = [], {"eps": 0.0078, "gain_error": 0.00385}

    def samples(count):
        counts.append(count)
        return [evidence(gain=fresh, **keys)] * count

    found = failing_statistic(evidence(gain=first, **keys), samples)
    assert (found and found.name, counts) == (failing, asked)
    assert found is None or found.ratio > 1


def sample(outward, roundings=10**6, unsigned=0.0, if_exact=0.0):
    return Bias(outward, 0.0, unsigned, if_exact, roundings)


@pytest.mark.parametrize(
    ("samples", "gradient", "mean", "limit"),
    [
        ([sample(0.5)], False, 0.5, 0.25),
        ([sample(0.5, 9)], False, 0.5, 0.5),
        ([sample(0.5), sample(0.0, 9)], False, 0.4, 0.25),
        ([sample(0.5), sample(-0.5)], False, 0, 0.25),
        ([sample(0.4), sample(0.1), sample(-0.2)], False, 0.1, 3 * sqrt(0.06 / 2)),
        ([sample(0.5, 1)] * 4, False, 0.5, 0.75),
        ([sample(-0.5, if_exact=-0.1)], False, -0.5, 0.35),
        ([sample(-0.5, if_exact=0.1)], False, -0.5, 0.25),
        ([sample(-0.5)], True, -0.5, 0.35),
        ([sample(0.5)], True, 0.5, inf),
        ([sample(-0.5, unsigned=1.5)], True, -0.5, 0.75),
        ([sample(-0.5, 4, unsigned=1)] * 2, True, -0.5, 3 * sqrt(0.5**2 / 8 + 1 / 4)),
        ([sample(-0.5, 4, unsigned=0.5)] * 2, False, -0.5, 3 * sqrt(0.5**2 / 8)),
        ([sample(-0.5, 4, unsigned=1)] * 2, False, -0.5, 3 * sqrt(1 / 8)),
    ],
)
def test_the_limit_on_a_bias(samples, gradient, mean, limit):
    (found,) = biases(samples, gradient=gradient)
    assert (found.mean, found.limit) == pytest.approx((mean, limit))


def test_stochastic_rounding_has_limits_of_its_own_but_not_in_a_gradient():
    assert [found.limit for found in biases([sample(0.0)], stochastic=True)] == [0.03, 0.03]
    few = [found.limit for found in biases([sample(0.0, 100)], stochastic=True)]
    assert few == pytest.approx([4.5 * sqrt((0.5**2 + repeated) / 100) for repeated in (1 / 12, 1 / 48)])
    assert [found.limit for found in biases([sample(-0.1)], stochastic=True, gradient=True)] == [0.35]


@pytest.mark.parametrize(
    ("name", "value", "start"),
    [
        ("gain", 0.03, "out is 3.00% too large as a whole"),
        ("gain", -0.03, "out is 3.00% too small as a whole"),
        ("gain", -1.5, "out has the wrong sign as a whole: it is -0.5 times the reference"),
        ("rms", 6.5, "out has 6.5 times the error"),
        ("slice", 7.5, "one slice of out has over 7 times the error"),
    ],
)
def test_a_statistic_says_what_it_measured(name, value, start):
    assert Statistic(name, value, 0.01).describe("out").startswith(start)


@pytest.mark.parametrize(("size", "is_confirmed"), [(0.01, True), (1.0, False)])
def test_a_fresh_sample_counts_by_the_size_of_its_reference(size, is_confirmed):
    found = evidence(eps=0.001, gain=0.009, gain_error=0.001)
    noisy = replace(evidence(eps=0.001, gain=-0.1, gain_error=0.1), size=size)
    failing = failing_statistic(found, lambda count: [noisy] + [found] * (count - 1))
    assert (failing is not None) == is_confirmed
