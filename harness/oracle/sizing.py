"""How large a reference's tensors would get, found without computing them."""

from collections.abc import Callable
from typing import Any

import torch

from ..numerics.trees import map_tensors, tensors_in
from . import private
from .expectation import float64_by_default


class _Largest(private.OpMode):
    """Runs every op on the meta device, which has shapes and no values."""

    elements = steps = 0

    def handle(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name == "_local_scalar_dense" and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 1
        if any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
        result = op.run(*args, **kwargs)
        if not op.is_view:
            self.steps += 1
            self.elements = max([self.elements, *(tensor.numel() for tensor in tensors_in(result))])
        return result


def work_of(run: Callable[[], object]) -> tuple[int, bool, int]:
    """Its largest tensor, whether it can be followed to its end without values, and its steps up to there."""
    mode = _Largest()
    try:
        with float64_by_default(), torch.no_grad(), mode:
            run()
    except Exception:
        return mode.elements, False, mode.steps
    return mode.elements, True, mode.steps
