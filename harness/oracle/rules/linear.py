"""Sums of terms, and sums of products: reductions, matmuls, convolutions, average pools, scatters that add."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Errors
from ..partial_sums import FEW_TERMS
from ..private import Op
from ..products import product
from ..roundoff import Roundoff, add_product, drift_of_sum, rounding_to
from ..sizes import ORDINARY_LEAST, ORDINARY_MOST, Size, size_of, square_root_
from .movement import misplaced, moved
from .ordering import change
from .registry import Rule, rule, rule_for

Terms = Sequence[float | Tensor]
# From about this length on, an FFT is quicker than a direct convolution.
_LONG_FILTER = 32
# The matmuls whose result has the rows of one operand and the columns of the other, in each entry of a batch.
MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


def shape_of_product(operands: list[Tensor]) -> tuple[int, ...]:
    """Of the result of one of the `MATRIX_PRODUCTS`."""
    return (*operands[-2].shape[:-1], *operands[-1].shape[-1:])


@rule("sum nansum mean trace")
def reduction(call: Call) -> Errors:
    source, roundoff, is_mean = call.args[0], call.roundoff, call.op.name == "mean"
    terms = source.numel() / max(call.out.numel(), 1)
    size = call.shadow.size(source) if source.dtype == roundoff.precision else None
    if size is None or not _is_ordinary(call, size):
        return summed(call, [terms], mean=is_mean)

    def reduced(values: Tensor) -> Tensor:
        return call.op.run(values, *call.args[1:], **{k: v for k, v in call.kwargs.items() if k != "dtype"})  # type: ignore[no-any-return]

    spread = None
    if roundoff.us:
        squares = reduced(size.values.square())
        spread = square_root_(squares.div_(terms) if is_mean else squares)
    error = error_of_sum(roundoff, call.shadow.size(call.out), terms, reduced(size.values), spread)
    if (inherited := call.shadow.get(source)) is not None:
        error += reduced(inherited)
    return [error]


@rule("mm bmm mv dot vdot addmm addmv baddbmm addbmm")
def matmul(call: Call) -> Errors:
    roundoff, left = call.roundoff, call.data[-2]
    may_mask = len(call.data) == 3 and roundoff.masks and call.shadow.size(call.args[0]).most > roundoff.limit
    if may_mask and (is_masked := call.args[0] < -roundoff.limit).any():
        return [_error_with_mask(call, is_masked)]
    terms = left.shape[-1] * (left.shape[0] if call.op.name == "addbmm" else 1) + len(call.data) - 2
    is_scaled = any(factor != 1 for factor in _factors(call, abs).values())
    if not (roundoff.tf32 or roundoff.textbook or is_scaled or call.op.name == "addbmm"):
        sizes = [call.shadow.size(operand) for operand in call.data]
        if all(_is_ordinary(call, size) for size in sizes) and sizes[-2].most * sizes[-1].most <= ORDINARY_MOST:
            return [_error_of_matmul(call, terms, [size.values for size in sizes])]
    return summed(call, [terms], products=True)


def _error_with_mask(call: Call, is_masked: Tensor) -> Tensor:
    """A product may be added to an attention mask, as with `add`. That is no sum which has overflowed."""
    bias = call.args[0].masked_fill(is_masked, 0.0)
    if (inherited := call.shadow.get(call.args[0])) is not None:
        call.shadow.put(bias, inherited.masked_fill(is_masked, 0.0))
    args = (bias, *call.args[1:])
    error = matmul(replace(call, args=args, outputs=[call.op.run(*args, **call.kwargs)]))[0]
    assert error is not None
    return error + call.roundoff.local(call.out, 2).masked_fill_(~is_masked, 0.0)


def _is_ordinary(call: Call, size: Size) -> bool:
    """Whether sums of such terms, and of their squares, neither overflow nor vanish in the errors' dtype."""
    is_float = call.out.dtype == call.roundoff.precision
    return call.roundoff.masks and is_float and ORDINARY_LEAST <= size.most <= ORDINARY_MOST


def _error_of_matmul(call: Call, terms: int, sizes: list[Tensor]) -> Tensor:
    """What `summed` gives, with fewer matmuls: the operands' errors ride on the one that sums the terms' sizes."""
    roundoff = call.roundoff
    share = float(_share_of_total(roundoff, terms))
    errors = [call.shadow.get(operand) for operand in call.data]
    raised = []
    for position, (size, error) in enumerate(zip(sizes, errors, strict=True)):
        if error is not None and roundoff.operands:
            error = errors[position] = rounding_to(roundoff.tested, size).add_(error)
        raised.append(size if error is None else size.add(error, alpha=1 / share))
    (left, right), (left_error, right_error) = sizes[-2:], errors[-2:]
    if left_error is None or right_error is None:
        total = product(raised[-2], raised[-1])
    else:
        total = product(raised[-2], right).add_(product(left + left_error, right_error), alpha=1 / share)
    squares = product(left.square(), right.square()) if roundoff.us else None
    if len(sizes) == 3:
        total += raised[0]
        squares = None if squares is None else squares.addcmul_(sizes[0], sizes[0])
    spread = None if squares is None else square_root_(squares)
    return error_of_sum(roundoff, call.shadow.size(call.out), terms, total, spread)


