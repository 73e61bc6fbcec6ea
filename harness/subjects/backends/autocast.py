"""fp32 inputs under `torch.autocast`. They hold values of the tested dtype, so that the casts on entry are exact."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...spec.vocabulary import device_type
from .base import Backend, Eager


class Autocast(Backend):
    def obstacle(self) -> str | None:
        if self.dtype.itemsize != 2:
            return "autocast is for fp16 and bf16"
        if not torch.amp.is_autocast_available(device_type(self.device)):
            return f"torch has no autocast for {device_type(self.device)}"
        return None

    def given(self, values: Tensor) -> Tensor:
        return values.float()

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch.autocast(device_type(self.device), self.dtype):
            # torch only warns when it turns autocast off.
            if not torch.is_autocast_enabled(device_type(self.device)):
                raise RuntimeError(
                    f"autocast to {self.dtype} is not currently implemented for the {self.device} device"
                )
            return function(*args, **kwargs)

    def control(self) -> Backend:
        return Eager("eager", "fp32", self.device)
