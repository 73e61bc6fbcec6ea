"""Fused weight norm in Triton: w = (g / |v|) v, with one norm for each index along the first or the last dim.

The kernels see `v` as `slices` slices of `length` elements. A program takes `TILE_SLICES` of them, and walks along them
twice: once to sum, and once to write. The first tile, the *head*, stays in registers, so a short slice is read once.
Arithmetic is fp32, and each output is rounded once, to nearest even.
"""

# Triton has no type information, so neither has its decorator.
# mypy: disallow-untyped-decorators=false

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

import harness

DEVICES = ("cpu", "cuda")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def _load(base: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(base + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def _store(base: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(base + offsets, values.to(base.dtype.element_ty), mask)


@triton.jit
def _tile(rows: tl.tensor, columns: tl.tensor, slices: tl.tensor, length: tl.tensor, FIRST_DIM: tl.constexpr) -> Any:
    """The offsets and the mask of the elements `columns` in the slices `rows`. Offsets are int64."""
    row, column = rows[:, None], columns[None, :].to(tl.int64)
    offsets = row * length + column if FIRST_DIM else column * slices + row
    return offsets, (row < slices) & (column < length)


# Triton would compile again for each size that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["slices", "length"])
def forward_kernel(
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    w_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    slices: tl.int64,
    length: tl.int64,
    FIRST_DIM: tl.constexpr,
    TILE_SLICES: tl.constexpr,
    TILE_LENGTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_SLICES + tl.arange(0, TILE_SLICES)
    in_range = rows < slices
    head, head_mask = _tile(rows, tl.arange(0, TILE_LENGTH), slices, length, FIRST_DIM)
    head_v = _load(v_ptr, head, head_mask)
    squares = head_v * head_v
    for start in range(TILE_LENGTH, length, TILE_LENGTH):
        offsets, mask = _tile(rows, start + tl.arange(0, TILE_LENGTH), slices, length, FIRST_DIM)
        v = _load(v_ptr, offsets, mask)
        squares += v * v

    # On a GPU, `tl.sqrt` and `/` are approximations.
    norms = tl.sqrt_rn(tl.sum(squares, 1))
    _store(norms_ptr, rows, norms, in_range)
    scale = tl.div_rn(_load(g_ptr, rows, in_range), norms)[:, None]

    _store(w_ptr, head, scale * head_v, head_mask)
    for start in range(TILE_LENGTH, length, TILE_LENGTH):
        offsets, mask = _tile(rows, start + tl.arange(0, TILE_LENGTH), slices, length, FIRST_DIM)
        _store(w_ptr, offsets, scale * _load(v_ptr, offsets, mask), mask)


@triton.jit(do_not_specialize=["slices", "length"])
def backward_kernel(
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    grad_w_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    grad_g_ptr: tl.tensor,
    slices: tl.int64,
    length: tl.int64,
    FIRST_DIM: tl.constexpr,
    TILE_SLICES: tl.constexpr,
    TILE_LENGTH: tl.constexpr,
) -> None:
    """grad_g = sum(grad_w v) / n, and grad_v = (g / n) (grad_w - v grad_g / n)."""
    rows = tl.program_id(0).to(tl.int64) * TILE_SLICES + tl.arange(0, TILE_SLICES)
    in_range = rows < slices
    head, head_mask = _tile(rows, tl.arange(0, TILE_LENGTH), slices, length, FIRST_DIM)
    head_v = _load(v_ptr, head, head_mask)
    head_grad_w = _load(grad_w_ptr, head, head_mask)
    products = head_grad_w * head_v
    for start in range(TILE_LENGTH, length, TILE_LENGTH):
        offsets, mask = _tile(rows, start + tl.arange(0, TILE_LENGTH), slices, length, FIRST_DIM)
        products += _load(grad_w_ptr, offsets, mask) * _load(v_ptr, offsets, mask)

    norms = _load(norms_ptr, rows, in_range)
    grad_g = tl.div_rn(tl.sum(products, 1), norms)
    _store(grad_g_ptr, rows, grad_g, in_range)
    scale = tl.div_rn(_load(g_ptr, rows, in_range), norms)[:, None]
    # Dividing step by step never forms n**3, which leaves fp32's range long before n does.
    along_v = tl.div_rn(grad_g, norms)[:, None]

    _store(grad_v_ptr, head, scale * (head_grad_w - along_v * head_v), head_mask)
    for start in range(TILE_LENGTH, length, TILE_LENGTH):
        offsets, mask = _tile(rows, start + tl.arange(0, TILE_LENGTH), slices, length, FIRST_DIM)
        grad_v = scale * (_load(grad_w_ptr, offsets, mask) - along_v * _load(v_ptr, offsets, mask))
        _store(grad_v_ptr, offsets, grad_v, mask)


def compiled_tile(length: int, dim: int) -> tuple[int, int]:
    """Each shape is a compilation, so a dim has only two: for short slices and for long ones."""
    if length <= 16:
        return 256, 16
    # Along the last dim, neighbours in memory belong to different slices, so a tile needs more of those to coalesce.
    return (8, 512) if dim == 0 else (32, 128)


def interpreted_tile(slices: int, length: int) -> tuple[int, int]:
    """Each step costs milliseconds, so this is large; but a size of 4099 still takes a second program or step."""
    tile_length = min(triton.next_power_of_2(max(length, 1)), 4096)
    return min(triton.next_power_of_2(max(slices, 1)), 4096, 2**16 // tile_length), tile_length


def _run(kernel: Any, dim: int, v: Tensor, *others: Tensor) -> None:
    slices, length = v.shape[dim], math.prod(v.shape[1:] if dim == 0 else v.shape[:-1])
    tile = compiled_tile(length, dim) if v.is_cuda else interpreted_tile(slices, length)
    grid = (triton.cdiv(slices, tile[0]),)
    # Triton launches on the current device, wherever the tensors are. A check interprets by itself, but a plain call
    # on the CPU has to ask for that.
    with torch.cuda.device(v.device) if v.is_cuda else harness.interpret_triton():
        kernel[grid](v, *others, slices, length, dim == 0, *tile, **OPTIONS)


class _WeightNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        w, norms = v.new_empty(v.shape), g.new_empty(g.shape, dtype=torch.float32)
        _run(forward_kernel, dim, v, g, w, norms)
        ctx.dim = dim
        ctx.save_for_backward(v, g, norms)
        ctx.mark_non_differentiable(norms)
        return w, norms

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_w: Tensor, _grad_norms: Tensor) -> tuple[Tensor, Tensor, None]:
        v, g, norms = ctx.saved_tensors
        grad_v, grad_g = v.new_empty(v.shape), g.new_empty(g.shape)
        _run(backward_kernel, ctx.dim, v, g, norms, grad_w.contiguous(), grad_v, grad_g)
        return grad_v, grad_g, None


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """`w`, and the fp32 norms, which have `g`'s shape and no gradient. There is no eps: a slice of zeros gives NaN."""
    if v.device.type not in DEVICES:
        raise NotImplementedError(f"weight_norm is not currently implemented for the {v.device.type} device")
    if g.device != v.device:
        raise RuntimeError(f"weight_norm: v is on {v.device} and g is on {g.device}; move them to one device")
    if v.dtype not in DTYPES or g.dtype != v.dtype:
        raise RuntimeError(f"weight_norm: v and g must share fp16, bf16 or fp32; got {v.dtype} and {g.dtype}")
    # -1 is refused too, since torch's weight norm reads it as "the whole tensor".
    if v.dim() == 0 or dim not in (0, v.dim() - 1):
        raise RuntimeError(
            f"weight_norm: dim must be the first or the last of v's {v.dim()}, counted from 0; got {dim}"
        )
    shape = [size if index == dim else 1 for index, size in enumerate(v.shape)]
    if list(g.shape) != shape:
        raise RuntimeError(f"weight_norm: g must have the shape {shape}; got {list(g.shape)}")
    w, norms = _WeightNorm.apply(v.contiguous(), g.contiguous(), dim)  # type: ignore[no-untyped-call]
    return w, norms
