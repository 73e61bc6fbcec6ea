"""The samples of `harness.check`: a caller's own tensors, as they lie in the caller's memory."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import CaseError, Problem, unknown
from ..numerics.formats import has_fractions
from ..numerics.subclasses import is_subclass, values_of
from ..plan.check import is_within
from ..spec.case import Settings
from ..spec.layouts import Layout
from .sample import GIVEN, Given, Sample, Upstream, Where, assemble

# Of a larger storage offset, only the effect on alignment matters.
_ALIGNMENT = 64
MOST_COPIED = 2**25


def given_samples(
    settings: Settings,
    inputs: Mapping[str, Given],
    module: torch.nn.Module | None,
    device: str,
    grad: Collection[str] | None,
    upstream: Mapping[str, Tensor] | None,
) -> Iterator[Sample]:
    """Once with upstream gradients of both signs, and once with gradients that share a sign. They lie on `device`.

    `grad` names the inputs and parameters that get a gradient, if not all. The caller's own `upstream` gradients make
    a single sample.
    """
    where = Where(values=GIVEN, typical=True, ordinary=True)
    original = assemble(settings, where, {}, inputs, module, lambda name, tensor, is_parameter: tensor)
    subclasses = {name: tensor for name, tensor in original.tensors.items() if is_subclass(tensor)}
    plain = {name: values_of(tensor) for name, tensor in original.tensors.items()}
    passed = {name: tensor for name, tensor in plain.items() if name not in original.signature.state}
    copies = {}
    for name, tensor in plain.items():
        # The subject gets copies of these in turn, so this one guards only against code that holds the caller's.
        is_small = tensor.numel() <= MOST_COPIED
        copies[name] = tensor.detach().to(device, copy=is_small).resolve_conj().contiguous()
    # A launcher often reads lengths, or a scale, on the host.
    kept_on_cpu = [name for name, one in passed.items() if one.is_cpu and not (has_fractions(one) and one.dim())]
    sample = replace(original, tensors=copies, layouts=_layouts(passed), subclasses=subclasses, kept_on_cpu=kept_on_cpu)
    if grad is not None and settings.backward:
        sample = sample.with_gradients(_named_floats(sample.tensors, grad))
    if not sample.signature.gradients:
        yield sample
        return
    if upstream is not None:
        # Zeros take the place of undefined parts, which an expanded tensor could not hold.
        has_gaps = any(entry.undefined is not None for entry in settings.outputs.values())
        layouts = {} if has_gaps else {name: _layouts({name: tensor})[name] for name, tensor in upstream.items()}
        yield replace(sample, upstream=Upstream(own=upstream, own_layouts=layouts))
        return
    for suite in ("normal", "positive"):
        yield replace(
            sample,
            where=replace(where, upstream=suite),
            upstream=Upstream(suite, is_tabulated=True),
            identity=(suite,),
            shares_forward=suite == "normal",
            repeats_forward=suite != "normal",
        )


def _named_floats(tensors: Mapping[str, Tensor], scopes: Collection[str]) -> list[str]:
    """A container's name, or a submodule's, stands for all the floats in it."""
    floats = [name for name, tensor in tensors.items() if has_fractions(tensor)]
    for scope in scopes:
        if not any(is_within(name, scope) for name in floats):
            raise CaseError([Problem(unknown("float input", scope, floats), ("grad",))])
    return [name for name in floats if any(is_within(name, scope) for scope in scopes)]


def _layouts(tensors: Mapping[str, Tensor]) -> dict[str, Layout | None]:
    layouts: dict[str, Layout | None] = dict.fromkeys(tensors)
    for group in _by_memory(tensors):
        first = min(_start(tensors[name]) for name in group)
        if len(group) == 1 and first == 0 and tensors[group[0]].is_contiguous():
            continue
        left_out = first - min(first, _ALIGNMENT + first % _ALIGNMENT)
        length = max(_end(tensors[name]) for name in group) - left_out
        for name in group:
            tensor = tensors[name]
            offset = _start(tensor) - left_out
            view = functools.partial(_view, offset=offset, shape=tensor.shape, strides=tensor.stride())
            # An expanded tensor may have gaps too, though it has more elements than its memory.
            distinct = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            layouts[name] = Layout((length,), view, has_gaps=length > distinct, shared=tuple(group))
    return layouts


def _view(buffer: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return buffer[offset:].as_strided(shape, strides)


def _by_memory(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Groups of tensors that overlap, interleave or touch. Empty ones are left out."""
    groups: dict[object, list[list[str]]] = {}
    for name, tensor in sorted(tensors.items(), key=lambda item: _start(item[1])):
        if not tensor.numel():
            continue
        # Lazy tensors have no address.
        address = id(tensor) if tensor.device.type == "lazy" else tensor.untyped_storage().data_ptr()
        in_storage = groups.setdefault((tensor.device, address, tensor.dtype), [])
        if in_storage and _start(tensor) <= max(_end(tensors[other]) for other in in_storage[-1]):
            in_storage[-1].append(name)
        else:
            in_storage.append([name])
    return [group for in_storage in groups.values() for group in in_storage]


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset())


def _end(tensor: Tensor) -> int:
    """The position after its last element."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _start(tensor) + reach + 1
