"""The `Case`: everything that a user says about one op, module or optimizer."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, ValidationError, field_validator

from . import fields, parts, vocabulary
from .errors import CaseError, KeyPath, Problem, show, unknown
from .fields import Arguments, Many, Model, Some

SUBJECT_KEYS = ("op", "optimizer", "module")


def _outputs(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    names = [] if value is None else fields.listed(value)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"expected distinct names, or a mapping from names to settings, got {show(value)}")
    return {name: {} for name in names}


def _groups(value: Any) -> Any:
    if isinstance(value, dict) and "params" in value:
        return [value]
    if isinstance(value, list | tuple) and any(isinstance(item, dict | parts.Group) for item in value):
        return value
    return [{"params": value}]


class Case(Model):
    """One subject with its inputs. The arguments are the keys of a case file, and may be callables."""

    name: fields.Name
    op: fields.Target | None = None
    optimizer: fields.Target | None = None
    module: fields.Target | None = None
    init: fields.FreeData = None
    train: bool = False
    reference: parts.Reference | None = None
    inputs: dict[fields.Name, parts.Input] = Field(default_factory=dict)
    args: Arguments = Field(default_factory=dict)
    call: Some[fields.FreeData] | None = None
    dtypes: Some[fields.FloatDtype] | None = None
    devices: Annotated[Some[fields.Device], AfterValidator(vocabulary.distinct_devices)] | None = None
    backend: fields.Backend = "eager"
    min_depth: fields.DepthName = "quick"
    sweep: fields.FreeData = None
    where: Many[fields.Condition] = ()
    variants: dict[fields.Name, parts.Variant] = Field(default_factory=dict)
    values: Some[fields.Suite] | None = None
    layouts: Some[fields.Layout] | None = None
    backward: bool = True
    intermediates: parts.Intermediates = parts.Intermediates()
    rounding: fields.Rounding = "nearest"
    summation: fields.Summation = "usual"
    tolerance: parts.Tolerances = Field(default_factory=dict)
    outputs: Annotated[dict[str, parts.Output], BeforeValidator(_outputs)] = Field(default_factory=dict)
    examples: Many[parts.Example] = ()
    known: Many[parts.Known] = ()
    mutates: Many[str] = ()
    requires: Many[str] = ()
    tags: Many[fields.Text] = ()
    description: fields.Text = ""
    params: Annotated[tuple[parts.Group, ...], BeforeValidator(_groups)] = ()
    steps: int = Field(20, ge=1)
    wraps: parts.Wraps | None = None
    rename: dict[str, str] = Field(default_factory=dict)
    state: dict[str, str] = Field(default_factory=dict)
    master: str | None = None
    state_scale: str | None = None

    _file: Path | None = PrivateAttr(None)
    _lines: dict[KeyPath, int] = PrivateAttr(default_factory=dict)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            name = str(keys.get("name", "case"))
            raise CaseError(p.under(name) for detail in error.errors() for p in _explain(detail)) from None

    @field_validator("sweep")
    @classmethod
    def _read_sweep(cls, sweep: Any) -> Any:
        """A list of rows, or a mapping from each name to its `Limits` or to a list of its values."""
        if sweep is None or (isinstance(sweep, list | tuple) and sweep and all(isinstance(r, dict) for r in sweep)):
            return sweep and list(sweep)
        if not isinstance(sweep, dict):
            raise ValueError(f"expected a mapping from names to values, or a list of rows, got {show(sweep)}")
        axes, problems = {}, []
        for name, values in sweep.items():
            try:
                is_limits = isinstance(values, dict | parts.Limits)
                axes[name] = parts.Limits.model_validate(values) if is_limits else fields.listed(values)
            except ValidationError as error:
                problems += [p.under(name) for detail in error.errors() for p in _explain(detail, parts.Limits)]
            if axes.get(name) == []:
                problems.append(Problem("this is empty, so the case would have no sample", (name,)))
        if problems:
            raise CaseError(problems)
        return axes


def source_file(case: Case) -> Path | None:
    return case._file


def folder(case: Case) -> Path:
    """Where the case's relative file names start."""
    return case._file.parent if case._file else Path.cwd()


def set_source(case: Case, file: Path, lines: dict[KeyPath, int]) -> None:
    case._file, case._lines = file, lines


def display_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def locate(case: Case, problem: Problem) -> Problem:
    """A problem inside `case`, with the case's name, file and line added."""
    path: KeyPath = ()
    for key in problem.path:
        # Shorthands leave out levels that the model has, such as `shape`.
        path = (*path, key) if (*path, key) in case._lines else path
    file = display_path(case._file) if case._file else None
    return Problem(problem.message, (case.name, *problem.path), file, case._lines.get(path))


def subject_key(case: Case) -> str | None:
    """`op`, `optimizer` or `module`."""
    holders = [case, *case.variants.values()]
    return next((key for holder in holders for key in SUBJECT_KEYS if getattr(holder, key) is not None), None)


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


def _explain(detail: Mapping[str, Any], model: type[Model] = Case) -> Iterator[Problem]:
    """One of pydantic's errors, in our words."""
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
