"""Launches a Triton kernel compiled on CUDA and interpreted on the CPU, in one process.

Triton itself makes that choice once, from TRITON_INTERPRET, when a function is decorated. That includes its own library
functions such as `tl.sum`, so setting the variable after anything has imported Triton is too late.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

DEVICES = ("cpu", "cuda")

# The interpreter patches triton.language for the whole process, and autograd runs CUDA's backward in another thread.
_lock = threading.Lock()


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **keywords: Any) -> None:
    """`kernel[grid](*args, **keywords)` for tensors on `device`. With TRITON_INTERPRET=1, CUDA is interpreted too."""
    with _lock:
        if device.type == "cuda" and isinstance(kernel, triton.JITFunction):
            # Triton launches on the current device, wherever the tensors are.
            with torch.cuda.device(device):
                kernel[grid](*args, **keywords)
        else:
            with ExitStack() as stack:
                _start_interpreting(stack)
                _interpreted(kernel.fn)[grid](*args, **keywords)


def _start_interpreting(stack: ExitStack) -> None:
    # The interpreter patches only the modules that a function's globals name. A kernel names `tl`, and library
    # functions such as `tl.sum` name `tl.core`.
    stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
    # Triton's own nested call patches again, which is slow, and never undoes it, which breaks a later compile.
    for kind in (triton.JITFunction, interpreter.InterpretedFunction):
        stack.enter_context(mock.patch.object(kind, "__call__", _call))
    # The interpreter repeats integer arithmetic in 64 bits, for assertions that it then ignores.
    builder = interpreter.interpreter_builder
    stack.enter_context(mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)))
    # A GPU overflows and divides by zero in silence, and masked lanes do so routinely.
    stack.enter_context(np.errstate(all="ignore"))


def _call(function: Any, /, *args: Any, **keywords: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **keywords)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)
