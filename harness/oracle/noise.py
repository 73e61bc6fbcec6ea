"""Seeded uniform noise that is made on the device that needs it, and is the same on every device.

torch's generators differ between devices, and take several times as long. This is SplitMix64 (Steele et al. 2014),
which hashes a counter. Each of a word's bytes gives one value.
"""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

# As signed numbers, since torch has no arithmetic for unsigned ones. Its products wrap around.
_STEP, _FIRST, _SECOND = (word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
# Values are made so many ahead, or a small tensor would pay for each call of the hash.
_LEAST_ON_CPU, _LEAST_ON_ACCELERATOR = 2**15, 2**21


class Noise:
    """One stream of values in (-1, 1). How it is cut into draws does not change them."""

    def __init__(self, seed: int) -> None:
        self._position = random.Random(seed).getrandbits(62)
        self._ahead: Tensor | None = None  # the values from `_position` on

    def draw(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """In float32. The caller may write to them."""
        count = math.prod(shape)
        if self._ahead is None or len(self._ahead) < count or self._ahead.device != device:
            least = _LEAST_ON_CPU if device.type == "cpu" else _LEAST_ON_ACCELERATOR
            self._ahead = _values(self._position, max(count, least), device)
        drawn, self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += count
        return drawn.view(shape)

    def standard(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """With a variance of 1, in the dtype and on the device of that tensor."""
        return self.draw(shape, like.device).to(like.dtype).mul_(math.sqrt(3))


def _values(start: int, count: int, device: torch.device) -> Tensor:
    first_word, skipped = divmod(start, 8)
    words = torch.arange((skipped + count + 7) // 8, device=device).add_(first_word).mul_(_STEP)
    _fold(words, 30).mul_(_FIRST)
    _fold(words, 27).mul_(_SECOND)
    levels = _fold(words, 31).view(torch.int8)[skipped : skipped + count]
    return levels.float().add_(0.5).mul_(1 / 128)


def _fold(words: Tensor, shift: int) -> Tensor:
    """`words ^= words >> shift`, as if they had no sign."""
    kept = torch.tensor(2 ** (64 - shift) - 1, device="cpu")
    return words.bitwise_xor_((words >> shift).bitwise_and_(kept))
