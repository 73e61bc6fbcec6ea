"""What a reference does above the dispatcher, where the tracker cannot see it."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .findings import Findings
from .formats import is_narrow

_EXITS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__)


class ExitWatch(TorchFunctionMode):
    """Notices values that leave torch without passing the dispatcher, and casts to fp8."""

    def __init__(self, findings: Findings) -> None:
        super().__init__()
        self._findings = findings

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXITS and args[0].is_floating_point():
            self._findings.left_torch = True
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.to, Tensor.type) and isinstance(result, Tensor) and result.requires_grad:
            # The result stays in float64, so autograd would not round its gradient to fp8, as it really does.
            for dtype in (
                value for value in (*args, *(kwargs or {}).values()) if is_narrow(value) and value.itemsize == 1
            ):
                result.register_hook(lambda grad, dtype=dtype: grad.to(dtype))
        return result
