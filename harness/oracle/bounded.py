"""Values with their errors, and arithmetic on both, in which `closed_forms` writes its formulas.

Each step gives the error that its rule in `rules/` gives. It is several times quicker, since it does not go through
torch's dispatcher, and knows only finite values of ordinary size. For anything else it raises `Unusual`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, from_numpy

from ..numerics.formats import Array
from .findings import Observer
from .gates import gate_slack
from .roundoff import LARGEST, Roundoff
from .rules.linear import error_of_sum


class Unusual(Exception):
    """The op must be followed step by step."""


@dataclass(frozen=True)
class Steps:
    """What the steps of one formula share."""

    roundoff: Roundoff
    observer: Observer
    backward: bool

    def operand(self, values: Array, inherited: Array | None) -> "Bounded":
        """`inherited` is None if the values are exact."""
        size = self._size(values)
        error = size * self.roundoff.u
        if inherited is not None:
            if not math.isfinite(inherited.max()):
                raise Unusual
            np.maximum(error, inherited, out=error)
        return Bounded(self, values, size, error, inherited)

    def rounded(self, values: Array, roundoffs: int = 1) -> "Bounded":
        """A step's result with the error of its own rounding. The caller adds what it inherits."""
        size = self._size(values)
        error = self.roundoff.local_of(size, roundoffs)
        self.saw_rounding(values)
        return Bounded(self, values, size, error, error)

    def below_maximum(self, scores: Array, inherited: Array | None, dim: int) -> "Bounded":
        """`scores - scores.max(dim)`. Unlike any other operand, these may hold a mask of -inf."""
        top = scores.max(dim, keepdims=True)
        top_error = None
        if inherited is not None:
            above = (scores + inherited).max(dim, keepdims=True) - top
            below = top - (scores - inherited).max(dim, keepdims=True)
            top_error = np.maximum(above, below)
        maximum = self.operand(top, top_error)

        read_error = np.minimum(np.abs(scores), LARGEST)
        read_error *= self.roundoff.u
        if inherited is not None:
            np.maximum(read_error, inherited, out=read_error)
        values = scores - top
        size = np.minimum(-values, LARGEST)
        error = self.roundoff.local_of(size, 1)
        error += read_error
        error += maximum.error
        self.saw_rounding(values)
        return Bounded(self, values, size, error, error)

    def saw_rounding(self, values: Array) -> None:
        self.observer.saw_rounding(from_numpy(values), backward=self.backward)

    def saw_function(self, *, is_exponential: bool = False) -> None:
        if not self.backward:
            self.observer.saw_activation(is_exponential=is_exponential)

    def _size(self, values: Array) -> Array:
        size: Array = np.abs(values)
        if not size.max() <= self.roundoff.limit:
            raise Unusual
        return size


@dataclass
class Bounded:
    steps: Steps
    values: Array
    size: Array
    error: Array  # as a step reads it: never less than one roundoff
    inherited: Array | None  # as a sum reads it: None if the values are exact

    def __add__(self, other: "Bounded | float") -> "Bounded":
        other = self._operand(other)
        return self._with_both_errors(self.values + other.values, other)

    def __sub__(self, other: "Bounded") -> "Bounded":
        return self._with_both_errors(self.values - other.values, other)

    def __rsub__(self, number: float) -> "Bounded":
        return self._operand(number) - self

    def __mul__(self, other: "Bounded | float") -> "Bounded":
        other = self._operand(other)
        result = self.steps.rounded(self.values * other.values)
        result.error += self.error * (other.size + other.error)
        result.error += other.error * self.size
        return result

    def __truediv__(self, other: "Bounded | float") -> "Bounded":
        other = self._operand(other)
        room = other.size - other.error
        if not room.min() > 0:
            raise Unusual
        result = self.steps.rounded(self.values / other.values)
        result.error += (self.error + result.size * other.error) * (1 / room)
        return result

    def _operand(self, other: "Bounded | float") -> "Bounded":
        if isinstance(other, Bounded):
            return other
        size = np.array(abs(float(other)))
        return Bounded(self.steps, np.array(float(other)), size, size * self.steps.roundoff.u, None)

    def _with_both_errors(self, values: Array, other: "Bounded") -> "Bounded":
        result = self.steps.rounded(values)
        result.error += self.error
        result.error += other.error
        return result

    def exp(self) -> "Bounded":
        self.steps.saw_function(is_exponential=True)
        powers = from_numpy(self.values).exp().numpy()
        return self._function(powers, from_numpy(self.values + self.error).exp_().numpy() - powers)

    def log(self) -> "Bounded":
        self.steps.saw_function()
        logarithms = np.log(self.values)
        return self._function(logarithms, logarithms - np.log(self._lowest()))

    def rsqrt(self) -> "Bounded":
        self.steps.saw_function()
        roots = 1 / np.sqrt(self.values)
        return self._function(roots, 1 / np.sqrt(self._lowest()) - roots)

    def erf(self) -> "Bounded":
        """It is steepest at zero, so it moves furthest when its operand moves that way. So do the next two."""
        self.steps.saw_function()
        values = from_numpy(self.values).erf().numpy()
        return self._function(values, np.abs(values) - from_numpy(self.size - self.error).erf_().numpy())

    def tanh(self) -> "Bounded":
        self.steps.saw_function()
        values = from_numpy(self.values).tanh().numpy()
        return self._function(values, np.abs(values) - from_numpy(self.size - self.error).tanh_().numpy())

    def sigmoid(self) -> "Bounded":
        self.steps.saw_function()
        values = from_numpy(self.values).sigmoid().numpy()
        moved = from_numpy(self.values - np.copysign(self.error, self.values)).sigmoid_().numpy()
        return self._function(values, np.abs(moved - values))

    def _lowest(self) -> Array:
        lowest: Array = self.values - self.error
        if not lowest.min() > 0:
            raise Unusual
        return lowest

    def _function(self, values: Array, change: Array) -> "Bounded":
        """`change` is how far the result moves when the operand moves by its error."""
        if not math.isfinite(change.max()):
            raise Unusual
        result = self.steps.rounded(values, roundoffs=2)
        result.error += change
        return result

    def gated(self, gate: "Bounded") -> "Bounded":
        """The product with a sigmoid, which is allowed the slack of `gates`."""
        slack = gate_slack(self.steps.roundoff, from_numpy(gate.values)).numpy()
        result = self * gate
        result.error += slack * self.size
        return result

    def sum(self, dims: Sequence[int], *, mean: bool = False) -> "Bounded":
        """The summed dimensions are kept, with a length of 1."""
        roundoff, axes = self.steps.roundoff, tuple(dims)
        terms = math.prod(self.values.shape[dim] for dim in dims)

        def summed(values: Array) -> Tensor:
            total = values.sum(axes, keepdims=True)
            return from_numpy(total / terms if mean else total)

        out, total = summed(self.values), summed(self.size)
        if not total.max() * terms <= roundoff.limit:
            raise Unusual
        spread = None
        if roundoff.us:
            squares = summed(self.values * self.values)
            spread = (squares / terms if mean else squares).sqrt()
        error = error_of_sum(roundoff, out, terms, total, spread)
        if self.inherited is not None:
            error += summed(self.inherited)
        self.steps.saw_rounding(out.numpy())
        if not self.steps.backward:
            self.steps.observer.saw_depth(1)
        return Bounded(self.steps, out.numpy(), out.abs().numpy(), error.numpy(), error.numpy())
