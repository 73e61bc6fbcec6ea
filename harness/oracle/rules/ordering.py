"""Exact ops that rise with their operands, such as max, clamp and sort, and the indices that they pick."""

import math
import sys

import torch
from torch import Tensor

from ..call import Call, Errors
from .registry import rule

# Too small to matter in any bound, but it puts a later comparison with zero in doubt.
_ON_THE_KINK = {torch.float32: 2.0**-126, torch.float64: 1e-300}
_AT_ONE_END = ("max", "min", "argmax", "argmin", "topk")
# A quantiser may add its zero point before it rounds, and this is an ulp of fp32 in a sum of up to 256.
_OF_A_ZERO_POINT = 2.0**-16


def change(moved: Tensor, value: Tensor) -> Tensor:
    """`|moved - value|`, where two equal infinities are no distance apart."""
    apart = (moved - value).abs_()
    return apart.masked_fill_(moved == value, 0.0) if apart.sum().isnan() else apart


@rule("amax amin aminmax max min median nanmedian", exact=True)
def monotone(call: Call) -> Errors:
    if call.exact(call.data):
        return []

    def wide(operand: Tensor) -> Tensor:
        error = call.shadow.wide(operand)
        return error + _OF_A_ZERO_POINT * error.sign() if call.op.name == "round" else error

    raised, lowered = call.rerun(lambda t: t + wide(t)), call.rerun(lambda t: t - wide(t))
    return [
        torch.maximum(change(high, out), change(low, out)).double()
        for out, high, low in zip(call.outputs, raised, lowered, strict=True)
    ]


@rule(
    """relu clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin floor ceil trunc round.default sign sgn
    nan_to_num""",
    exact=True,
)
def monotone_pointwise(call: Call) -> Errors:
    errors = monotone(call)
    error = errors[0] if errors else None
    for operand in call.data:
        if error is not None and (inherited := call.shadow.get(operand)) is not None:
            error = error.masked_fill(inherited.isinf(), math.inf)
    # Exactly on a kink, any subgradient is right. relu's backward reads its result, and abs's reads the sign.
    operand, name = call.args[0], call.op.name
    is_kinked = operand.requires_grad if name == "relu" else call.backward and name in ("sign", "sgn")
    if is_kinked and (on_kink := operand == 0).any():
        doubt = on_kink.double() * (_ON_THE_KINK[call.roundoff.dtype] if name == "relu" else 1.0)
        error = doubt if error is None else error + doubt
    return [error]


@rule("max.dim min.dim median.dim nanmedian.dim kthvalue sort topk argmax argmin", exact=True)
def selection(call: Call) -> Errors:
    """An index is in doubt where another element of its slice ties with the chosen one, within their errors."""
    source, indices = call.args[0], call.outputs[-1]
    values: Errors = monotone(call)[:1] or [None] if len(call.outputs) == 2 else []
    # A backward formula takes the maximum of a mask to find its first true element.
    takes_first = call.named.get("stable") or (call.backward and not source.is_floating_point())
    takes_first = takes_first or (call.roundoff.order_cancels and sorts_integers(call))
    if source.numel() <= 1 or indices.numel() == 0 or (takes_first and call.exact([source])):
        return values
    dim = call.named.get("dim")

    def slices(tensor: Tensor) -> Tensor:
        if dim is None:
            return tensor.reshape(-1)
        return (tensor if tensor.dim() == source.dim() else tensor.unsqueeze(dim)).movedim(dim, -1).contiguous()

    data, errors, picks = slices(source.double()), slices(call.shadow.wide(source)), slices(indices)
    data = data.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)
    # A rival overlaps the chosen element's interval unless it ends below it or starts above it.
    lows, highs = (data - errors).nan_to_num(-math.inf), (data + errors).nan_to_num(math.inf)
    own_lows, own_highs = lows.gather(-1, picks), highs.gather(-1, picks)
    if call.op.name in _AT_ONE_END and picks.shape[-1] < data.shape[-1]:
        # All others lie on one side. If any of them is a rival, so is the one that reaches furthest towards the picks.
        reach = highs if call.named.get("largest", "max" in call.op.name) else -lows
        nearest = reach.clamp(min=-sys.float_info.max).scatter_(-1, picks, -math.inf).argmax(-1, keepdim=True)
        lows, highs = (ends.gather(-1, torch.cat([picks, nearest], -1)) for ends in (lows, highs))
    below = torch.searchsorted(highs.sort().values, own_lows)
    not_above = torch.searchsorted(lows.sort().values, own_highs, right=True)
    tied = not_above - below > 1
    return [*values, _in_doubt((tied if dim is None else tied.movedim(-1, dim)).reshape(indices.shape))]


@rule(
    """max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d
    fractional_max_pool3d cummax cummin""",
    exact=True,
)
def windowed_selection(call: Call) -> Errors:
    """Windows overlap, so ties are found by shaking the elements within their errors and watching the indices."""
    source, indices = call.args[0], call.outputs[1]
    if not call.exact(call.addresses):
        # A fractional pool's windows lie where its random numbers put them.
        return [call.shadow.filled(out, math.inf) for out in call.outputs]
    reach = call.shadow.wide(source) + source.abs().clamp(max=1e300) * 2.0**-30 + _ON_THE_KINK[torch.float64]
    generator = torch.Generator().manual_seed(0)
    tied = torch.zeros_like(indices, dtype=torch.bool)
    for _ in range(1 if call.exact([source]) else 4):
        noise = torch.rand(source.shape, generator=generator, dtype=torch.float64, device="cpu")
        shake = reach * (2 * noise.to(source.device) - 1)
        for shaken in (source + shake, source - shake):
            tied |= call.rerun(self=shaken)[1] != indices
    return [*(monotone(call)[:1] or [None]), _in_doubt(tied)]


@rule("mode", exact=True)
def commonest(call: Call) -> Errors:
    """Any error may change which values are equal. Of equal ones, a kernel may give the index of any."""
    if not call.exact(call.data):
        return [call.shadow.filled(out, math.inf) for out in call.outputs]
    source, dim = call.args[0], call.named["dim"]
    value = call.out if call.out.dim() == source.dim() else call.out.unsqueeze(dim)
    return [None, _in_doubt((source == value).sum(dim).reshape(call.out.shape) > 1)]


def sorts_integers(call: Call) -> bool:
    return call.op.name == "sort" and not call.args[0].is_floating_point()


def _in_doubt(tied: Tensor) -> Tensor | None:
    return torch.zeros_like(tied, dtype=torch.float32).masked_fill_(tied, math.inf) if tied.any() else None
