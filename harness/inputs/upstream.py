"""The gradients that flow into an op's outputs."""

from collections.abc import Mapping
from typing import Any

from numpy.random import RandomState
from torch import Tensor

from ..oracle.formats import torch_dtype
from ..plan import Check
from . import draw, layouts
from .sample import Sample


def upstream_for(check: Check, sample: Sample, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    floats = [name for name, out in outputs.items() if out.is_floating_point() and check.output(name).grad]
    if not sample.gradients:
        return {}
    if not isinstance(sample.upstream, str):
        given = by_output(sample.upstream, floats)
        literals = {name: draw.literal(given.get(name, 0.0), None, outputs[name].dtype) for name in floats}
        return {name: values.expand(outputs[name].shape).contiguous() for name, values in literals.items()}
    rng = RandomState(check.sample_seed(*sample.identity, "upstream"))
    upstream = {}
    # By name, so that two variants which return a mapping in another order get the same.
    for name in sorted(floats):
        values = draw.upstream(sample.upstream, tuple(outputs[name].shape), torch_dtype(check.dtype), rng)
        if name in sample.given_upstream and sample.given_upstream[name].shape == values.shape:
            values = sample.given_upstream[name]
        upstream[name] = layouts.fitted(values.to(outputs[name].dtype), sample.upstream_layout)[0]
    return upstream


def by_output(literal: Any, names: list[str]) -> dict[str, Any]:
    """An example's `expect` or `upstream` by output: a mapping already, a list for several outputs, or one value."""
    if isinstance(literal, dict):
        spread: dict[str, Any] = {}
        for name, value in literal.items():
            parts = [other for other in names if other.startswith(f"{name}.")]
            spread |= by_output(value, parts) if parts and name not in names else {name: value}
        return spread
    if len(names) > 1 and isinstance(literal, list | tuple) and len(literal) == len(names):
        return dict(zip(names, literal, strict=True))
    return dict.fromkeys(names[:1], literal)
