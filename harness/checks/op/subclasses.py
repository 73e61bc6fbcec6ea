"""How a subject and its reference get a sample's tensor subclasses.

An encoded one is a constant. The subject gets a copy of it, and the reference the values that it stands for.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...numerics.subclasses import values_of
from ...oracle import private
from ...oracle.marker import low
from ...oracle.plain import PlainRun
from ...spec.quantisation import WHOLE

# With these, torchao's layer no longer computes a product with its weight's values.
_CHANGE_THE_FORMULA = ("act_pre_scale", "act_quant_scale")


class Encoded:
    """Keeps the copy or the values of each encoded tensor for the next call."""

    def __init__(self, *, is_reference: bool) -> None:
        self._is_reference = is_reference
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def stand_in(self, original: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """`dtype` is that in which the reference is running."""
        if id(original) not in self._kept:
            self._kept[id(original)] = original, self._made(original, device)
        kept = self._kept[id(original)][1]
        if not self._is_reference:
            return kept
        # To the oracle a product is a computed value, which a kernel may round before a matmul, as it does these.
        values = (kept.to(device) * 1.0).to(dtype) if kept.is_floating_point() else kept.to(device)
        vars(values).update(vars(original), dequantize=lambda *args, **keywords: kept.to(device, dtype) * 1.0)
        return values

    def _made(self, original: Tensor, device: torch.device) -> Tensor:
        def exactly() -> Tensor:
            with PlainRun(2**62, original.device):
                return original.dequantize()

        with private.outside_modes(), torch.no_grad():
            if self._is_reference:
                return values_of(original, [exactly]).detach()
            copied = copy.deepcopy(original.detach())
            return copied if copied.device == device else copied.to(device)


def dressed(values: Tensor, original: Tensor, *, keeps_class: bool) -> Tensor:
    """With the attributes of the caller's tensor, which is not encoded."""
    tensor = values.as_subclass(type(original) if keeps_class else Tensor)
    vars(tensor).update(vars(original))
    return tensor


def activation_format(weight: Tensor) -> dict[str, Any] | None:
    """How torchao quantises the other operand of a linear layer with this weight, as arguments of `low`."""
    if getattr(weight, "activation_quantization", None) is not None:
        return {"dtype": "int8", "block": WHOLE}
    if (how := getattr(weight, "act_quant_kwargs", None)) is None:
        return None
    if hasattr(how, "elem_dtype"):
        return {"dtype": how.elem_dtype, "block": how.block_size, "scale": "e8m0"}
    if not hasattr(how, "granularity"):
        return {"dtype": "nvfp4"}
    is_whole = type(how.granularity).__name__ == "PerTensor"
    block = (WHOLE, WHOLE) if is_whole else getattr(how.granularity, "block_size", WHOLE)
    return {"dtype": getattr(how, "float8_dtype", "int8"), "block": block}


class QuantisedActivations(TorchFunctionMode):
    """Marks the input of each linear layer whose weight quantises it, as a user's own reference would."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1:
            x, weight, *rest = args
            if unknown := [name for name in _CHANGE_THE_FORMULA if getattr(weight, name, None) is not None]:
                raise ValueError(f"a weight has an {unknown[0]}; give a reference function that applies it")
            if (how := activation_format(weight)) is not None:
                args = (low(x.reshape(-1, x.shape[-1]), **how).view(x.shape), weight, *rest)
        return func(*args, **(kwargs or {}))
