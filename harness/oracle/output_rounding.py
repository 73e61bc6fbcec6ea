"""What the rounding of attention's output `O` adds to `dO . O`, as far as a softmax's backward can tell.

That step has neither `O` nor `dO`, but only the weights `p` and their gradient `dP`. The weights of one query and the
`dP` of another give the first one's `O` times the other's `dO`. A few such products show how large each `O` is.
"""

import math

import torch
from torch import Tensor

from ..numerics.pieces import spread_over
from .noise import Noise

# The rms of normal values, over their mean size. The mean is less swayed by a few large ones.
RMS_OVER_MEAN = 1.25
LEAST_KEYS = 4
_OTHER_QUERIES, _SOME_KEYS = 16, 64
# Of the usual `dO`. If all values lie along one line, a row's may seem smaller by chance.
_LEAST_SCALE = 0.7
# Times the median `dO`. One token with a massive activation would otherwise set the noise of all the others.
_OUTLIER = 8.0
# A rounding that all rows share is a single draw, and six emulated kernels may all have a small one.
_MARGIN_OF_ONE_DRAW = 2.0


class OutputRounding:
    """Its results have the shape of a sum over `keys`, and count in roundings of their terms."""

    def __init__(self, gradient: Tensor, weights: Tensor, keys: int) -> None:
        keys %= gradient.dim()
        others = [dim for dim in range(gradient.dim()) if dim != keys]
        queries = max(others, key=lambda dim: (min(gradient.shape[dim], _OTHER_QUERIES), dim))
        self._dims = queries, keys
        gradient, weights = (one.movedim(self._dims, (-2, -1)) for one in (gradient, weights))

        # What all values share drops out of a difference, so that follows `dO` alone.
        self._differences = gradient[..., spread_over(gradient.shape[-1], _SOME_KEYS)].diff()
        self._sizes = self._differences.abs().mean(-1, keepdim=True)
        some = spread_over(gradient.shape[-2], _OTHER_QUERIES)
        self._shares = _shares_in_a_mean(self._sizes[..., some, :])
        self._usual_size = self._shares.mT @ self._sizes[..., some, :]

        products = weights @ gradient[..., some, :].mT
        self._products = products.sub_(products @ self._shares)
        self._variation = self._products.abs() @ self._shares

    def deviation(self) -> Tensor:
        """The norm of each row's `dO * O`."""
        scale = (self._sizes / self._usual_size).clamp_(min=_LEAST_SCALE).mul_(self._sizes.sign())
        return self._as_sum(scale.mul_(self._variation).mul_(RMS_OVER_MEAN))

    def shared(self, noise: Noise, eps: float) -> Tensor:
        """A random error for rows whose outputs are under an `eps` apart. Those round alike, so their errors add up."""
        directions = self._products / self._variation
        apart = (directions - directions.roll(_OTHER_QUERIES + 1, -2)).abs_() @ self._shares
        alike = apart.div_(-eps).add_(1).clamp_(min=0)
        *heads, _, count = self._differences.shape
        mix = noise.standard((*heads, count, 1), apart).div_(math.sqrt(count))
        errors = (self._differences @ mix).div_(self._usual_size)
        return self._as_sum(errors.mul_(self._variation).mul_(alike.sqrt_()).mul_(_MARGIN_OF_ONE_DRAW))

    def _as_sum(self, rows: Tensor) -> Tensor:
        return torch.nan_to_num(rows, 0.0, 0.0, 0.0).movedim((-2, -1), self._dims)


def _shares_in_a_mean(sizes: Tensor) -> Tensor:
    """Of each query, by the size of its `dO`. Padded ones have none, and count as little as outliers do."""
    # `nanmedian` raises on CUDA in torch's deterministic mode.
    median = sizes.masked_fill(sizes == 0, math.nan).nanquantile(0.5, -2, keepdim=True)
    counts = sizes.sign().mul_(sizes <= _OUTLIER * median)
    return counts / counts.sum(-2, keepdim=True)
