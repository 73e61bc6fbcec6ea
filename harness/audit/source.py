"""Reads the line that made a comparison: what it is called in a baseline, and what becomes of its result."""

import ast
import functools
import itertools
import linecache
import re
import warnings
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType

Function = ast.FunctionDef | ast.AsyncFunctionDef
_NUMBER = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)e-?\d+|(?<![\w.])\d*\.\d+")
_ZEROS = re.compile(r"[\w.]*zeros(_like)?\(.*|([\w.]+\()?\[*0(\.0*)?\]*(, \w+=.*)?\)?")
_FAILURE = re.compile(r"raise AssertionError|assert (False|0)\b|(\w+\.)?fail\(")
# The name of a function that compares for its caller.
HELPER = re.compile(r"\w*(assert|close|check|compare|equal|match|verify)", re.IGNORECASE)
_OPERANDS = ("actual", "input", "expected", "desired", "other")
_CONTAINERS = (ast.Tuple, ast.List, ast.ListComp)


class Use(Enum):
    """Of the result of a call."""

    TESTED = auto()
    DISCARDED = auto()
    RETURNED = auto()
    OTHER = auto()  # it is expected to be false, or it chooses a branch


@dataclass(frozen=True)
class CallSite:
    line: int
    text: str = ""
    label: str = ""  # it stays the same when lines move or a tolerance changes
    use: Use = Use.TESTED
    operands: tuple[ast.expr, ...] = ()
    function: Function | None = None

    @functools.cached_property
    def expects_zeros(self) -> bool:
        """Whether either side is written as zeros, so that zeros are the right answer."""
        values = [self.value_of(operand.id) if isinstance(operand, ast.Name) else operand for operand in self.operands]
        return any(value is not None and _ZEROS.fullmatch(ast.unparse(value)) for value in values)

    def value_of(self, name: str, before: int | None = None) -> ast.expr | None:
        """What its function has last assigned to `name`, unless that statement does more."""
        limit = self.line if before is None else before
        earlier = [(line, value) for line, value in _assignments(self.function).get(name, ()) if line < limit]
        return max(earlier, key=lambda assignment: assignment[0])[1] if earlier else None


@functools.cache
def _nodes(function: ast.AST) -> list[ast.AST]:
    return list(ast.walk(function))


@functools.cache
def _assignments(function: Function | None) -> dict[str, list[tuple[int, ast.expr | None]]]:
    nodes = [] if function is None else _nodes(function)
    whole = {target: node for node in nodes if isinstance(node, ast.Assign) for target in node.targets}
    found: dict[str, list[tuple[int, ast.expr | None]]] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.setdefault(node.id, []).append((node.lineno, whole[node].value if node in whole else None))
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name):
            found.setdefault(node.value.id, []).append((node.lineno, None))
    return found


@functools.cache
def _tree(file: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _span(node: ast.expr | ast.stmt) -> tuple[tuple[int, int], tuple[int, int]]:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _path(node: ast.AST, start: tuple[int, int], end: tuple[int, int]) -> list[ast.AST]:
    """From the innermost expression or statement that holds that span, out to `node`. Empty if there is none."""
    is_placed = isinstance(node, ast.expr | ast.stmt)
    if isinstance(node, ast.expr | ast.stmt) and not (_span(node)[0] <= start and end <= _span(node)[1]):
        return []
    for child in ast.iter_child_nodes(node):
        if found := _path(child, start, end):
            return [*found, node]
    return [node] if is_placed else []


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _operands(call: ast.Call) -> tuple[ast.expr, ...]:
    given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg in _OPERANDS)]
    if isinstance(call.func, ast.Attribute) and call.func.attr == "allclose" and len(given) == 1:
        given.insert(0, call.func.value)
    return tuple(given[:2])


@functools.cache
def _label(call: ast.Call) -> str:
    return _NUMBER.sub("#", f"{_name(call)}({', '.join(map(ast.unparse, _operands(call)))})")


