"""Which devices exist, and the global settings under which a check runs on them."""

import functools
import importlib.metadata
import platform
import random
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..oracle import private
from ..results import Environment
from ..spec.vocabulary import device_type

_MISSING_KERNEL = re.compile(
    r"""not\ implemented\ for\ '(?P<dtype>\w+)'
    | Could\ not\ run\ '[\w:.]+'\ with\ arguments\ from\ the\ '\w+'\ backend
    | is\ not\ currently\ implemented\ for\ the\ \w+\ device
    | `fused=True`\ requires\ all\ the\ params\ to\ be\ floating\ point\ Tensors\ of\ supported\ devices
    | ^Unsupported\ dtype\ (Half|BFloat16)
    | framework\ doesn't\ support\ float64""",
    re.VERBOSE,
)
_KERNEL_DTYPES = {"fp16": "Half", "bf16": "BFloat16", "fp32": "Float", "fp64": "Double"}
_TF32_FLAGS = ("cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision")
_REDUCTION_FLAGS = (
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)
_FLAGS = (*_TF32_FLAGS, *_REDUCTION_FLAGS, "mkldnn.matmul.fp32_precision", "mkldnn.enabled")


@functools.cache
def describe(device: str) -> str | None:
    """The device's name for reports, or None if it is not available."""
    kind = device_type(device)
    if kind == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
        return model[1] if model else platform.processor() or platform.machine()
    try:
        if kind == "lazy":
            private.start_lazy_device()
            return "torch's lazy tensors, computed on the CPU"
        torch.zeros(1).to(device).cpu()
    except Exception:
        return None
    module = getattr(torch, kind, None)
    return str(module.get_device_name(device)) if module is not None and hasattr(module, "get_device_name") else kind


def is_missing_kernel(error: BaseException, dtype: str) -> bool:
    """torch reports a missing kernel as a RuntimeError or a TypeError, so only the message tells.

    One that is missing for another dtype than the tested one is the subject's own mistake.
    """
    found = _MISSING_KERNEL.search(str(error)) if isinstance(error, RuntimeError | TypeError) else None
    return found is not None and (found["dtype"] is None or found["dtype"].endswith(_KERNEL_DTYPES[dtype]))


def cpu_capability() -> str:
    return torch.backends.cpu.get_cpu_capability()


def environment(device: str) -> Environment:
    """As it is while a check runs on `device`."""
    try:
        version = importlib.metadata.version("precision-harness")
    except importlib.metadata.PackageNotFoundError:
        version = ""
    names = {name: describe(name) for name in ("cpu", device)}
    uses_cuda = device_type(device) == "cuda" and names[device] is not None
    return Environment(
        torch=str(torch.__version__),
        python=platform.python_version(),
        harness=version,
        platform=f"{platform.system()} {platform.machine()}",
        devices={name: label for name, label in names.items() if label is not None},
        cpu_capability=cpu_capability(),
        threads=torch.get_num_threads(),
        flags={flag: getattr(*_owner(flag)) for flag in _FLAGS if uses_cuda or flag.startswith("mkldnn")},
    )


def _owner(flag: str) -> tuple[Any, str]:
    *path, name = flag.split(".")
    return functools.reduce(getattr, path, torch.backends), name


def _set_flag(flag: str, value: object) -> None:
    if getattr(*_owner(flag)) != value:
        setattr(*_owner(flag), value)


def _set_deterministic(enabled: bool, warn_only: bool) -> None:
    # Only on a change, since this call imports the compiler.
    if torch.are_deterministic_algorithms_enabled() != enabled:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


@contextmanager
def settings(device: str, *, threads: int | None = None, tf32: bool = False, low: bool = False) -> Iterator[None]:
    """Sets what a check needs, and afterwards puts back whatever it or its subject changed.

    CUDA's shortcuts are off unless the subject promises no better: `tf32` and `low` say that it does not.
    """
    kind = device_type(device)
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
        strict, warn_only = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(_set_deterministic, strict, warn_only)
        for flag in _FLAGS:
            stack.callback(_set_flag, flag, getattr(*_owner(flag)))
        # The oracle's own arithmetic needs subnormals.
        torch.set_flush_denormal(False)
        if threads is not None:
            torch.set_num_threads(threads)
        if kind == "cuda" and describe(device) is not None:
            stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
            stack.enter_context(torch.cuda.device(device))
            for flag in _TF32_FLAGS:
                _set_flag(flag, "tf32" if tf32 else "ieee")
            for flag in _REDUCTION_FLAGS:
                _set_flag(flag, low)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        seed_global_generators(0, device)
        yield


def seed_global_generators(seed: int, device: str) -> None:
    """So that code which draws from them behaves the same in whatever order the checks run."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device_type(device) == "cuda" and describe(device) is not None:
        torch.cuda.manual_seed(seed)
