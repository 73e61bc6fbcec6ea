"""The types of single values in a case, each with its shorthands and its error message."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from ..errors import CaseError, KeyPath, Problem, show
from . import vocabulary
from .expressions import is_template, names_in
from .layouts import LAYOUTS
from .suites import SUITES
from .text import YesOrNo

T = TypeVar("T")
NAME = re.compile(r"[A-Za-z0-9_]+")
_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_TARGET = re.compile(rf"(.+\.py:|{_DOTTED}:)?{_DOTTED}")


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    # The JSON Schema of what may stand in place of the mapping, if anything may.
    shorthand: ClassVar[dict[str, Any] | None] = None
    # Whether keys that it does not know are arguments.
    has_free_keys: ClassVar[bool] = False


def key(default: Any, description: str, **limits: Any) -> Any:
    """A key of case files. Editors show its description."""
    return Field(default, description=description, **limits)


def word_schema(words: Collection[str], spellings: Iterable[str] = ()) -> dict[str, Any]:
    """An editor offers `words`, and accepts these or their `spellings` in any letter case."""
    patterns = []
    for word in spellings or words:
        patterns.append("".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else f"[{c}]" for c in word))
    return {"anyOf": [{"enum": list(words)}, {"type": "string", "pattern": f"^({'|'.join(patterns)})$"}]}


def listed(value: Any) -> Any:
    """One value may stand where a list is expected."""
    return list(value) if isinstance(value, list | tuple | range) else [value]


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every scalar inside nested lists and mappings, with the way to it."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for place, item in items:
            yield from leaves(item, (*path, place))
    else:
        yield path, value


def _not_empty(value: Any) -> Any:
    if value is None or not listed(value):
        raise ValueError("this is empty; give at least one value, or leave the key out")
    return listed(value)


class _OneOf:
    """Marks a `str` that must be one of `options`."""

    def __init__(self, what: str, options: Collection[str]) -> None:
        self._what, self._options = what, options

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        validator = BeforeValidator(lambda word: vocabulary.one_of(self._what, word, self._options))
        return validator.__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return word_schema(self._options)


def _dtype_schema(spellings: Mapping[str, str]) -> WithJsonSchema:
    every = [*spellings, *(f"torch.{name}" for name in spellings)]
    return WithJsonSchema(word_schema(dict.fromkeys(spellings.values()), every))


def _name(value: Any) -> Any:
    if not isinstance(value, str) or not NAME.fullmatch(value):
        raise ValueError(f"the name {show(value)} may hold only A-Z, a-z, 0-9 and _")
    return value


def _switch_or_name(value: Any) -> Any:
    if isinstance(value, YesOrNo):
        return value.lower() in ("yes", "on")
    if not isinstance(value, bool | str):
        raise ValueError(f"expected true, false or the name of an input, got {show(value)}")
    return value


def _text(value: Any) -> Any:
    if isinstance(value, dict | list):
        raise ValueError(f"expected text, got {show(value)}; put it in quotes")
    return "" if value is None else str(value)


def _target(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and _TARGET.fullmatch(value) and not value.endswith(".py")):
        return value
    raise ValueError(f"{show(value)} names no code; write file.py:name, package.module:name or package.module.name")


def _size(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str):
        names_in(value)
        return str(value)
    if not isinstance(value, int) or isinstance(value, bool):
        raise ValueError(f"a size is a whole number, a name or an expression, not {show(value)}")
    return value


def _length(value: Any) -> Any:
    size = _size(value)
    if isinstance(size, int) and size < 0:
        raise ValueError(f"a size cannot be negative, got {size}; use a name such as N for a free size")
    return size


def _expression(value: Any) -> Any:
    if not isinstance(value, str):
        raise ValueError(f"expected a condition such as 'k <= D', got {show(value)}")
    names_in(value)
    return value


def _free_data(value: Any) -> Any:
    """Data for user code: nothing says which type it wants there, so an ambiguous word is refused."""
    problems = [
        Problem(f"{item} is ambiguous in YAML; write true or false, or put it in quotes", path)
        for path, item in leaves(value)
        if isinstance(item, YesOrNo)
    ]
    if problems:
        raise CaseError(problems)
    return value


def _arguments(value: Any) -> Any:
    return {} if value is None else _free_data(value)


def _literal(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    for path, item in leaves(value):
        if not (isinstance(item, int | float) or is_template(item) or hasattr(item, "tolist")):
            raise CaseError([Problem(f"expected a number, got {show(item)}", path)])
    return value


def _versions(value: Any) -> Any:
    text = str(value)
    text = f"=={text}.*" if re.fullmatch(r"[0-9.]+", text) else text
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise ValueError(f"{show(value)} is not a version range such as '>=2.13,<2.15'") from None
    return text


Many = Annotated[tuple[T, ...], BeforeValidator(lambda value: [] if value is None else listed(value))]
Some = Annotated[tuple[T, ...], BeforeValidator(_not_empty)]

Name = Annotated[str, BeforeValidator(_name), WithJsonSchema({"pattern": f"^({NAME.pattern}|<<)$"})]
SwitchOrName = Annotated[bool | str, BeforeValidator(_switch_or_name)]
Text = Annotated[str, BeforeValidator(_text, json_schema_input_type=Any)]
Target = Annotated[str | Callable[..., Any], BeforeValidator(_target, json_schema_input_type=str)]
Size = Annotated[int | str, BeforeValidator(_size)]
Length = Annotated[int | str, BeforeValidator(_length)]
Shape = Annotated[tuple[Length, ...], BeforeValidator(listed)]
Condition = Annotated[str, BeforeValidator(_expression)]
FreeData = Annotated[Any, BeforeValidator(_free_data)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_arguments)]
Literal = Annotated[Any, BeforeValidator(_literal)]
Versions = Annotated[str, BeforeValidator(_versions, json_schema_input_type=float)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

FloatDtype = Annotated[str, BeforeValidator(vocabulary.float_dtype), _dtype_schema(vocabulary.FLOAT_SPELLINGS)]
TestedDtype = Annotated[str, BeforeValidator(vocabulary.tested_dtype), _dtype_schema(vocabulary.TESTED_SPELLINGS)]
AnyDtype = Annotated[str, BeforeValidator(vocabulary.any_dtype), _dtype_schema(vocabulary.ANY_SPELLINGS)]
Device = Annotated[str, BeforeValidator(vocabulary.device)]
# Another package may add a backend, so any text is accepted.
_BACKENDS = WithJsonSchema({"anyOf": [{"enum": list(vocabulary.BACKENDS)}, {"type": "string"}]})
Backend = Annotated[str, BeforeValidator(vocabulary.backend), _BACKENDS]
Capability = Annotated[str, _OneOf("CPU capability", vocabulary.CPU_CAPABILITIES)]
Comparison = Annotated[str, _OneOf("comparison", [comparison.value for comparison in vocabulary.Comparison])]
DepthName = Annotated[str, _OneOf("depth", vocabulary.DEPTHS)]
Kind = Annotated[str, _OneOf("kind", vocabulary.KNOWN_KINDS)]
Layout = Annotated[str, _OneOf("layout", LAYOUTS)]
Promise = Annotated[str, _OneOf("promise", vocabulary.PROMISES)]
Rounding = Annotated[str, _OneOf("rounding", ("nearest", "stochastic"))]
Summation = Annotated[str, _OneOf("summation", ("usual", "textbook"))]
Padding = Annotated[str, _OneOf("padding", ("any", "finite", "zero"))]
Suite = Annotated[str, _OneOf("value suite", SUITES)]
