"""A sampled bound for code whose steps cannot be seen. It can be too small, so results name where it was used."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .call import Errors
from .roundoff import Roundoff
from .sizes import size_of

_RUNS = 8
Shake = Callable[[Tensor], Tensor]


def sampled_bound(
    run: Callable[[Shake], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    error_of: Callable[[Tensor], Tensor],
    roundoff: Roundoff,
    *,
    normwise: bool = False,
) -> tuple[Errors, bool]:
    """The bound of each output, and whether the code seems to compute in fp32 or less.

    `run` gives the outputs again, with a function applied to each input. `normwise` is for solves and factorisations:
    a stable one is exact for a nearby matrix, near by its norm and not element by element.
    """
    unbounded: Errors = [torch.full_like(out, math.inf, dtype=torch.float64) for out in outputs]
    if any(error_of(tensor).isinf().any() for tensor in inputs):
        return unbounded, False
    generator = torch.Generator().manual_seed(0)
    unit = roundoff.u + roundoff.us

    def shake(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or (not normwise and _holds_flags(tensor, error_of(tensor))):
            return tensor.clone()
        reach = unit * size_of(tensor, torch.float64).values
        if normwise and tensor.dim() and tensor.numel():
            rms = reach.square().mean(list(range(tensor.dim()))[-2:], keepdim=True).sqrt()
            reach = (reach + rms) * (2 + math.sqrt(tensor.shape[-1]) / 4)
        reach = torch.maximum(error_of(tensor), reach)
        noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        return tensor + reach * noise.to(tensor.device)

    squares = [torch.zeros_like(out, dtype=torch.float64) for out in outputs]
    narrow = False
    for _ in range(_RUNS):
        try:
            results = run(shake)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            # The code refuses inputs this close to the given ones, so nothing can be said about its error here.
            return unbounded, False
        for square, out, result in zip(squares, outputs, results, strict=True):
            if result.shape != out.shape or out.is_complex():
                square.fill_(math.inf)
            else:
                square += torch.where(result == out, 0.0, result.double() - out.double()).square()
                narrow = narrow or _fits_fp32(result[result != out])

    longest = max((size for tensor in inputs for size in tensor.shape), default=1)
    largest = max((tensor.numel() for tensor in inputs), default=1)
    errors: Errors = []
    for square, out in zip(squares, outputs, strict=True):
        if not out.is_floating_point():
            errors.append(square.masked_fill_(square > 0, math.inf))
            continue
        terms = max(longest, largest / max(out.numel(), 1))
        rms = out.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()
        summation = (roundoff.u * (1 + math.sqrt(terms) / 2) + roundoff.us) * rms
        error = (square / _RUNS).sqrt() + roundoff.local(out, 2 + terms / 32) + summation
        # So near a singular matrix, a few nearby ones say nothing of the others.
        is_lost = normwise and bool((square / _RUNS).mean().sqrt() > 0.05 * rms)
        is_huge = is_lost or any(t.is_floating_point() and (t.abs() > roundoff.limit).any() for t in inputs)
        errors.append(error.fill_(math.inf) if is_huge else error)
    return errors, narrow


def _holds_flags(values: Tensor, error: Tensor) -> bool:
    """Some ops keep booleans as floats, and refuse any others. No kernel misreads an exact 0 or 1."""
    return bool((((values == 0) | (values == 1)) & (error == 0)).all())


def _fits_fp32(values: Tensor) -> bool:
    """Values that follow a random float64 input are not fp32 values by chance, unless they are whole numbers."""
    if not values.is_floating_point():
        return False
    values = values[values.isfinite() & (values.frac() != 0)]
    return values.numel() >= 4 and bool((values.float() == values).all())
