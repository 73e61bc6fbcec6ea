"""NumPy. Its arrays share the memory of the guarded inputs. It has no autodiff."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ...numerics.formats import torch_dtype
from ...spec.vocabulary import FP8_DTYPES
from .. import guards
from .framework import Flat, Framework, Pullback

# NumPy lacks these, so they cross as integers of their size, and ml_dtypes gives the bits their meaning.
_AS_BITS = {torch.bfloat16: torch.int16, **{torch_dtype(name): torch.int8 for name in FP8_DTYPES}}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _array(tensor: Tensor) -> np.ndarray:
    bits = tensor.view(_AS_BITS.get(tensor.dtype, tensor.dtype))
    array = np.from_dlpack(bits)
    # Before NumPy 2.2.5 that is read-only, and an op may work in place.
    array = array if array.flags.writeable else bits.numpy()
    if tensor.dtype not in _AS_BITS:
        return array
    import ml_dtypes

    return np.asarray(array.view(getattr(ml_dtypes, _name(tensor.dtype))))


def _tensor(array: np.ndarray | np.generic) -> Tensor:
    # A copy, since torch takes neither negative strides nor read-only memory.
    copy = np.array(array, order="C")
    dtype = next((dtype for dtype in _AS_BITS if _name(dtype) == copy.dtype.name), None)
    return from_dlpack(copy) if dtype is None else from_dlpack(copy.view(f"i{copy.itemsize}")).view(dtype)


def _fill(array: np.ndarray) -> None:
    if array.dtype.kind in "iub":
        array.fill(True if array.dtype.kind == "b" else np.iinfo(array.dtype).max)
    elif array.dtype.kind in "fc" or "float" in array.dtype.name:
        array.fill(np.nan)


class NumPy(Framework):
    def __init__(self, name: str, dtype: str, device: str) -> None:
        super().__init__(name, dtype, device)
        if self.dtype in _AS_BITS:
            import ml_dtypes  # noqa: F401

    def run(self, function: Flat, leaves: Sequence[Any], wanted: Sequence[bool]) -> tuple[list[Any], Pullback]:
        arrays = [_array(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        # Numba compiles a call of the real `np.empty` only.
        with nullcontext() if "numba" in sys.modules else guards.filling(np, _fill):
            returned = function(arrays)
        outputs = [_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf for leaf in returned]
        return outputs, lambda upstream: [None] * len(leaves)