@rule("convolution")
def convolution(call: Call) -> Errors:
    terms = call.named["weight"].numel() / max(call.out.shape[1], 1) + 1
    return _with_transform_noise(call, summed(call, [terms], products=True))


@rule("convolution_backward")
def convolution_backward(call: Call) -> Errors:
    upstream, source, weight = call.args[:3]
    # Some kernels also return gradients that were not asked for, so each output is told apart by its shape.
    per_input, per_weight = weight.numel() / max(source.shape[1], 1), upstream.numel() / max(upstream.shape[1], 1)
    wants_input = call.named["output_mask"][0]
    terms = [per_input if wants_input and position == 0 else per_weight for position in range(len(call.outputs))]
    return _with_transform_noise(call, summed(call, terms, products=True))


def _with_transform_noise(call: Call, errors: Errors) -> Errors:
    """An FFT spreads its fp32 roundoff over the whole result. It is allowed for a long filter, and in 16 bits."""
    roundoff = call.roundoff
    is_long = max(call.named["weight"].shape[2:]) >= _LONG_FILTER
    if not (is_long or roundoff.us or roundoff.operands) or not roundoff.masks:
        return errors
    for out, error in zip(call.outputs, errors, strict=True):
        if error is not None and out.numel():
            error += roundoff.u * out.abs().nan_to_num(0.0, 0.0).max()
    return errors


@rule("avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward")
def average_pool(call: Call) -> Errors:
    kernel = call.named["kernel_size"]
    rank = 3 if "3d" in call.op.name else 2
    kernel, stride = ((sizes * rank)[:rank] for sizes in (kernel, call.named["stride"] or kernel))
    divisor = abs(call.named["divisor_override"] or math.prod(kernel))
    if not call.op.name.endswith("backward"):
        return summed(call, [math.prod(kernel)], mean=True, count=divisor)
    windows = math.prod(math.ceil(size / step) for size, step in zip(kernel, stride, strict=True))
    return summed(call, [windows], mean=True, count=divisor)


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_average_pool(call: Call) -> Errors:
    sizes = (max(call.args[0].numel(), 1), max(call.out.numel(), 1))
    return summed(call, [max(sizes) / min(sizes)], mean=True)


@rule(
    """cumsum scatter_add index_add col2im unfold_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward"""
)
def accumulation(call: Call) -> Errors:
    """The number of terms differs from element to element, so the op itself counts them."""
    roundoff, factors = call.roundoff, _factors(call, lambda factor: 1)
    is_plain = call.out.dtype == roundoff.precision and factors == _factors(call, abs) and "dtype" not in call.kwargs
    is_plain = is_plain and all(_is_ordinary_or_zero(call, operand) for operand in call.data)
    dtype = roundoff.dtype if is_plain else torch.float64
    terms = call.rerun(lambda t: torch.ones(t.shape, dtype=dtype, device=t.device), **factors)
    if is_plain:
        return misplaced(call, [_error_of_accumulation(call, terms[0])])
    errors = summed(call, terms)
    if errors and errors[0] is not None and adds_into(call.op, rule_for(call.op)):
        errors = [torch.where(terms[0] > 1, errors[0], call.shadow.wide(call.args[0]))]
    return misplaced(call, errors)


def adds_into(op: Op, rule: Rule | None) -> bool:
    """Whether the op adds to some elements of its first operand, or sets them, and leaves the others as they are."""
    return op.name in ("scatter_add", "index_add") or rule is put


def _is_ordinary_or_zero(call: Call, operand: Tensor) -> bool:
    if operand.dtype != call.roundoff.precision:
        return False
    size = call.shadow.size(operand)
    return _is_ordinary(call, size) or not operand.any()


def _error_of_accumulation(call: Call, terms: Tensor) -> Tensor:
    """What `summed` gives, in the errors' own dtype, and with no work on the elements to which nothing is added."""
    shadow, roundoff = call.shadow, call.roundoff
    error = torch.zeros_like(terms) if call.exact(call.data) else call.rerun(shadow.dense)[0]
    reached = (terms.flatten() > 1).nonzero().flatten() if adds_into(call.op, rule_for(call.op)) else None

    def taken(values: Tensor) -> Tensor:
        return values if reached is None else values.take(reached)

    total = taken(call.rerun(lambda t: shadow.size(t).values)[0])
    spread = square_root_(taken(call.rerun(lambda t: shadow.size(t).values.square())[0])) if roundoff.us else None
    own = error_of_sum(roundoff, roundoff.size(taken(call.out.detach())), taken(terms), total, spread)
    return error.add_(own) if reached is None else error.put_(reached, own, accumulate=True)


