"""Keeps a user's default device, as after `torch.set_default_device("cuda")`, from moving the harness's tensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import private


class _Placing(TorchFunctionMode):
    """`torch.device` would not do: `torch.set_default_device` refuses to run inside one."""

    def __init__(self) -> None:
        super().__init__()
        self.device, self.is_on, self.stack = "cpu", False, ExitStack()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.takes_default_device(func) and kwargs.get("device") is None:
            kwargs["device"] = self.device
        return func(*args, **kwargs)

    def turn_on_if_needed(self) -> None:
        """Only then, since any mode slows torch down and takes some modules off their fast paths."""
        if not self.is_on and torch.get_default_device().type != "cpu":
            self.is_on = True
            self.stack.enter_context(self)


_ACTIVE: ContextVar[_Placing | None] = ContextVar("placing", default=None)


@contextmanager
def default_device(device: str) -> Iterator[None]:
    """Inside, a new tensor that names no device is made on `device`, if the user has set a default at all."""
    outer = _ACTIVE.get()
    mode = outer or _Placing()
    token = _ACTIVE.set(mode)
    before, mode.device = mode.device, device
    try:
        mode.turn_on_if_needed()
        yield
    finally:
        mode.device = before
        _ACTIVE.reset(token)
        if outer is not None:
            # The user's code may have set a default just now, as a file does when it is imported.
            mode.turn_on_if_needed()
        else:
            mode.stack.close()
