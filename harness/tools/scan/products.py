"""The matrix products and convolutions of the runs that measure impacts, which take most of their time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedRandom
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...numerics.memory import copied
from . import trees

_COSTLY = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.mm, torch.matmul, Tensor.matmul)


@dataclass(frozen=True)
class _Stored:
    signature: object
    start: int  # in the file
    like: Tensor  # on the meta device
    device: torch.device


class Products(TorchFunctionMode):
    """Up to the layer that runs low, every run is the same, so its products are read back from a file.

    It stores those of its first run. After `rewind`, it gives them back until `stop_reading`.
    """

    def __init__(self, spill: BufferedRandom) -> None:
        super().__init__()
        self._spill = spill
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
            return self._read(stored)
        self.stop_reading()
        if all(tensor.dtype == self._widened and tensor.is_cpu and _is_plain(tensor) for tensor in operands):
            args, kwargs = trees.mapped(lambda tensor: copied(tensor, "cpu", torch.float32), (args, kwargs))
            return func(*args, **kwargs).to(self._widened)
        result = func(*args, **kwargs)
        self._is_storing &= _is_plain(result) and result.is_floating_point()
        if self._is_storing:
            self._stored.append(_Stored(signature, self._spill.tell(), result.to("meta"), result.device))
            self._spill.write(_bytes(result.cpu().contiguous()))
        return result

    def _read(self, stored: _Stored) -> Tensor:
        values = torch.empty(stored.like.shape, dtype=stored.like.dtype, device="cpu")
        self._spill.seek(stored.start)
        self._spill.readinto(_bytes(values))
        if stored.like.stride() == values.stride():
            return values.to(stored.device)
        return torch.empty_like(stored.like, device=stored.device).copy_(values)


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested


def _bytes(tensor: Tensor) -> Any:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy()
