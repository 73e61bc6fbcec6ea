"""Where an output fails: its worst element of each kind, and what the failing elements have in common."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..numerics.pieces import fetch
from ..numerics.spacing import rounded, ulp
from .limits import Limit
from .output import Block, Output
from .scores import Slice

# A common factor is the median of about so many failing elements.
_MOST_FACTORS = 2**12
# Of the error. A factor that half of the rows have leaves as much as it takes away.
_CLEARLY_LESS = 0.75


@dataclass(frozen=True)
class Symptoms:
    """What the failing elements of one output have in common."""

    elements: int = 0
    sign: int = 0  # +1 or -1 if all are too large, or too small, in magnitude
    factor: float | None = None  # if the whole output is this multiple of the reference
    overflow: bool = False  # all are infinite, where the reference is finite
    # All lie among the last `tail` of `length` positions: along the last dimension, and in row-major order.
    tails: tuple[tuple[int, int], ...] = ()
    worst_slice: Slice | None = None  # if they fail only together, as a row or a column


@dataclass(frozen=True)
class Miss:
    """The worst element that fails in one way, or a statistic of all elements that is over its limit."""

    kind: str
    index: list[int] | None
    got: float | None
    want: float | None
    allowed: float | None
    ratio: float  # the largest of all that fail so. The element is the one that is furthest over `allowed`
    symptoms: Symptoms = field(default_factory=Symptoms)
    pooled: str | None = None  # the statistic's name
    detail: str = ""


def index_of(position: int, shape: Sequence[int]) -> list[int]:
    """Of the element at that position in row-major order."""
    index = []
    for length in reversed(shape):
        position, within = divmod(position, length)
        index.append(within)
    return index[::-1]


def find_misses(limit: Limit, failing: Sequence[slice]) -> list[Miss]:
    """`failing` are the spans that hold a failing element, in order."""
    output = limit.output
    share = max(_MOST_FACTORS // len(failing), 1)
    nonfinite, inaccurate = _Failing("nonfinite", limit, share), _Failing("accuracy", limit, share)
    for block in map(output.block, failing):
        ratio = limit.ratios(block)
        at = (ratio > 1).nonzero().flatten()
        if _may_hold_nonfinite(output, block):
            want = block.target[at] if block.fmt is None else rounded(block.target[at], block.fmt)
            is_finite = block.y[at].isfinite() & want.isfinite()
            nonfinite.add(block, ratio, at[~is_finite])
            at = at[is_finite]
        inaccurate.add(block, ratio, at)
    return [found.miss() for found in (nonfinite, inaccurate) if found.count]


def _may_hold_nonfinite(output: Output, block: Block) -> bool:
    """Among its values, or among its targets once they are rounded."""
    if block.fmt is None or block.other is not None:
        return True
    return not (block.errors.is_finite and output.extent.peak <= block.fmt.max)


class _Failing:
    """The elements that fail in one way."""

    def __init__(self, kind: str, limit: Limit, factors_of_a_block: int) -> None:
        self._kind, self._limit, self._factors_of_a_block = kind, limit, factors_of_a_block
        self._width = limit.output.shape[-1] if limit.output.shape else 1
        self.count = 0
        self._first, self._first_column = limit.output.reference.numel(), self._width
        self._are_finite = self._are_overflows = True
        self._growths: set[float] = set()
        self._factors: list[float] = []
        self._ratio, self._multiple, self._position = 0.0, -1.0, 0
        self._worst: list[float] = []  # what it is, what it should be, and how far it may be off

    def add(self, block: Block, ratio: Tensor, at: Tensor) -> None:
        if not (count := at.numel()):
            return
        self.count += count
        start = block.span.start or 0
        got, want = block.y.index_select(0, at).double(), block.target.index_select(0, at)
        most = ratio.index_select(0, at).amax()
        multiple, worst = self._limit.multiples(block).index_select(0, at).max(0)
        is_wanted = want.isfinite()
        are_finite, are_overflows = (got.isfinite() & is_wanted).all(), (got.isinf() & is_wanted).all()
        growths = (got.abs() - want.abs()).sign_().aminmax()
        column = ((at + start) % self._width).min()
        found = fetch(most, at[worst], at[0], column, are_finite, are_overflows, multiple, *growths)
        self._first = min(self._first, start + int(found[2]))
        self._first_column = min(self._first_column, int(found[3]))
        self._are_finite &= bool(found[4])
        self._are_overflows &= bool(found[5])
        self._growths.update(found[7:])
        stride = math.ceil(count / self._factors_of_a_block)
        self._factors += (got[::stride] / want[::stride]).tolist()
        self._ratio = max(self._ratio, found[0])
        if found[6] > self._multiple:
            self._multiple, within = found[6], int(found[1])
            self._position = start + within
            allowed = self._limit.tolerances(block)
            self._worst = fetch(block.got[within].double(), block.target[within], allowed[within])

    def miss(self) -> Miss:
        output, (got, want, allowed) = self._limit.output, self._worst
        index = index_of(self._position, output.shape)
        width = allowed if math.isfinite(allowed) else None
        return Miss(self._kind, index, got, want, width, self._ratio, self._symptoms())

    def _symptoms(self) -> Symptoms:
        length = self._limit.output.reference.numel()
        tails = ((self._width - self._first_column, self._width), (length - self._first, length))
        if not self._are_finite:
            return Symptoms(self.count, overflow=self._are_overflows, tails=tails)
        sign = int(min(self._growths)) if len(self._growths) == 1 else 0
        factor = math.nan if any(map(math.isnan, self._factors)) else statistics.median(self._factors)
        fits = math.isfinite(factor) and all(self._fits(block, factor) for block in self._limit.output.blocks())
        return Symptoms(self.count, sign, factor if fits else None, tails=tails)

    def _fits(self, block: Block, factor: float) -> bool:
        slack = self._limit.allowed(block.span)
        if block.fmt is not None:
            slack = slack + ulp(block.target, block.fmt, 0.5)
        # The factor is itself known only to a rounding.
        rest = (block.y - factor * block.target).abs_()
        # A wide bound admits the factor also where only a few rows have it.
        is_better = rest.nansum() <= _CLEARLY_LESS * (block.y - block.target).abs_().nansum()
        return bool(is_better & ~(rest > 4 * max(1.0, abs(factor)) * slack).any())
