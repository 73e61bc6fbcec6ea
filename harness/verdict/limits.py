"""What an output's elements are held to: a derived bound, or a tolerance that the user wrote."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import cut, fetch
from ..numerics.spacing import rounded, ulp
from ..oracle.expectation import Expectation, Key
from ..oracle.roundoff import LOW_WITHOUT_UNDERFLOW, UNVERIFIED_ABOVE
from ..spec.parts import Tolerance
from . import ratios
from .output import Block, Errors, Output


class Limit(ABC):
    output: Output
    level: str
    is_missed = False  # until a sweep finds an element that fails

    @abstractmethod
    def allowed(self, span: slice) -> Tensor:
        """How far those elements may be off."""

    @abstractmethod
    def ratios(self, block: Block) -> Tensor:
        """In float64. An element fails above 1."""

    @abstractmethod
    def verified(self, block: Block) -> Tensor:
        """Nonzero for the elements at which a wrong value would fail."""

    @abstractmethod
    def judged(self, block: Block) -> Tensor:
        """The elements that count in the output's figures."""

    def tolerances(self, block: Block) -> Tensor:
        """How far each element may be from its target, with its own last rounding. Messages and plots give these."""
        return self.allowed(block.span).double()

    def multiples(self, block: Block) -> Tensor:
        """Each element's error over its tolerance."""
        errors = (block.y.double() - block.target).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        return ratios.over(errors, self.tolerances(block)).masked_fill_(errors == math.inf, math.inf)

    def worst(self, block: Block) -> float:
        return self.ratios(block).amax().item()

    def count_verified(self, block: Block) -> int:
        return int(self.verified(block).sum())

    def is_blind(self) -> bool:
        """Whether half of the right values would pass, however many elements it verifies."""
        return False


class Derived(Limit):
    def __init__(self, output: Output, key: Key, expected: Expectation[Key], level: str) -> None:
        self.output, self.level, self.bound = output, level, expected.bound(key, level)
        self.least, self.most = fetch(*self.bound.aminmax()) if output.spans else (0.0, 0.0)
        self.is_finite = math.isfinite(self.most)
        self.is_all_tight = not output.has_nan and self.most <= UNVERIFIED_ABOVE * output.extent.rms
        self._tested = Format.of(expected.dtype)
        self._without_underflow = None
        may_hide = level == "low" and not self.is_finite and not expected.special and output.fmt is not None
        if may_hide and any(self._has_unexplained(block) for block in output.blocks()):
            self._without_underflow = expected.bound(key, LOW_WITHOUT_UNDERFLOW)

    def release(self, find: Callable[[str], Tensor]) -> None:
        """Frees the bound. `find` gives it again, from its level."""
        self._find_bound = partial(find, self.level)
        vars(self).pop("bound", None)

    @cached_property
    def bound(self) -> Tensor:
        return self._find_bound()

    def allowed(self, span: slice) -> Tensor:
        bound = cut(self.bound, span)
        return bound if self.output.precision == torch.float32 else bound.double()

    def tolerances(self, block: Block) -> Tensor:
        bound = super().tolerances(block)
        if block.fmt is not None:
            bound = bound + ulp(block.target, block.fmt, 0.5).masked_fill_(bound == 0, 0.0)
        return bound if block.other is None else 2 * bound

    def worst(self, block: Block) -> float:
        if block.fmt is None or block.other is not None or not block.errors.is_finite:
            return super().worst(block)
        return self.finite_ratios(block).amax().item() if block.errors.most_excess > 0 else 0.0

    def finite_ratios(self, block: Block) -> Tensor:
        """`ratios` of finite floats, in the block's own precision. They are negative where there is room to spare."""
        excess, bound = block.errors.excess, self.allowed(block.span)
        return excess / bound if self.least > 0 and self.is_finite else ratios.over(excess, bound)

    def ratios(self, block: Block) -> Tensor:
        bound = self.allowed(block.span).double()
        if block.fmt is None:
            apart = (block.y - block.target).abs_().clamp_min_(1.0).nan_to_num_(nan=math.inf, posinf=math.inf)
            return ratios.over(apart.masked_fill_(block.equal, 0.0), bound if block.other is None else 2 * bound)
        own = self._against_reference(block, block.errors, bound)
        if block.other is None:
            return own
        worse = torch.maximum(own, self._against_reference(block, block.other_errors, bound))
        pair = ratios.over(ratios.excess_between(block.y, block.other, block.fmt), 2 * bound)
        # Two values may be as far apart as the lowest and the highest that would pass.
        width = rounded(block.r + bound, block.fmt) - rounded(block.r - bound, block.fmt)
        passes = block.equal | (worse <= 1) | ((block.y - block.other).abs_() <= width)
        if_passing = pair.clamp_max(1.0).masked_fill_(pair.isinf() | block.equal, 0.0)
        return torch.where(passes, if_passing, torch.maximum(pair, worse))

    def _against_reference(self, block: Block, errors: Errors, bound: Tensor) -> Tensor:
        y, excess = errors.y, errors.excess.double().clamp_min(0.0)
        ratio = ratios.over(excess, bound)
        if errors.is_finite:
            return ratio
        if self._without_underflow is not None:
            # Underflow may cost accuracy, but it does not excuse a division by zero on ordinary data.
            strict = ratios.over(excess, cut(self._without_underflow, block.span).double())
            ratio = torch.where(self._unexplained(block, y), strict, ratio)
        if self.level == "low":
            near_overflow = block.r.abs() > self._tested.max / 2
            ratio.masked_fill_(near_overflow & (y == block.r * math.inf), 0.0)
        return ratio.masked_fill_((block.must_be_nan & ~y.isnan()) | ((ratio > 1) & y.isinf()), math.inf)

    def _unexplained(self, block: Block, y: Tensor) -> Tensor:
        return ~y.isfinite() & self.allowed(block.span).isinf() & block.r.isfinite()

    def _has_unexplained(self, block: Block) -> bool:
        return any(bool(self._unexplained(block, y).any()) for y in (block.y, block.other) if y is not None)

    def verified(self, block: Block) -> Tensor:
        bound = self.allowed(block.span)
        if block.fmt is None:
            return bound == 0
        is_tight = ratios.is_tight(bound, block.size, self.output.extent.rms)
        return is_tight.masked_fill_(block.must_be_nan, 1.0) if self.output.spreads_nan else is_tight

    def count_verified(self, block: Block) -> int:
        return block.r.numel() if self.is_all_tight and block.fmt is not None else super().count_verified(block)

    def is_blind(self) -> bool:
        """A bound that is small beside the rms may still be larger than each element."""
        output = self.output
        if self.is_all_tight or output.fmt is None or not 0 < output.extent.peak < math.inf:
            return False
        return not any((2 * self.allowed(block.span) < block.size).any() for block in output.blocks())

    def judged(self, block: Block) -> Tensor:
        judged = (self.allowed(block.span) < math.inf) & ~block.undefined
        has_others = self.is_missed and (self.output.has_nan or not self.is_finite)
        return judged | (self.ratios(block) > 1) if has_others else judged


