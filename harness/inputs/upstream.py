"""The gradients that flow into an op's outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..oracle.formats import torch_dtype
from ..plan import Check
from . import draw, layouts
from .sample import Sample
from .streams import stream


def takes_upstream(check: Check, outputs: Mapping[str, Tensor]) -> list[str]:
    return [
        name
        for name, out in outputs.items()
        if (out.is_floating_point() or out.is_complex()) and check.output(name).grad
    ]


def upstream_for(check: Check, sample: Sample, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    floats = takes_upstream(check, outputs)
    if not sample.gradients:
        return {}
    if not isinstance(sample.upstream, str):
        given = by_output(sample.upstream, floats)
        literals = {
            name: draw.literal(given.get(name, 0.0), None, outputs[name].real.dtype).to(outputs[name].dtype)
            for name in floats
        }
        return {name: values.expand(outputs[name].shape).contiguous() for name, values in literals.items()}
    rng = stream(check.sample_seed(*sample.identity, "upstream"))
    upstream = {}
    # By name, so that two variants which return a mapping in another order get the same.
    for name in sorted(floats):
        shape = (*outputs[name].shape, *[2] * outputs[name].is_complex())
        values = draw.upstream(sample.upstream, shape, torch_dtype(check.dtype), rng)
        values = torch.view_as_complex(values.double()) if outputs[name].is_complex() else values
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
