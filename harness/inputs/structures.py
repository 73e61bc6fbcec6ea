"""The values of an input that `holds` a structure: first a usual draw, then its edge cases.

Recordings hold the hashes of these values, so a released draw must not change.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from ..spec.holds import Extent, Holds

Values = NDArray[Any]
# Each with the words for its edge case. The first is the usual one, and has none.
Draws = Iterator[tuple[str, Values]]
_TILES = (128, 64, 32, 16)


@dataclass(frozen=True)
class _Request:
    """For a matrix, each of whose rows is one line along the input's last dimension."""

    holds: Holds
    rng: RandomState
    rows: int
    width: int
    size: int
    least: int
    most: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width

    def each_row(self, draw: Callable[[], Values]) -> Values:
        return np.stack([draw() for _ in range(self.rows)])


def draws(holds: Holds, shape: tuple[int, ...], extent: Extent, rng: RandomState) -> Draws:
    """An edge case that these sizes do not allow, or that equals an earlier draw, is left out."""
    if 0 in shape:
        yield "", np.zeros(shape)
        return
    if not holds.fits(shape, extent):
        raise ValueError(f"a tensor of shape {list(shape)} cannot hold this {holds.kind}")
    request = _Request(holds, rng, math.prod(shape[:-1]), shape[-1] if shape else 1, *extent)
    earlier: list[Values] = []
    for edge, values in _KINDS[holds.kind](request):
        if not any(np.array_equal(values, other) for other in earlier):
            earlier.append(values)
            yield edge, values.reshape(shape)


def _counts(request: _Request) -> Draws:
    return _partitions(request, request.width, "group")


def _cu_seqlens(request: _Request) -> Draws:
    for edge, lengths in _partitions(request, request.width - 1, "sequence"):
        yield edge, np.pad(lengths.cumsum(1), ((0, 0), (1, 0)))