class Explicit(Limit):
    level = "explicit"

    def __init__(self, output: Output, tolerance: Tolerance, *, keeps_signs: bool) -> None:
        """With `keeps_signs`, an exact zero must have the sign of its target."""
        self.output, self._tolerance, self._keeps_signs = output, tolerance, keeps_signs

    def allowed(self, span: slice) -> Tensor:
        tolerance, fmt, r = self._tolerance, self.output.fmt, cut(self.output.reference, span)
        if tolerance.exact or fmt is None:
            return torch.zeros_like(r)
        size = r.abs().nan_to_num_(nan=0.0, posinf=0.0)
        if tolerance.ulp is not None:
            allowed = ulp(size, fmt).mul_(tolerance.ulp)
        else:
            allowed = size.mul_(tolerance.rtol or 0.0).add_(tolerance.atol or 0.0)
        return allowed if self.output.other is None else 2 * allowed

    def ratios(self, block: Block) -> Tensor:
        if self._tolerance.exact or block.fmt is None:
            equal = block.equal
            if self._keeps_signs and block.fmt is not None and block.fmt.has_negative_zero:
                equal = equal & ((block.y.signbit() == block.target.signbit()) | block.undefined)
            return torch.full_like(block.r, math.inf).masked_fill_(equal, 0.0)
        distance = (block.y - block.target).abs_()
        if self.output.has_nan or not math.isfinite(distance.amax().item()):
            is_excused = block.equal & ~block.y.isfinite()
            if not self.output.spreads_nan:
                is_excused |= block.undefined
            distance.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(is_excused, 0.0)
        return ratios.over(distance, self.allowed(block.span))

    def verified(self, block: Block) -> Tensor:
        allowed = self.allowed(block.span)
        # A tolerance that an output of zeros would meet tests nothing.
        is_telling = (allowed < block.size) | (allowed == 0)
        return is_telling & ~block.undefined | block.must_be_nan if self.output.has_nan else is_telling

    def judged(self, block: Block) -> Tensor:
        return ~block.undefined
