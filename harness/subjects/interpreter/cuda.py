"""Pretends to the code around a kernel that its CPU tensors lie on a CUDA GPU, and that there is one.

torch and the harness still get true answers. A tensor's `device` stays the CPU.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..patching import once_imported, patched
from .record import Interpretation

_TOLD_THE_TRUTH = ("torch", "triton", __name__.partition(".")[0])
# An Ampere GPU, which has TF32 and bf16. It has few processors, since each program takes time here.
_GPU = SimpleNamespace(
    name="interpreter",
    major=8,
    minor=0,
    multi_processor_count=4,
    warp_size=32,
    total_memory=2**34,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=166912,
)
_ANSWERS: dict[str, object] = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _GPU.name,
    "get_device_capability": (_GPU.major, _GPU.minor),
    "get_device_properties": _GPU,
    "device": nullcontext(),
    "set_device": None,
    "synchronize": None,
}
# These take a device.
_FACTORIES = (
    "empty zeros ones full rand randn randint empty_like zeros_like ones_like full_like rand_like randn_like "
    "empty_strided arange linspace logspace eye randperm tril_indices triu_indices tensor as_tensor asarray"
)
_METHODS = "to new_empty new_zeros new_ones new_full new_tensor new_empty_strided"
# A module may keep a pretending function, by `from torch.cuda import is_available`. That must tell the truth later.
_PRETENDING: list[Interpretation] = []


def may_want_cuda(error: BaseException) -> bool:
    """Whether it came up through code that uses Triton, on a machine where there is no GPU to give it."""
    triton = sys.modules.get("triton")
    if triton is None or torch.cuda.is_available():
        return False
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    is_from_a_kernel = any(frame.f_globals.get("__name__") == f"{__package__}.launch" for frame in frames)
    return not is_from_a_kernel and any(frame.f_globals.get("triton") is triton for frame in frames)


@contextmanager
def pretended_cuda(record: Interpretation) -> Iterator[None]:
    # At the first use of a default device, torch stores its factories for good. It must store the true ones.
    with torch.device("cpu"):
        torch.empty(0)
    questions = {}
    for name, answer in _ANSWERS.items():
        questions[name] = _answering(f"torch.cuda.{name}", getattr(torch.cuda, name), answer)
    factories = {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES.split()}
    methods = {name: _on_cpu(getattr(Tensor, name)) for name in _METHODS.split()}
    is_cuda = property(_answering("is_cuda", Tensor.is_cuda.__get__, True))  # type: ignore[attr-defined]
    with ExitStack() as stack:
        _PRETENDING.append(record)
        stack.callback(_PRETENDING.pop)
        stack.enter_context(patched(torch.cuda, **questions))
        stack.enter_context(patched(torch, **factories))
        stack.enter_context(patched(Tensor, is_cuda=is_cuda, cuda=_staying_on_cpu, **methods))
        stack.enter_context(once_imported("triton", lambda triton: stack.enter_context(_driver(triton, record))))
        yield


def _answering(question: str, true: Callable[..., Any], answer: object) -> Callable[..., Any]:
    def function(*args: Any, **keywords: Any) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if not _PRETENDING or caller.partition(".")[0] in _TOLD_THE_TRUTH:
            return true(*args, **keywords)
        _PRETENDING[-1].cuda_questions[question] = None
        return answer

    return function


def _on_cpu(true: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **keywords: Any) -> Any:
        return true(*map(_cpu_for_cuda, args), **{name: _cpu_for_cuda(value) for name, value in keywords.items()})

    return function


def _cpu_for_cuda(argument: Any) -> Any:
    if not _PRETENDING or not isinstance(argument, str | torch.device) or not str(argument).startswith("cuda"):
        return argument
    _PRETENDING[-1].cuda_questions['device="cuda"'] = None
    return "cpu"


def _staying_on_cpu(tensor: Tensor, *args: Any, **keywords: Any) -> Tensor:
    return tensor.to("cuda")


def _driver(triton: Any, record: Interpretation) -> AbstractContextManager[None]:
    properties = {"multiprocessor_count": _GPU.multi_processor_count, "warpSize": _GPU.warp_size}
    properties |= {"max_shared_mem": _GPU.shared_memory_per_block_optin, "max_num_regs": 65536}
    driver = SimpleNamespace(
        get_active_torch_device=lambda: torch.device("cpu"),
        get_current_device=lambda: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 80, _GPU.warp_size),
        utils=SimpleNamespace(get_device_properties=lambda index: properties),
    )

    def active(config: object) -> object:
        record.cuda_questions["Triton's driver"] = None
        return driver

    return patched(type(triton.runtime.driver), active=property(active))
