"""Writes the `assert_accurate` line that would take a comparison's place, from the source of its test."""

import ast
import copy
import inspect
import re
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType, NoneType
from typing import NamedTuple

from .source import CallSite

# A test uses these to make two copies, or to bring its two sides together. The harness does both itself.
_COPIES = ("clone", "detach", "requires_grad_", "cpu", "numpy")
_CASTS = ("float", "double", "half", "bfloat16", "to", "type_as")
_REFERENCE = re.compile(r"ref|expect|naive|golden|want", re.IGNORECASE)
_CANNOT_BE_RUN_AGAIN = re.compile(r"\b(np|numpy|scipy|math|self)\.|\.grad\b|rand|empty|\.new_")
_PLAIN = (int, float, str, tuple, NoneType, type, FunctionType, BuiltinFunctionType, ModuleType)
_LONGEST = 300

# A variable, and the expression that was assigned to it.
Binding = tuple[str, ast.expr | None]


class _Variables(NamedTuple):
    """The names of a function's variables, by what they hold."""

    tensors: set[str]
    arrays: set[str]
    modules: set[str]
    objects: set[str]  # all that may hold tensors, other than functions


def _variables(frame: FrameType) -> _Variables | None:
    code, torch = frame.f_code, sys.modules.get("torch")
    shares_its_variables = not {"locals", "vars", "exec", "eval"}.isdisjoint(code.co_names)
    if torch is None or shares_its_variables or not code.co_flags & inspect.CO_OPTIMIZED:
        return None
    values = frame.f_locals
    kinds = torch.Tensor, getattr(sys.modules.get("numpy"), "ndarray", ()), torch.nn.Module
    found = [{name for name, value in values.items() if issubclass(type(value), kind)} for kind in kinds]
    found.append(
        {name for name, value in values.items() if not issubclass(type(value), (*_PLAIN, torch.dtype, torch.device))}
    )
    # Before Python 3.13 this is a copy, which would keep alive what the test goes on to delete.
    if isinstance(values, dict):
        values.clear()
    return _Variables(*found)


def _method(node: ast.AST, names: tuple[str, ...]) -> ast.expr | None:
    """The object on which `node` calls one of those methods."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in names:
        return node.func.value
    return None


def _names(node: ast.AST) -> list[str]:
    """From left to right."""
    if isinstance(node, ast.Name):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in _names(child)]


def _sources(site: CallSite, node: ast.expr, line: int, among: set[str], found: set[Binding]) -> set[Binding]:
    """Adds to `found` each of those variables that `node` is computed from."""
    for name in among.intersection(_names(node)):
        value = site.value_of(name, line)
        if (name, value) not in found:
            found.add((name, value))
            if value is not None:
                _sources(site, value, value.lineno, among, found)
    return found


class _Inliner(ast.NodeTransformer):
    """Writes out the variables that only one side uses, and drops the calls of some methods."""

    def __init__(self, site: CallSite, own: set[Binding], dropped: tuple[str, ...]) -> None:
        self._site, self._own, self._dropped, self._line = site, own, dropped, site.line
        self._steps = 0

    def visit_Call(self, node: ast.Call) -> ast.AST:
        owner = _method(node, self._dropped)
        return self.generic_visit(node) if owner is None else self.visit(owner)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        value = self._site.value_of(node.id, self._line)
        if value is None or (node.id, value) not in self._own or self._steps > _LONGEST:
            return node
        self._steps += 1
        outer, self._line = self._line, value.lineno
        inlined: ast.AST = self.visit(copy.deepcopy(value))
        self._line = outer
        return inlined


def _as_function(body: ast.expr, inputs: list[str]) -> str:
    if isinstance(body, ast.Call) and set(_names(body.func)).isdisjoint(inputs):
        name = ast.unparse(body.func)
        if ast.unparse(body) == f"{name}({', '.join(inputs)})":
            return name
    return f"lambda {', '.join(inputs)}: {ast.unparse(body)}"


def replacement(site: CallSite, frame: FrameType) -> str:
    """Empty unless the function that compares both sides also computes them from the same tensors."""
    if len(site.operands) != 2 or site.function is None or (variables := _variables(frame)) is None:
        return ""
    first, second = site.operands
    if _REFERENCE.search(ast.unparse(first)) and not _REFERENCE.search(ast.unparse(second)):
        first, second = second, first
    values = variables.tensors | variables.arrays
    of_first, of_second = (_sources(site, side, site.line, values, set()) for side in (first, second))
    # A variable that has been assigned again since is no longer what both sides took.
    inputs = {name for name, value in of_first & of_second if site.value_of(name) is value} & variables.tensors
    if not inputs:
        return ""
    subject = _Inliner(site, of_first - of_second, _COPIES).visit(copy.deepcopy(first))
    while (owner := _method(subject, ("float", "double"))) is not None:
        subject = owner
    reference = _Inliner(site, of_second - of_first, _COPIES + _CASTS).visit(copy.deepcopy(second))
    used = [name for name in dict.fromkeys(_names(subject) + _names(reference)) if name in values]
    if isinstance(subject, ast.Name) or isinstance(reference, ast.Name) or not used or not inputs.issuperset(used):
        return ""
    functions = _as_function(subject, used), _as_function(reference, used)
    # The harness can widen no other tensors than the inputs, and the parameters of a module that it is given.
    others = variables.objects.intersection(_names(subject) + _names(reference)) - inputs
    if others and not (others == set(functions) and others <= variables.modules):
        return ""
    if _CANNOT_BE_RUN_AGAIN.search(" ".join(functions)):
        return ""
    other = "" if functions[0] == functions[1] else f", reference={functions[1]}"
    line = f"harness.assert_accurate({functions[0]}, {', '.join(used)}{other})"
    return line if len(line) <= _LONGEST else ""
