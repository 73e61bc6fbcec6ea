"""Quantisers, dequantisers and scaled matmuls in plain torch, written as their kernels are."""

import torch
from torch import Tensor

import harness

Pair = tuple[Tensor, Tensor]
# The values of fp4's codes. The first eight are the positive ones.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def _halves(data: Tensor) -> Tensor:
    data = data.view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).long()


def _scaled(elements: Tensor, scales: Tensor) -> Tensor:
    return elements.float() * scales.float().repeat_interleave(elements.shape[-1] // scales.shape[-1], -1)


def to_mxfp8(x: Tensor) -> Pair:
    """The scale is the least power of two under which no element saturates."""
    blocks = x.float().unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-127, 127).exp2()
    elements = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return elements.flatten(-2), scales.squeeze(-1).to(torch.float8_e8m0fnu)


def to_nvfp4(x: Tensor) -> Pair:
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    wanted = (blocks / scales.float()).flatten(-2)
    sizes = wanted.new_tensor(E2M1[:8])
    codes = torch.bucketize(wanted.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2) + 8 * wanted.signbit()
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8), scales.squeeze(-1)


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def rms_norm_to_int8(x: Tensor, w: Tensor) -> Pair:
    """Each row has a scale."""
    normed = rms_norm(x.float(), w.float())
    scales = normed.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    return (normed / scales).round().to(torch.int8), scales


def from_mxfp4(w: Pair) -> Tensor:
    data, scales = w
    return _scaled(torch.tensor(E2M1, device=data.device)[_halves(data)], scales)


def int4_linear(x: Tensor, w: Pair) -> Tensor:
    """The weights are dequantised to the dtype of `x`, as a tensor core needs them."""
    data, scales = w
    weights = _scaled((_halves(data) ^ 8) - 8, scales).to(x.dtype)
    return (x.float() @ weights.float().t()).to(x.dtype)


def mxfp8_linear(x: Tensor, w: Tensor) -> Tensor:
    """Both operands are quantised on the way."""
    return (_scaled(*to_mxfp8(x)) @ _scaled(*to_mxfp8(w)).t()).to(x.dtype)


def linear_allowing_mxfp8(x: Tensor, w: Tensor) -> Tensor:
    return harness.low(x, "mxfp8") @ harness.low(w, "mxfp8").t()
