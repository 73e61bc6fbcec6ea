"""How much each arithmetic step may round, under each promise."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..numerics.formats import Array, Format

# A bound above this share of a value says almost nothing about it.
UNVERIFIED_ABOVE = 0.1
# Sizes are capped, so that an exact infinity does not get an infinite error.
LARGEST = 1e305
# The bound of `low`, less its allowance for underflow: see `judge`.
LOW_WITHOUT_UNDERFLOW = "low without underflow"
# The bound of `fp32`, but with the casts that the reference spells, and a matmul may round an operand that was computed
# to the tested dtype, as tensor cores need. So may the result of a matmul that an activation follows, and results
# that the reference joins and computes with.
OPERANDS = "operands"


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
    textbook: bool = False  # whether sums may err as in the worst case

    @classmethod
    @functools.cache
    def at(
        cls, level: str, dtype: torch.dtype, *, special: bool = False, tf32: bool = False, textbook: bool = False
    ) -> "Roundoff":
        """`special` is for the `extreme` and `nonfinite` suites, whose huge values are data and not masks."""
        tested = Format.of(dtype)
        base = cls(tested, masks=not special, tf32=tf32 and level != "fp32", textbook=textbook)
        if tested.bits == 64:
            # Twice the usual, since the reference then rounds as much as the subject does.
            return replace(base, u=32 * 2.0**-53, tiny=16 * tested.tiny, limit=2.0**1000, tf32=False)
        if level in ("fp32", "tf32", OPERANDS):
            return replace(base, operands=level == OPERANDS)
        sub = 0.0 if level == LOW_WITHOUT_UNDERFLOW else tested.tiny * tested.eps
        return replace(base, us=tested.eps, sub=sub, limit=tested.max / 256 if special else base.limit)

    def without_storage(self) -> "Roundoff":
        return replace(self, us=0.0, sub=0.0) if self.us else self

    def local_of(self, size: Array, k: float) -> Array:
        """The error that a step of `k` roundoffs adds to a result of that size."""
        error: Array = size * (k * self.u + self.us)
        smallest = size.min(initial=np.inf)
        if smallest >= max(self.tiny, self.sub):
            error += self.tiny + self.sub
            return error
        error += self.tiny if smallest >= self.tiny else np.minimum(size * 16, self.tiny)
        if self.sub:
            error += np.minimum(size * 2, self.sub)
        return error

    def storing(self, out: Tensor) -> Array:
        """The part of a step's error that comes from storing its result in 16 bits."""
        size = magnitude(out).numpy(force=True)
        return np.asarray(size * self.us + np.minimum(size * 2, self.sub))

    def local(self, out: Tensor, k: float) -> Tensor:
        return torch.from_numpy(np.asarray(self.local_of(magnitude(out).numpy(force=True), k)))


def magnitude(tensor: Tensor) -> Tensor:
    return tensor.abs().clamp_(max=LARGEST)