@rule("logcumsumexp")
def running_logsumexp(call: Call) -> Errors:
    """Each step adds an absolute error, and later steps never magnify it."""
    source, out, roundoff = call.args[0], call.out, call.roundoff
    terms = source.shape[call.named["dim"]] if source.dim() else 1
    error = (call.shadow.size(out).values + 1) * (roundoff.u * (2 + drift_of_sum(terms)) + roundoff.us)
    if not call.exact([source]):
        error += change(call.rerun(lambda t: t + call.shadow.wide(t))[0], out)
    return [error]


@rule("index_put _unsafe_index_put _index_put_impl put")
def put(call: Call) -> Errors:
    return accumulation(call) if call.named["accumulate"] else moved(call)


def without_bias(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], out: Tensor) -> Tensor | None:
    """The product alone, if the op is a matmul or a convolution that adds a bias. It is zero under an infinite mask."""
    if op.name in ("addmm", "addmv", "baddbmm", "addbmm") and (beta := kwargs.get("beta", 1)) != 0:
        product = out.detach().sub(args[0].detach(), alpha=beta)
    elif op.name == "convolution" and args[2] is not None:
        product = out.detach() - args[2].detach().reshape(-1, *[1] * (out.dim() - 2))
    else:
        return None
    return product.nan_to_num_(0.0, 0.0, 0.0)


def _factors(call: Call, change: Callable[[float], float]) -> dict[str, float]:
    return {name: change(call.named[name]) for name in ("alpha", "beta") if name in call.named}


def _absolute(tensor: Tensor) -> Tensor:
    return tensor.double().abs()


def _share_of_total(roundoff: Roundoff, n: float | Tensor) -> float | Tensor:
    """Of the sum of the terms' sizes, what adding `n` of them may lose."""
    return roundoff.u * (1 + n**0.5 / 8) + _share_of_few(roundoff, n)


def _share_of_few(roundoff: Roundoff, n: float | Tensor) -> float | Tensor:
    return roundoff.us * ((n > 2) * (n <= FEW_TERMS) * (n - 2) / 2) if roundoff.us else 0.0


def error_of_sum(roundoff: Roundoff, out: Size, n: float | Tensor, total: Tensor, spread: Tensor | None) -> Tensor:
    """What adding `n` exact terms may lose. `total` is the sum of their sizes, and `spread` their 2-norm."""
    error = total * _share_of_total(roundoff, n)
    drift = roundoff.u * drift_of_sum(n)
    if roundoff.textbook:
        add_product(error, out.values, drift)
        error = torch.maximum(error, total * (roundoff.u * (1 + n / 16) + _share_of_few(roundoff, n)))
        drift = 0.0
    add_product(error, out.values, drift + roundoff.us)
    roundoff.add_underflow(error, out)
    if not out.least >= ORDINARY_LEAST:
        error.add_(total.clamp(max=roundoff.tiny * n**0.5 / 16), alpha=16)
    if spread is not None:
        error.add_(spread, alpha=roundoff.us)
    return error


def summed(call: Call, terms: Terms, *, mean: bool = False, count: int = 0, products: bool = False) -> Errors:
    """The error of any usual order of summation, for outputs that are sums of `terms` terms.

    A mean divides by their number, or else by `count`. This works in float64, and so for values of any size.
    """
    roundoff = call.roundoff
    if not call.out.is_floating_point():
        is_exact = call.exact(call.data)
        if is_exact or products:
            return [None if is_exact else call.shadow.filled(call.out, math.inf)]
        return list(call.rerun(call.shadow.wide, dtype=None))

    def with_error(tensor: Tensor) -> Tensor:
        size, error = _absolute(tensor), call.shadow.get(tensor)
        if error is not None and products and roundoff.operands:
            error = error + rounding_to(roundoff.tested, size)
        return size if error is None else size.add_(error)

    positive = _factors(call, abs)
    totals = call.rerun(_absolute, **positive)
    raised = totals if call.exact(call.data) else call.rerun(with_error, **positive)
    tf32 = products and roundoff.tf32
    needs_squares = roundoff.us > 0 or tf32
    squares = call.rerun(lambda t: t.double().square(), **_factors(call, lambda f: f * f)) if needs_squares else totals

    errors: Errors = []
    for out, n, total, high, square in zip(call.outputs, terms, totals, raised, squares, strict=True):
        spread = square_root_((square / (count or n) if mean else square).abs()) if needs_squares else None
        error = error_of_sum(roundoff, size_of(out, torch.float64), n, total, spread)
        if high is not total:
            error += high.sub_(total).clamp_(min=0)
        if tf32 and spread is not None:
            # Each product loses up to 2^-9 of itself: a part in proportion to the sum, and a random part.
            error += torch.minimum(total, out.abs() + 2 * spread) * 2.0**-9
        # A mean's kernel holds the whole sum before it divides.
        held = total * n if mean else total
        if held.numel() and not held.max() <= roundoff.limit:
            error.masked_fill_(held > roundoff.limit, math.inf)
        errors.append(error)
    return errors
