"""Split-KV decoding (Dao et al. 2023, "Flash-Decoding for long-context inference").

A single query cannot fill a GPU, so each split of the cache gets its own block. A second kernel then weighs the
splits' fp32 outputs by their log-sum-exp. Decoding has no backward.
"""

import math

import torch
from tiling import TILE, accumulator, dot, tiles
from torch import Tensor


def _attend_to_split(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over these keys alone, both in fp32."""
    weighted, total = accumulator(q), accumulator(q[..., :1])
    maximum = torch.full_like(total, -math.inf)
    for columns in tiles(k.shape[-2]):
        scores = dot(q, k[..., columns, :].mT, q.dtype) / math.sqrt(q.shape[-1])
        new_maximum = torch.maximum(maximum, scores.amax(-1, keepdim=True))
        weights = (scores - new_maximum).exp()
        rescale = (maximum - new_maximum).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        weighted = weighted * rescale + dot(weights, v[..., columns, :], q.dtype)
        maximum = new_maximum
    return weighted / total, maximum + total.log()


def split_kv_decode(q: Tensor, k: Tensor, v: Tensor, *, splits: int = 3) -> Tensor:
    """`k` and `v` are [batch, heads, length, head size], and `q` has a length of 1. A short cache gets fewer splits."""
    if splits < 1:
        raise ValueError(f"splits is {splits}; give at least 1")
    length = k.shape[-2]
    split_length = TILE * math.ceil(length / (TILE * splits))
    outputs, log_sum_exps = [], []
    for start in range(0, length, split_length):
        split = slice(start, start + split_length)
        out, log_sum_exp = _attend_to_split(q, k[..., split, :], v[..., split, :])
        outputs.append(out)
        log_sum_exps.append(log_sum_exp)
    shares = torch.stack(log_sum_exps).softmax(0)
    return (shares * torch.stack(outputs)).sum(0).to(q.dtype)


def split_kv_decode_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
