"""The global state under which a check runs, and what a report says of it."""

import functools
import importlib.metadata
import platform
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..results.run import Environment
from ..spec.garbage import only_young_garbage_collected
from . import devices, flags, imports, private, switches


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version("precision-harness")
    except importlib.metadata.PackageNotFoundError:
        return ""


def environment(device: str) -> Environment:
    """As it is while a check that promises fp32 runs on `device`."""
    with flags.shortcuts():
        strict = flags.current()
    return Environment(
        torch=str(torch.__version__),
        python=platform.python_version(),
        harness=_version(),
        platform=f"{platform.system()} {platform.machine()}",
        devices={name: devices.describe(name) for name in ("cpu", device) if devices.problem(name) is None},
        cpu_capability=devices.cpu_capability(),
        threads=torch.get_num_threads(),
        flags=strict,
    )


@contextmanager
def settings(device: str, *, threads: int | None = None, worker: int | None = None) -> Iterator[None]:
    """Sets what a check needs, and afterwards puts back whatever it or its subject changed."""
    with switches.restored(), _generators_restored(), default_device("cpu"), ExitStack() as stack:
        # The oracle's own arithmetic needs subnormals.
        torch.set_flush_denormal(False)
        # A NaN in a gradient is for the verdict to judge.
        torch.set_anomaly_enabled(False, torch.is_anomaly_check_nan_enabled())
        if threads is not None:
            switches.apply({"threads": threads})
        if device != "cpu":
            stack.enter_context(devices.selected(device, worker))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # A caller's autocast would narrow the subject's arithmetic, and the fp32 control's.
        for kind in filter(torch.amp.is_autocast_available, {"cpu", devices.device_type(device)}):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        seed_global_generators(0, device)
        stack.enter_context(imports.watched())
        stack.enter_context(only_young_garbage_collected())
        yield


@contextmanager
def _generators_restored() -> Iterator[None]:
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        _set_numpy_state(numpy_state)
        random.setstate(python_state)


def _set_numpy_state(state: Any) -> None:
    # NumPy reads a list ten times as fast as the array that it gave.
    is_usual = isinstance(state, tuple)
    np.random.set_state((state[0], state[1].tolist(), *state[2:]) if is_usual else state)


def seed_global_generators(seed: int, device: str) -> None:
    """So that code which draws from them behaves the same in whatever order the checks run."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    devices.seed(seed, device)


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
        if not self.is_on and private.has_function_modes() and torch.get_default_device().type != "cpu":
            self.is_on = True
            self.stack.enter_context(self)


_ACTIVE: ContextVar[_Placing | None] = ContextVar("placing", default=None)


class default_device:
    """Inside, a new tensor that names no device is made on `device`, if the user has set a default at all."""

    def __init__(self, device: str) -> None:
        self._device = device

    def __enter__(self) -> None:
        outer = _ACTIVE.get()
        self._mode = mode = outer or _Placing()
        mode.turn_on_if_needed()
        self._token = _ACTIVE.set(mode) if outer is None else None
        self._before, mode.device = mode.device, self._device

    def __exit__(self, *exception: object) -> None:
        self._mode.device = self._before
        if self._token is None:
            # The user's code may have set a default just now, as a file does when it is imported.
            self._mode.turn_on_if_needed()
        else:
            _ACTIVE.reset(self._token)
            self._mode.stack.close()
