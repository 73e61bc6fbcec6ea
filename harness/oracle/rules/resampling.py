"""Interpolation. Its weights come from coordinates, whose error grows with the size and may reach any neighbour."""

import torch
from torch import Tensor

from ..call import Call, Errors
from .linear import summed
from .ordering import change
from .registry import rule

# The most that the magnitudes of the cubic weights along one dimension add up to.
_CUBIC_GAIN = 1.375


def _peak(call: Call, source: Tensor) -> Tensor:
    """The largest magnitude in each channel."""
    return (source.abs() + call.shadow.wide(source)).amax(list(range(2, source.dim())), keepdim=True)


def _coordinate_error(call: Call) -> float:
    return call.roundoff.u / 8 * sum(map(max, call.args[0].shape[2:], call.out.shape[2:]))


@rule(
    """upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_linear1d_backward
    upsample_bilinear2d_backward upsample_trilinear3d_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward"""
)
def linear_interpolation(call: Call) -> Errors:
    source, out = call.args[0], call.out
    if source.numel() == 0 or out.numel() == 0:
        return []
    corners, fan = 2 ** (source.dim() - 2), max(1.0, source.numel() / out.numel())
    gain = corners * (fan if call.op.name.endswith("backward") else 1)
    (error,) = summed(call, [corners * fan if "_aa" in call.op.name else gain])
    assert error is not None
    return [error + _coordinate_error(call) * gain * _peak(call, source)]


@rule("upsample_bicubic2d upsample_bicubic2d_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward")
def cubic_interpolation(call: Call) -> Errors:
    """Some weights are negative, so the terms' sizes cannot be had from the op. The channel's largest stands in."""
    source, out, roundoff = call.args[0], call.out, call.roundoff
    if source.numel() == 0 or out.numel() == 0:
        return []
    fan = max(1.0, source.numel() / out.numel())
    gain = _CUBIC_GAIN**2 * (fan if call.op.name.endswith("backward") else 1)
    relative = roundoff.u * (2 + fan**0.5) + 4 * _coordinate_error(call) + roundoff.us / fan**0.5
    inherited = call.shadow.wide(source).amax([2, 3], keepdim=True)
    return [roundoff.local(out, 0) + gain * (relative * _peak(call, source) + inherited)]


@rule("grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample(call: Call) -> Errors:
    """The coordinates move by their errors, to each side along each axis. On a cell's edge, that finds the jump."""
    roundoff, wide = call.roundoff, call.shadow.wide
    source, grid = call.named["input"], call.named["grid"]
    if source.numel() == 0 or grid.numel() == 0:
        return []
    reach = wide(grid) + (roundoff.u + roundoff.us) * (grid.abs() + 1)
    errors = [roundoff.local(out, 2) for out in call.outputs]
    for axis in torch.eye(grid.shape[-1], dtype=torch.float64, device=grid.device):
        up, down = (call.rerun(grid=grid + sign * axis * reach) for sign in (1, -1))
        for error, out, *sides in zip(errors, call.outputs, up, down, strict=True):
            error += torch.maximum(*(change(side, out) for side in sides))
    step = (4 * roundoff.u + roundoff.us) * (2 if call.named["interpolation_mode"] == 2 else 1)
    spatial = list(range(2, source.dim()))
    spread = step * _peak(call, source) + 2 * wide(source).amax(spatial, keepdim=True)
    if not call.op.name.endswith("backward"):
        return [errors[0] + spread]
    upstream, longest = call.args[0], max(source.shape[2:])
    wants_input = len(errors) == 2
    # The slope within a cell, for each point.
    slopes = (upstream.abs() * spread + wide(upstream) * _peak(call, source)).sum(1) * longest
    errors[-1] += slopes.unsqueeze(-1)
    if wants_input:
        # Points that move together may cancel each other's change, so each also counts alone, on every pixel near it.
        shift = reach.amax(-1).unsqueeze(1) * longest + step + roundoff.u * upstream[0, 0].numel() ** 0.5
        alone = upstream.abs() * shift + wide(upstream)
        errors[0] += _around(call.rerun(grad_output=alone, interpolation_mode=0)[0])
    return list(errors)


def _around(values: Tensor) -> Tensor:
    """The largest value at each pixel or next to it."""
    pool = torch.max_pool2d if values.dim() == 4 else torch.max_pool3d
    return pool(values, 3, 1, 1)
