"""Constants that follow the dtype, and so would make the float64 run another function."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class SameEps(TorchFunctionMode):
    """In float64, `rms_norm` gets the default eps that it has in the low dtype.

    Under any such mode, torch's transformer modules also leave their fused path, so all runs take the same one.
    """

    def __init__(self, low: torch.dtype) -> None:
        super().__init__()
        # Versions differ on whether it is the eps of the dtype, or that of fp32.
        is_own = float(F.rms_norm(torch.full((1,), 2.0**-8, dtype=low), (1,))) < 0.5
        self._eps = torch.finfo(low if is_own else torch.float32).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.rms_norm and func is not torch.rms_norm:
            return func(*args, **(kwargs or {}))
        named = dict(zip(("input", "normalized_shape", "weight", "eps"), args, strict=False)) | (kwargs or {})
        if named.get("eps") is None and named["input"].dtype == torch.float64:
            named["eps"] = self._eps
        return func(**named)


@contextmanager
def limits_of(dtype: torch.dtype) -> Iterator[list[str]]:
    """A model's own code that asks `torch.finfo` about float64 is told of `dtype`. Gives the modules that asked."""
    real, asked = torch.finfo, []

    def finfo(*args: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if args != (torch.float64,) or caller.partition(".")[0] in ("torch", __name__.partition(".")[0]):
            return real(*args)
        asked.append(caller)
        return real(dtype)

    vars(torch)["finfo"] = finfo
    try:
        yield asked
    finally:
        vars(torch)["finfo"] = real