def call_site(code: CodeType, offset: int) -> CallSite:
    """Of the call at that offset in the bytecode."""
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    line, tree = line or code.co_firstlineno, _tree(code.co_filename)
    path = []
    if tree is not None and end_line is not None and column is not None and end_column is not None:
        # Python starts a method's call at the method's name where that is on a later line, so only the end is sure.
        path = _path(tree, (end_line, end_column - 1), (end_line, end_column))
        statement = next((node for node in path if isinstance(node, ast.Assert)), None)
        if statement is not None and _span(statement)[0] == (line, column):
            # pytest has rewritten it, and given each of its calls the place of the whole.
            calls = [node for node in ast.walk(statement.test) if isinstance(node, ast.Call)]
            chosen = next((call for call in calls if "close" in _name(call).lower()), calls[0] if calls else statement)
            end = _span(chosen)[1]
            path = _path(tree, (end[0], end[1] - 1), end)
    if not path or not isinstance(call := path[0], ast.Call):
        text = linecache.getline(code.co_filename, line).strip()
        return CallSite(line, text, _NUMBER.sub("#", text))
    function = next((node for node in path if isinstance(node, Function)), None)
    label, before = _label(call), 0
    for node in _nodes(function or path[-1]):
        if isinstance(node, ast.Call) and _name(node) == _name(call) and _span(node) < _span(call):
            before += _label(node) == label
    label += f" {before + 1}" if before else ""
    return CallSite(call.lineno, ast.unparse(call), label, _use(path, function), _operands(call), function)


def _fails(statements: list[ast.stmt]) -> bool:
    """Whether one of them fails the test."""
    return any(_FAILURE.match(ast.unparse(statement)) for statement in statements)


def _is_a_test(branch: ast.If, is_negated: bool, function: Function | None) -> bool:
    """Whether the test fails unless the values are close. Otherwise the branch only chooses what to do."""
    if_close, if_not = (branch.orelse, branch.body) if is_negated else (branch.body, branch.orelse)
    if _fails(if_close) or _fails(if_not):
        return not _fails(if_close)
    if function is None or not (function.name.startswith("test") or HELPER.match(function.name)):
        return False
    # It gathers the mismatches, or leaves early and then explains one.
    return is_negated or isinstance(if_close[-1], ast.Return | ast.Continue)


def _is_read(name: str, function: Function) -> bool:
    for node in _nodes(function):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in (name, "locals", "vars"):
            return True
    return False


def _use(path: list[ast.AST], function: Function | None) -> Use:
    """Only what is plainly thrown away counts as that."""
    is_negated, is_passed_on = False, False
    for child, node in itertools.pairwise(path):
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            is_negated = not is_negated
        elif isinstance(node, ast.Call) and _name(node) in ("assertFalse", "assert_false"):
            return Use.TESTED if is_negated else Use.OTHER
        elif isinstance(node, ast.Assert):
            if child is node.msg or (isinstance(child, _CONTAINERS) and not is_passed_on):
                return Use.DISCARDED
            return Use.OTHER if is_negated else Use.TESTED
        elif isinstance(node, ast.If):
            return Use.TESTED if _is_a_test(node, is_negated, function) else Use.OTHER
        elif isinstance(node, ast.While) or (isinstance(node, ast.IfExp) and child is node.test):
            return Use.OTHER
        elif isinstance(node, ast.Return | ast.Lambda):
            return Use.TESTED if is_negated else Use.RETURNED
        elif isinstance(node, ast.Expr):
            return Use.TESTED if is_passed_on else Use.DISCARDED
        elif isinstance(node, ast.Assign) and function is not None and not is_passed_on:
            is_kept = any(not isinstance(target, ast.Name) or _is_read(target.id, function) for target in node.targets)
            return Use.TESTED if is_kept else Use.DISCARDED
        elif isinstance(node, ast.stmt):
            break
        elif not isinstance(node, _CONTAINERS):
            is_passed_on = True
    return Use.TESTED
