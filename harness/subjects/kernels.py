"""Tells a missing kernel from a failure. Frameworks raise ordinary exceptions for both, so only the message tells."""

import re

from ..spec.vocabulary import DTYPES

_MISSING = re.compile(
    r"""not\ implemented\ for\ '(?P<torch>\w+)'
    | Could\ not\ run\ '[\w:.]+'\ with\ arguments\ from\ the\ '\w+'\ backend
    | is\ not\ currently\ implemented\ for\ the\ \w+\ device
    | `fused=True`\ requires\ all\ the\ params\ to\ be\ floating\ point\ Tensors\ of\ supported\ devices
    | ^Unsupported\ dtype\ (Half|BFloat16)
    | framework\ doesn't\ support\ float64
    | The\ kernel\ with\ key\ \(\w+,\ [\w()]+,\ (?P<paddle>\w+)\)\ of\ kernel\ `\w+`\ is\ not\ registered
    | cannot\ be\ accessed\ from\ Triton\ \(cpu\ tensor\?\)
    | cannot\ be\ interpreted$
    | _scaled_mm\ is\ only\ supported\ on\ CUDA\ devices\ with
    | ^0\ active\ drivers""",
    re.VERBOSE,
)
# No float has these, so to call one on floats is a type error.
_FOR_INTEGERS = re.compile(r'"(bitwise_|[lr]shift|gcd|lcm)\w*" not implemented for')
# How torch's fused CUDA optimizers refuse a gradient whose strides are not its parameter's.
_OTHER_STRIDES = re.compile(r"must have same dtype, device, and layout|check_fast_path_restrictions")
_TORCH_NAMES = {"fp16": "Half", "bf16": "BFloat16", "fp32": "Float", "fp64": "Double"}
_TORCH_NAMES |= {"uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long", "e8m0": "e8m0fnu"}


def is_missing_kernel(error: BaseException, dtype: str, device: str) -> bool:
    """One that is missing for another dtype than the tested one is the subject's own mistake."""
    found = _MISSING.search(str(error)) if isinstance(error, RuntimeError | TypeError | ValueError) else None
    if found is None or ("Triton" in found[0] and device != "cpu"):
        return False
    if found["torch"] is not None:
        if _FOR_INTEGERS.search(str(error)):
            return False
        return found["torch"].endswith(_TORCH_NAMES.get(dtype, dtype))
    return found["paddle"] in (None, DTYPES.get(dtype, dtype))


def lacks_dtype(error: BaseException, dtype: str) -> bool:
    """Whether torch has the kernel, but not for that dtype. It says the same of an op that takes no floats at all."""
    return is_missing_kernel(error, dtype, "cpu") and "not implemented for '" in str(error)


def refuses_strides(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _OTHER_STRIDES.search(str(error)) is not None
