"""What a reference does above the dispatcher, where the tracker cannot see it."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..numerics.formats import is_narrow
from .findings import Observer

_EXITS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__)


class ExitWatch(TorchFunctionMode):
    """Notices values that leave torch without passing the dispatcher, and casts to fp8."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXITS and args[0].is_floating_point():
            self._observer.saw_exit()
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.to, Tensor.type) and isinstance(result, Tensor) and result.requires_grad:
            # The result stays in float64, so autograd would not round its gradient to fp8, as it really does.
            for value in (*args, *(kwargs or {}).values()):
                if is_narrow(value) and value.itemsize == 1:
                    result.register_hook(lambda grad, dtype=value: grad.to(dtype))
        return result
