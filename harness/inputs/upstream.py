"""The gradients that flow into an op's outputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import CaseError, Problem, unknown
from ..numerics.formats import has_fractions, torch_dtype
from ..plan.check import Check, OutputKey
from ..spec.layouts import fitted
from . import draw
from .draw import stream
from .rows import Rows
from .sample import FIRST_OUTPUT, UPSTREAM, Sample
from .tabulated import tabulated
from .undefined import Undefined


def takes_upstream(check: Check, outputs: Mapping[OutputKey, Tensor]) -> list[OutputKey]:
    floats = [key for key, out in outputs.items() if has_fractions(out)]
    floats = [key for key in floats if outputs[key].dtype not in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)]
    return [key for key in floats if check.output(key).grad and not check.output(key).quantisation]


def upstream_for(check: Check, sample: Sample, outputs: Mapping[OutputKey, Tensor]) -> dict[OutputKey, Tensor]:
    """Each is on the device of its output, and is zero where that is undefined."""
    if not sample.signature.gradients:
        return {}
    undefined = Undefined(check, sample)
    return {key: undefined.cleared_where_it_fits(key, values) for key, values in _drawn(check, sample, outputs).items()}


def _drawn(check: Check, sample: Sample, outputs: Mapping[OutputKey, Tensor]) -> dict[OutputKey, Tensor]:
    keys, wanted, found = takes_upstream(check, outputs), sample.upstream, {}
    if wanted.own is not None:
        given = _callers(wanted.own, sample.rows, {key: outputs[key] for key in keys})
        # It may be zero in these rows, as it is in all but a last token's. Those then get drawn values.
        if sample.rows is None or any(values.any() for values in given.values()):
            return given
        named = {key: outputs[key] for key in named_in(wanted.own, keys)}
        return given | _drawn(check, replace(sample, upstream=replace(wanted, own=None)), named)
    if wanted.literal is not None:
        literals = by_output(wanted.literal, list(map(str, keys)))
        for key in keys:
            out = outputs[key]
            values = draw.literal(literals.get(str(key), 0.0), None, out.real.dtype)
            found[key] = values.to(out.device, out.dtype).expand(out.shape).contiguous()
        return found
    seed, dtype = check.sample_seed(*sample.identity, "upstream"), torch_dtype(check.float_dtype)
    rng = None if wanted.is_tabulated else stream(seed)
    # By name, so that two variants which return a mapping in another order get the same.
    for position, key in enumerate(sorted(keys, key=str)):
        out = outputs[key]
        shape = (*out.shape, 2) if out.is_complex() else tuple(out.shape)
        if rng is None:
            values = tabulated(wanted.suite, shape, dtype, [*seed, position], out.device)
        else:
            values = draw.upstream(wanted.suite, shape, dtype, rng)
        if out.is_complex():
            values = torch.view_as_complex(values.double())
        if key in wanted.given and wanted.given[key].shape == values.shape:
            values = wanted.given[key]
        found[key] = fitted(values.to(out.device, out.dtype), wanted.layout)
    return found


def named_in(own: Mapping[str, Tensor], keys: list[OutputKey]) -> list[OutputKey]:
    """Those of the outputs that take an upstream gradient for which the caller gave one."""
    return keys[:1] if FIRST_OUTPUT in own else [key for key in keys if key.path in own]


def _callers(
    own: Mapping[str, Tensor], rows: Rows | None, outputs: Mapping[OutputKey, Tensor]
) -> dict[OutputKey, Tensor]:
    """An output for which the caller gave none gets zeros."""
    names = [key.path for key in outputs]
    if FIRST_OUTPUT in own:
        own = dict.fromkeys(names[:1], own[FIRST_OUTPUT])
    if unmatched := [name for name in own if name not in names]:
        raise _mistake(unknown("float output", unmatched[0], names))
    found = {}
    for key, out in outputs.items():
        values = own.get(key.path)
        if values is not None and rows is not None:
            values = rows.cut.of_result(key, values, rows.indices)
        if values is not None and values.shape != out.shape:
            raise _mistake(f"{key} has shape {list(out.shape)}, and its gradient {list(values.shape)}")
        found[key] = torch.zeros_like(out) if values is None else values.detach().to(out, copy=True).contiguous()
    return found


def _mistake(message: str) -> CaseError:
    return CaseError([Problem(message, (UPSTREAM,))])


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
