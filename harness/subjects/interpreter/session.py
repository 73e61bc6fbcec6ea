"""Sends each launch of a Triton kernel on CPU tensors to the interpreter. Other launches go their usual way.

Triton itself makes that choice once, from TRITON_INTERPRET, when a function is decorated. The choice is made here at
the launch, so it does not matter when a kernel was imported.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

from packaging.version import Version
from torch import Tensor

from ..patching import once_imported, patched
from .cuda import pretended_cuda
from .record import FIRST_TESTED, Interpretation

# The innermost is the last. Autograd may launch from another thread, so a context variable would not do.
_ACTIVE: list[Interpretation] = []


@contextmanager
def interpret_triton(*, pretend_cuda: bool = False, config_offset: int = 0) -> Iterator[None]:
    """Inside, a Triton kernel that is launched on CPU tensors is interpreted, as it is during a check.

    With `pretend_cuda`, code that insists on a CUDA device is told that it has one. With `config_offset`, each
    autotuner takes the config that is this far after its usual one.
    """
    record = _ACTIVE[-1] if _ACTIVE else Interpretation()
    cuda = pretended_cuda(record) if pretend_cuda else nullcontext()
    configs = record.other_configs(config_offset) if config_offset else nullcontext()
    with interpreting(record), cuda, configs:
        yield


@contextmanager
def interpreting(record: Interpretation) -> Iterator[None]:
    with ExitStack() as stack:

        def take_over(triton: Any) -> None:
            # A project may have a module of that name, and a build of Triton may compile for CPUs.
            if not hasattr(triton, "JITFunction") or "cpu" in triton.backends.backends:
                return
            stack.enter_context(_diverted(triton.JITFunction, _launch))
            stack.enter_context(_diverted(triton.runtime.Autotuner, _launch_tuned))
            stack.enter_context(once_imported("triton.runtime.interpreter", take_over_interpreted))

        def take_over_interpreted(interpreter: Any) -> None:
            """Under TRITON_INTERPRET, kernels are of this class."""
            stack.enter_context(_diverted(interpreter.InterpretedFunction, _launch))

        _ACTIVE.append(record)
        stack.callback(_ACTIVE.pop)
        stack.enter_context(once_imported("triton", take_over))
        yield


@contextmanager
def _diverted(kind: Any, on_cpu: Callable[..., None]) -> Iterator[None]:
    usual = kind.run

    def run(kernel: Any, /, *args: Any, **keywords: Any) -> Any:
        tensors = list(_tensors([*args, *keywords.values()]))
        # A GPU can read pinned memory.
        if not tensors or not all(tensor.is_cpu and not tensor.is_pinned() for tensor in tensors):
            return usual(kernel, *args, **keywords)
        version = sys.modules["triton"].__version__
        if Version(version).release[:2] < FIRST_TESTED:
            raise NotImplementedError(f"Triton {version} is too old, so this kernel cannot be interpreted")
        return _NotCompiled() if keywords.pop("warmup", False) else on_cpu(kernel, args, keywords)

    with patched(kind, run=run):
        yield


class _NotCompiled:
    """What `kernel.warmup` returns, in the place of a compiled kernel."""

    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"a wrapper that uses a compiled kernel's {name} cannot be interpreted")

    def __getitem__(self, grid: object) -> NoReturn:
        raise NotImplementedError("the launch of a compiled kernel cannot be interpreted")


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(base := getattr(argument, "base", None), Tensor):
            # A tensor descriptor, or what `triton.reinterpret` gives.
            yield base


def _launch(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    from .launch import launch

    launch(kernel, args, keywords, _ACTIVE[-1])


def _launch_tuned(tuner: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    from .tuning import launch_tuned

    launch_tuned(tuner, args, keywords, _ACTIVE[-1])
