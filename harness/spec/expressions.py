"""The small arithmetic of shapes, conditions and `$name`. It is walked as a tree and never given to `eval`."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import show, unknown

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs, "len": len}
_CONSTANTS = {"true": True, "false": False, "null": None, "inf": math.inf, "nan": math.nan}
_DOLLAR_NAME = re.compile(r"\$(?=[A-Za-z_])")
_MAX_LENGTH = 400
_MAX_BITS = 1100
_MAX_NESTING = 40


class ExpressionError(ValueError):
    """An expression cannot be read or computed."""


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    if len(text) > _MAX_LENGTH:
        raise ExpressionError(f"{show(text)} is too long for an expression")
    try:
        return ast.parse(_DOLLAR_NAME.sub("", text).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ExpressionError(f"cannot read {show(text)} as an expression") from None


@functools.lru_cache(maxsize=4096)
def names_in(text: str) -> tuple[str, ...]:
    """The names that an expression reads, from left to right."""
    nodes = list(ast.walk(_parse(text)))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    found = [node for node in nodes if isinstance(node, ast.Name) and node not in called and node.id not in _CONSTANTS]
    return tuple(dict.fromkeys(node.id for node in sorted(found, key=lambda node: node.col_offset)))


def evaluate(text: str, names: Mapping[str, Any]) -> Any:
    try:
        return _value(_parse(text), names)
    except ExpressionError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ExpressionError(f"cannot compute {show(text)}: {error}") from None


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() | None):
            return node.value
        case ast.Name(id=name):
            if name not in names and name not in _CONSTANTS:
                raise ExpressionError(unknown("name", name, names))
            return names[name] if name in names else _CONSTANTS[name]
        case ast.Tuple(elts=items):
            return tuple(_value(item, names) for item in items)
        case ast.List(elts=items):
            return [_value(item, names) for item in items]
        case ast.Subscript(value=items, slice=index):
            return _value(items, names)[_value(index, names)]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, names))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _arithmetic(op, _value(left, names), _value(right, names))
        case ast.BoolOp(op=op, values=terms):
            return (all if isinstance(op, ast.And) else any)(_value(term, names) for term in terms)
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
            terms = [_value(term, names) for term in (left, *rest)]
            return all(_OPERATORS[type(op)](a, b) for op, a, b in zip(ops, terms, terms[1:], strict=False))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(arg, names) for arg in args))
    raise ExpressionError(f"{show(ast.unparse(node))} is not allowed here: use numbers, names and + - * // %")


def _arithmetic(op: ast.operator, left: object, right: object) -> int | float:
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        raise TypeError(f"{show(left)} and {show(right)} are not both numbers")
    if isinstance(op, ast.Pow) and isinstance(left, int) and left.bit_length() * right > 2 * _MAX_BITS:
        raise OverflowError("the result is too large")
    result = _OPERATORS[type(op)](left, right)
    if not isinstance(result, int | float) or (isinstance(result, int) and result.bit_length() > _MAX_BITS):
        raise OverflowError("the result is too large, or not a real number")
    return result


def is_template(value: object) -> bool:
    """Whether `value` is text that mentions a `$name`."""
    return isinstance(value, str) and _DOLLAR_NAME.search(value) is not None


def substitute(value: Any, names: Mapping[str, Any], _level: int = 0) -> Any:
    """`value` with each `$name`, at any depth, replaced. A sweep's values may mention other names in turn."""
    if _level > _MAX_NESTING:
        raise ExpressionError("a $name refers to itself")
    if is_template(value):
        used = {name: substitute(names[name], names, _level + 1) for name in names_in(value) if name in names}
        return evaluate(value, {**names, **used})
    if isinstance(value, dict):
        return {key: substitute(item, names, _level + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(substitute(item, names, _level + 1) for item in value)
    return value
