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
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor", "rand", "randn")


def may_want_cuda(error: BaseException) -> bool:
    """Whether it came up through code that uses Triton, on a machine where there is no GPU to give it."""
    triton = sys.modules.get("triton")
    if triton is None or torch.cuda.is_available():
        return False
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    is_from_a_kernel = any(frame.f_globals.get("__name__") == f"{__package__}.launch" for frame in frames)
    return not is_from_a_kernel and any(frame.f_globals.get("triton") is triton for frame in frames)


def _is_pretended_to() -> bool:
    """Of the code that called this function's caller."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] not in _TOLD_THE_TRUTH


@contextmanager
def pretended_cuda(record: Interpretation) -> Iterator[None]:
    def answering(question: str, true: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
        def function(*args: Any, **keywords: Any) -> Any:
            if not _is_pretended_to():
                return true(*args, **keywords)
            record.cuda_questions[question] = None
            return answer(*args, **keywords)

        return function

    def always(answer: object) -> Callable[..., Any]:
        return lambda *args, **keywords: answer

    def on_cpu(true: Callable[..., Any]) -> Callable[..., Any]:
        def place(value: Any) -> Any:
            if not isinstance(value, str | torch.device) or not str(value).startswith("cuda"):
                return value
            record.cuda_questions['device="cuda"'] = None
            return "cpu"

        return lambda *args, **keywords: true(*map(place, args), **{key: place(keywords[key]) for key in keywords})

    with ExitStack() as stack:
        for name, answer in _ANSWERS.items():
            function = answering(f"torch.cuda.{name}", getattr(torch.cuda, name), always(answer))
            stack.enter_context(patched(torch.cuda, **{name: function}))
        is_cuda = property(answering("is_cuda", Tensor.is_cuda.__get__, always(True)))  # type: ignore[attr-defined]
        moved = answering("cuda()", Tensor.cuda, lambda tensor, *args, **keywords: tensor)
        stack.enter_context(patched(Tensor, is_cuda=is_cuda, cuda=moved, to=on_cpu(Tensor.to)))
        stack.enter_context(patched(torch, **{name: on_cpu(getattr(torch, name)) for name in _FACTORIES}))
        stack.enter_context(once_imported("triton", lambda triton: stack.enter_context(_driver(triton, record))))
        yield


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
