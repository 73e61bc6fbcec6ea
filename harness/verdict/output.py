"""One output beside its reference, cut into blocks so that no step needs memory for all of it."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import Extent, blocks, cut
from ..numerics.spacing import as_held, elements, rounded
from ..oracle.expectation import Expectation, Key
from . import ratios

# An output whose largest value lies between these has errors and bounds that float32 holds.
_LEAST_ORDINARY, _MOST_ORDINARY = 2.0**-60, 2.0**100


class Errors:
    """How far values are from their reference, beyond their own rounding."""

    def __init__(self, y: Tensor, r: Tensor, towards: Tensor, fmt: Format, stochastic: bool) -> None:
        self.y = y
        self.excess = ratios.finite_excess(y, towards, fmt, stochastic=stochastic)
        self.most_excess = self.excess.amax().item()
        self.is_finite = math.isfinite(self.most_excess)
        if not self.is_finite:
            self.excess = ratios.excess(y.double(), r, fmt, stochastic=stochastic)


class Block:
    """Some elements of an output. `target` is the reference, or else the second implementation."""

    def __init__(self, output: "Output", span: slice) -> None:
        self.span, self._stochastic, self._spreads_nan = span, output.stochastic, output.spreads_nan
        self.fmt = output.fmt
        self.got, self.r = cut(output.got, span), cut(output.reference, span)
        self.y = self._values(self.got, output.precision)
        self.other = None if output.other is None else self._values(cut(output.other, span), torch.float64)
        self.target = self.r if self.other is None else self.other
        self._integers = None if output.integers is None else cut(output.integers, span)

    def _values(self, given: Tensor, precision: torch.dtype) -> Tensor:
        """fp8 may overflow to its largest value, or to infinity, or to NaN if it has none. This makes all infinite."""
        y, r, fmt = given.to(precision), self.r, self.fmt
        if fmt is None or fmt.bits > 8:
            return y
        overflows = rounded(r, fmt).isinf() & (y == r.sign() * fmt.max)
        if not fmt.has_infinity:
            # Near the end of the range, an allowed error may overflow too.
            overflows |= y.isnan() & (r.abs() > fmt.max / 2)
        return torch.where(overflows, r * math.inf, y)

    @cached_property
    def towards(self) -> Tensor:
        """`r - y`, taken in float64 and kept as `y` is."""
        if self.y.dtype == torch.float64:
            return self.r - self.y
        wide = self.y.double()
        return torch.sub(self.r, wide, out=wide).float()

    @cached_property
    def errors(self) -> Errors:
        assert self.fmt is not None
        return Errors(self.y, self.r, self.towards, self.fmt, self._stochastic)

    @cached_property
    def other_errors(self) -> Errors:
        assert self.fmt is not None
        assert self.other is not None
        return Errors(self.other, self.r, self.r - self.other, self.fmt, self._stochastic)

    @cached_property
    def size(self) -> Tensor:
        """Of the reference."""
        return self.r.abs() if self.y.dtype == torch.float64 else self.r.float().abs_()

    @cached_property
    def undefined(self) -> Tensor:
        return self.r.isnan()

    @property
    def must_be_nan(self) -> Tensor:
        return self.undefined if self._spreads_nan else torch.zeros_like(self.undefined)

    @cached_property
    def equal(self) -> Tensor:
        """To the target as the format rounds it. A NaN that the inputs do not explain is not judged."""
        if self._integers is not None:
            # float64 cannot tell large integers apart.
            return self.got == self._integers
        assert self.fmt is not None
        equal = ratios.same(self.y, rounded(self.r, self.fmt) if self.other is None else self.other)
        return equal if self._spreads_nan else equal | self.undefined

    def is_exact(self) -> bool:
        if self.fmt is None or self.other is not None or self._stochastic or not self.errors.is_finite:
            return bool(self.equal.all())
        if self.errors.most_excess != 0:
            return self.errors.most_excess < 0
        # A tie has two nearest values, and only the even one is exact.
        return not rounded(self.r, self.fmt).sub_(self.y).abs_().amax().item()


class Output:
    """Its tensors are flat, and on the reference's device. It keeps nothing else of the expectation alive."""

    def __init__(
        self, got: Tensor, key: Key, expected: Expectation[Key], other: Tensor | None, *, stochastic: bool, narrow: bool
    ) -> None:
        """With `narrow`, the errors are kept in float32 if that holds them."""
        self.reference, self.extent = expected.values[key], expected.extent(key)
        device = self.reference.device
        self.shape = (*got.shape, 2) if got.is_complex() else tuple(got.shape)
        self.fmt = Format.of(got.dtype) if got.is_floating_point() or got.is_complex() else None
        self.got = elements(got).to(device)
        self.other = None if other is None else elements(other).to(device)
        self.stochastic = stochastic
        self.integers = None
        if self.fmt is None:
            self.integers = elements(expected.outputs[key]).to(device) if other is None else self.other
            if expected.wraps_integers and self.integers is not None and other is None:
                self.integers = self.integers.to(got.dtype)
                self.reference = self.integers.double()
        elif self.fmt.is_scale:
            self.reference = as_held(self.reference, self.fmt)
            self.extent = Extent.of(self.reference)
        self.has_nan = math.isnan(self.extent.peak)
        self.spreads_nan = self.has_nan and expected.spreads_nan
        self.precision = torch.float32 if narrow and self._is_ordinary() else torch.float64
        self.spans = blocks(self.reference)
        # Each look at a small output would otherwise repeat the calls that are most of its cost.
        self._only = Block(self, self.spans[0]) if len(self.spans) == 1 else None

    def release(self, find: Callable[[], Tensor]) -> None:
        """Frees the reference of a large float output. `find` gives it again."""
        if self.fmt is not None and not self.fmt.is_scale and self._only is None:
            self._find_reference = find
            vars(self).pop("reference", None)

    @cached_property
    def reference(self) -> Tensor:
        return self._find_reference()

    def _is_ordinary(self) -> bool:
        if self.fmt is None or self.fmt.bits not in (16, 32) or self.other is not None or self.stochastic:
            return False
        return _LEAST_ORDINARY <= self.extent.peak <= _MOST_ORDINARY

    def block(self, span: slice) -> Block:
        return self._only or Block(self, span)

    def blocks(self) -> Iterator[Block]:
        return map(self.block, self.spans)
