"""Refusals that the optimizers share."""

import math
from collections.abc import Mapping
from typing import Any


def require_at_least(least: float, **values: Any) -> None:
    for name, value in values.items():
        try:
            valid = least <= value < math.inf
        except TypeError:
            valid = False
        if not valid:
            raise ValueError(f"{name} must be a finite number of at least {least}, got {value!r}")


def require_count(**values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")


def require_format(owner: str, saved: Mapping[str, Any], newest: int) -> None:
    if saved.get("format", newest) > newest:
        raise ValueError(f"this {owner} state has format {saved['format']}; upgrade precision-harness to load it")
