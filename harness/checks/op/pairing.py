"""Which of a subject's parameters and buffers stands for each of a reference module's."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...numerics.subclasses import is_encoded
from ..result.builder import ResultBuilder

_MOST_NAMED = 12
# Two ways to compute one table may differ by this many eps of the narrower dtype.
_ROUNDINGS = 4
# Of a table's largest value. A table of cosines that is computed in fp32 is this far from float64's, at long lengths.
_FP32_TABLE = 1e-3


class Paired(NamedTuple):
    module: torch.nn.Module
    names: dict[str, str]  # the subject's, for each of the module's


def paired(module: torch.nn.Module, state: Mapping[str, Tensor]) -> dict[str, str]:
    """The subject's name, for each of the module's names. A buffer may be left without one.

    What has no namesake takes one of its shape: one with the same values if it can, or else the next in order.
    Beside a subject that has no parameters, the module keeps its own.
    """
    parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    own = parameters | buffers
    pairs = {name: name for name in own if name in state}

    def free(name: str) -> list[str]:
        return [other for other in state if other not in pairs.values() and state[other].shape == own[name].shape]

    if parameters.keys() <= pairs.keys() or not state:
        return pairs
    for name in own:
        if name not in pairs and (equal := [other for other in free(name) if _is_equal(own[name], state[other])]):
            pairs[name] = equal[0]
    for name in buffers:
        if name not in pairs and (alike := [other for other in free(name) if _last(other) == _last(name)]):
            pairs[name] = alike[0]
    for name in parameters:
        if name not in pairs:
            if not (candidates := free(name)):
                raise ValueError(
                    f"the subject has no parameter left for its {name}, of shape {list(own[name].shape)}; "
                    f"give a function that takes the subject's parameters by keyword: {', '.join(state)}"
                )
            pairs[name] = candidates[0]
    return pairs


def _is_equal(own: Tensor, other: Tensor) -> bool:
    """The subject's may have been rounded. Ones and zeros say nothing of which is which."""
    if own.is_meta or other.is_meta or is_encoded(own) or is_encoded(other) or not other.numel():
        return False
    return torch.equal(own.to(other), other) and bool((other != other.flatten()[0]).any())


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def report_pairs(builder: ResultBuilder, reference: Paired, subject: torch.nn.Module | None) -> None:
    """The reference gets the subject's buffers, so the outputs would agree even if a table or a mask were wrong."""
    module, names = reference
    if renamed := [f"{other} as {name}" for name, other in names.items() if name != other]:
        builder.note(f"the reference got the subject's {_listed(renamed)}")
    if kept := [name for name, _ in module.named_parameters() if name not in names]:
        builder.note(f"the subject has no parameters, so the reference kept its own {_listed(kept)}")
    subjects = {} if subject is None else dict(subject.named_buffers())
    pairs = {name: (own, subjects[names[name]]) for name, own in module.named_buffers() if names.get(name) in subjects}
    if not (different := [name for name, pair in pairs.items() if not _is_rounding_apart(*pair)]):
        return
    builder.note(f"the reference got the subject's values of {_listed(different)}, which differ from its own")
    stored = module.state_dict()
    if tables := [name for name in different if name not in stored and not _is_fp32_apart(*pairs[name])]:
        builder.cannot_pass(
            f"the subject's buffer {names[tables[0]]} differs from the reference's, and no checkpoint would set it; "
            "if the subject's is right, copy it to the reference"
        )


def _is_rounding_apart(own: Tensor, other: Tensor) -> bool:
    if own.is_meta or other.is_meta or is_encoded(own) or is_encoded(other):
        return True
    if own.shape != other.shape:
        return False
    formats = [torch.finfo(one.dtype) for one in (own, other) if one.is_floating_point() or one.is_complex()]
    eps, tiny = max((one.eps for one in formats), default=0), max((one.tiny for one in formats), default=0)
    # A mask may hold the lowest value of its own dtype.
    limit = min((one.max for one in formats), default=torch.inf)
    ours, theirs = (_parts(one).clamp(-limit, limit) for one in (own, other))
    return torch.allclose(ours, theirs, _ROUNDINGS * eps, tiny, equal_nan=True)


def _is_fp32_apart(own: Tensor, other: Tensor) -> bool:
    """A case builds its reference in float64."""
    if own.dtype.to_real() != torch.float64 or own.shape != other.shape:
        return False
    ours, theirs = _parts(own), _parts(other)
    return torch.allclose(ours, theirs, 0, _FP32_TABLE * float(ours.nan_to_num(0, 0, 0).abs().max()))


def _parts(tensor: Tensor) -> Tensor:
    """The real and imaginary ones, in float64 on the CPU."""
    return torch.view_as_real(tensor.detach().cpu().to(torch.complex128).resolve_conj())


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED])
