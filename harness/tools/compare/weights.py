"""Gives the candidate the reference's weights, whatever it calls them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import Module

_STATISTICS = ("running_mean", "running_var")


def weights(model: Module) -> dict[str, Tensor]:
    """Other buffers are tables and masks, which each model makes for itself."""
    statistics = {name: buffer for name, buffer in model.named_buffers() if name.endswith(_STATISTICS)}
    return {**dict(model.named_parameters()), **statistics}


def held(model: Module) -> dict[str, Tensor]:
    """A candidate may keep a weight in any buffer."""
    buffers = {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    return {**dict(model.named_parameters()), **buffers}


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.to(second), second)


def _is_rearranged(first: Tensor, second: Tensor) -> bool:
    """As a square matrix is that has been transposed."""
    if _is_equal(first, second):
        return False
    return _is_equal(first.flatten().sort().values, second.flatten().sort().values)


def matched(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, str]:
    """The candidate's name for each weight: by name, then by the values that one seed gave both, then by order."""
    found: dict[str, str] = {}

    def is_only_choice(name: str, other: str) -> bool:
        shape = ours[name].shape
        wanting = [key for key in ours if key not in found and ours[key].shape == shape]
        free = [key for key in theirs if key not in found.values() and theirs[key].shape == shape]
        return len(wanting) == len(free) and isinstance(theirs[other], torch.nn.Parameter)

    rules: list[Callable[[str, str], bool]] = [
        lambda name, other: name == other,
        lambda name, other: (
            name.rpartition(".")[2] == other.rpartition(".")[2] and _is_equal(ours[name], theirs[other])
        ),
        lambda name, other: _is_equal(ours[name], theirs[other]),
        is_only_choice,
    ]
    for rule in rules:
        for name in [name for name in ours if name not in found]:
            for other in theirs:
                if other in found.values() or theirs[other].shape != ours[name].shape or not rule(name, other):
                    continue
                if not _is_rearranged(ours[name], theirs[other]):
                    found[name] = other
                    break
    return found


def vary_constants(model: Module, seed: int) -> None:
    """A norm's weight starts as ones and its bias as zeros, so a kernel that ignores them would pass."""
    generator = torch.Generator().manual_seed(seed)
    for weight in weights(model).values():
        values = weight.detach()
        if values.is_floating_point() and values.numel() and values.min() == values.max():
            noise = torch.rand(values.shape, generator=generator, device="cpu").to(values.device) - 0.5
            values.copy_(values * (1 + noise) if values.any() else noise)
