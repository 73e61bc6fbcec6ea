"""Ulps and rounding of tensors, against every value of each narrow format."""

import math

import pytest
import torch

from harness.numerics import pieces
from harness.numerics.formats import Format
from harness.numerics.pieces import Extent
from harness.numerics.spacing import flat, rounded, ulp

SIGNED = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
each_format = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *SIGNED], ids=str)
each_precision = pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=str)


def sizes_of(dtype, precision):
    """Every finite value from zero up, in the order of its bits."""
    codes = torch.arange(2 ** (8 * dtype.itemsize - 1)).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    values = codes.view(dtype).to(precision)
    return values[values.isfinite()]


@each_format
@each_precision
def test_an_ulp_is_the_gap_to_the_next_larger_size(dtype, precision):
    sizes, fmt = sizes_of(dtype, precision), Format.of(dtype)
    for points in (sizes[:-1], -sizes[:-1], sizes[:-1] + sizes.diff() / 2):
        assert torch.equal(ulp(points, fmt), sizes.diff())
    special = torch.tensor([math.inf, -math.inf, math.nan], dtype=precision)
    assert ulp(special, fmt, 0.5).tolist() == [sizes.diff()[-1] / 2] * 3


@each_format
@each_precision
def test_rounding_picks_the_nearer_value_and_the_even_one_at_a_tie(dtype, precision):
    sizes, fmt = sizes_of(dtype, precision), Format.of(dtype)
    lower, upper = sizes[:-1], sizes[1:]
    ties = lower + sizes.diff() / 2
    even = torch.where(torch.arange(len(lower)) % 2 == 0, lower, upper)
    for points, want in ((sizes, sizes), (ties.nextafter(lower), lower), (ties.nextafter(upper), upper), (ties, even)):
        assert torch.equal(rounded(points, fmt), want)
        assert torch.equal(rounded(-points, fmt), -want)


@each_format
def test_rounding_of_special_values(dtype):
    fmt = Format.of(dtype)
    values = torch.tensor([fmt.top, -1e300, -math.inf, math.nan, -1e-300], dtype=torch.float64)
    zero = "-0.0" if fmt.has_negative_zero else "0.0"
    assert list(map(str, rounded(values, fmt).tolist())) == ["inf", "-inf", "-inf", "nan", zero]


def test_a_scale_has_no_sign_and_no_zero():
    values = torch.tensor([-4.1, 0.0, 2.9], dtype=torch.float64)
    assert rounded(values, Format.of(torch.float8_e8m0fnu)).tolist() == [4.0, 2.0**-127, 2.0]


def test_flat_gives_the_values_in_row_major_order():
    assert flat(torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True).T).tolist() == [1, 3, 2, 4]
    assert flat(torch.tensor(1 + 2j).conj()).tolist() == [1, -2]
    assert flat(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]
    assert (flat(torch.tensor(True)).tolist(), flat(torch.tensor(3)).dtype) == ([1], torch.float64)


@pytest.mark.parametrize("length", [0, 1, 128, 129, 200, 1000])
def test_blocks_cover_each_element_once(length, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 128)
    values = torch.arange(length)
    parts = [pieces.cut(values, span).tolist() for span in pieces.blocks(values)]
    assert all(parts)
    assert [value for part in parts for value in part] == values.tolist()


@pytest.mark.parametrize(
    ("values", "want"),
    [
        ([], (0, 0)),
        ([1.0, -7.0], (5, 7)),
        ([1.0, -math.inf, 7.0], (5, math.inf)),
        ([math.nan, *[3.0] * 300], (3, math.nan)),
        ([1e300] * 300, (1e140, 1e300)),
    ],
)
def test_the_rms_of_an_extent_is_that_of_the_finite_values(values, want, monkeypatch):
    monkeypatch.setattr(pieces, "_CPU_BLOCK", 128)
    found = Extent.of(torch.tensor(values, dtype=torch.float64))
    assert (found.rms, found.peak) == pytest.approx(want, nan_ok=True)
