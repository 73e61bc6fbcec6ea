"""Ops that make or move values without arithmetic: an error travels with its value."""

import math

import torch
from torch import Tensor

from ...numerics.formats import has_fractions
from ..call import Call, Errors
from .registry import rule


@rule(
    """zeros ones full empty empty_strided empty_permuted eye scalar_tensor tril_indices triu_indices zero
    zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty new_empty_strided
    _efficientzerotensor""",
    exact=True,
)
def factory(call: Call) -> Errors:
    return []


@rule("arange linspace logspace")
def progression(call: Call) -> Errors:
    out = call.out
    if not out.is_floating_point() or out.numel() == 0 or (call.op.name == "arange" and not out.frac().any()):
        return []
    scale = out.abs() * (1 + out.abs().log().abs()) if call.op.name == "logspace" else out.abs().max()
    # It is `start + i * step`, whose second term may be rounded before the two cancel.
    return [call.roundoff.local(out, 1) + (call.roundoff.u + call.roundoff.us) * scale]


@rule(
    """clone copy fill cat stack gather index _unsafe_index index_select take embedding masked_select flip roll rot90
    repeat repeat_interleave.self_Tensor tril triu diag_embed block_diag constant_pad_nd im2col pixel_shuffle
    pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d scatter.src scatter.value
    index_copy index_fill masked_scatter slice_scatter select_scatter diagonal_scatter as_strided_scatter
    slice_backward select_backward diagonal_backward max_unpool2d max_unpool3d view_copy permute_copy expand_copy
    transpose_copy t_copy squeeze_copy unsqueeze_copy narrow_copy diagonal_copy unfold_copy unbind_copy
    split_with_sizes_copy unsafe_split unsafe_split_with_sizes masked_scatter_backward""",
    exact=True,
)
def moved(call: Call) -> Errors:
    if call.exact(call.data):
        return misplaced(call, [])
    if (source := source_of_cast(call)) is not None:
        return _truncated(call, source)
    constants = {"value": 0} if isinstance(call.named.get("value"), int | float) else {}
    return misplaced(call, list(call.rerun(call.shadow.dense, **constants)))


@rule("neg abs", exact=True)
def same_error(call: Call) -> Errors:
    error = call.shadow.get(call.args[0])
    return [None if error is None else error.clone()]


@rule("_to_copy", exact=True)
def cast(call: Call) -> Errors:
    if call.exact(call.args[:1]) or (source := source_of_cast(call)) is None:
        return same_error(call)
    return _truncated(call, source)


def source_of_cast(call: Call) -> Tensor | None:
    """The floats that an op turns into integers or booleans, if it is such a cast."""
    if call.op.name not in ("_to_copy", "copy") or has_fractions(call.out):
        return None
    source = call.args[call.op.name == "copy"]
    return source if isinstance(source, Tensor) and source.is_floating_point() else None


def _truncated(call: Call, source: Tensor) -> Errors:
    error = call.shadow.dense(source)
    if call.out.dtype == torch.bool:
        return [(source.abs() < error).double().expand(call.out.shape).contiguous()]
    return [torch.maximum((source + error).trunc() - call.out, call.out - (source - error).trunc())]


@rule("where.self masked_fill", exact=True)
def chosen(call: Call) -> Errors:
    """Where the condition is in doubt, a correct kernel may take either branch."""
    named = call.named
    is_where = call.op.name == "where"
    condition = named["condition" if is_where else "mask"]
    branches = (named["self"], named["other"]) if is_where else (named["value"], named["self"])
    first, second = (torch.as_tensor(branch, device=call.out.device) for branch in branches)
    if call.exact((condition, first, second)):
        return []
    first_error, second_error = call.shadow.dense(first), call.shadow.dense(second)
    error = torch.where(condition, first_error, second_error)
    if (doubt := call.shadow.get(condition)) is not None:
        apart = torch.where(first == second, 0.0, (first.double() - second.double()).abs())
        error = torch.where(doubt > 0, apart + first_error + second_error, error)
    return [error]


def misplaced(call: Call, errors: Errors) -> Errors:
    """`errors`, unbounded wherever an index in doubt could have put another value."""
    doubts = [doubt > 0 for address in call.addresses if (doubt := call.shadow.get(address)) is not None]
    if not any(doubt.any() for doubt in doubts):
        return errors
    reach = _reach(call, doubts[0])
    errors = errors or [None] * len(call.outputs)
    return [
        torch.where(reach, math.inf, call.shadow.filled(out, 0.0) if error is None else error)
        for out, error in zip(call.outputs, errors, strict=True)
    ]


def _reach(call: Call, doubt: Tensor) -> Tensor:
    """The output elements that the doubtful indices could affect, as a mask that broadcasts."""
    name, out = call.op.name, call.out
    if name == "gather":
        return doubt
    if name.startswith("scatter") and doubt.dim():
        slices = doubt.any(call.named["dim"], keepdim=True)
        if all(size in (1, full) for size, full in zip(slices.shape, out.shape, strict=True)):
            return slices
    if "index_put" in name and _fills_mask(call):
        return doubt.reshape(*doubt.shape, *[1] * (out.dim() - doubt.dim()))
    if "max_pool" in name:
        return doubt.any(tuple(range(-3 if "3d" in name else -2, 0)), keepdim=True)
    return torch.tensor(True, device=out.device)


def _fills_mask(call: Call) -> bool:
    """Whether it is `x[mask] = number`."""
    indices = call.named["indices"]
    return len(indices) == 1 and indices[0].dtype == torch.bool and call.named["values"].numel() == 1
