"""A verdict does not depend on the size of its blocks, on the precision of its bound, or on its device."""

import dataclasses
import math

import accelerator
import pytest
import torch
from support import DTYPES, randn, truncated

from harness.numerics import pieces
from harness.numerics.formats import Format
from harness.numerics.pieces import Extent
from harness.numerics.spacing import rounded, ulp
from harness.oracle.findings import Observer
from harness.results.records import ULP_EDGES
from harness.spec.parts import Tolerance
from harness.verdict.judge import judge


class Stated:
    """An expectation whose values and bounds are given."""

    tf32 = special = is_deep = may_be_nearly_exact = False
    spreads_nan, input_elements, excess_of_chunks = True, 100, 1.0

    def __init__(self, r, dtype, precision=torch.float32):
        self.dtype, self.outputs, self.values = dtype, {"out": r}, {"out": r.flatten()}
        self.bound_dtype = precision
        self.findings, self.spreads, self.rounds_coarsely = Observer().findings, {}, dtype.itemsize == 2
        # Unlike widths, so that a common factor has one worst element.
        widths = torch.linspace(2, 1, r.numel()).to(r.device)
        sizes = (r.flatten().abs().nan_to_num(0.0, 0.0) * widths).to(precision)
        self.bounds = {"fp32": sizes * 1e-6, "low": sizes * Format.of(dtype).eps}

    def bound(self, key, level):
        return self.bounds[level]

    def can_spare_fp32(self, key):
        return False

    def extent(self, key):
        return Extent.of(self.values[key])


def with_last(values, last):
    changed = values.clone()
    changed[-1, -1] = last
    return changed


# Each makes an output from the reference, and has that grade in 16 bits.
SUBJECTS = {
    "rounded": (lambda r, dtype: rounded(r, Format.of(dtype)).to(dtype), "exact"),
    "truncated": (truncated, "low"),
    "too large": (lambda r, dtype: (r * 1.1).to(dtype), "outside"),
    "wrong at its end": (lambda r, dtype: with_last(r.to(dtype), 100), "outside"),
    "NaN at its end": (lambda r, dtype: with_last(r.to(dtype), math.nan), "outside"),
    "infinite at its end": (lambda r, dtype: with_last(r.to(dtype), math.inf), "outside"),
}
REFERENCES = {
    "ordinary": lambda r: r,
    "with zeros": lambda r: r.relu(),
    "with special values": lambda r: torch.cat([r[:1] * math.inf, r[1:2] * math.nan, r[2:]]),
}
MANNERS = {
    "derived": {},
    "stochastic": {"stochastic": True},
    "explicit": {"tolerance": Tolerance(ulp=1)},
    "two devices": {"other": True},
}


def verdict_of(subject, r, dtype, precision=torch.float32, tolerance=None, other=False, device="cpu", **keys):
    got = SUBJECTS[subject][0](r, dtype)
    other = SUBJECTS["rounded"][0](r, dtype) if other else None
    expected = Stated(r.to(device), dtype, precision)
    return judge(got, "out", expected, tolerance or Tolerance(), "low", other=other, bias=True, **keys)


def numbers_in(value):
    if dataclasses.is_dataclass(value):
        value = dataclasses.astuple(value)
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers_in(item)]
    return [value]


def about(values):
    return [pytest.approx(one, rel=1e-3, abs=1e-7, nan_ok=True) if isinstance(one, float) else one for one in values]


def everything(verdict):
    found = [verdict.grade, verdict.level, verdict.ratio, verdict.verified, verdict.misses]
    return numbers_in([*found, verdict.distances, verdict.profile, verdict.shares, verdict.bias])


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize("subject", SUBJECTS)
def test_small_blocks_in_float32_give_the_verdict_of_one_block_in_float64(subject, manner, monkeypatch):
    for dtype in DTYPES.values():
        for change in REFERENCES.values():
            r = change(randn(9, 41, dtype=torch.float64))
            monkeypatch.setattr(pieces, "_CPU_BLOCK", r.numel())
            whole = everything(verdict_of(subject, r, dtype, torch.float64, **MANNERS[manner]))
            monkeypatch.setattr(pieces, "_CPU_BLOCK", 128)
            in_blocks = everything(verdict_of(subject, r, dtype, torch.float32, **MANNERS[manner]))
            assert in_blocks == about(whole)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_each_subject_gets_its_grade(subject, dtype):
    verdict = verdict_of(subject, randn(9, 41, dtype=torch.float64), dtype)
    assert (verdict.grade, bool(verdict.misses)) == (SUBJECTS[subject][1], SUBJECTS[subject][1] == "outside")


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_the_figures_are_those_of_the_plain_formulas(dtype, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 128)
    r, fmt = randn(1000, dtype=torch.float64), Format.of(dtype)
    got = (r + fmt.eps * randn(1000, seed=1)).to(dtype)
    verdict = judge(got, "out", Stated(r, dtype), Tolerance(), "fp32")
    error, size, rms = (got - r).abs(), r.abs(), r.square().mean().sqrt()
    ulps, rtol = error / ulp(r, fmt), (error / size)[size >= rms].max()
    want = [error.max(), (error / size)[size >= fmt.tiny].max(), ulps.max(), rtol, (error - rtol * size).max()]
    assert dataclasses.astuple(verdict.distances) == pytest.approx(list(map(float, want)), rel=1e-5)
    bins = torch.bucketize(ulps, torch.tensor(ULP_EDGES, dtype=torch.float64))
    assert verdict.profile.ulps == bins.bincount(minlength=len(ULP_EDGES) + 1).tolist()


@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
@pytest.mark.parametrize(("odd", "grade"), [(False, "exact"), (True, "fp32")])
def test_only_the_even_side_of_a_tie_is_exact(odd, grade, precision):
    r = torch.tensor([1 + 2.0**-8], dtype=torch.float64)
    got = torch.tensor([1 + odd * 2.0**-7], dtype=torch.bfloat16)
    verdict = judge(got, "out", Stated(r, torch.bfloat16, precision), Tolerance(), "fp32")
    assert (verdict.grade, verdict.ratio) == (grade, 0)


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_the_smallest_subnormal_fails_where_only_zero_is_allowed(dtype):
    r, fmt = torch.tensor([1.0, 0.0], dtype=torch.float64), Format.of(dtype)
    got = torch.tensor([1.0, fmt.tiny * fmt.eps], dtype=dtype)
    (miss,) = judge(got, "out", Stated(r, dtype), Tolerance(), "fp32").misses
    assert (miss.index, miss.ratio) == ([1], math.inf)


def test_a_ratio_beyond_the_range_of_float32_is_still_a_number():
    r = torch.tensor([1.0, 1e-30], dtype=torch.float64)
    verdict = judge(torch.tensor([1.0, 1e10]), "out", Stated(r, torch.float32), Tolerance(), "fp32")
    assert verdict.ratio == pytest.approx(1e46, rel=1e-3)


@pytest.mark.parametrize("manner", MANNERS)
@accelerator.simulated
def test_only_small_summaries_leave_an_accelerator(manner):
    r = randn(100, 401, dtype=torch.float64)
    for subject in ("truncated", "too large", "NaN at its end"):
        on_cpu = everything(verdict_of(subject, r, torch.bfloat16, **MANNERS[manner]))
        with accelerator.traffic() as traffic:
            found = everything(verdict_of(subject, r, torch.bfloat16, device=accelerator.DEVICE, **MANNERS[manner]))
        assert found == about(on_cpu)
        assert max(traffic.to_cpu) <= 2**13
        assert len(traffic.to_cpu) < 60
