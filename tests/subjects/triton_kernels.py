"""Small Triton kernels, with wrappers as people write them for a GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _row_sum(x_ptr, out_ptr, columns, OTHER: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * columns + lanes, lanes < columns, OTHER)
    tl.store(out_ptr + row, tl.sum(x.to(tl.float32)))


def row_sum(x, other=0.0):
    out = x.new_empty(len(x))
    _row_sum[(len(x),)](x.contiguous(), out, x.shape[1], other, triton.next_power_of_2(x.shape[1]))
    return out


def row_sum_without_other(x):
    return row_sum(x, None)


def row_sum_reference(x):
    return x.sum(1)


def row_sum_for_cuda(x):
    assert x.is_cuda
    assert triton.runtime.driver.active.get_current_target().backend == "cuda"
    with torch.cuda.device(x.device):
        assert torch.cuda.get_device_properties(x.device).multi_processor_count > 0
        return row_sum(x) + torch.zeros(len(x), dtype=x.dtype, device="cuda")


def faulty_row_sum_for_cuda(x):
    assert x.is_cuda
    return row_sum(x, 0.5)


def no_kernel_for_cuda(x):
    assert x.is_cuda, "needs a GPU"
    return x.sum(1)


def mistake_for_cuda(x):
    assert x.is_cuda, "needs a GPU"
    raise ValueError("its own mistake")


def row_sum_with_fallback(x, other=0.0):
    return row_sum(x, other) if x.is_cuda else x.sum(1)


def row_sum_by_device_type(x):
    return row_sum(x, 0.5) if x.device.type == "cuda" else x.sum(1)


def row_sum_after_warmup(x):
    assert _row_sum.warmup(x, x, 1, 0.0, 1, grid=(1,)).n_regs > 0
    return row_sum(x)


@triton.jit
def _product(a_ptr, b_ptr, out_ptr, PRECISION: tl.constexpr):
    lanes = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out_ptr + lanes, tl.dot(tl.load(a_ptr + lanes), tl.load(b_ptr + lanes), input_precision=PRECISION))


def product(a, b, precision=None):
    out = torch.empty_like(a)
    _product[(1,)](a, b, out, precision)
    return out


@triton.autotune([triton.Config({"BLOCK": block}) for block in (2, 16, 32, 64)], key=["count"])
@triton.heuristics({"IS_EVEN": lambda args: args["count"] % args["BLOCK"] == 0})
@triton.jit
def tuned_doubling(x_ptr, out_ptr, count, SPOILT: tl.constexpr, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    tl.static_assert(BLOCK >= 16)
    assert BLOCK != -SPOILT
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if IS_EVEN else lanes < count
    tl.store(out_ptr + lanes, tl.load(x_ptr + lanes, mask) * (3 if BLOCK == SPOILT else 2), mask)


def doubled(x, spoilt=0):
    """The config whose block is `spoilt` is wrong, and that whose block is `-spoilt` raises."""
    out = torch.empty_like(x)
    tuned_doubling[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), spoilt)
    return out


@triton.jit
def _with_assembly(x_ptr):
    tl.store(x_ptr, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x_ptr)], tl.float32, True, 1))


def with_assembly(x):
    _with_assembly[(1,)](out := x.clone())
    return out


@triton.jit
def _with_mistake(x_ptr):
    tl.store(x_ptr + tl.arange(0, 3), 0.0)


def with_mistake(x):
    _with_mistake[(1,)](out := x.clone())
    return out
