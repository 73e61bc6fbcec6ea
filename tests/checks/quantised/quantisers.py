"""Quantisers and dequantisers, each with faults that an argument turns on."""

import os

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0])


def active(fault):
    return None if os.environ.get("MENDED") else fault


def to_mxfp8(x, fault=None):
    blocks, fault = x.float().unflatten(-1, (-1, 32)), active(fault)
    peaks = (blocks if fault == "no_abs" else blocks.abs()).amax(-1, keepdim=True).abs()
    exponents = {"nearest": (peaks / 448).log2().round(), "ocp": peaks.log2().floor() - 8}
    scales = exponents.get(fault, (peaks / 448).log2().ceil() + (fault == "doubled")).clamp(-127, 127).exp2()
    elements = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2)
    scales = scales.squeeze(-1).to(torch.float8_e8m0fnu)
    return elements, scales.t() if fault == "transposed" else scales.view(torch.uint8)


def round_trip(x, fault=None):
    blocks = (x if x.dtype == torch.float64 else x.float()).unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True).double() / 448).log2()
    scales = (exponents.round() if active(fault) else exponents.ceil()).clamp(-127, 127).exp2().to(blocks.dtype)
    elements = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (elements.to(blocks.dtype) * scales).flatten(-2).to(x.dtype)


def to_fp4(x, fault=None):
    sizes = E2M1[:8]
    edges = sizes[1:] - 1e-6 if active(fault) == "truncated" else (sizes[1:] + sizes[:-1]) / 2
    codes = torch.bucketize(x.float().abs().contiguous(), edges) + 8 * x.signbit()
    low, high = codes[..., 0::2], codes[..., 1::2]
    data = high | low << 4 if active(fault) == "swapped" else low | high << 4
    return data.to(torch.uint8).view(torch.float4_e2m1fn_x2)


def to_nvfp4(x, fault=None):
    blocks = x.float().unflatten(-1, (-1, 16))
    wanted = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-6, 448)
    scales = wanted.to(torch.float8_e4m3fn)
    divisors = wanted if active(fault) == "unrounded_scale" else scales.float()
    return to_fp4((blocks / divisors).flatten(-2), fault), scales.squeeze(-1)


def to_int8(x, fault=None):
    """A scale for each row."""
    fault, wide = active(fault), x if fault == "in_16_bits" else x.float()
    scales = wide.abs().amax(-1, keepdim=True).clamp(min=1e-5) / (128 if fault == "wraps" else 127)
    wanted = wide / scales
    if fault == "stochastic":
        wanted = (wanted + torch.rand_like(wanted)).floor().clamp(-127, 127)
    elements = wanted.trunc() if fault == "truncated" else wanted.round()
    return (elements.clamp(-127, 127) if fault == "in_16_bits" else elements).int().to(torch.int8), scales.flatten()


def to_fp8_tiles(x, fault=None):
    """Tiles of 4 by 16, of which the last may be short."""
    rows, columns = x.shape
    peaks = F.max_pool2d(x.float().abs()[None], (4, 16), ceil_mode=True)[0]
    scales = (peaks if active(fault) == "no_floor" else peaks.clamp(min=1e-4)) / 240
    each = scales.repeat_interleave(4, 0).repeat_interleave(16, 1)[:rows, :columns]
    return (x.float() / each).clamp(-240, 240).to(torch.float8_e4m3fnuz), scales


def halves(data):
    data = data.view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).long()


def from_mxfp4(w, fault=None):
    data, scales = w
    assert (data.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    scales = scales.float().roll(1, -1) if active(fault) else scales.float()
    return E2M1[halves(data)] * scales.repeat_interleave(32, -1)


def int4_linear(x, w, fault=None):
    data, scales = w
    elements = (halves(data) ^ 8) - 8
    elements = elements.clamp(min=-7) if active(fault) else elements
    return (x.float() @ (elements.to(x.dtype) * scales.repeat_interleave(32, -1)).float().t()).to(x.dtype)
