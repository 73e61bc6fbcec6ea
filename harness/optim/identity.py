"""Finding tensors that look like an optimizer's parameters and are not."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .master_weights import MasterWeights
from .tensors import HALVES
from .wrapper import layers

Kind = Literal["copy", "dtype", "stale_master", "master", "no_group"]


@dataclass(frozen=True)
class ParameterProblem:
    """One finding of `check_parameters`. Programs should read `kind` and `tensor`; the wording may change."""

    kind: Kind
    tensor: str
    problem: str
    use: str

    def __str__(self) -> str:
        return f"{self.tensor}: {self.problem}; use {self.use}"


def check_parameters(
    model: Module,
    optimizer: Optimizer | Iterable[Optimizer],
    penalty_params: Iterable[Tensor] | Mapping[str, Tensor] = (),
) -> list[ParameterProblem]:
    """Checks that the model, the optimizer and a weight penalty hold the same tensors. Empty if they do.

    >>> for problem in check_parameters(model, optimizer, penalty_params):
    ...     print(problem)

    Pass several optimizers if they share the model. Frozen parameters need no group, and an optimizer may hold
    tensors from outside the model. Nothing is changed.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    held, masters = _holdings(optimizer)
    orphans = {param: name for param, name in names.items() if param.requires_grad and param not in held}
    mastered, problems = set(masters.values()), []
    # Equal values are better evidence than an equal shape, so they get the first pick of the parameters.
    strays = {tensor: label for tensor, label in held.items() if tensor not in names}
    for tensor, label in list(strays.items()):
        if (original := _with_same_values(tensor, orphans)) is not None:
            name = orphans.pop(original)
            use = f"an optimizer built over model.get_parameter({name!r})"
            if tensor.dtype == torch.float32 and original.dtype in HALVES:
                use += ", inside harness.optim.MasterWeights for fp32 masters"
            stale = tensor in mastered
            problems.append(_stale(label, name, use) if stale else _lookalike(label, tensor, original, name, use))
            del strays[tensor]
    for tensor, label in strays.items():
        if (original := _former_owner(tensor, orphans, has_master=tensor in mastered)) is not None:
            name = orphans.pop(original)
            problems.append(_stale(label, name, f"a new MasterWeights over model.get_parameter({name!r})"))
    use = "optimizer.add_param_group to train it, or requires_grad_(False) to freeze it"
    problems += [ParameterProblem("no_group", name, "is in no parameter group", use) for name in orphans.values()]
    for label, tensor in _labelled(penalty_params):
        if tensor not in names and tensor not in held:
            problems += _penalty_problems(label, tensor, names, masters)
    return problems


def _holdings(given: Optimizer | Iterable[Optimizer]) -> tuple[dict[Tensor, str], dict[Tensor, Tensor]]:
    """Where the optimizers hold each tensor that they train, and each master with the tensor that it stands for."""
    optimizers = list(given) if isinstance(given, Iterable) else [given]
    held: dict[Tensor, str] = {}
    masters: dict[Tensor, Tensor] = {}
    for number, optimizer in enumerate(optimizers):
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must be an optimizer or several, got a {type(optimizer).__name__}")
        prefix = f"optimizer[{number}]" if isinstance(given, Iterable) else "optimizer"
        members: dict[Tensor, list[Tensor]] = {}
        for layer in layers(optimizer):
            if isinstance(layer, MasterWeights):
                members = layer._masters.members
                masters |= layer._masters.model_of
            else:
                states = getattr(layer, "state", {}).items()
                masters |= {s["master"]: p for p, s in states if isinstance(s, Mapping) and "master" in s}
        for g, group in enumerate(optimizer.param_groups):
            for i, holder in enumerate(group["params"]):
                held |= dict.fromkeys(members.get(holder, [holder]), f"{prefix}.param_groups[{g}]['params'][{i}]")
    return held, masters


def _labelled(tensors: Iterable[Tensor] | Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tensors, Tensor):
        raise TypeError("penalty_params must be a collection of tensors, not one tensor; put it in a list")
    for key, tensor in tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"penalty_params[{key!r}] must be a tensor, got a {type(tensor).__name__}")
        yield f"penalty_params[{key!r}]", tensor


def _penalty_problems(
    label: str, tensor: Tensor, names: dict[Tensor, str], masters: dict[Tensor, Tensor]
) -> Iterator[ParameterProblem]:
    if tensor in masters and masters[tensor] in names:
        name = names[masters[tensor]]
        problem = f"is the master of {name}, and the step takes no gradient from a master"
        yield ParameterProblem("master", label, problem, f"model.get_parameter({name!r})")
    elif (original := _with_same_values(tensor, names)) is not None:
        yield _lookalike(label, tensor, original, names[original], f"model.get_parameter({names[original]!r})")
    elif tensor.grad_fn is not None:
        # A slice of a weight, or a parametrized one, passes its gradient on.
        return
    elif (original := _former_owner(tensor, names, has_master=False)) is not None:
        yield _stale(label, names[original], f"model.get_parameter({names[original]!r})")
    else:
        problem = "is in neither the model nor a parameter group"
        yield ParameterProblem("no_group", label, problem, "a tensor from model.parameters()")


def _with_same_values(tensor: Tensor, params: Iterable[Tensor]) -> Tensor | None:
    """The parameter with the same values, as far as the narrower dtype shows; one in the same memory comes first."""
    same_shape = [param for param in params if param.shape == tensor.shape]
    same_shape.sort(key=lambda param: not _same_memory(param, tensor))
    return next((param for param in same_shape if _rounds_to(param, tensor) or _rounds_to(tensor, param)), None)


def _same_memory(one: Tensor, other: Tensor) -> bool:
    try:
        return one.data_ptr() == other.data_ptr() != 0
    except RuntimeError:
        # Sparse and wrapped tensors have no address.
        return False


def _rounds_to(one: Tensor, other: Tensor) -> bool:
    if one.is_meta or other.is_meta or not (one.is_floating_point() and other.is_floating_point()):
        return False
    rounded, target = one.detach().cpu().to(other.dtype).to_dense(), other.detach().cpu().to_dense()
    return torch.allclose(rounded, target, rtol=0, atol=0, equal_nan=True)


def _former_owner(tensor: Tensor, params: Iterable[Tensor], *, has_master: bool) -> Tensor | None:
    """A parameter that `tensor`, or its master, could once have stood for."""
    fits = (p for p in params if has_master or (tensor.dtype == torch.float32 and p.dtype in HALVES))
    return next((param for param in fits if param.shape == tensor.shape), None)


def _lookalike(label: str, tensor: Tensor, original: Tensor, name: str, use: str) -> ParameterProblem:
    if tensor.dtype != original.dtype:
        return ParameterProblem("dtype", label, f"is a {tensor.dtype} copy of {name}, which is {original.dtype}", use)
    likeness = "shares the memory of" if _same_memory(tensor, original) else "has the values of"
    return ParameterProblem("copy", label, f"{likeness} {name} but is another object", use)


def _stale(label: str, name: str, use: str) -> ParameterProblem:
    return ParameterProblem("stale_master", label, f"looks like a master of {name} but does not follow it", use)
