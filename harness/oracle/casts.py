"""The casts to 16 bits that a reference spells, such as `.to(x.dtype)`.

In float64 they do nothing. So a run in the tested dtype finds their places in the code, and a later run marks those.
A reference that does some steps in fp32 has chosen 16 bits for its other steps, so each of those counts as a cast too.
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
from .exits import CASTS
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
HALVES = (torch.float16, torch.bfloat16)
_ON_THE_WAY = ("_caller", "__torch_function__", "handle_torch_function")


class _AfterCalls(TorchFunctionMode):
    """`change` gets the place of each call that gives a tensor, that tensor, and whether the call is a cast."""

    def __init__(self, change: Callable[[Site, Tensor, bool], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        is_cast = func in CASTS
        if func is Tensor.to:
            # `.to(device)` is no cast.
            is_cast = any(isinstance(target, torch.dtype | Tensor) for target in (*args[1:], *(kwargs or {}).values()))
        if not is_cast and any(result is arg for arg in args):
            return result
        return self._change(_caller(), result, is_cast)


def _caller() -> Site:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name in _ON_THE_WAY:
        frame = frame.f_back
    assert frame is not None
    return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)


class _Readers(OpMode):
    """Which casts a later step computes with. Any other is only an output's own rounding."""

    def __init__(self) -> None:
        super().__init__()
        self.holders: weakref.WeakKeyDictionary[torch.UntypedStorage, set[Site]] = weakref.WeakKeyDictionary()
        self.read: set[Site] = set()
        self.computed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # by elementwise arithmetic
        self.has_fp32_step = False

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
            for out in tensors_in(result):
                self.has_fp32_step |= out.dtype == torch.float32 and out.numel() > 1
                if op.is_pointwise and not op.written:
                    self.computed.add(out.untyped_storage())
        return result


def find_casts(run: Callable[[], Mapping[Key, Tensor]], *, in_loops: bool, with_steps: bool) -> Casts:
    """`run` runs the reference in the tested dtype. A cast in a loop may be a 16-bit accumulator.

    `with_steps` adds the elementwise steps in 16 bits of a reference that has others in fp32, outside its loops.
    Such a step always counts if its result is returned and is one of the largest, as a residual stream is.
    """
    readers = _Readers()
    dtypes: dict[Site, torch.dtype] = {}
    counts: Counter[Site] = Counter()
    steps: set[Site] = set()

    def found(site: Site, result: Tensor, is_cast: bool) -> Tensor:
        # A constant in 16 bits errs the same way in every element, and is a fault wherever it is written.
        if result.dtype not in HALVES or result.numel() <= 1:
            return result
        storage = result.untyped_storage()
        if not is_cast:
            if storage not in readers.computed:
                return result
            readers.computed.remove(storage)
            steps.add(site)
        dtypes[site] = result.dtype
        counts[site] += 1
        readers.holders.setdefault(storage, set()).add(site)
        return result

    def is_allowed(site: Site) -> bool:
        if site in steps:
            return (site in streams or (with_steps and readers.has_fp32_step)) and counts[site] <= FEW_TERMS
        return in_loops or counts[site] <= FEW_TERMS

    with _AfterCalls(found), readers:
        results = list(run().values())
    streams: set[Site] = set()
    largest = max((result.numel() for result in results), default=0)
    for result in results:
        if result.numel() == largest:
            streams |= readers.holders.get(result.untyped_storage(), set())
    return {site: dtypes[site] for site in sorted(readers.read) if is_allowed(site)}


class _CastsUp(OpMode):
    def __init__(self) -> None:
        super().__init__()
        self.results: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        if op.name == "_to_copy" and args[0].dtype in HALVES:
            self.results.add(result.untyped_storage())
        return result


def results_cast_up(run: Callable[[], Mapping[Key, Tensor]]) -> list[Key]:
    """Those whose last step is a cast from 16 bits, when `run` runs the reference in the tested dtype."""
    with _CastsUp() as casts:
        results = run()
    return [key for key, result in results.items() if result.untyped_storage() in casts.results]


def marking(casts: Casts) -> TorchFunctionMode:
    """Under this mode, a kernel may round at each of those casts."""
    return _AfterCalls(lambda site, result, _: low(result, casts[site]) if site in casts else result)
