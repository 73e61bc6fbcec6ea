"""Random values that are quick to make on any device, and the same on all of them.

Each element is a quantile of its distribution, picked by the exclusive or of a random number for its block and one
for its place in the block. This is simple tabulation hashing, under which any three elements are independent.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..numerics.formats import rounded_tensor

# A prime, so that the blocks do not line up with a kernel's rows or tiles.
_BLOCK = 4093
_INDEX_BITS = 16
_SPARE_BITS = 15
_QUANTILES: dict[str, Callable[[Tensor], Tensor]] = {"normal": torch.special.ndtri, "positive": torch.clone}
_WIDE_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


def tabulated(
    suite: str, shape: Sequence[int], dtype: torch.dtype, seed: Sequence[int], device: torch.device
) -> Tensor:
    """Like the values of the suite `normal` or `positive`."""
    count = math.prod(shape)
    bits = np.random.PCG64(list(seed))
    hashes = _numbers(bits, min(count, _BLOCK), device)
    if count > _BLOCK:
        of_blocks = _numbers(bits, math.ceil(count / _BLOCK), device)
        hashes = (of_blocks[:, None] ^ hashes).view(-1)[:count]
    values = _table(suite, dtype, device).index_select(0, hashes >> _SPARE_BITS)
    if dtype in _WIDE_INTEGERS:
        # With so few distinct values, a large tensor's rounding errors would repeat, and look like a bias.
        values.view(_WIDE_INTEGERS[dtype]).bitwise_xor_(hashes & (2**_SPARE_BITS - 1))
    return values.view(tuple(shape))


def _numbers(bits: np.random.PCG64, count: int, device: torch.device) -> Tensor:
    raw = bits.random_raw(count) >> (64 - _INDEX_BITS - _SPARE_BITS)
    return torch.from_numpy(raw.astype(np.int32)).to(device)


@functools.cache
def _table(suite: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    # In their own order, one bit would decide the sign, and any two blocks would have like or opposite signs.
    ranks = np.random.RandomState(0).permutation(2**_INDEX_BITS)
    # A third, unlike a half, fills every bit of a float64.
    shares = torch.from_numpy((ranks + 1 / 3) / 2**_INDEX_BITS)
    return rounded_tensor(_QUANTILES[suite](shares).numpy(), dtype).to(device)
