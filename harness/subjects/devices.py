"""Which devices exist, and how to use an accelerator safely, each through its module such as `torch.cuda`."""

import functools
import math
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ..spec.vocabulary import device_type as device_type
from . import private

# After one of these, every later call on the device fails in that process.
_FATAL = re.compile(
    r"device-side assert|illegal (memory access|instruction) was|misaligned address|unspecified launch failure"
    r"|hardware stack error|invalid program counter|the launch timed out|uncorrectable ECC"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC_FAILED")


def _module(device: str) -> Any:
    """None for the CPU, for a device that has no module, and for one that is not there."""
    module = None if device == "cpu" else getattr(torch, device_type(device), None)
    return module if hasattr(module, "is_available") and module.is_available() else None  # type: ignore[union-attr]


def _call(device: str, name: str, *args: object) -> Any:
    """Calls a function of the device's module, if it has one of that name."""
    function = getattr(_module(device), name, None)
    return None if function is None else function(*args)


def problem(device: str) -> str | None:
    """Why the device cannot be used now, or None if it can."""
    missing = f"device {device} is not available"
    try:
        if device_type(device) == "lazy":
            private.start_lazy_device()
        elif device != "cpu":
            torch.zeros(1).to(device).cpu()
            synchronize(device)
    except Exception as error:
        return f"{missing}: {str(error).strip().partition(chr(10))[0]}" if is_present(device) else missing
    return None


def float64_problem(device: str) -> str | None:
    """Why a reference cannot run on an available device, or None if it can."""
    try:
        one = torch.ones(1, dtype=torch.float64, device=device)
        # The oracle finds a tensor's errors by its storage.
        if device_type(device) == "lazy" or not one.untyped_storage().data_ptr():
            return f"the tensors of {device} have no memory of their own"
        # Some devices quietly compute in float32 instead.
        if float(one + 2.0**-50 - one) == 2.0**-50:
            return None
    except Exception:
        pass
    return f"{device} has no float64"


def free_memory(device: str) -> float:
    """The bytes that this process could still take. Infinite if the device does not say."""
    if (info := _call(device, "mem_get_info", device)) is None:
        return math.inf
    unused = (_call(device, "memory_reserved", device) or 0) - (_call(device, "memory_allocated", device) or 0)
    return float(info[0] + unused)


def release_memory(device: str) -> None:
    """Lets other processes have what the allocator holds on to."""
    _quietly(device, "empty_cache")


def is_present(device: str) -> bool:
    """Whether torch sees the accelerator. It may still be unusable: busy, full, or spent by an earlier fault."""
    return _module(device) is not None and int(device.partition(":")[2] or 0) < (_call(device, "device_count") or 1)


def describe(device: str) -> str:
    """An available device's name for reports."""
    if device == "cpu":
        return _cpu_name()
    if device_type(device) == "lazy":
        return "torch's lazy tensors, computed on the CPU"
    return str(_call(device, "get_device_name", device) or device_type(device))


@functools.cache
def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def cpu_capability() -> str:
    return torch.backends.cpu.get_cpu_capability()


@contextmanager
def selected(device: str, worker: int | None) -> Iterator[None]:
    """Makes the device the current one, and keeps its random state. Without an index, each worker takes the next."""
    with ExitStack() as stack:
        # A device that fails here is reported by `problem`.
        with suppress(RuntimeError):
            count = _call(device, "device_count") or 1
            index = int(device.partition(":")[2]) if ":" in device else None if worker is None else worker % count
            if index is not None and count > 1:
                stack.callback(_quietly, device, "set_device", _call(device, "current_device"))
                _call(device, "set_device", index)
            if (state := _call(device, "get_rng_state")) is not None:
                stack.callback(_quietly, device, "set_rng_state", state)
        yield


def _quietly(device: str, name: str, *args: object) -> None:
    """A spent device refuses this too, and that must not hide the check's result."""
    with suppress(RuntimeError):
        _call(device, name, *args)


def seed(value: int, device: str) -> None:
    _quietly(device, "manual_seed", value)


def synchronize(device: str) -> None:
    """Waits for every stream of the current device. A copy to the CPU would wait only for its own."""
    _call(device, "synchronize")


@contextmanager
def annotated(label: str, device: str) -> Iterator[None]:
    """An NVTX range, which Nsight shows."""
    with ExitStack() as stack:
        if (nvtx := getattr(_module(device), "nvtx", None)) is not None:
            # Some builds lack NVTX.
            with suppress(RuntimeError):
                stack.enter_context(nvtx.range(label))
        yield


def forget_error(device: str) -> None:
    """The lazy device raises each error a second time, at its next computation."""
    if device_type(device) == "lazy":
        with suppress(RuntimeError):
            torch.zeros(1).to(device).neg().cpu()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def is_fatal(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _FATAL.search(str(error)) is not None


@contextmanager
def unless_it_raises() -> Iterator[list[str]]:
    """For a run that a subject may refuse. The list then gets the exception in words. A spent device still raises."""
    refusals: list[str] = []
    try:
        yield refusals
    except Exception as error:
        if is_fatal(error):
            raise
        refusals.append(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}")
