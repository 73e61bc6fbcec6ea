"""The `Case`: everything that a user says about one op, module or optimizer."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PrivateAttr, ValidationError, field_validator

from ..errors import CaseError, KeyPath, Problem, show
from . import fields, parts, vocabulary
from .explain import explained
from .fields import Arguments, Many, Model, Some, key

SUBJECT_KEYS = ("op", "optimizer", "module")


def _outputs(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    names = [] if value is None else fields.listed(value)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"expected distinct names, or a mapping from names to settings, got {show(value)}")
    return {name: {} for name in names}


_OutputForms = tuple[str, ...] | dict[str, parts.Output]
_Outputs = Annotated[dict[str, parts.Output], BeforeValidator(_outputs, json_schema_input_type=_OutputForms)]


class Settings(Model):
    """How a subject is judged, wherever its inputs come from. A case file shares these keys with `harness.check`."""

    name: fields.Name
    backend: fields.Backend = key("eager", "How the subject is called")
    backward: bool = key(True, "Whether gradients are checked")
    intermediates: parts.Intermediates = key(
        parts.Intermediates(), "The accuracy that is promised between inputs and outputs"
    )
    rounding: fields.Rounding = key("nearest", "How a 16-bit output is rounded")
    summation: fields.Summation = key("usual", "textbook allows sums their worst-case error")
    tolerance: parts.Tolerances = key({}, "derived, exact, {rtol, atol} or {ulp}; or a mapping from dtype to these")
    outputs: _Outputs = key({}, "Names, or settings by name")
    known: Many[parts.Known] = key((), "Accepted failures")
    mutates: Many[str] = key((), "Inputs that the op may overwrite")
    scratch: Many[str] = key((), "Inputs, or upstream, that the op may overwrite with anything")
    padding: fields.Padding = key(
        "any",
        "finite promises that no unused element of an input is NaN or infinite; zero, that Triton masks with 0 too",
    )
    batch_invariant: fields.SwitchOrName = key(
        False, "A row's bits must not depend on its batch: true, or the input that has the batch"
    )
    requires: Many[str] = key((), "Modules without which the case is skipped")

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            name = str(keys.get("name", "case"))
            raise CaseError(problem.under(name) for problem in explained(error, type(self))) from None


def _groups(value: Any) -> Any:
    if isinstance(value, dict) and "params" in value:
        return [value]
    if isinstance(value, list | tuple) and any(isinstance(item, dict | parts.Group) for item in value):
        return value
    return [{"params": value}]


class Case(Settings):
    """One subject with its inputs. The arguments are the keys of a case file, and may be callables."""

    op: fields.Target | None = key(
        None, "The function to check: file.py:name, package.module:name or torch.nn.functional.gelu"
    )
    optimizer: fields.Target | None = key(None, "The optimizer class to check")
    module: fields.Target | None = key(None, "The torch.nn.Module class to check")
    init: fields.FreeData = key(None, "The arguments that build the module")
    train: bool = key(False, "Run the module in training mode")
    reference: parts.Reference | None = key(None, "The same mathematics, or an update rule. Default: the subject")
    inputs: dict[fields.Name, parts.Input] = key({}, "The tensors, passed by position in this order. A list is a shape")
    args: Arguments = key({}, "Keyword arguments")
    call: Some[fields.FreeData] | None = key(None, "The positional order, where other values come between the tensors")
    dtypes: Some[fields.TestedDtype] | None = key(None, "By default fp16, bf16 and fp32")
    devices: Annotated[Some[fields.Device], AfterValidator(vocabulary.distinct_devices)] | None = key(
        None, "By default cpu and cuda"
    )
    min_depth: fields.DepthName = key("quick", "It runs only at this depth or a deeper one")
    sweep: fields.FreeData = key(None, "Values or limits of names; or a list of rows")
    where: Many[fields.Condition] = key((), "Conditions on the names, such as k <= D")
    variants: dict[fields.Name, parts.Variant] = key({}, "Other implementations. Unknown keys are arguments")
    values: Some[fields.Suite] | None = key(None, "The value suites to use")
    layouts: Some[fields.Layout] | None = key(None, "The layouts to use")
    examples: Many[parts.Example] = key((), "Known answers")
    tags: Many[fields.Text] = key((), "Words for -k")
    description: fields.Text = key("", "Free text")
    params: Annotated[tuple[parts.Group, ...], BeforeValidator(_groups, json_schema_input_type=Any)] = key(
        (), "An optimizer's parameter shapes, or its groups"
    )
    steps: int = key(20, "The length of an optimizer's main scenario, and of its drift", ge=1)
    wraps: parts.Wraps | None = key(None, "The optimizer inside a wrapper")
    rename: dict[str, str] = key({}, "The rule's names for hyper-parameters, mapped to the subject's")
    state: dict[str, str] = key({}, "The rule's names for state, mapped to the subject's")
    master: str | None = key(None, "The state that holds the master weights")
    state_scale: str | None = key(None, "The optimizer's attribute by which its stored state is multiplied")

    # pydantic's mypy plug-in would give this class an `__init__` of its own, without the shorthands.
    if TYPE_CHECKING:

        def __init__(self, /, **keys: Any) -> None: ...

    _file: Path | None = PrivateAttr(None)
    _lines: dict[KeyPath, int] = PrivateAttr(default_factory=dict)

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
                problems += [problem.under(name) for problem in explained(error, parts.Limits)]
            if axes.get(name) == []:
                problems.append(Problem("this is empty, so the case would have no sample", (name,)))
        if problems:
            raise CaseError(problems)
        return axes


class OpInfoCase(Case):
    """An entry of torch's OpInfo database, which gives the op and its samples. Its only tag is its name there."""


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
    for part in problem.path:
        # Shorthands leave out levels that the model has, such as `shape`.
        if (*path, part) in case._lines:
            path = (*path, part)
    file = display_path(case._file) if case._file else None
    return Problem(problem.message, (case.name, *problem.path), file, case._lines.get(path))


def subject_key(case: Case) -> str | None:
    """`op`, `optimizer` or `module`."""
    for holder in (case, *case.variants.values()):
        for name in SUBJECT_KEYS:
            if getattr(holder, name) is not None:
                return name
    return None


def targets(case: Case) -> Iterator[tuple[KeyPath, str]]:
    """Every piece of code that the case names."""
    found: list[tuple[KeyPath, Any]] = [((key,), getattr(case, key)) for key in SUBJECT_KEYS]
    for name, variant in case.variants.items():
        found += [(("variants", name, key), getattr(variant, key)) for key in SUBJECT_KEYS]
    found += [(("inputs", name, "make"), spec.make) for name, spec in case.inputs.items()]
    found += [(("outputs", name, "undefined"), entry.undefined) for name, entry in case.outputs.items()]
    found.append((("reference",), case.reference and case.reference.rule))
    found.append((("wraps", "optimizer"), case.wraps and case.wraps.optimizer))
    return ((path, target) for path, target in found if isinstance(target, str))
