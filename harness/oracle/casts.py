"""The casts to 16 bits that a reference spells, such as `.to(x.dtype)`.

In float64 they do nothing. So a run in the tested dtype finds their places in the code, and a later run marks those.
"""

import inspect
import os
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .call import tensors_in
from .findings import CASTS
from .marker import low
from .partial_sums import FEW_TERMS
from .private import Op, OpMode
from .rules import EXACT
from .rules.registry import rule_for


class Site(NamedTuple):
    file: str
    line: int
    instruction: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


Casts = Mapping[Site, torch.dtype]
Key = TypeVar("Key")


class _AfterCasts(TorchFunctionMode):
    def __init__(self, change: Callable[[Site, Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in CASTS or not isinstance(result, Tensor):
            return result
        # `.to(device)` is no cast.
        targets = (*args[1:], *(kwargs or {}).values())
        if func is Tensor.to and not any(isinstance(target, torch.dtype | Tensor) for target in targets):
            return result
        return self._change(_caller(), result)


def _caller() -> Site:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name in ("_caller", "__torch_function__"):
        frame = frame.f_back
    assert frame is not None
    return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)


class _Readers(OpMode):
    """Which casts a later step computes with. Any other is only an output's own rounding."""

    def __init__(self) -> None:
        super().__init__()
        self.holders: weakref.WeakKeyDictionary[torch.UntypedStorage, set[Site]] = weakref.WeakKeyDictionary()
        self.read: set[Site] = set()

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        sites: set[Site] = set()
        for operand in tensors_in([*args, *kwargs.values()]):
            sites |= self.holders.get(operand.untyped_storage(), set())
        if op.is_view or op.name == "copy_" or rule_for(op) in EXACT:
            for out in tensors_in(result):
                self.holders[out.untyped_storage()] = sites
        else:
            self.read |= sites
        return result


def find_casts(run: Callable[[], object], *, in_loops: bool) -> Casts:
    """`run` runs the reference in the tested dtype. A cast in a loop may be a 16-bit accumulator."""
    readers = _Readers()
    dtypes: dict[Site, torch.dtype] = {}
    counts: Counter[Site] = Counter()

    def found(site: Site, result: Tensor) -> Tensor:
        # A constant in 16 bits errs the same way in every element, and is a fault wherever it is written.
        if result.dtype in (torch.float16, torch.bfloat16) and result.numel() > 1:
            dtypes[site] = result.dtype
            counts[site] += 1
            readers.holders.setdefault(result.untyped_storage(), set()).add(site)
        return result

    with _AfterCasts(found), readers:
        run()
    return {site: dtypes[site] for site in sorted(readers.read) if in_loops or counts[site] <= FEW_TERMS}


class _CastsUp(OpMode):
    def __init__(self) -> None:
        super().__init__()
        self.results: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        if op.name == "_to_copy" and args[0].dtype in (torch.float16, torch.bfloat16):
            self.results.add(result.untyped_storage())
        return result


def results_cast_up(run: Callable[[], Mapping[Key, Tensor]]) -> list[Key]:
    """Those whose last step is a cast from 16 bits, when `run` runs the reference in the tested dtype."""
    with _CastsUp() as casts:
        results = run()
    return [key for key, result in results.items() if result.untyped_storage() in casts.results]


def marking(casts: Casts) -> TorchFunctionMode:
    """Under this mode, a kernel may round at each of those casts."""
    return _AfterCasts(lambda site, result: low(result, casts[site]) if site in casts else result)
