"""What a check's message says first, and that its numbers agree."""

import re

import pytest
import torch
from support import ROOT, randn, result, run_one, truncated

import harness
from harness.results.opening import opening, weaknesses
from harness.results.records import OutputSummary
from harness.results.run import read_results

BF16 = torch.bfloat16


def sums(message):
    """For each failure of an element: the multiple that it states, and the one that its numbers give."""
    found = re.findall(r"off by (\S+) times its.*?got (\S+), (?:want|cpu gives) (\S+), allowed \+-(\S+)", message, re.S)
    return [(float(times), abs(float(got) - float(want)) / float(allowed)) for times, got, want, allowed in found]


def test_a_reader_can_redo_the_sum(folder):
    results = read_results(folder).results + read_results(ROOT / "tests/stored/results_1.json").results
    pairs = [pair for one in results for pair in sums(str(one))]
    assert len(pairs) > 8
    assert [stated for stated, _ in pairs] == pytest.approx([redone for _, redone in pairs], rel=0.012)
    (twice,) = (one for one in results if one.case == "twice")
    assert 1 < sums(str(twice))[0][0] < 3 < 100 < twice.failures[0].ratio


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("linear[fp32-cpu]", ["functional.linear ran in fp32 on cpu", "with itself", "its tolerance", "This pass is"]),
        ("sgd[bf16-cpu]", ["with sgd in float64", "may round to 16 bits on the way", "catches a systematic error of"]),
        ("wrong[bf16-cpu]", ["a correct kernel is off by at most", "It fails in fp32 too"]),
        ("twice[bf16-cpu]", ["It passes in fp32", "rounded or accumulated in bf16"]),
        ("strict[bf16-cpu]", ["the tolerance that you set allows"]),
        ("lenient[bf16-cpu]", ["of the tolerance that you set", "would pass too"]),
        ("accepted[bf16-cpu]", ["is off by", "lists this failure as known"]),
        ("moved[fp32-lazy-vs-cpu]", ["with the same code on the CPU", "two correct kernels differ"]),
        ("vague[bf16-cpu]", ["this is no pass"]),
        ("raises[bf16-cpu]", ["did not finish"]),
    ],
)
def test_each_kind_of_result_opens_with_its_own_sentences(folder, name, phrases):
    (found,) = (one for one in read_results(folder).results if one.id == name)
    assert [phrase for phrase in phrases if phrase not in " ".join(opening(found))] == []
    assert str(found).splitlines()[1:][: len(opening(found))] == [f"  {sentence}" for sentence in opening(found)]


@pytest.mark.parametrize(
    ("figures", "labels"),
    [
        ({"unverified": 0.85}, ["85% loose"]),
        ({"resolution": 0.08}, ["coarse"]),
        ({"unverified": 0.3}, []),
        ({"unverified": 0.85, "grade": "exact"}, []),
    ],
)
def test_a_weak_pass_says_why(figures, labels):
    passed = result(outputs=[OutputSummary(name="out", **{"grade": "low", **figures})])
    assert [weakness.label for weakness in weaknesses(passed)] == labels
    assert ("This pass is weak" in str(passed)) == bool(labels)


@pytest.mark.parametrize(("gain", "grade"), [(1.012, "low"), (1.1, "outside")])
def test_a_miss_is_measured_against_the_roundings_that_are_allowed(gain, grade):
    def check(gain, **keys):
        def op(a, b):
            return (a.exp().float() @ b.float() * (gain if a.dtype == BF16 else 1)).to(a.dtype)

        a, b = randn(40, 4, dtype=BF16), randn(4, 40, dtype=BF16, seed=1)
        return harness.check(op, a, b, reference=lambda a, b: a.exp() @ b, backward=False, **keys)

    assert check(1).status == "passed"
    by_default, in_fp32 = check(gain), check(gain, intermediates="fp32")
    assert (by_default.status, by_default.outputs[0].grade) == ("failed", grade)
    assert by_default.failures[0].ratio < 20 < 1000 < in_fp32.failures[0].ratio
    assert ("write intermediates: low" in str(by_default)) == (grade == "low")


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (lambda x: truncated(x.double() * 0.7089, x.dtype), "as a truncating cast does"),
        (lambda x: x * torch.tensor(0.7089, dtype=x.dtype), "as when a constant is rounded to 16 bits"),
    ],
)
def test_a_rounded_constant_is_not_called_a_truncation(op, cause):
    x = randn(2000, dtype=BF16)
    found = harness.check(op, x, reference=lambda x: x * 0.7089, intermediates="low", backward=False)
    assert (found.status, found.kind, cause in found.reason) == ("failed", "bias", True)
    assert ("truncat" in str(found)) == ("truncat" in cause)


def scaled(factor):
    return lambda x: (x.float() * factor).to(x.dtype)


def test_a_bias_that_fp32_shows_too_is_not_blamed_on_rounding():
    found = harness.check(scaled(0.7119), randn(2000, dtype=BF16), reference=lambda x: x * 0.7089, intermediates="low")
    assert (found.status, found.kind, found.failures[0].control) == ("failed", "bias", "fails")
    assert "Look for a wrong formula" in str(found)
    assert "round" not in str(found)


def test_a_failure_that_spares_normal_values_is_not_blamed_on_the_formula():
    def normalised(eps):
        return lambda x: (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)

    keys = {"inputs": {"x": [8, 64]}, "values": ["normal", "tiny"], "backward": False}
    found = run_one("bf16", op=normalised(1e-5), reference=normalised(1e-12), **keys)
    assert (found.status, found.failures[0].control) == ("failed", "fails")
    assert "Look for an epsilon or a step that loses digits on such values." in str(found)


@pytest.mark.parametrize(("factor", "is_told"), [(0.7089, False), (0.7092, True)])
def test_a_pass_says_if_the_same_code_would_fail_in_fp32(factor, is_told):
    found = harness.check(scaled(factor), randn(200, dtype=BF16), reference=lambda x: x * 0.7089, intermediates="low")
    assert found.status == "passed"
    assert ("The same code in fp32 would fail in out, grad.x." in str(found)) == is_told


def test_a_pass_says_if_its_backward_needed_16_bit_steps():
    def check(op, **keys):
        return harness.check(op, randn(200, dtype=BF16), reference=torch.sigmoid, **keys)

    needy, careful = check(torch.sigmoid), check(lambda x: x.float().sigmoid().to(x.dtype))
    assert (needy.status, careful.status) == ("passed", "passed")
    assert "grad.input passed only because" in str(needy)
    assert "intermediates: fp32" in str(needy) and "intermediates" not in str(careful)
    assert check(torch.sigmoid, intermediates="fp32").status == "failed"


@pytest.mark.parametrize(("rows", "is_constant"), [(slice(None), True), (slice(4), False), (slice(11), False)])
def test_a_factor_in_a_few_rows_is_not_called_constant(rows, is_constant):
    def op(x):
        out = x.float().exp()
        out[rows] *= 1.03
        return out.to(x.dtype)

    found = harness.check(op, randn(20, 30, dtype=BF16), reference=torch.exp, intermediates="low", backward=False)
    assert (found.status, "a constant factor" in str(found)) == ("failed", is_constant)
