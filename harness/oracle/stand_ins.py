"""What runs in the place of torch's functions that mean something else in float64, or that cannot be followed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from . import private
from .private import Function


class StandIns(TorchFunctionMode):
    def __init__(self, *, tests_fp64: bool = False) -> None:
        super().__init__()
        self._tests_fp64 = tests_fp64

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._stand_in(func)(*args, **(kwargs or {}))

    def _stand_in(self, func: Function) -> Function:
        """The function itself if it needs none."""
        if func in (F.rms_norm, torch.rms_norm) and not self._tests_fp64:
            return _rms_norm
        if func is private.GROUPED_MM:
            return _grouped_mm
        return private.unfused(func)


def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """torch's default is the epsilon of the dtype in which it computes."""
    return torch.rms_norm(input, normalized_shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def _grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """torch has none for float64. `offs` holds the end of each group, and what lies after the last one is zero."""
    if bias is not None:
        raise TypeError("a grouped matmul takes no bias")
    if offs is None:
        return input @ mat2
    ends = [int(end) for end in offs]
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if input.dim() == mat2.dim() == 2:
        return torch.stack([input[:, span] @ mat2[span] for span in spans])
    if input.dim() == 3:
        return _grouped_mm(mat2.mT, input.mT, offs).mT
    rows = [input[span] @ weight for span, weight in zip(spans, mat2, strict=True)]
    return torch.cat([*rows, input.new_zeros(len(input) - ends[-1], mat2.shape[-1])])
