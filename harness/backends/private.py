"""Everything that the backends need from torch's private interfaces, so that an upgrade is mended in one place."""

import ctypes
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode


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


def flattened(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of nested lists, tuples and dicts, and a function that nests other leaves in the same way."""
    leaves, shape = _pytree.tree_flatten(tree)
    return leaves, lambda others: _pytree.tree_unflatten(others, shape)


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


class AllocationMode(TorchDispatchMode):
    """Passes the result of each of the named aten ops through `fill`, also inside custom ops."""

    supports_higher_order_operators = True

    def __init__(self, names: Collection[str], fill: Callable[[Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names, self._fill = {f"aten::{name}" for name in names}, fill

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Under any other mode, a subject's own `torch.compile` runs eagerly.
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if func.namespace != "aten" and (keys := _backend_keys(args, kwargs)) is not None:
            with self:
                return func.redispatch(keys, *args, **kwargs)
        result = func(*args, **kwargs)
        if func._schema.name in self._names and type(result) is Tensor and result.layout == torch.strided:
            self._fill(result)
        return result


def _backend_keys(args: Any, kwargs: Any) -> Any:
    """The keys that lead straight to an op's kernel, or None unless its tensors are plain and on one device."""
    tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_plain = all(type(t) in (Tensor, torch.nn.Parameter) and t.layout == torch.strided for t in tensors)
    if not is_plain or len({tensor.device.type for tensor in tensors}) != 1:
        return None
    return torch._C._dispatch_keys(tensors[0]) & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
