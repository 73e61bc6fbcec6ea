"""How much more than its loop a chunked delta rule may err, where the keys of nearby tokens overlap.

The loop takes out of the state what each key already finds there. A chunked kernel first adds up a whole chunk's terms,
rounds that sum, and takes the overlap out afterwards. The more the keys overlap, the more of the rounded sum cancels.
"""

import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

# So many of the first outer products are looked at.
_KEPT = 24
# A step of the loop may have up to three outer products, and the same key in several of them. Products that are so far
# apart belong to different steps, and for one of these distances they have the same role there.
_LAGS = (3, 4)
# A correct kernel's excess grows with the mean cosine of its keys. In chunks of 64, it has been up to 4.5 times that.
_PER_COSINE = 6.0
# From this excess on, the gradients of a chunk's last token get the errors of the whole next chunk.
REACHES_NEXT_CHUNK = 0.65 * _PER_COSINE
# From this one on, the keys lie nearly along one line, and each token gets the errors of its whole chunk.
ON_ONE_LINE = 0.85 * _PER_COSINE
# Over the root of their length. The cosines of random keys have a mean size of 0.8 times that.
_BY_CHANCE = 1.5


class Overlap:
    """Of the factors of the outer products in one run.

    If only one factor is a slice of a larger tensor, that is the key, since the other comes from the state.
    """

    def __init__(self) -> None:
        self._products = 0
        # By the side, by the shape and the dimensions of a vector, and by whether it is surely the key.
        self._factors: defaultdict[tuple[int, torch.Size, tuple[int, ...], bool], list[Tensor]] = defaultdict(list)

    def add(self, *factors: tuple[Tensor, Collection[int]]) -> None:
        """Each comes with the dimensions along which its vectors lie, counted from the end."""
        self._products += 1
        if self._products > _KEPT:
            return
        are_slices = [values.untyped_storage().nbytes() > values.nbytes for values, _ in factors]
        knows_key = sum(are_slices) == 1
        for side, (values, dims) in enumerate(factors):
            may_be_key = are_slices[side] or not knows_key
            if may_be_key and values.is_floating_point() and values.numel():
                self._factors[side, values.shape, tuple(dims), knows_key].append(values.detach().clone())

    def excess(self) -> float:
        """The factor on the errors of the emulated kernels. It is 1 for random keys."""
        most = 0.0
        for (_, _, dims, is_key), factors in self._factors.items():
            if len(factors) <= max(_LAGS):
                continue
            vectors = torch.stack(factors)
            lengths = torch.linalg.vector_norm(vectors, dim=dims, keepdim=True)
            directions = (vectors / lengths).nan_to_num_(0.0, 0.0, 0.0)
            by_chance = _BY_CHANCE / math.sqrt(vectors.numel() / lengths.numel())
            for lag in _LAGS:
                cosines = (directions[lag:] * directions[:-lag]).sum(dims)
                most = max(most, float(cosines.mean()))
                # Keys with one large channel overlap too, whatever its sign.
                if is_key and by_chance < 1:
                    most = max(most, (float(cosines.abs().mean()) - by_chance) / (1 - by_chance))
        return max(1.0, _PER_COSINE * most)
