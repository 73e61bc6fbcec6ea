"""A sample with other values in some of its elements, to learn what an output depends on."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..plan.check import CaseCheck, Check
from .draw import stream
from .sample import Sample

# Of a tensor's usual size. It is about that of the `offset` suite, and exp(-128) is zero in fp32.
SHIFT = 128
_MOST_FOR_SIZE = 256
# How far from 1 the sum of a long row of probabilities may be.
_SUM_IN_FP32 = 1e-4
_PRIME, _MULTIPLIER = 2**31 - 1, 1103515245
_WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WITH_NAN = (*_WIDE, torch.float8_e4m3fn, torch.float8_e5m2)


def is_data(values: Tensor) -> bool:
    """Whether a tensor holds floats, and is no mask. One of those has two values, or an infinite one."""
    if values.dtype not in _WITH_NAN or not values.numel():
        return False
    wide = values.double() if values.element_size() == 1 else values
    least, most = map(float, wide.aminmax())
    if not math.isfinite(most - least):
        return False
    return values.numel() < 4 or bool(((wide != least) & (wide != most)).any())


def has_structure(values: Tensor) -> bool:
    """Whether a kernel may rightly count on a relation among its elements, which other values would break."""
    if values.dim() < 2 or values.shape[-1] < 2 or values.element_size() == 1:
        return False
    return _holds_values_twice(values) or _holds_probabilities(values)


def _holds_probabilities(values: Tensor) -> bool:
    if values.amin() < 0:
        return False
    apart = values.float().sum(-1).sub_(1).abs_()
    return bool(apart.amax() <= max(Format.of(values.dtype).eps, _SUM_IN_FP32))


def _holds_values_twice(values: Tensor) -> bool:
    """As a table of rotary angles does, or a symmetric matrix."""
    twins = [(values, values.mT), values.chunk(2, -1), (values[..., ::2], values[..., 1::2])]
    for first, second in twins:
        # The last row settles most tensors at once.
        row = (-1,) * (values.dim() - 1)
        if first[row].abs().equal(second[row].abs()) and first.abs().equal(second.abs()):
            return True
    return False


def shuffled(values: Tensor, number: int) -> Tensor:
    """The same values in another order, which is the same on every machine."""
    order = _order(values.numel(), number, values.device)
    return values.double().flatten().index_select(0, order).view(values.shape).to(values.dtype)


# An op's inputs often have one size, as the queries, keys and values of attention do.
@functools.lru_cache(1)
def _order(count: int, number: int, device: torch.device) -> Tensor:
    """By a hash of each position, since a device's own generator would give another order."""
    keys = torch.arange(count, device=device) + number * count + 1
    for _ in range(2):
        keys = (keys % _PRIME).square() % _PRIME * _MULTIPLIER + _MULTIPLIER
    return (keys % _PRIME).argsort(stable=True)


def unlike(check: Check, sample: Sample, name: str) -> Tensor:
    """Other values for an input: far larger ones, unless those may lie outside its domain."""
    values = sample.tensors[name]
    other = shuffled(values, 0)
    if values.dtype not in _WIDE or not _may_be_large(check, sample, name):
        return other
    # A power of two, so that no machine's own rounding reaches the values.
    sizes = sorted(other.flatten()[:_MOST_FOR_SIZE].abs().tolist())
    usual = 2.0 ** math.frexp(sizes[len(sizes) * 3 // 4])[1] / 2
    limit = Format.of(values.dtype).max
    return (other.double() + SHIFT * usual).clamp(-limit, limit).to(values.dtype)


def _may_be_large(check: Check, sample: Sample, name: str) -> bool:
    if name in sample.signature.state:
        return False
    if not isinstance(check, CaseCheck):
        values = sample.tensors[name]
        return bool(values.min() < 0 < values.max())
    owner = next(slot for slot in sample.signature.slots if name in sample.signature.tensors_of(slot))
    if name not in sample.scalable or (spec := check.case.inputs[owner]).range is not None:
        return False
    suites = spec.values or check.case.values
    return suites is None or not {"offset", "large"}.isdisjoint(suites)


def with_nan(sample: Sample, masks: Mapping[str, Tensor]) -> Sample:
    tensors = dict(sample.tensors)
    for name, mask in masks.items():
        values = tensors[name]
        tensors[name] = values.double().masked_fill(mask.to(values.device), math.nan).to(values.dtype)
    return replace(sample, tensors=tensors)


def in_place_of_nan(check: Check, sample: Sample, size: float, number: int) -> Sample:
    """With random numbers: about `size` times the tensor's largest, or between 0 and 1 if that is zero."""
    tensors = dict(sample.tensors)
    for name, values in sample.tensors.items():
        if not values.is_floating_point() or not (is_nan := (wide := values.double()).isnan()).any():
            continue
        drawn = stream(check.sample_seed("stand-in", name, number)).uniform(0.25, 0.75, int(is_nan.sum()))
        scale = size * max(1.0, float(wide.nan_to_num(0.0, 0.0, 0.0).abs().max())) if size else 1.0
        limit = Format.of(values.dtype).max
        numbers = (torch.from_numpy(drawn).to(values.device) * scale).clamp(-limit, limit)
        tensors[name] = wide.masked_scatter(is_nan, numbers).to(values.dtype)
    return replace(sample, tensors=tensors)
