"""Casts to and from fp8, and the scaled matmul, with their formulas."""

import torch
from torch import Tensor


def cast(x: Tensor, to: torch.dtype) -> Tensor:
    return x.to(to)


def unchanged(x: Tensor, to: torch.dtype) -> Tensor:
    """A cast computes nothing. The verdict asks that its result be this value, correctly rounded."""
    return x.clone()


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, to: torch.dtype) -> Tensor:
    """`b` has one row for each output column, as a linear layer's weight has. cuBLAS takes no other layout."""
    return torch._scaled_mm(a, b.t(), scale_a, scale_b, out_dtype=to)


def scaled_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, to: torch.dtype) -> Tensor:
    return (scale_a * a) @ (scale_b * b).t()
