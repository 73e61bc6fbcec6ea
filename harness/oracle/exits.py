"""Watches a reference's calls to torch for what the dispatcher does not show."""

from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import is_narrow
from .call import tensors_in
from .stand_ins import StandIns
from .tracker import Tracker

_EXITS = frozenset({Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__, Tensor.apply_, Tensor.map_})
# They read the tensors in a list of numbers, or a tensor of positions, straight from memory.
_FROM_LISTS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
_SPLITS = frozenset({torch.tensor_split, Tensor.tensor_split})
CASTS = frozenset({Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16})


class ExitWatch(StandIns):
    """Notices values that leave torch without passing the dispatcher, casts to fp8, and where each call ends."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tests_fp64=tracker.roundoff.tested.bits == 64)
        self._tracker, self._observer = tracker, tracker.observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXITS or func is Tensor.data_ptr:
            self._observer.saw_values_read()
            self._tracker.saw_values_read(args[0], is_copy=func is Tensor.tolist)
        if func in _EXITS and args[0].is_floating_point():
            self._observer.saw_exit()
        if func in _SPLITS:
            for positions in tensors_in([*args, *(kwargs or {}).values()][1:]):
                self._tracker.saw_values_read(positions, is_copy=True)
        if func in _FROM_LISTS:
            _read_listed_numbers([*args, *(kwargs or {}).values()])
        if func in CASTS:
            self._observer.saw_cast()
        result = self._stand_in(func)(*args, **(kwargs or {}))
        self._observer.saw_call_end()
        if func in (Tensor.to, Tensor.type) and isinstance(result, Tensor) and result.requires_grad:
            # The result stays in float64, so autograd would not round its gradient to fp8, as it really does.
            for value in (*args, *(kwargs or {}).values()):
                if is_narrow(value) and value.itemsize == 1:
                    result.register_hook(lambda grad, dtype=value: grad.to(dtype))
        return result


def _read_listed_numbers(arguments: list[Any]) -> None:
    """The tracker follows `item`, and so learns how far each of them may be off."""
    for number in tensors_in([value for value in arguments if not isinstance(value, Tensor)]):
        if number.numel() == 1:
            number.item()
