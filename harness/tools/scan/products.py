"""The matrix products and convolutions of the runs that measure impacts, which take most of their time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...numerics.memory import copied
from . import trees
from .linear import Moves, as_linear, in_onednn
from .spill import Spill, Spilled
from .subject import Subject

_COSTLY = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.mm, torch.matmul, Tensor.matmul)


class _Stored(NamedTuple):
    signature: object
    result: Spilled


class Products(TorchFunctionMode):
    """Up to the layer that runs low, every run is the same, so its products are read back from a file.

    It stores those of its first run. After `rewind`, it gives them back until `stop_reading`.
    """

    def __init__(self, spill: Spill, subject: Subject) -> None:
        """The subject is held in its wide dtype."""
        super().__init__()
        self._spill, self._wide = spill, subject.wide
        self._moves = Moves(spill, subject.weights_in_fp32() if subject.wide == torch.float64 else {})
        self._stored: list[_Stored] = []
        self._is_storing = True
        self._ahead: Iterator[_Stored] = iter(())
        self._widened: torch.dtype | None = None

    def rewind(self) -> None:
        self._is_storing = False
        self._ahead = iter(self._stored)

    def stop_reading(self) -> None:
        self._ahead = iter(())

    @contextmanager
    def widening(self, dtype: torch.dtype) -> Iterator[None]:
        """Products in this dtype are computed in fp32 and rounded: many CPUs are far slower in 16 bits."""
        self._widened = dtype if dtype.itemsize == 2 else None
        try:
            yield
        finally:
            self._widened = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _COSTLY or "out" in kwargs or torch.is_grad_enabled():
            return func(*args, **kwargs)
        operands = trees.tensors((args, kwargs))
        signature = func, [(tensor.shape, tensor.dtype) for tensor in operands]
        if (stored := next(self._ahead, None)) is not None and stored.signature == signature:
            return self._spill.read(stored.result)
        self.stop_reading()
        if _are_plain_on_cpu(operands, self._widened):
            args, kwargs = trees.mapped(lambda tensor: copied(tensor, "cpu", torch.float32), (args, kwargs))
            return self._computed(func, args, kwargs).to(self._widened)
        is_wide = _are_plain_on_cpu(operands, self._wide)
        result = self._computed(func, args, kwargs) if is_wide else func(*args, **kwargs)
        self._is_storing &= _is_plain(result) and result.is_floating_point()
        if self._is_storing:
            self._stored.append(_Stored(signature, self._spill.write(result)))
            if is_wide and (call := as_linear(func, args, kwargs)) is not None:
                self._moves.learn(call, self._stored[-1].result)
        return result

    def _computed(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Of plain operands on the CPU, in the wide dtype."""
        result = None
        if (call := as_linear(func, args, kwargs)) is not None and not torch.is_autocast_enabled("cpu"):
            result = in_onednn(call) if self._wide == torch.float32 else self._moves.result(call)
        return func(*args, **kwargs) if result is None else result


def _are_plain_on_cpu(operands: list[Tensor], dtype: torch.dtype | None) -> bool:
    return all(tensor.dtype == dtype and tensor.is_cpu and _is_plain(tensor) for tensor in operands)


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested
