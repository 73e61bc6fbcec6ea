"""Values with their errors, and arithmetic on both, in which `closed_forms` writes its formulas.

Each step gives the error that its rule in `rules/` gives. It is many times quicker: it does not go through torch's
dispatcher, it holds even the values in the errors' dtype, and an error that is a share of its value is just a number.
It knows only finite values of ordinary size. For anything else it raises `Unusual`.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .findings import Observer
from .gates import gate_slack
from .roundoff import Roundoff, add_product
from .rules.linear import error_of_sum
from .rules.pointwise import SHORT_STEP, exp, rise_of_exp
from .sizes import LARGEST, ORDINARY_LEAST, ORDINARY_MOST, Size, extremes

# About so many steps of a formula may each flush a value to zero.
_FLUSHES = 4


class Unusual(Exception):
    """The op must be followed step by step."""


class Steps:
    """What the steps of one formula share."""

    def __init__(self, roundoff: Roundoff, observer: Observer, backward: bool) -> None:
        self.roundoff, self.observer, self.backward = roundoff, observer, backward
        # In an ordinary sample, what float32 loses to underflow is so little that it is added once, at the end.
        self._adds_underflow_once = roundoff.dtype == torch.float32
        self._adds_underflow_each_step = not self._adds_underflow_once or roundoff.sub > roundoff.tiny
        self._largest_factor = 1.0

    def operand(self, values: Tensor, inherited: Tensor | None) -> "Bounded":
        """`inherited` is None if the values are exact."""
        values = values.to(self.roundoff.dtype)
        self._largest_factor = max(self._largest_factor, require_ordinary(values))
        if inherited is None:
            return Bounded(self, values, self.roundoff.u, None, is_exact=True)
        found = Bounded(self, values, 0.0, None)
        found.rest = torch.maximum(found.size * self.roundoff.u, inherited)
        return found

    def rounded(self, values: Tensor, roundoffs: int, share: float, rest: Tensor | None) -> "Bounded":
        """A step's result, which adds its own rounding to the error that it inherits. It takes `rest` over."""
        roundoff = self.roundoff
        result = Bounded(self, values, share + roundoffs * roundoff.u + roundoff.us, rest)
        self.observer.saw_rounding(values, backward=self.backward)
        if self._adds_underflow_each_step:
            result.rest = torch.zeros_like(values) if rest is None else rest
            roundoff.add_underflow(result.rest, Size(result.size, 0.0, math.inf))
        return result

    def below_maximum(self, scores: Tensor, inherited: Tensor | None, dim: int) -> "Bounded":
        """`scores - scores.max(dim)`. Unlike any other operand, these may hold a mask of -inf."""
        roundoff = self.roundoff
        scores = scores.to(roundoff.dtype)
        top = scores.amax(dim, keepdim=True)
        require_ordinary(top)
        shifted = scores - top
        error = scores.abs().clamp_(max=LARGEST[roundoff.dtype]).mul_(roundoff.u)
        top_error = top.abs().mul_(roundoff.u)
        if inherited is not None:
            torch.maximum(error, inherited, out=error)
            above = (shifted + inherited).amax(dim, keepdim=True)
            below = (shifted - inherited).amax(dim, keepdim=True).neg_()
            top_error = torch.maximum(top_error, torch.maximum(above, below))
        return self.rounded(shifted.clamp_(min=-LARGEST[roundoff.dtype]), 1, 0.0, error.add_(top_error))

    def saw_function(self, *, exponentials: int = 0) -> None:
        if not self.backward:
            self.observer.saw_activation(exponentials=exponentials)

    def finished(self, result: "Bounded", out: Tensor) -> Tensor:
        """The errors of `out`, which holds what torch gave for the formula's result."""
        error = result.new_error().reshape(out.shape)
        least, most = extremes(error)
        if not math.isfinite(most):
            raise Unusual
        lost = _FLUSHES * self.roundoff.tiny * self._largest_factor
        if self._adds_underflow_once and least < lost / SHORT_STEP:
            error.add_(out.sign().to(error.dtype).abs_(), alpha=lost)
        return error


