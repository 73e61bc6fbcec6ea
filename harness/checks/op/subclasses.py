"""How a subject and its reference get a sample's tensor subclasses.

An encoded one is a constant. The subject gets a copy of it, and the reference the values that it stands for.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...inputs.nesting import named_tensors, with_tensors
from ...numerics.subclasses import is_encoded, values_of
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

    def replaced(self, arguments: Any, beside: Mapping[str, Tensor | None]) -> Any:
        """With a stand-in for each encoded tensor, on the device of the other tensors."""
        device = next((tensor.device for tensor in beside.values() if tensor is not None), None)
        originals = named_tensors("", arguments, is_encoded).values()
        return with_tensors(arguments, [self._stand_in(one, device or one.device) for one in originals], is_encoded)

    def _stand_in(self, original: Tensor, device: torch.device) -> Tensor:
        if id(original) not in self._kept:
            self._kept[id(original)] = original, self._made(original, device)
        kept = self._kept[id(original)][1]
        if not self._is_reference:
            return kept
        # A reference also runs in the tested dtype, to show what eager torch does. Then the default is not float64.
        is_eager = torch.get_default_dtype() != torch.float64 and original.is_floating_point()
        dtype = original.dtype if is_eager else torch.float64 if kept.is_floating_point() else kept.dtype

        def dequantize(*args: Any, **keywords: Any) -> Tensor:
            # To the oracle a product is a computed value, which a kernel may round, as it does these.
            return kept.to(device, dtype) * 1

        values = dequantize()
        vars(values).update(vars(original), dequantize=dequantize)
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


def dressed(tensors: Mapping[str, Tensor], originals: Mapping[str, Tensor], *, keep_class: bool) -> dict[str, Tensor]:
    """With the attributes of the caller's own tensors, which are subclasses and are not encoded."""
    found = dict(tensors)
    for name, original in originals.items():
        # A probe may withhold an input.
        if found[name] is not None:
            found[name] = found[name].as_subclass(type(original) if keep_class else Tensor)
            vars(found[name]).update(vars(original))
    return found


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
