"""Names the cause when a kernel that quantises and dequantises has clipped a block's largest values."""

from dataclasses import replace

import torch
from torch import Tensor

from ...numerics.spacing import binades, flat
from ...verdict.misses import index_of
from ..result.faults import Fault
from .reference import OpExpectation


def with_saturation(faults: list[Fault], got: Tensor, expected: OpExpectation) -> list[Fault]:
    """Each inaccuracy, shown by a clipped value if such values make up most of the error."""
    return [_explained(fault, got, expected) if fault.kind == "accuracy" and fault.index else fault for fault in faults]


def _explained(fault: Fault, got: Tensor, expected: OpExpectation) -> Fault:
    fmt, key = expected.findings.quantises_to, fault.output
    if fmt is None or key is None or got.itemsize == 1 or not got.is_floating_point():
        return fault
    want = expected.values[key]
    values, bound = flat(got).to(want.device), expected.bound(key, "fp32")
    errors = ((values - want).abs() - bound).nan_to_num_(0.0, 0.0, 0.0)
    # Under a scale that is a power of two, a clipped value has the digits of the elements' largest.
    is_largest = values.abs() / binades(values) == fmt.max / fmt.last_binade
    is_clipped = is_largest & (want / values >= 1 + fmt.eps / 4) & (errors > 0)
    at = int(errors.argmax())
    # Any wrong result may have those digits by chance, but not for most of the error.
    if not is_clipped[at] or 2 * errors[is_clipped].square().sum() < errors.clamp(min=0).square().sum():
        return fault
    detail = (
        f"the largest values of {key}'s blocks saturate at {fmt.max:g} times their scale, so the scale is too small"
    )
    hint = "a scale that is a power of two clips its block's largest values unless it is rounded up"
    allowed = float(bound[at]) + abs(float(want[at])) * torch.finfo(got.dtype).eps / 2
    fault = replace(fault, index=index_of(at, got.shape), got=float(values[at]), want=float(want[at]), allowed=allowed)
    return replace(fault, detail=detail, hint=hint)
