"""Where a reference has one tensor of values, a subject may have packed bytes, or a pair of elements and scales.

In a check, a quantised output `out` is its unpacked elements, and `out.scales` is an output beside it. There the
reference has each block's largest size.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ...inputs.quantised import decoded
from ...numerics.formats import dtype_name, is_narrow, torch_dtype
from ...numerics.packing import FP4, unpacked
from ...numerics.scaling import Blocks
from ...plan.check import Check, result_names
from ...spec.fields import listed
from ...spec.quantisation import Quantisation

SCALES = ".scales"
# torch cannot compute with 4-bit elements, so these hold them once they are unpacked.
HOLDERS = {"e2m1": torch.float8_e4m3fn, "int4": torch.int8, "uint4": torch.uint8}


class Encodings:
    def __init__(self, check: Check, inputs: Mapping[str, Quantisation], in_tested_dtype: Collection[str]) -> None:
        self._inputs, self._check = inputs, check
        self._integers = in_tested_dtype if check.is_integer else ()
        self._outputs = {name: how for name, out in check.settings.outputs.items() if (how := out.quantisation)}

    def for_subject(self, inputs: dict[str, Any]) -> dict[str, Any]:
        for name, how in self._inputs.items():
            data, *scales = inputs[name] if how.block else [inputs[name]]
            # No other framework packs its own fp4 as torch does.
            if how.elements == "e2m1" and not self._check.traits.framework:
                data = data.view(FP4)
            inputs[name] = (data, *scales) if scales else data
        return inputs

    def for_reference(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Integers are widened too, so that a step which overflows in the subject does not in the reference."""
        if not (self._inputs or self._integers):
            return inputs
        # A reference also runs in the tested dtype, to show what eager torch does.
        is_eager = any(is_narrow(tensor.dtype) for value in inputs.values() for tensor in listed(value))
        for name, how in self._inputs.items():
            stored = inputs[name]
            # To find the size of a sample, the reference runs on tensors that have no values.
            if not (isinstance(stored, Tensor) and stored.is_meta):
                inputs[name] = self._values(stored, how, is_eager)
        for name in inputs.keys() & self._integers:
            inputs[name] = _in_int64(inputs[name], torch_dtype(self._check.dtype))
        return inputs

    def _values(self, stored: Any, how: Quantisation, is_eager: bool) -> Tensor:
        if not how.block and how.elements != "e2m1":
            return unpacked(stored, how.elements, torch.int64)
        values = decoded(stored, how)
        return values.to(torch_dtype(self._check.float_dtype)) if is_eager else values

    def of_subject(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, how in self._outputs.items():
            if how.block:
                outputs = _from_pair(outputs, name, how)
            elif name in outputs:
                outputs[name] = _elements(outputs[name], name, how)
        return outputs

    def of_reference(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, how in self._outputs.items():
            if not how.block:
                continue
            if name not in outputs or not outputs[name].is_floating_point():
                raise ValueError(f"{name} has blocks, so give a reference that returns its values, not yet quantised")
            outputs[name + SCALES] = Blocks(how.block, outputs[name].shape).peaks(outputs[name].detach())
        return outputs

    def regrouped(self, returned: Any) -> Any:
        """A subject may return a pair's two tensors side by side with its other results."""
        names = result_names(self._check.settings)
        widths = [2 if name in self._outputs and self._outputs[name].block else 1 for name in names]
        if not isinstance(returned, list | tuple) or len(names) < 2 or len(returned) != sum(widths):
            return returned
        rest = iter(returned)
        return [next(rest) if width == 1 else (next(rest), next(rest)) for width in widths]


def _in_int64(value: Any, tested: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_in_int64(item, tested) for item in value]
    return value.long() if value.dtype == tested else value


def _from_pair(outputs: dict[str, Tensor], name: str, how: Quantisation) -> dict[str, Tensor]:
    first, second = f"{name}.0", f"{name}.1"
    if first not in outputs or second not in outputs:
        raise ValueError(f"{name} has blocks, so return it as a pair (elements, scales)")
    elements, scales = _elements(outputs[first], name, how), outputs[second].detach()
    if scales.dtype == torch.uint8 and how.scale in ("e8m0", "e4m3fn"):
        scales = scales.view(torch_dtype(how.scale))
    counts = Blocks(how.block, elements.shape).counts
    if _is_same_order(scales.shape, counts):
        scales = scales.reshape(counts)
    renamed = {first: (name, elements), second: (name + SCALES, scales)}
    return dict(renamed.get(key, (key, tensor)) for key, tensor in outputs.items())


def _is_same_order(shape: Collection[int], counts: Collection[int]) -> bool:
    """Whether scales of that shape differ only by sizes of 1, or by leading dimensions that were flattened."""
    ours, theirs = ([size for size in sizes if size != 1] for sizes in (shape, counts))
    return math.prod(ours) == math.prod(theirs) and (len(ours) < 2 or ours[1:] == theirs[1 - len(ours) :])


def _elements(data: Tensor, name: str, how: Quantisation) -> Tensor:
    # Some libraries keep each int4 in an int8.
    if not how.is_packed or (how.elements == "int4" and data.dtype == torch.int8):
        return data.detach()
    if data.dtype not in (torch.uint8, FP4) or not data.dim():
        found = f"{dtype_name(data.dtype)} of shape {list(data.shape)}"
        raise ValueError(f"{name} is {found}, but {how.elements} elements come two to a byte, as in uint8")
    return unpacked(data.view(torch.uint8), how.elements, torch.float32).to(HOLDERS[how.elements])
