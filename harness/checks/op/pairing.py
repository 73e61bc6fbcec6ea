"""Which of a subject's parameters and buffers stands for each of a reference module's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...numerics.subclasses import is_encoded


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
