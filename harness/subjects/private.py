"""Everything that the backends need from torch's private interfaces, so that an upgrade is mended in one place."""

import ctypes
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device


def start_lazy_device() -> None:
    from torch._lazy import ts_backend

    try:
        torch.zeros(1).to("lazy")
    except RuntimeError:
        ts_backend.init()


def preload() -> None:
    """Imports what torch would otherwise import in the middle of the first sample."""
    import torch._dynamo  # noqa: F401


def set_cudnn_tf32(allowed: bool) -> None:
    """The public switch raises once torch's own test utilities have been imported."""
    torch._C._set_cudnn_allow_tf32(allowed)


def takes_default_device(function: object) -> bool:
    """Whether it is one of torch's functions that make a tensor on the default device."""
    return function in _device._device_constructors()


def has_function_modes() -> bool:
    """A default device is such a mode, and this is much quicker than asking for one."""
    return torch._C._len_torch_function_stack() > 0


def inductor(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    compiled: Any = compile_fx(graph, inputs)
    return compiled  # type: ignore[no-any-return]


@contextmanager
def compiling_everything() -> Iterator[None]:
    """Each size and layout may need a compilation of its own, and Dynamo would give up after eight."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as codegen

    limits = {"recompile_limit": 2**20, "accumulated_recompile_limit": 2**20, "suppress_errors": False}
    # The workers share the cores, so none may start a pool of compilers.
    with dynamo.patch(limits), codegen.patch(compile_threads=1):
        yield


@functools.cache
def _junk_switch() -> ctypes.c_bool | None:
    for library in Path(torch.__file__).with_name("lib").glob("libc10.*"):
        try:
            return ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_cpu_allocator_do_junk_fill")
        except (OSError, ValueError):
            continue
    return None


@contextmanager
def junk_filled_cpu_memory() -> Iterator[bool]:
    """Turns on the CPU allocator's own debugging fill. Gives False in a build that does not export the switch."""
    if (switch := _junk_switch()) is None:
        yield False
        return
    before, switch.value = switch.value, True
    try:
        yield True
    finally:
        switch.value = before


@contextmanager
def filled_allocations(device_type: str, fill: Callable[[Tensor], None]) -> Iterator[None]:
    """Wraps the device's two `empty` kernels, which `empty_like`, `new_empty` and C++'s `at::empty` all come to.

    A dispatch mode would not do: under one, torch takes the paths that it has for tensor subclasses.
    """
    key = torch._C._dispatch_key_for_device(device_type)
    # Or Dynamo would trace it, where a subject compiles a part of itself.
    kernel = _hidden_from_dynamo() if "torch._dynamo" in sys.modules else _allocate
    # `torch.library.Library` keeps books that take longer than a small kernel does.
    library: Any = torch._C._dispatch_library("IMPL", "aten", "")
    try:
        with warnings.catch_warnings(action="ignore"):
            for name in ("aten::empty.memory_format", "aten::empty_strided"):
                original = torch.library.get_kernel(name, getattr(torch._C.DispatchKey, key))
                library.impl(name, key, functools.partial(kernel, original, fill), True)
        yield
    finally:
        library.reset()


def _allocate(original: Any, fill: Callable[[Tensor], None], keys: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    tensor: Tensor = original.call_boxed(keys, *args, **kwargs)
    fill(tensor)
    return tensor


@functools.cache
def _hidden_from_dynamo() -> Any:
    return torch.compiler.disable(_allocate)
