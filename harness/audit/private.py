"""Everything that the audit needs from torch's private interfaces."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_DEVICE_KEYS = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")


def wrap_allclose(wrapper: Callable[..., bool]) -> Callable[[], None]:
    """`wrapper` gets each device's kernel, the dispatch keys, and the arguments. Returns what takes it off again.

    `torch.allclose` itself must stay: TorchScript, Dynamo and `__torch_function__` know it by its identity.
    """
    torch = sys.modules["torch"]
    library = torch._C._dispatch_library("IMPL", "aten", "")
    with warnings.catch_warnings(action="ignore"):
        for key in _DEVICE_KEYS:
            kernel = torch.library.get_kernel("aten::allclose", getattr(torch._C.DispatchKey, key))
            library.impl("aten::allclose", key, functools.partial(wrapper, kernel), True)
    return library.reset  # type: ignore[no-any-return]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """With all that it calls. `torch.compiler.disable` would import Dynamo, which takes a second."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_plain(tensor: Any) -> bool:
    """Whether its values can be read without running the suite's code."""
    torch = sys.modules["torch"]
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A suite may count the ops that it runs, and ours must not be among them."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
