"""Weight normalisation (Salimans and Kingma 2016): w = (g / |v|) v, with one norm for each index along `dim`."""

from torch import Tensor


def norms(v: Tensor, dim: int | None) -> Tensor:
    """With `dim` None, one norm for the whole tensor."""
    if dim is None:
        return v.square().sum().sqrt()
    others = [other for other in range(v.dim()) if other != dim % v.dim()]
    return (v.square().sum(others, keepdim=True) if others else v.square()).sqrt()


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """There is no eps, so a slice of zeros gives NaN."""
    return g / norms(v, dim) * v


def weight_norm_and_norms(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """As fused kernels return it: the norms are kept for the backward, and have no gradient of their own."""
    n = norms(v, dim)
    return g / n * v, n.detach()
