"""Reads the two files: `Model` or `ModelNew`, `get_inputs` and `get_init_inputs`."""

import ast
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...spec import resolve
from ...subjects.settings import seed_global_generators


@functools.cache
def _lookup(file: Path) -> Callable[[str], Any]:
    """The file is read only once, since a candidate may write to it."""
    return resolve.target(f"{file.name}:__dict__.get", file.parent)  # type: ignore[no-any-return]


def defined(file: Path, names: Sequence[str]) -> Callable[..., Any] | None:
    """The first of those names that the file has."""
    return next(filter(None, map(_lookup(file), names)), None)


def required(file: Path, names: Sequence[str]) -> Callable[..., Any]:
    if (found := defined(file, names)) is None:
        raise NameError(f"{file.name} defines no {' or '.join(names)}")
    return found


def built(model: Callable[..., Any], reference: Path, seed: int, device: str) -> torch.nn.Module:
    """From the reference's arguments. Two models that draw their weights alike get the same ones."""
    seed_global_generators(seed, device)
    get_init_inputs = defined(reference, ["get_init_inputs"])
    arguments = () if get_init_inputs is None else get_init_inputs() or ()
    seed_global_generators(seed + 1, device)
    instance = model(*arguments)
    if not isinstance(instance, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, and not a {type(instance).__name__}")
    return instance


def writes_a_backward(file: Path) -> bool:
    """By its source, which is not run."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr == "register_autograd":
            return True
        if isinstance(node, ast.FunctionDef) and node.name == "backward":
            returned = [part.value for part in ast.walk(node) if isinstance(part, ast.Return) and part.value]
            # One that only raises, or returns None, says that there is no backward.
            if any(isinstance(part, ast.Name) for value in returned for part in ast.walk(value)):
                return True
    return False
