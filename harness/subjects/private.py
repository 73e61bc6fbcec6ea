"""Everything that the backends need from torch's private interfaces, so that an upgrade is mended in one place."""

import ctypes
import functools
import importlib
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


cudnn_tf32: Callable[[], bool] = torch._C._get_cudnn_allow_tf32
cublas_tf32: Callable[[], bool] = torch._C._get_cublas_allow_tf32


def flag_reader(flag: str) -> Callable[[], Any]:
    """For a precision or a switch of cuBLAS, by its name under `torch.backends`. It is five times as quick as that."""
    *path, name = flag.split(".")
    if name != "fp32_precision":
        reader: Callable[[], Any] = getattr(torch._C, f"_get_cublas_{name}")
        return reader
    backend = "generic" if not path else "cuda" if path[0] == "cudnn" else path[0]
    return functools.partial(torch._C._get_fp32_precision_getter, backend, path[1] if len(path) > 1 else "all")


# A getter and a setter in `torch._C`. Some public ones raise once torch's test utilities are loaded.
# The order of the SDPA kernels is not among them. torch puts cuDNN's first at its first call on a Hopper GPU, and only
# then, so to restore that order would give all later calls in the process another kernel.
_SWITCHES = {
    **{
        f"sdpa.{kernel}": (f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}")
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    },
    **{
        name: (f"_get_{stem}", f"_set_{stem}")
        for name, stem in {
            "sdpa.math_16_bit_reduction": "math_sdp_allow_fp16_bf16_reduction",
            "cudnn.enabled": "cudnn_enabled",
            "cudnn.benchmark": "cudnn_benchmark",
            "cudnn.deterministic": "cudnn_deterministic",
            "mkldnn.enabled": "mkldnn_enabled",
            "mkldnn.deterministic": "mkldnn_deterministic",
            "nnpack.enabled": "nnpack_enabled",
            "fill_uninitialized_memory": "deterministic_fill_uninitialized_memory",
        }.items()
    },
}


def switches() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """How to read and how to set each switch that chooses among torch's kernels."""
    found = {name: (getattr(torch._C, get), getattr(torch._C, put)) for name, (get, put) in _SWITCHES.items()}
    found["mha.fastpath"] = torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    found["compiler.stance"] = _stance, torch.compiler.set_stance
    for part, name in (("dynamo", "disable"), ("inductor", "emulate_precision_casts")):
        config = f"torch._{part}.config"
        found[f"{part}.{name}"] = functools.partial(_option, config, name), functools.partial(_set_option, config, name)
    return found


def _stance() -> str:
    found = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return "default" if found is None else str(found.stance)


def _option(config: str, name: str) -> bool:
    """Of one that is off by default. To import the compiler for it would take seconds."""
    return bool(getattr(sys.modules.get(config), name, False))


def _set_option(config: str, name: str, value: bool) -> None:
    setattr(importlib.import_module(config), name, value)


_INFERENCE_MODES: list[torch.inference_mode] = []


def set_inference_mode(enabled: bool) -> None:
    """torch has only a guard for this, which ends the mode when it is collected."""
    _INFERENCE_MODES.append(torch.inference_mode(enabled))
    _INFERENCE_MODES[-1].__enter__()


def global_default_device() -> torch.device | None:
    """What `torch.set_default_device` was given, whatever `with torch.device(...)` says."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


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


_ALWAYS_COMPILING = (
    # Each size, layout and dtype may need a compilation of its own, and after eight Dynamo would run the code eagerly.
    ("torch._dynamo.config", "recompile_limit", 2**20),
    ("torch._dynamo.config", "accumulated_recompile_limit", 2**20),
    ("torch._dynamo.config", "suppress_errors", False),
    # Its key has a custom op's name and not its code, so it would serve the old backward of one that was edited.
    ("torch._functorch.config", "enable_autograd_cache", False),
    ("torch._functorch.config", "enable_remote_autograd_cache", False),
)


@contextmanager
def always_compiling() -> Iterator[None]:
    """So that `torch.compile` runs the present code, compiled. Until it is imported, there is nothing to do."""
    options = _ALWAYS_COMPILING if "torch._dynamo" in sys.modules else ()
    before = [getattr(importlib.import_module(config), name) for config, name, _ in options]
    try:
        for config, name, value in options:
            setattr(sys.modules[config], name, value)
        yield
    finally:
        for (config, name, _), value in zip(options, before, strict=True):
            setattr(sys.modules[config], name, value)


@contextmanager
def compiling_in_one_thread() -> Iterator[None]:
    """The workers share the cores, so none may start a pool of compilers."""
    from torch._inductor import config as codegen

    with codegen.patch(compile_threads=1):
        yield


@contextmanager
def on_compiled_call(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` whenever a function from `torch.compile` is entered."""
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        yield
        return
    original = frames._callback_from_stance

    def noticing(callback: Any) -> Any:
        if callback:
            notice()
        return original(callback)

    frames._callback_from_stance = noticing
    try:
        yield
    finally:
        frames._callback_from_stance = original


def _has_compiled() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.input_codes.seen)


@contextmanager
def compiled_code_dropped() -> Iterator[None]:
    """Dynamo remembers which sizes have varied, and so which kernel the next check would get.

    A process that had compiled code before is the user's own, and keeps it.
    """
    had_compiled = _has_compiled()
    try:
        yield
    finally:
        if _has_compiled() and not had_compiled:
            torch.compiler.reset()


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
