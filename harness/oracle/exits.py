"""Watches a reference's calls to torch for what the dispatcher does not show."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..numerics.formats import is_narrow
from .tracker import Tracker

_EXITS = frozenset({Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__})
CASTS = frozenset({Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16})


class ExitWatch(TorchFunctionMode):
    """Notices values that leave torch without passing the dispatcher, casts to fp8, and where each call ends."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker, self._observer = tracker, tracker.observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXITS or func is Tensor.data_ptr:
            self._observer.saw_values_read()
            self._tracker.saw_values_read(args[0], is_copy=func is Tensor.tolist)
        if func in _EXITS and args[0].is_floating_point():
            self._observer.saw_exit()
        if func in CASTS:
            self._observer.saw_cast()
        result = func(*args, **(kwargs or {}))
        self._observer.saw_call_end()
        if func in (Tensor.to, Tensor.type) and isinstance(result, Tensor) and result.requires_grad:
            # The result stays in float64, so autograd would not round its gradient to fp8, as it really does.
            for value in (*args, *(kwargs or {}).values()):
                if is_narrow(value) and value.itemsize == 1:
                    result.register_hook(lambda grad, dtype=value: grad.to(dtype))
        return result
