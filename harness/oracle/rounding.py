"""The errors that an emulated kernel makes by rounding.

Each step rounds to a grid that is stretched at random. So each pair errs in its own way, and equal values alike.
"""

import functools
import random
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.spacing import EXPONENT_BITS, LAYOUTS
from .blocks import block_indices, block_size, part_of
from .first_run import FirstRun

# An error is kept in so many parts of an ulp, so that half an ulp fits in a byte.
_PARTS = 254
# Below this, new temporaries are quicker than views of old ones. Above, they would be fresh pages each time.
_LEAST_FOR_SCRATCH = 2**13


class _Constants(NamedTuple):
    """As tensors, since an op takes longer to wrap a Python number than to run on a small sample."""

    zero: Tensor
    exponent_bits: Tensor
    half_of_parts: Tensor
    offset: Tensor  # makes a number of ulps positive, and moves it by a half


@functools.cache
def _constants(eps: float, precision: torch.dtype, device: torch.device) -> _Constants:
    def number(value: float, dtype: torch.dtype = precision) -> Tensor:
        return torch.full((), value, dtype=dtype, device=device)

    exponent_bits = number(EXPONENT_BITS[precision], LAYOUTS[precision][0])
    return _Constants(number(0), exponent_bits, number(_PARTS / 2), number(2 / eps + 0.5))


class Roundings:
    """Those of one run, each `magnified` times too large. Given the `opposite` run, it uses up that one's errors.

    A run that `is_alone` keeps no errors for another.
    """

    def __init__(self, seed: int, magnified: float, opposite: "Roundings | None", *, is_alone: bool) -> None:
        self._rng, self._magnified, self._is_alone = random.Random(seed), magnified, is_alone
        self._is_first = opposite is None
        # Of each step of the first run, as int8.
        self.errors: FirstRun = FirstRun() if opposite is None else opposite.errors
        self._scratch: Tensor | None = None if opposite is None else opposite._scratch

    def apply(self, values: Tensor, fmt: Format, change: Tensor | None = None) -> None:
        """In place, to float32 or float64 values. `change` is filled with what that has added to them."""
        stretch = 2 ** self._rng.random()
        constants = _constants(fmt.eps, values.dtype, values.device)
        errors, is_mirrored = (None, False) if self._is_alone else self._errors_for(values)
        size = stretch * fmt.eps * self._magnified / (-_PARTS if is_mirrored else _PARTS)
        for index in block_indices(values):
            block = part_of(values, index)
            binades, parts = self._temporaries(block)
            torch.add(constants.zero, block, alpha=1 / stretch, out=binades)
            binades.view(constants.exponent_bits.dtype).bitwise_and_(constants.exponent_bits)
            binades.clamp_(fmt.tiny, fmt.last_binade)
            if not is_mirrored:
                torch.addcdiv(constants.offset, block, binades, value=1 / (stretch * fmt.eps), out=parts)
                # Beyond the format's range a value is a mask. It gets a whole number of ulps, and so no error.
                parts.clamp_(0.5, 4 / fmt.eps + 0.5).frac_()
                torch.sub(constants.half_of_parts, parts, alpha=_PARTS, out=parts)
            if errors is not None:
                kept = part_of(errors, index)
                parts.copy_(kept if is_mirrored else kept.copy_(parts))
            if change is None:
                # The parts come first, or each zero would pass through a slow subnormal product.
                block.addcmul_(parts, binades, value=size)
            else:
                block.add_(torch.addcmul(constants.zero, parts, binades, value=size, out=part_of(change, index)))

    def _errors_for(self, values: Tensor) -> tuple[Tensor, bool]:
        """Those that the first run made at this step, and True. Or else room for new ones."""
        if not self._is_first and (errors := self.errors.recall(values)) is not None:
            return errors, True
        errors = torch.empty_like(values, dtype=torch.int8)
        if self._is_first:
            self.errors.keep(errors, values)
        return errors, False

    def _temporaries(self, block: Tensor) -> tuple[Tensor, Tensor]:
        count = block.numel()
        if count < _LEAST_FOR_SCRATCH or not (block.is_cpu and block.is_contiguous()):
            return torch.empty_like(block), torch.empty_like(block)
        if self._scratch is None:
            self._scratch = block.new_empty(2 * block_size(block))
        first, second = self._scratch[: 2 * count].view(2, *block.shape).unbind()
        return first, second
