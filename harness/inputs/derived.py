"""Samples that are made from another one, when its verdict calls for them."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from .sample import Sample

# By how many ulps a value may move.
_MOVES = (-2, -1, 1, 2)
_ORDINARY_PEAK = 4.0
_ALL_VALUES = 2**16


def nearby(sample: Sample, number: int) -> Sample:
    """Each 16-bit value moves by an ulp or two, and the upstream gradients are new.

    So a kernel rounds afresh at every step, while a fault that depends on the data stays.
    """
    moves = torch.from_numpy(RandomState(number).choice(_MOVES, 2**15).astype(np.int16))
    tensors = {name: _moved(values, moves) for name, values in sample.tensors.items()}
    upstream = replace(sample.upstream, given={})
    return replace(sample, tensors=tensors, upstream=upstream, identity=(*sample.identity, "nearby", number))


def _moved(values: Tensor, moves: Tensor) -> Tensor:
    """Equal values move alike. Whole numbers, which may be masks or counts, stay, and so does the range."""
    if values.dtype not in (torch.float16, torch.bfloat16) or not values.numel():
        return values
    if values.numel() <= _ALL_VALUES:
        return _moved_within(values, moves, values.min(), values.max())
    # It is quicker to move each value that the dtype has, and to look the elements up.
    every = torch.arange(-_ALL_VALUES // 2, _ALL_VALUES // 2, device=values.device).short().view(values.dtype)
    table = _moved_within(every, moves, values.amin(), values.amax())
    positions = values.reshape(-1).view(torch.int16).int().add_(_ALL_VALUES // 2)
    return table.index_select(0, positions).view(values.shape)


def _moved_within(values: Tensor, moves: Tensor, least: Tensor, most: Tensor) -> Tensor:
    bits = values.view(torch.int16)
    moved = (bits + moves.to(bits.device)[(bits & 0x7FFF).long()]).view(values.dtype)
    is_inside = (moved >= least) & (moved <= most) & (moved.sign() == values.sign())
    return torch.where(is_inside & (values != values.round()), moved, values)


def peak(sample: Sample) -> float:
    """The largest finite size among the values that may be scaled."""
    return max((_peak(sample.tensors[name]) for name in sample.scalable), default=0.0)


def scaled_within(sample: Sample, limit: float) -> Sample:
    """With each scalable tensor halved until it is no larger than `limit`."""
    tensors = dict(sample.tensors)
    for name in sample.scalable:
        if (size := _peak(tensors[name])) > limit:
            factor = 2.0 ** -math.ceil(math.log2(size / limit))
            tensors[name] = (tensors[name].double() * factor).to(tensors[name].dtype)
    return replace(sample, tensors=tensors, where=replace(sample.where, within=limit), scalable=())


def large_alone(sample: Sample, name: str, factor: float = 1.0) -> Sample:
    """That tensor keeps its values, times `factor`. The other scalable ones become as small as normal values are."""
    tensors = dict(scaled_within(sample, _ORDINARY_PEAK).tensors)
    tensors[name] = sample.tensors[name] * factor
    where, identity = replace(sample.where, alone=name), (*sample.identity, "alone", name)
    return replace(sample, tensors=tensors, where=where, identity=identity, scalable=())


def _peak(values: Tensor) -> float:
    return float(values.double().abs().nan_to_num(0.0, 0.0).max()) if values.numel() else 0.0
