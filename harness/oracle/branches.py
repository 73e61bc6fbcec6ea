"""How a block's outputs change if one of its matmuls is scaled, as by a wrong attention scale.

A branch beside a residual may be too small a part of an output for any one element to show such a fault.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..numerics.pieces import spread_over
from .observing import MATMULS
from .plain import Unbounded
from .private import Op
from .roundoff import Roundoff
from .rules.registry import rule_for
from .tracing import Key
from .tracker import Args, Kwargs, Tracker

# Far above the roundoff. In float64 it is so small that no decision falls the other way, and float32 meets none.
_STEPS = {torch.float64: 2.0**-24, torch.float32: 2.0**-8}
_MOST_ELEMENTS = 2**17


class _Scaler(Unbounded):
    """Makes the product of one matmul a step too large."""

    def __init__(self, matmul: int, roundoff: Roundoff) -> None:
        super().__init__(roundoff)
        self._to_go = matmul

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if rule_for(op) in MATMULS:
            # The second argument is a factor, with a bias or without.
            if self._to_go == 0 and args[1].dtype == self.precision:
                args = (args[0], args[1] * (1 + _STEPS[self.precision]), *args[2:])
            self._to_go -= 1
        return super()._compute(op, args, kwargs)


def stride_for(elements: int) -> int:
    """Of a large output, only every so many elements are looked at."""
    return spread_over(elements, _MOST_ELEMENTS).step or 1


def thinned(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: stride_for(tensor.numel())]


def slopes_of(
    run: Callable[[Tracker], Mapping[Key, Tensor]], exact: Mapping[Key, Tensor], matmuls: int, roundoff: Roundoff
) -> dict[Key, Tensor]:
    """For each output, a row for each matmul: how its `thinned` elements change with that matmul's scale."""
    rows: dict[Key, list[Tensor]] = {key: [] for key in exact}
    for matmul in range(matmuls):
        try:
            outputs = run(_Scaler(matmul, roundoff))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            # The reference refuses values this near, so nothing can be said.
            return {}
        for key, want in exact.items():
            if key not in outputs or outputs[key].shape != want.shape:
                return {}
            change = thinned(outputs[key]).to(want.device) - thinned(want)
            rows[key].append(change.div_(_STEPS[roundoff.precision]).nan_to_num_(0.0, 0.0, 0.0))
    return {key: torch.stack(of_output) for key, of_output in rows.items()}
