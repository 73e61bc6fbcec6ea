"""Inputs on which an op shows its masks, in place of a sample's own values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....inputs.sample import Sample
from ....plan.check import OutputKey
from ..subject import Outputs
from .model import MaskedReference, redrawn
from .windows import Reading, Window, windows_of

_MOST_DENSE = 4
# Each shows as many of attention's keys as a head is wide.
_MOST_BLOCKS = 64


@dataclass(frozen=True)
class Showing:
    sample: Sample
    upstream: Outputs  # empty if the windows are outputs
    windows: list[Window]
    is_one_hot: bool = False


def showings_of(model: MaskedReference, sample: Sample, dtype: torch.dtype) -> list[Showing]:
    """Between them they show as much of each mask as can be shown. Outputs are preferred to gradients."""
    found = []
    for site in range(len(model.shapes)):
        own = _dense(model, sample, site, dtype, backward=False) or _one_hot(model, sample, site)
        if not own and sample.signature.gradients:
            own = _dense(model, sample, site, dtype, backward=True)
        found += own
    return found


def _dense(model: MaskedReference, sample: Sample, site: int, dtype: torch.dtype, *, backward: bool) -> list[Showing]:
    """Each shows what an activation hid in the earlier ones, or a gradient that was zero by chance."""
    generator, found = torch.Generator().manual_seed(0), []
    shown = Reading.blank(model.shapes[site])
    for number in range(_MOST_DENSE):
        is_positive = number == 0 and not backward
        tensors = {name: redrawn(values, generator, positive=is_positive) for name, values in sample.tensors.items()}
        other, upstream = replace(sample, tensors=tensors), _normal(model, generator, dtype) if backward else {}
        if not (windows := windows_of(model, other, site, upstream)):
            break
        found.append(Showing(other, upstream, windows))
        for window in windows:
            window.read({window.key: window.if_dropped}, dtype, shown)
        if shown.known.all() and any(window.is_exact for window in windows):
            break
    return found


def _normal(model: MaskedReference, generator: torch.Generator, dtype: torch.dtype) -> Outputs:
    shapes = model.differentiable.items()
    return {key: torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype) for key, shape in shapes}


def upstreams_for(model: MaskedReference, dtype: torch.dtype) -> Iterator[Outputs]:
    """With which a gradient may show a mask exactly."""
    yield _normal(model, torch.Generator().manual_seed(0), dtype)
    for key, dim in row_carriers(model, 0):
        yield {key: identity(model.differentiable[key], dim, 0).to(dtype)}


def row_carriers(model: MaskedReference, site: int) -> Iterator[tuple[OutputKey, int]]:
    """The outputs that may have the mask's rows along that dimension, as attention's has its queries."""
    for key, shape in model.differentiable.items():
        for dim in reversed(range(len(shape) - 1)):
            if model.shapes[site][-2:-1] == (shape[dim],):
                yield key, dim


def identity(shape: torch.Size, dim: int, start: int) -> Tensor:
    """Between the last dimension and as many places along `dim`, from `start` on."""
    values = torch.zeros(shape, dtype=torch.float32)
    values.movedim(dim, -2).copy_(torch.arange(shape[dim])[:, None] == start + torch.arange(shape[-1]))
    return values


def _one_hot(model: MaskedReference, sample: Sample, site: int) -> list[Showing]:
    """Where the masked tensor is multiplied by an input, as attention's probabilities are by its values."""
    for name, dim in _carriers(sample, model.shapes[site]):
        length, width = sample.tensors[name].shape[dim], sample.tensors[name].shape[-1]
        found: list[Showing] = []
        for start in range(0, min(length, _MOST_BLOCKS * width), width):
            other = replace(sample, tensors=_with_identity(sample, name, dim, start))
            guess = found[-1].windows[0].index + width if found else None
            if not (windows := windows_of(model, other, site, {}, guess)):
                break
            found.append(Showing(other, {}, windows, is_one_hot=True))
            if length > _MOST_BLOCKS * width:
                # The whole mask is out of reach, and one block serves the statistics.
                break
        if found:
            return found
    return []


def _carriers(sample: Sample, mask: tuple[int, ...]) -> Iterator[tuple[str, int]]:
    for name, values in reversed(list(sample.tensors.items())):
        if values.is_floating_point() and values.numel() and name not in sample.signature.state:
            for dim in reversed(range(values.dim() - 1)):
                if mask and values.shape[dim] == mask[-1]:
                    yield name, dim


def _with_identity(sample: Sample, carrier: str, dim: int, start: int) -> dict[str, Tensor]:
    """The other inputs are zeros, so that all keys weigh the same."""
    tensors = dict(sample.tensors)
    for name, values in sample.tensors.items():
        if values.is_floating_point() and values.dim() and name not in sample.signature.state:
            tensors[name] = torch.zeros_like(values)
    tensors[carrier] = identity(tensors[carrier].shape, dim, start).to(tensors[carrier].dtype)
    return tensors