def _partitions(request: _Request, parts: int, item: str) -> Draws:
    total, least, most = request.size, request.least, request.most

    def partition(pinned: Mapping[int, int]) -> Values:
        return request.each_row(lambda: _partition(request, parts, pinned))

    yield "", partition({})
    if parts < 2:
        return
    last, short = parts - 1, "a shortest" if least else "an empty"
    shortest = f"the shortest {item}s" if least else f"empty {item}s"
    edges = {
        f"{short} first {item}": {0: least},
        f"{short} last {item}": {last: least},
        f"{shortest} in the middle": dict.fromkeys(range(1, last)[:2], least),
        f"{shortest} but for the last": dict.fromkeys(range(last), least),
        f"{shortest} but for the first": dict.fromkeys(range(1, parts), least),
        f"a first {item} of one token": {0: 1},
        f"{item}s of one token but for the first": dict.fromkeys(range(1, parts), 1),
        f"{item}s of equal length": dict.fromkeys(range(last), total // parts),
        f"a longest first {item}": {0: most} if most < total else {},
    }
    if tile := next((tile for tile in _TILES if tile < min(most, total - last * least)), None):
        edges[f"a first {item} of {tile} tokens"] = {0: tile}
        edges[f"a first {item} of {tile + 1} tokens"] = {0: tile + 1}
    for edge, pinned in edges.items():
        free, rest = parts - len(pinned), total - sum(pinned.values())
        is_allowed = all(least <= length <= most for length in pinned.values()) and free * least <= rest <= free * most
        if pinned and is_allowed:
            yield edge, partition(pinned)


def _partition(request: _Request, parts: int, pinned: Mapping[int, int]) -> Values:
    """Random lengths beside the pinned ones. None of them is empty if that can be helped."""
    lengths = np.array([pinned.get(at, 0) for at in range(parts)], dtype=np.int64)
    free = [at for at in range(parts) if at not in pinned]
    if not free:
        return lengths
    rest = request.size - int(lengths.sum())
    least = max(request.least, int(rest >= len(free)))
    spare = rest - least * len(free)
    cuts = np.sort(request.rng.randint(0, spare + 1, len(free) - 1, dtype=np.int64))
    lengths[free] = np.minimum(least + np.diff(cuts, prepend=0, append=spare), request.most)
    missing = request.size - int(lengths.sum())
    for at in request.rng.permutation(free):
        added = min(missing, request.most - int(lengths[at]))
        lengths[at] += added
        missing -= added
    return lengths


def _lengths(request: _Request) -> Draws:
    least, longest = request.least, request.size
    usual = request.rng.randint(min(max(least, 1), longest), longest + 1, request.shape, dtype=np.int64)
    yield "", usual
    yield "every length at its greatest", np.full_like(usual, longest)
    yield f"every length at {least}", np.full_like(usual, least)
    yield f"lengths of {least} and the greatest in turn", np.resize([least, longest], usual.shape)
    yield f"lengths of the greatest and {least} in turn", np.resize([longest, least], usual.shape)
    if least == 0 < longest:
        yield "every length at 1", np.ones_like(usual)
    near_tiles = [tile + step for step in (0, 1, -1) for tile in _TILES if least <= tile + step <= longest]
    if near_tiles:
        yield "lengths at the edges of tiles", np.resize(near_tiles, usual.shape)


def _block_table(request: _Request) -> Draws:
    blocks, width, rng = request.size, request.width, request.rng
    if request.holds.shared:
        usual = request.each_row(lambda: rng.permutation(blocks)[:width])
    else:
        usual = rng.permutation(blocks)[: request.rows * width].reshape(request.shape)
    yield "", usual
    in_order = np.arange(usual.size).reshape(request.shape) % blocks
    yield "the first blocks in order", in_order
    yield "the last blocks in reverse", blocks - 1 - in_order
    if request.holds.shared:
        yield "the same blocks in every row", np.repeat(usual[:1], request.rows, 0)


def _targets(request: _Request) -> Draws:
    ignored, rng, count = request.holds.ignore_index, request.rng, request.rows * request.width
    classes = np.setdiff1d(np.arange(request.size), [ignored])
    labels, position = classes[rng.randint(len(classes), size=count, dtype=np.int64)], np.arange(count)
    least = max(request.least, 1)
    is_counted = rng.uniform(size=count) < 0.75
    is_counted[rng.permutation(count)[:least]] = True
    yield "", np.where(is_counted, labels, ignored)
    yield "no ignored target", labels
    yield "only the first and the last class", np.resize(classes[[-1, 0]], count)
    half = max(least, count // 2)
    yield "the first half ignored", np.where(position >= count - half, labels, ignored)
    yield "the second half ignored", np.where(position < half, labels, ignored)
    yield "all but the end ignored", np.where(position >= count - least, labels, ignored)
    if request.least == 0:
        yield "every target ignored", np.full(count, ignored)


def _mask(request: _Request) -> Draws:
    for edge, kept in _kept(request):
        if request.holds.mask == "additive":
            yield edge, np.where(kept, 0.0, -np.inf)
        else:
            yield edge, ~kept if request.holds.mask == "hide" else kept


def _kept(request: _Request) -> Draws:
    rng, width, least = request.rng, request.width, max(request.least, 1)
    position = np.broadcast_to(np.arange(width), request.shape)
    order = rng.uniform(size=request.shape).argsort(1, kind="stable")
    usual = (rng.uniform(size=request.shape) < 0.6) | (order < least)
    yield "", usual
    yield "everything kept", np.ones_like(usual)
    lengths = rng.randint(least, width + 1, (request.rows, 1), dtype=np.int64)
    yield "padding on the right", position < lengths
    yield "padding on the left", position >= width - lengths
    yield "only the start of each row kept", position < least
    yield "only the end of each row kept", position >= width - least
    if request.least == 0:
        row = np.arange(request.rows)[:, None]
        yield "empty rows", usual & (row % 3 != 0) & (row != max(request.rows - 1, 2))
        yield "every row empty", np.zeros_like(usual)


def _probabilities(request: _Request) -> Draws:
    rng, width = request.rng, request.width
    # With this share spread evenly, even 70001 probabilities are all above zero in fp16.
    floor = 0.01 if request.holds.probabilities == "positive" else 0.0

    def normalized(weights: Values) -> Values:
        return np.asarray((1 - floor) * weights / weights.sum(1, keepdims=True) + floor / width)

    usual = rng.uniform(0.05, 1, request.shape) ** 2
    yield "", normalized(usual)
    yield "equal probabilities", normalized(np.ones(request.shape))
    yield "sharp peaks", normalized(10 ** rng.uniform(-8, 0, request.shape))
    is_chosen = np.arange(width) == np.resize([width - 1, 0, width // 2], (request.rows, 1))
    yield "one class that takes all", normalized(is_chosen * 1.0)
    if not floor:
        yield "some zeros", normalized(usual * (is_chosen | (rng.uniform(size=request.shape) < 0.5)))


def _permutation(request: _Request) -> Draws:
    yield "", request.each_row(lambda: request.rng.permutation(request.width))
    in_order = np.tile(np.arange(request.width), (request.rows, 1))
    yield "nothing moved", in_order
    yield "the order reversed", request.width - 1 - in_order


_KINDS: dict[str, Callable[[_Request], Draws]] = {
    "cu_seqlens": _cu_seqlens,
    "counts": _counts,
    "lengths": _lengths,
    "block_table": _block_table,
    "targets": _targets,
    "mask": _mask,
    "probabilities": _probabilities,
    "permutation": _permutation,
}
