"""Looks for a Triton kernel in the code that a subject names, without running any of it."""

import functools
import sys
from collections import deque
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

# Their kernels, if they have any, are not the subject's.
_LIBRARIES = {"torch", "triton", "numpy", __name__.partition(".")[0], *sys.stdlib_module_names}
_MOST_VISITED = 1000


def kernel_named_by(subject: object) -> str:
    """The name of the nearest kernel, or "" if there is none."""
    kernel_class = getattr(sys.modules.get("triton"), "KernelInterface", None)
    if kernel_class is None:
        return ""
    waiting = deque([subject])
    visited: dict[int, object] = {}
    while waiting and len(visited) < _MOST_VISITED:
        item = waiting.popleft()
        if id(item) in visited:
            continue
        visited[id(item)] = item
        if issubclass(type(item), kernel_class):
            return _name(item)
        waiting.extend(_neighbours(item))
    return ""


def _name(kernel: Any) -> str:
    """An autotuner or a heuristic wraps the kernel, which wraps its function."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", type(kernel).__name__))


def _neighbours(item: Any) -> list[Any]:
    """It goes by `type`, since `isinstance` would wake a lazy object."""
    kind = type(item)
    if kind is FunctionType:
        return _enclosed(item) + _globals_used(item)
    if kind is MethodType:
        return [item.__func__, item.__self__]
    if kind in (staticmethod, classmethod):
        return [item.__func__]
    if kind is functools.partial:
        return [item.func, *item.args, *item.keywords.values()]
    if issubclass(kind, type):
        return [] if _is_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if issubclass(kind, ModuleType) or not kind.__dictoffset__:
        return []
    attributes = [value for value in vars(item).values() if callable(value)]
    children = list(item.children()) if issubclass(kind, torch.nn.Module) else []
    return [kind, *attributes, *children]


def _enclosed(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            continue  # The variable has no value yet.
    return values


def _globals_used(function: FunctionType) -> list[Any]:
    """With the attributes that it may take from modules, as in `ops.softmax.kernel`."""
    if _is_library(function.__globals__.get("__name__")):
        return []
    names, values = _names(function.__code__), []
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for value in [namespace[name] for name in names if name in namespace]:
            if not issubclass(type(value), ModuleType):
                values.append(value)
            elif not _is_library(value.__name__) and all(vars(value) is not other for other in namespaces):
                namespaces.append(vars(value))
    return values


def _names(code: CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names(constant)
    return names


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
