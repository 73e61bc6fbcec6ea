"""Outputs and gradients in which each element shows one element of a mask."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ....inputs.sample import Sample
from ....numerics.formats import Format
from ....plan.check import OutputKey
from ..subject import Outputs
from .model import MaskedReference

# A gradient that is smaller than this share of the upstream one is what is left of a cancellation, and may be zero.
_LEAST_GRADIENT = 0.02
# A kernel that computes in fp32 may give zero for less than this share of the usual size.
_LEAST_VALUE = 2.0**-18
# How many roundings may lie between a correct kernel's value and the reference's.
_ROUNDINGS = 4


@dataclass
class Reading:
    """What is known of one mask. Both are flat."""

    kept: Tensor
    known: Tensor

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> Self:
        return cls(*(torch.zeros(math.prod(shape), dtype=torch.bool) for _ in range(2)))


@dataclass(frozen=True)
class Window:
    """All its tensors are flat, with one element for each of the output's."""

    key: OutputKey
    site: int  # which of the masks it shows
    index: Tensor  # into that mask
    if_dropped: Tensor
    if_kept: Tensor
    share: float  # that the mask should keep
    is_exact: bool  # if not, a kept element depends on its neighbours too, and a dropped one is zero

    @property
    def limit(self) -> Tensor:
        """How far a dropped element may be off. A kept one that lacks the scale is twice as far."""
        return (self.if_kept - self.if_dropped).abs() * max(self.share, 0.05) / 2

    def seen(self, got: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """For each of the output's elements: whether it was kept, and whether that is sure."""
        got, fmt = got.double().flatten(), Format.of(dtype)
        is_zero, gap = self.if_dropped == 0, (self.if_kept - self.if_dropped).abs()
        if not self.is_exact:
            return got != 0, (gap > 0) & got.isfinite()
        limit, moved = self.limit, (got - self.if_dropped).abs()
        eps, size = max(fmt.eps, 2.0**-20), rms(self.if_kept)
        floor = max(_LEAST_VALUE * size, _ROUNDINGS * fmt.tiny * fmt.eps)
        is_wide = limit > eps * (_ROUNDINGS * self.if_dropped.abs() + size) + floor
        kept = torch.where(is_zero, got != 0, moved > torch.where(is_wide, limit, gap / 2))
        sure = torch.where(is_zero, (gap > floor) | (kept & (gap > 0)), is_wide)
        return kept, sure & got.isfinite() & gap.isfinite()

    def read(self, outputs: Outputs, dtype: torch.dtype, reading: Reading) -> None:
        """Adds to what is known. Where it is not sure, it leaves its guess."""
        got = outputs.get(self.key)
        if got is None or got.numel() != len(self.index):
            return
        kept, sure = self.seen(got, dtype)
        is_open = ~reading.known[self.index] & (self.if_kept != self.if_dropped)
        for chosen in (is_open & ~sure, is_open & sure):
            # Where many elements show one of the mask, most of them decide.
            votes = torch.zeros(len(reading.kept), dtype=torch.int64).index_add_(0, self.index, (2 * kept - 1) * chosen)
            reading.kept[self.index[chosen]] = votes[self.index[chosen]] >= 0
        reading.known[self.index[is_open & sure]] = True


def rms(values: Tensor) -> float:
    return float(values.double().nan_to_num(0, 0, 0).square().mean().sqrt()) if values.numel() else 0.0


def windows_of(
    model: MaskedReference,
    sample: Sample,
    site: int,
    upstream: Mapping[OutputKey, Tensor],
    guess: Tensor | None = None,
) -> list[Window]:
    """Among the gradients if there is an `upstream`, and else among the outputs. `guess` is an index to try first."""
    shape, kept = model.shapes[site], model.all(kept=True)

    def results(mask: Tensor) -> Outputs:
        found = model.results(sample, [*kept[:site], mask, *kept[site + 1 :]], upstream)
        return {key: out for key, out in found.items() if key.is_gradient == bool(upstream)}

    if_kept, if_dropped = results(kept[site]), results(~kept[site])
    # The other masks change too, so an output that depends on one of them is no window.
    trials = [model.random(0.5)]
    if model.elements < 64:
        trials += [[~mask for mask in trials[0]], *(model.random(0.5, seed) for seed in range(2, 8))]
    tried = [model.results(sample, masks, upstream) for masks in trials]
    bits = torch.stack([masks[site].flatten() for masks in trials])
    windows = []
    for key, out in if_kept.items():
        high, low = out.double().flatten(), if_dropped[key].double().flatten()
        if torch.equal(high, low):
            continue
        got = torch.stack([one[key].double().flatten() for one in tried])
        slack = 1e-9 * (high.abs() + low.abs())
        is_high, is_low = (got - high).abs() <= slack, (got - low).abs() <= slack
        is_exact = bool((is_high | is_low | ~slack.isfinite()).all())
        if not is_exact:
            if not upstream or low.any() or not _is_clear_of_zero(got, upstream):
                continue
            is_high, is_low = (got != 0) | (high == 0), got == 0

        def decoded(key: OutputKey = key, high: Tensor = high, low: Tensor = low) -> Tensor:
            positions, index = torch.arange(math.prod(shape)).view(shape), torch.zeros(len(low), dtype=torch.int64)
            for bit in range((positions.numel() - 1).bit_length()):
                got = results((positions >> bit) % 2 == 1)[key].double().flatten()
                index += ((got - high).abs() < (got - low).abs()).long() << bit
            return index

        for index in _indices(shape, out.shape, guess, decoded if is_exact else None):
            index = index.clamp(max=math.prod(shape) - 1)
            if (torch.where(bits[:, index], is_high, is_low) | ~slack.isfinite()).all():
                windows.append(Window(key, site, index, low, high, model.shares[site], is_exact))
                break
    return windows


def _is_clear_of_zero(gradients: Tensor, upstream: Mapping[OutputKey, Tensor]) -> bool:
    sizes = gradients[gradients != 0].abs()
    return bool(sizes.numel()) and float(sizes.median()) > _LEAST_GRADIENT * max(map(rms, upstream.values()))


def _indices(
    mask: tuple[int, ...], out: torch.Size, guess: Tensor | None, decoded: Callable[[], Tensor] | None
) -> Iterator[Tensor]:
    """Ways in which an output may lie over a mask, the cheapest first."""
    positions = torch.arange(math.prod(mask))
    if guess is not None and len(guess) == out.numel():
        yield guess
    if len(positions) == out.numel():
        yield positions
    elif len(mask) <= len(out) and all(size in (1, other) for size, other in zip(mask[::-1], out[::-1], strict=False)):
        yield positions.view(mask).expand(out).flatten()
    if decoded is not None:
        yield decoded()
