"""Finds out whether the order of equal integers matters to a reference that sorts them.

A mixture of experts sorts its tokens by their experts' ids, and later puts them back. Any order of an expert's tokens
then gives the same outputs, so none of the sorted positions is in doubt.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..numerics.pieces import are_alike
from .plain import Unbounded
from .private import Op
from .roundoff import Roundoff
from .tracing import Key, Tracer
from .tracker import Args, Kwargs

# Of an output's largest value. The order of a sum in float64 changes far less.
_TOLERANCE = 1e-10


class _Reverser(Unbounded):
    """Sorts equal integers the other way round."""

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.name != "sort" or args[0].is_floating_point() or kwargs.get("stable"):
            return op.run(*args, **kwargs)
        named = op.bind(args, kwargs)
        values, indices = args[0].flip(named["dim"]).sort(stable=True, dim=named["dim"], descending=named["descending"])
        return values, args[0].shape[named["dim"]] - 1 - indices


def order_cancels(tracer: Tracer[Key], roundoff: Roundoff, outputs: Mapping[Key, Tensor]) -> bool:
    try:
        others = tracer.run(_Reverser(roundoff))
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    return all(key in others and are_alike(others[key].to(out.device), out, _TOLERANCE) for key, out in outputs.items())
