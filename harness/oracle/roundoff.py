"""How much each arithmetic step may round, under each promise."""

import functools
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from ..numerics.formats import Format
from .sizes import Size, size_of

# A bound above this share of a value says almost nothing about it.
UNVERIFIED_ABOVE = 0.1
# The bound of `low`, less its allowance for underflow: see `judge`.
LOW_WITHOUT_UNDERFLOW = "low without underflow"
# The bound of `fp32`, but with the casts that the reference spells, and a matmul may round an operand that was computed
# to the tested dtype, as tensor cores need. So may the result of a matmul that an activation follows, and results
# that the reference joins and computes with.
OPERANDS = "operands"
# Far wider than the errors of a kernel in fp32, and had without the run that samples that bound. It can only be missed.
BEYOND_FP32 = "beyond fp32"
# Far inside an ulp of 16 bits, and so tighter than the sampled bound of `fp32` needs to be. It can only be met.
NEARLY_EXACT = "nearly exact"
# The same for an output that such a kernel gives in fp32, such as a logsumexp.
EXACT_IN_FP32 = "exact in fp32"
# So small a share of an error is not worth a pass.
_NEGLIGIBLE = 2.0**-20
# No usual order adds more terms one after another. A loss over all logits would otherwise have no useful bound.
_MOST_IN_A_ROW = 2**18

Terms = TypeVar("Terms", bound=float | Tensor)


def drift_of_sum(terms: Terms) -> Terms:
    """How far a sum of so many terms may be off, in roundoffs of its result."""
    in_a_row = terms.clamp(max=_MOST_IN_A_ROW) if isinstance(terms, Tensor) else min(float(terms), _MOST_IN_A_ROW)
    return cast(Terms, terms**0.5 / 2 + in_a_row / 32)


@dataclass(frozen=True)
class Roundoff:
    """The constants of docs/error-model.md."""

    tested: Format
    u: float = 16 * 2.0**-24  # relative error of a step in fp32
    tiny: float = 16 * 2.0**-126  # what a step may flush to zero
    us: float = 0.0  # relative error of storing a step's result in 16 bits
    sub: float = 0.0  # what that storing may lose to underflow
    limit: float = 2.0**120  # above this, a kernel may have overflowed
    masks: bool = True  # whether a huge negative operand is taken for an attention mask
    tf32: bool = False
    operands: bool = False
    stored_matmuls: int = 0  # with `operands`, the results of the forward's first so many may round too
    stored_joins: bool = False  # with `operands`, so may computed values that the forward stacks or concatenates
    stored_terms: bool = False  # a recurrence's terms may round, though no other step does
    order_cancels: bool = False  # the order in which equal integers are sorted changes no output
    textbook: bool = False  # whether sums may err as in the worst case
    dtype: torch.dtype = torch.float64  # that holds sizes and errors
    precision: torch.dtype = torch.float64  # that holds the reference's own values

    @classmethod
    @functools.cache
    def at(
        cls,
        level: str,
        dtype: torch.dtype,
        *,
        special: bool = False,
        tf32: bool = False,
        textbook: bool = False,
        ordinary: bool = False,
    ) -> "Roundoff":
        """`special` is for the `extreme` and `nonfinite` suites, whose huge values are data and not masks.

        The errors of a sample with `ordinary` values are held in float32.
        """
        tested = Format.of(dtype)
        base = cls(tested, masks=not special, tf32=tf32 and level != "fp32", textbook=textbook)
        if tested.bits == 64:
            # Twice the usual, since the reference then rounds as much as the subject does.
            return replace(base, u=32 * 2.0**-53, tiny=16 * tested.tiny, limit=2.0**1000, tf32=False)
        if ordinary and not special:
            base = replace(base, dtype=torch.float32)
        if level in ("fp32", "tf32", OPERANDS):
            return replace(base, operands=level == OPERANDS)
        sub = 0.0 if level == LOW_WITHOUT_UNDERFLOW else tested.tiny * tested.eps
        return replace(base, us=tested.eps, sub=sub, limit=tested.max / 256 if special else base.limit)

    def without_storage(self) -> "Roundoff":
        return replace(self, us=0.0, sub=0.0) if self.us else self

    def in_float32(self) -> "Roundoff":
        return replace(self, precision=torch.float32)

    def size(self, tensor: Tensor) -> Size:
        return size_of(tensor, self.dtype)

    def local(self, out: Tensor, k: float) -> Tensor:
        return self.local_of(self.size(out), k)

    def local_of(self, size: Size, k: float) -> Tensor:
        """The error that a step of `k` roundoffs adds to a result of that size. It is a new tensor."""
        error = size.values * (k * self.u + self.us)
        self.add_underflow(error, size)
        return error

    def add_underflow(self, error: Tensor, size: Size) -> None:
        lost = self.tiny + self.sub
        if size.least * self.u * _NEGLIGIBLE > lost:
            return
        if size.least >= max(self.tiny, self.sub):
            error.add_(lost)
            return
        error.add_(size.values.clamp(max=self.tiny / 16), alpha=16)
        if self.sub > self.tiny:
            error.add_(size.values.clamp(max=self.sub / 2), alpha=2)

    def storing(self, size: Size) -> Tensor:
        """The part of a step's error that comes from storing its result in 16 bits."""
        error = size.values * self.us
        if self.sub > self.tiny:
            error.add_(size.values.clamp(max=self.sub / 2), alpha=2)
        return error


def rounding_to(fmt: Format, size: Tensor) -> Tensor:
    """The most that values of that size may lose in that format."""
    return (size * fmt.eps).add_(size.clamp(max=fmt.tiny * fmt.eps / 2), alpha=2)


def add_product(error: Tensor, first: Tensor | float, second: Tensor | float) -> None:
    """`error += first * second`, in one pass."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        error.addcmul_(first, second)
    elif isinstance(first, Tensor):
        error.add_(first, alpha=float(second))
    elif isinstance(second, Tensor):
        error.add_(second, alpha=first)
    else:
        error.add_(first * second)
