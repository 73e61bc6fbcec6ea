"""Casts, packing and block scales, against ml_dtypes and torchao."""

import numpy as np
import pytest
import torch
from support import randn

from harness.inputs.quantised import decoded, encoded
from harness.numerics.formats import Format, torch_dtype
from harness.numerics.packing import packed, unpacked
from harness.numerics.scaling import Blocks, Elements
from harness.numerics.spacing import rounded
from harness.spec.quantisation import BLOCK_FORMATS

ml_dtypes = pytest.importorskip("ml_dtypes")
NAMES = {
    **{name: f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "e8m0": "float8_e8m0fnu",
    "e2m1": "float4_e2m1fn",
}


@pytest.mark.parametrize("name", NAMES)
def test_every_bf16_value_in_range_rounds_as_in_ml_dtypes(name):
    fmt = Format.of(torch_dtype(name))
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).double()
    # The two differ on fp32's subnormals, which only e8m0 reaches.
    values = every[(every.abs() <= fmt.max) & (every >= 2.0**-126 if fmt.is_scale else True)]
    theirs = values.float().numpy().astype(getattr(ml_dtypes, NAMES[name])).astype(np.float64)
    assert rounded(values, fmt).numpy().tobytes() == theirs.tobytes()
    assert fmt.is_scale or np.array_equal(Elements.named(name).nearest(values).numpy(), theirs)


@pytest.mark.parametrize(("name", "theirs"), [("e2m1", "float4_e2m1fn"), ("int4", "int4"), ("uint4", "uint4")])
def test_every_byte_unpacks_as_in_ml_dtypes_and_packs_again(name, theirs):
    data = torch.arange(256, dtype=torch.uint8)
    values = unpacked(data, name, torch.float64)
    for half, codes in enumerate((data & 15, data >> 4)):
        assert np.array_equal(values[half::2], codes.numpy().view(getattr(ml_dtypes, theirs)).astype(np.float64))
    assert torch.equal(packed(values, name), data)


def test_elements_saturate():
    values = torch.tensor([-1e9, -7.5, 2.5, 7.5, 1e9], dtype=torch.float64)
    assert Elements.named("int4").nearest(values).tolist() == [-8, -8, 2, 7, 7]
    assert Elements.named("int8").nearest(values).tolist() == [-128, -8, 2, 8, 127]
    assert Elements.named("e2m1").nearest(values).tolist() == [-6, -6, 2, 6, 6]


def test_a_last_block_may_be_short():
    values = torch.arange(15.0).view(3, 5)
    blocks = Blocks((2, 3), values.shape)
    assert blocks.peaks(-values).tolist() == [[7, 9], [12, 14]]
    assert blocks.spread(blocks.peaks(values)).tolist() == [[7, 7, 7, 9, 9]] * 2 + [[12, 12, 12, 14, 14]]
    assert Blocks((-1,), values.shape).sums(values).tolist() == [[10], [35], [60]]


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp4"])
def test_an_mx_input_has_the_bits_and_the_values_of_torchao(name):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    how, x = BLOCK_FORMATS[name], randn(16, 128) * randn(16, 1, seed=1).mul(4).exp()
    dtype = torch_dtype(how.elements)
    scales, data = mx.to_mx(x, dtype, 32, mx.ScaleCalculationMode.RCEIL)
    ours = encoded(x, how, torch.float32)
    assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(ours, (data, scales), strict=True))
    assert torch.equal(decoded(ours, how), mx.to_dtype(data, scales, dtype, 32, torch.float32).double())


def test_an_nvfp4_input_has_the_bits_of_torchao():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = randn(16, 128) * 10
    scales, data = nvfp4.nvfp4_quantize(x)
    ours = encoded(x, BLOCK_FORMATS["nvfp4"], torch.float32)
    assert torch.equal(ours[0], data.view(torch.uint8))
    assert torch.equal(ours[1].float(), scales.float())
