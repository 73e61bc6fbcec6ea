"""pydantic's errors, in our words."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from ..errors import CaseError, Problem, show, unknown
from . import parts
from .fields import Model
from .holds import Holds

_SECTIONS: dict[str | int, type[Model]] = {
    "inputs": parts.Input,
    "outputs": parts.Output,
    "variants": parts.Variant,
    "examples": parts.Example,
    "known": parts.Known,
    "wraps": parts.Wraps,
    "params": parts.Group,
    "intermediates": parts.Intermediates,
    "tolerance": parts.Tolerance,
    "holds": Holds,
}
_EXPECTED = {
    "dict_type": "a mapping, as in {key: value}",
    "model_type": "a mapping, as in {key: value}",
    "tuple_type": "a list",
    "string_type": "a name",
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
}


def explained(error: ValidationError, model: type[Model]) -> list[Problem]:
    return [problem for detail in error.errors() for problem in _explain(detail, model)]


def _explain(detail: Mapping[str, Any], model: type[Model]) -> Iterator[Problem]:
    path = tuple(key for key in detail["loc"] if key not in ("[key]", parts.EVERY_DTYPE))
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, CaseError):
        yield from (problem.under(*path) for problem in cause.problems)
    elif cause is not None:
        yield Problem(str(cause), path)
    elif detail["type"] == "extra_forbidden":
        model = next((_SECTIONS[key] for key in reversed(path[:-1]) if key in _SECTIONS), model)
        yield Problem(unknown("key", path[-1], [key for key in model.model_fields if key != "name"]), path)
    elif detail["type"] in ("missing", "string_too_short", "too_short"):
        yield Problem("this key is required", path)
    elif detail["type"] in _EXPECTED:
        got = "nothing" if detail["input"] is None else show(detail["input"])
        yield Problem(f"expected {_EXPECTED[detail['type']]}, got {got}", path)
    else:
        yield Problem(f"{detail['msg'].removeprefix('Input ')}, got {show(detail['input'])}", path)
