"""A case's arguments, as code wants them."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ...spec.expressions import substitute


def arguments(value: Any, names: Mapping[str, Any], inputs: Mapping[str, Any] | None = None) -> Any:
    """With `$name` filled in, the names of `inputs` replaced, and `torch.float32` as a dtype."""
    if isinstance(value, dict):
        return {key: arguments(item, names, inputs) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(arguments(item, names, inputs) for item in value)
    if inputs is not None and isinstance(value, str) and value in inputs:
        return inputs[value]
    if (filled := substitute(value, names)) is not value:
        return arguments(filled, {})
    if isinstance(value, str) and re.fullmatch(r"torch\.\w+", value):
        constant = getattr(torch, value.removeprefix("torch."), None)
        return constant if isinstance(constant, torch.dtype | torch.memory_format | float) else value
    return value
