"""Normalisations. Each takes its variance in two passes."""

from collections.abc import Sequence

from torch import Tensor


def _standardised(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    centred = x - x.mean(list(dims), keepdim=True)
    return centred * ((centred * centred).mean(list(dims), keepdim=True) + eps).rsqrt()


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Ba et al. 2016."""
    return _standardised(x, range(-len(shape), 0), eps) * weight + bias


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """Zhang and Sennrich 2019."""
    return x * ((x * x).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt() * weight


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Wu and He 2018."""
    normal = _standardised(x.reshape(len(x), groups, -1), [2], eps).reshape(x.shape)
    return normal * _per_channel(weight, x) + _per_channel(bias, x)


def batch_norm(
    x: Tensor, mean: Tensor | None, var: Tensor | None, weight: Tensor, bias: Tensor, training: bool = False
) -> Tensor:
    """Ioffe and Szegedy 2015, with torch's eps. In training, the statistics are the batch's."""
    if training or mean is None or var is None:
        normal = _standardised(x, [0, *range(2, x.dim())], 1e-5)
    else:
        normal = (x - _per_channel(mean, x)) * (_per_channel(var, x) + 1e-5).rsqrt()
    return normal * _per_channel(weight, x) + _per_channel(bias, x)
