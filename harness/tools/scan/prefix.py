"""Up to the layer that runs low, every run is the same. So its costly products are read back from a file."""

from dataclasses import dataclass
from typing import IO, Any

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from . import trees

_COSTLY = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.mm, torch.matmul, Tensor.matmul)


@dataclass(frozen=True)
class _Product:
    signature: object
    place: tuple[int, int]
    strides: tuple[int, ...]
    device: torch.device


class Prefix(TorchFunctionMode):
    """It stores the products of its first run. After `rewind`, it gives them back until `leave`."""

    def __init__(self, spill: IO[bytes]) -> None:
        super().__init__()
        self._spill = spill
        self._products: list[_Product] = []
        self._is_storing, self._ahead = True, iter(self._products[:0])

    def rewind(self) -> None:
        self._is_storing, self._ahead = False, iter(self._products)

    def leave(self) -> None:
        self._ahead = iter(self._products[:0])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(func is costly for costly in _COSTLY) or "out" in kwargs or torch.is_grad_enabled():
            return func(*args, **kwargs)
        signature = func, [(tensor.shape, tensor.dtype) for tensor in trees.tensors((args, kwargs))]
        if (product := next(self._ahead, None)) is not None and product.signature == signature:
            self._spill.seek(product.place[0])
            values = load(self._spill.read(product.place[1]))[""]
            return torch.empty_strided(values.shape, product.strides, dtype=values.dtype, device=product.device).copy_(
                values
            )
        self.leave()
        result = func(*args, **kwargs)
        self._is_storing &= type(result) is Tensor and result.is_floating_point() and result.layout == torch.strided
        if self._is_storing:
            place = self._spill.tell(), self._spill.write(save({"": result.cpu().contiguous()}))
            self._products.append(_Product(signature, place, result.stride(), result.device))
        return result
