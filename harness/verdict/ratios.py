"""The verdict on each element, as a ratio of its error to its bound. Above 1 it fails.

In all of these, `y` holds values of the format and `r` is the float64 reference. A NaN in `r` gives 0: the caller
decides whether `y` must be NaN there. A NaN in `y` alone gives infinity, unless the bound is infinite.
"""

import math

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import blocks, cut
from ..numerics.spacing import LAYOUTS, binades, operand
from ..oracle.roundoff import UNVERIFIED_ABOVE

# In eps. A wider bound would hide a gain of 2% in bf16, or a 16-bit accumulator of a few dozen terms.
_LOOSE = 1.5
# Short of a whole gap, since a value that the format holds exactly must stay as it is.
_ALMOST_WHOLE = 1 - 2.0**-31


def _gap(y: Tensor, towards: Tensor, fmt: Format, times: float) -> Tensor:
    """The distance from a finite `y` to its neighbour on one side. Below a power of two, that is half as much."""
    integers = LAYOUTS[y.dtype][0]
    # As `nextafter` would, several times faster: where the signs differ, the bits of the size drop by one.
    inward = towards.view(integers).bitwise_xor(y.view(integers))
    inward.bitwise_right_shift_(operand(8 * y.element_size() - 1, inward))
    # The gaps are all the same up to the end of the first normal binade, and these sizes stay inside it.
    inward += y.abs().clamp_min_(1.5 * fmt.tiny).view(integers)
    return binades(inward.view(y.dtype)).mul_(operand(fmt.eps * times, y))


def finite_excess(y: Tensor, towards: Tensor, fmt: Format, *, stochastic: bool = False) -> Tensor:
    """`excess`, given `r - y`. It is negative where there is room to spare, and not finite where `y` or `r` is not."""
    return towards.abs().sub_(_gap(y, towards, fmt, _ALMOST_WHOLE if stochastic else 0.5))


def excess(y: Tensor, r: Tensor, fmt: Format, *, stochastic: bool = False) -> Tensor:
    """The distance from `r` to the nearest real number that rounds to `y`, or may under stochastic rounding."""
    r = torch.where(y.isinf(), r.clamp(-fmt.top, fmt.top), r)
    y = y.clamp(-fmt.top, fmt.top)
    distance = finite_excess(y, r - y, fmt, stochastic=stochastic).clamp_min_(0.0)
    return distance.masked_fill_(y.isnan(), math.inf).masked_fill_(r.isnan(), 0.0)


def excess_between(first: Tensor, second: Tensor, fmt: Format) -> Tensor:
    """The distance between the real numbers that round to `first` and those that round to `second`."""
    first, second = first.clamp(-fmt.top, fmt.top), second.clamp(-fmt.top, fmt.top)
    apart = second - first
    gaps = _gap(first, apart, fmt, 0.5) + _gap(second, -apart, fmt, 0.5)
    distance = apart.abs_().sub_(gaps).clamp_min_(0.0).nan_to_num_(nan=math.inf, posinf=math.inf)
    return distance.masked_fill_(first.isnan() & second.isnan(), 0.0)


def over(distance: Tensor, bound: Tensor) -> Tensor:
    """`distance / bound`, where no distance meets any bound and an infinite bound admits anything."""
    return (distance / bound).nan_to_num_(nan=0.0, posinf=math.inf, neginf=0.0)


def same(first: Tensor, second: Tensor) -> Tensor:
    """Equality in which NaN equals NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def is_tight(bound: Tensor, size: Tensor, typical: float) -> Tensor:
    """1 where a bound is finite, and small beside the element's own size or beside the typical one. Elsewhere 0."""
    beyond = torch.sub(bound, size.clamp_min(typical), alpha=UNVERIFIED_ABOVE)
    return beyond.le_(operand(0.0, beyond))


def is_loose(bound: Tensor, reference: Tensor, dtype: torch.dtype) -> bool:
    """Whether the bound leaves room for a fault that is worth the ensemble's runs."""
    margin = 0.0
    for span in blocks(reference):
        sizes = cut(reference, span).abs()
        is_wide = torch.sub(cut(bound, span), sizes, alpha=_LOOSE * Format.of(dtype).eps).gt_(operand(0.0, sizes))
        is_nonzero = sizes.gt_(operand(0.0, sizes))
        margin += torch.sub(10 * is_wide.dot(is_nonzero), is_nonzero.sum(), alpha=9).item()
    # Nine in ten of those that are not zero.
    return margin > 0


def is_unbounded(bound: Tensor) -> bool:
    """After a tie, as in a max-pool of clamped values, even the fp32 bound may say nothing of most elements."""
    infinite = sum(int(cut(bound, span).isinf().count_nonzero()) for span in blocks(bound))
    return infinite > bound.numel() / 2
