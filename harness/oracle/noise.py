"""A sampled bound for deep graphs and complex numbers.

The derived bound lets every error point the same way, so it grows with each layer until it says nothing. Here the
reference runs again with random noise of each op's own bound, and the spread of its results takes the place of that.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..numerics.formats import Array, flat_array
from .call import Call, Errors

# Each seed runs with its noise and with the opposite, so that a value near a kink falls on both sides.
_SEEDS = 8
_SPREADS = 4.0
# A function that adds noise to an op's output in place, given its bound and whether the op works row by row.
Noise = Callable[[Tensor, Tensor, bool], None]
Key = TypeVar("Key", bound=Hashable)


def sampled_bounds(run: Callable[[Noise], Mapping[Key, Tensor]], values: Mapping[Key, Array]) -> dict[Key, Array]:
    """`values` are the outputs without noise."""
    squares = {key: np.zeros_like(flat) for key, flat in values.items()}
    for seed in range(_SEEDS):
        for sign in (1, -1):
            try:
                outputs = run(_noise(seed, sign))
            except Exception:
                # Something refuses values this near, so nothing can be said.
                outputs = {}
            for key, square in squares.items():
                if key in outputs and (noisy := flat_array(outputs[key])).shape == square.shape:
                    square += np.where(noisy == values[key], 0.0, noisy - values[key]) ** 2
                else:
                    square += np.inf
    bounds = {}
    for key, square in squares.items():
        spread = np.nan_to_num(np.sqrt(square / (2 * _SEEDS)), nan=np.inf, posinf=np.inf)
        # A few runs may agree by chance, so no element counts on much less than is usual.
        usual = spread[np.isfinite(spread) & (spread > 0)]
        bounds[key] = _SPREADS * np.maximum(spread, np.median(usual) / 2 if usual.size else 0.0)
    return bounds


def _noise(seed: int, sign: int) -> Noise:
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        return (2 * torch.rand(shape, generator=generator, dtype=torch.float64) - 1) * sign

    def add(out: Tensor, bound: Tensor, by_rows: bool) -> None:
        parts = torch.view_as_real(out) if out.is_complex() else out
        reach = bound.unsqueeze(-1) if out.is_complex() else bound
        shake = uniform(*parts.shape)
        if by_rows and parts.dim():
            # A row shares the error of its sum, as a shift or as a factor, and a later sum does not average that out.
            shift, factor = uniform(2, *parts.shape[:-1], 1)
            shake += (shift + factor * parts.detach().sign()) / 2
        # Through NumPy, so that autograd sees no write.
        array = parts.detach().numpy()
        array += (shake * reach.masked_fill(reach.isinf(), math.nan)).numpy()

    return add


def complex_step(call: Call) -> Errors:
    """The roundoff of an op that reads or gives complex numbers. Its operands' noise shows how it magnifies errors."""
    roundoff, errors = call.roundoff, Errors()
    for out in call.outputs:
        if not out.is_floating_point() and not out.is_complex():
            errors.append(None)
            continue
        size = out.abs().double()
        error = roundoff.local(size, 4)
        if not call.op.is_pointwise and out.numel():
            # A transform spreads its error evenly over its result.
            dims = list(call.named["dim"]) if call.op.name.startswith("_fft") else list(range(out.dim()))
            longest = max((length for tensor in call.data for length in tensor.shape), default=1)
            steps = math.log2(2 * longest) if call.op.name.startswith("_fft") else 1 + math.sqrt(longest) / 2
            rms = size.square().mean(dims, keepdim=True).sqrt() if dims else size
            error = error + (roundoff.u + roundoff.us) * steps * rms
        errors.append(error)
    return errors