def require_ordinary(values: Tensor) -> float:
    """Gives the largest size."""
    least, most = extremes(values)
    if not (-least <= ORDINARY_MOST and most <= ORDINARY_MOST):
        raise Unusual
    return max(-least, most)


class Bounded:
    """Its error is `share * size + rest`, and never less than one roundoff."""

    def __init__(
        self, steps: Steps, values: Tensor, share: float, rest: Tensor | None, *, is_exact: bool = False
    ) -> None:
        self.steps, self.values, self.share, self.rest = steps, values, share, rest
        self.is_exact = is_exact  # a sum reads such values without a roundoff
        self._size: Tensor | None = None

    @property
    def size(self) -> Tensor:
        if self._size is None:
            self._size = self.values.abs()
        return self._size

    def new_error(self) -> Tensor:
        return self.size * self.share if self.rest is None else self.rest.add(self.size, alpha=self.share)

    def _add_error_to(self, error: Tensor) -> None:
        if self.share:
            error.add_(self.size, alpha=self.share)
        if self.rest is not None:
            error.add_(self.rest)

    def __add__(self, other: "Bounded | float") -> "Bounded":
        return self._with_both_errors(self.values + (other.values if isinstance(other, Bounded) else other), other)

    def __sub__(self, other: "Bounded") -> "Bounded":
        return self._with_both_errors(self.values - other.values, other)

    def __rsub__(self, number: float) -> "Bounded":
        return self._with_both_errors(number - self.values, number)

    def _with_both_errors(self, values: Tensor, other: "Bounded | float") -> "Bounded":
        """One of the two has the result's shape."""
        if not isinstance(other, Bounded):
            return self.steps.rounded(values, 1, 0.0, self.new_error().add_(abs(other) * self.steps.roundoff.u))
        larger, smaller = (self, other) if self.values.shape == values.shape else (other, self)
        error = larger.new_error()
        if smaller.values.shape == values.shape:
            smaller._add_error_to(error)
        else:
            error.add_(smaller.new_error())
        return self.steps.rounded(values, 1, 0.0, error)

    def __mul__(self, other: "Bounded | float") -> "Bounded":
        if not isinstance(other, Bounded):
            rest = None if self.rest is None else self.rest * abs(other)
            return self.steps.rounded(self.values * other, 2, self.share, rest)
        rest = None
        if self.rest is not None:
            rest = self.rest * other._highest()
        if other.rest is not None:
            rest = other.rest * self._raised() if rest is None else self._add_raised(rest, other.rest)
        share = self.share + other.share + self.share * other.share
        return self.steps.rounded(self.values * other.values, 1, share, rest)

    def _raised(self) -> Tensor:
        """Its size, with the share that is error."""
        return self.size * (1 + self.share) if self.share > SHORT_STEP / 8 else self.size

    def _add_raised(self, error: Tensor, factor: Tensor) -> Tensor:
        return error.addcmul_(factor, self.size, value=1 + self.share)

    def _highest(self) -> Tensor:
        """Its size, with all of its error."""
        return self._raised() if self.rest is None else self.rest.add(self.size, alpha=1 + self.share)

    def __truediv__(self, other: "Bounded | float") -> "Bounded":
        """A divisor has few elements, such as one for each row."""
        if not isinstance(other, Bounded):
            return self * (1 / other)
        other_error = other.new_error()
        room = _positive(other.size - other_error)
        result = Bounded(self.steps, self.values / other.values, 0.0, None)
        rest = result.size * (other_error.add_(other.size, alpha=self.share) / room)
        if self.rest is not None:
            rest.addcmul_(self.rest, room.reciprocal_())
        found = self.steps.rounded(result.values, 1, 0.0, rest)
        found._size = result.size
        return found

    def square(self) -> "Bounded":
        """As `pow(x, 2)`, which is a library function."""
        self.steps.saw_function()
        result = self * self
        result.share += self.steps.roundoff.u
        return result

    def exp(self) -> "Bounded":
        self.steps.saw_function(exponentials=self.values.numel())
        powers = exp(self.values)
        result = self.steps.rounded(powers, 2, 0.0, rise_of_exp(self.values, powers, self.new_error()))
        result._size = powers
        return result

    def log(self) -> "Bounded":
        """Of positive values, as the next two are."""
        self.steps.saw_function()
        return self.steps.rounded(self.values.log(), 2, 0.0, self._log_of_fall())

    def rsqrt(self) -> "Bounded":
        self.steps.saw_function()
        roots = self.values.rsqrt()
        return self.steps.rounded(roots, 2, 0.0, self._log_of_fall().mul_(0.5).expm1_().mul_(roots))

    def sqrt(self) -> "Bounded":
        """As `pow(x, 0.5)`, whose exponent is read with a roundoff too."""
        self.steps.saw_function()
        roots = self.values.sqrt()
        share = self._log_of_fall().mul_(-0.5).expm1_().neg_()
        share.add_(roots.log().abs_(), alpha=self.steps.roundoff.u)
        return self.steps.rounded(roots, 2, 0.0, share.mul_(roots))

    def _log_of_fall(self) -> Tensor:
        """`log(values / (values - error))`, without a difference that cancels."""
        error = self.new_error()
        return error.div_(_positive(self.values - error)).log1p_()

    def erf(self) -> "Bounded":
        return self._steepest_at_zero(torch.erf, lambda _: exp(-self.values.square()).mul_(2 / math.sqrt(math.pi)))

    def tanh(self) -> "Bounded":
        return self._steepest_at_zero(torch.tanh, lambda values: 1 - values.square())

    def sigmoid(self) -> "Bounded":
        return self._steepest_at_zero(torch.sigmoid, lambda values: (1 - values).mul_(values))

    def _steepest_at_zero(self, function: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> "Bounded":
        """It moves furthest when its operand moves towards zero. `slope` gets the function's values."""
        self.steps.saw_function()
        values, error = function(self.values), self.new_error()
        if extremes(error)[1] <= SHORT_STEP:
            return self.steps.rounded(values, 2, 0.0, error.mul_(slope(values)))
        moved = function(self.values - error.copysign_(self.values))
        return self.steps.rounded(values, 2, 0.0, moved.sub_(values).abs_())

    def gated(self, gate: "Bounded") -> "Bounded":
        """The product with a sigmoid, which is allowed the slack of `gates`."""
        slack = gate_slack(self.steps.roundoff, gate.values)
        result = self * gate
        assert result.rest is not None
        add_product(result.rest, slack, self.size)
        return result

    def sum(self, dims: Sequence[int], *, mean: bool = False) -> "Bounded":
        """The summed dimensions are kept, with a length of 1."""
        steps, roundoff = self.steps, self.steps.roundoff
        terms = math.prod(self.values.shape[dim] for dim in dims)

        def summed(values: Tensor) -> Tensor:
            return values.mean(list(dims), keepdim=True) if mean else values.sum(list(dims), keepdim=True)

        out, total = summed(self.values), summed(self.size)
        spread = None
        if roundoff.us:
            spread = summed(self.values.square()).sqrt_()
            spread = spread.div_(math.sqrt(terms)) if mean else spread
        size = out.abs()
        error = error_of_sum(roundoff, Size(size, *extremes(size)), terms, total, spread)
        if not self.is_exact:
            error.add_(total, alpha=self.share)
        if self.rest is not None:
            error.add_(summed(self.rest))
        steps.observer.saw_rounding(out, backward=steps.backward)
        if not steps.backward:
            steps.observer.saw_depth(1)
        return Bounded(steps, out, 0.0, error)


def _positive(values: Tensor) -> Tensor:
    if not extremes(values)[0] >= ORDINARY_LEAST:
        raise Unusual
    return values
