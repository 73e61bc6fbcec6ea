"""Runs the commonest ops so that a large result lands in huge pages. Fresh small ones take longer than the op does."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..numerics.memory import gets_huge_pages, unwritten
from .call import tensors_in
from .private import Function, Op, aten, describe
from .products import product, suits_onednn
from .rules.linear import MATRIX_PRODUCTS, shape_of_product

# Each gets an op's tensors, and gives the shape of its result, or None if torch might lay that out in another order.
ShapeOf = Callable[[list[Tensor]], Sequence[int] | None]


def _of_largest(operands: list[Tensor]) -> Sequence[int] | None:
    """Of an op that goes element by element, or row by row."""
    shape = max(operands, key=Tensor.numel).shape
    for operand in operands:
        pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
        fits = operand.dim() <= len(shape) and all(own in (1, size) for own, size in pairs)
        if not (fits and operand.is_contiguous()):
            return None
    return shape


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor) -> Tensor:
    """Zeros for a row that is all masked. torch's own has no `out`."""
    aten("_softmax")(scores, dim, False, out=out)
    is_masked = scores.amax(dim, keepdim=True) == -math.inf
    return out.masked_fill_(is_masked, 0.0) if is_masked.any() else out


def _softmax_backward(*args: Any, out: Tensor) -> Any:
    return aten("_softmax_backward_data")(*args, grad_input=out)


def _forms() -> dict[Op, tuple[ShapeOf, Function]]:
    """By each op: the shape of its result, and a function that takes the memory for that as `out`."""
    forms: dict[Op, tuple[ShapeOf, Function]] = {}
    for name in MATRIX_PRODUCTS:
        forms[describe(aten(name, "default"))] = shape_of_product, aten(name, "out")
    for name in ("add", "sub", "mul", "div"):
        forms[describe(aten(name, "Tensor"))] = _of_largest, getattr(torch, name)
    for name in ("exp", "_softmax", "_log_softmax", "_log_softmax_backward_data"):
        forms[describe(aten(name, "default"))] = _of_largest, aten(name, "out")
    forms[describe(aten("_safe_softmax", "default"))] = _of_largest, _safe_softmax
    forms[describe(aten("_softmax_backward_data", "default"))] = _of_largest, _softmax_backward
    return forms


_FORMS = _forms()
# No op whose operands are all smaller is looked at. Attention's scores are far larger than its queries.
_LEAST_OPERAND = 2**16


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `op.run` gives, up to the order of a matmul's sums."""
    if kwargs or (form := _FORMS.get(op)) is None:
        return op.run(*args, **kwargs)
    shape_of, with_out = form
    operands = tensors_in(args)
    if max(map(Tensor.numel, operands), default=0) < _LEAST_OPERAND or not _are_plain_floats(args, operands):
        return op.run(*args)
    if shape_of is shape_of_product and suits_onednn(*operands[-2:]):
        result = product(*operands[-2:])
        return result.add_(operands[0]) if len(operands) == 3 else result
    shape, like = shape_of(operands), operands[0]
    if shape is None or not gets_huge_pages(shape, like.dtype):
        return op.run(*args)
    return with_out(*args, out=unwritten(shape, like.dtype, like.device))


def _are_plain_floats(args: tuple[Any, ...], operands: list[Tensor]) -> bool:
    """On the CPU, and of the dtype that the result will have."""
    dtype = operands[0].dtype
    for operand in operands:
        is_dense = type(operand) is Tensor and operand.layout == torch.strided
        if not (is_dense and operand.is_cpu and operand.dtype == dtype):
            return False
    has_other_dtype = any(isinstance(arg, complex | torch.dtype) and arg is not dtype for arg in args)
    return dtype.is_floating_point and not has_other_dtype
