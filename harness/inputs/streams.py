"""Seeded random streams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import MT19937, RandomState
from numpy.random.bit_generator import ISeedSequence


class _NoEntropy(ISeedSequence):
    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.zeros(n_words, dtype)


def stream(seed: Sequence[int]) -> RandomState:
    """`RandomState(seed)`, which spends most of its time on a first state that the seed then replaces."""
    rng = RandomState(MT19937(_NoEntropy()))  # type: ignore[arg-type]
    rng.seed(list(seed))
    return rng
