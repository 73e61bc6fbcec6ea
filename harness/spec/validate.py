"""Mistakes that show only when a case's keys are read together."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pydantic

from ..errors import CaseError, Problem, nearest, show, unknown
from . import grid, vocabulary
from .case import SUBJECT_KEYS, Case, Settings, folder, subject_key, targets
from .expressions import ExpressionError, is_template, names_in
from .fields import leaves
from .parts import Input
from .sizes import MAX_CHECKS, literal_shape, size_problems
from .sources import built_in_rules, defined_names, split_target

# Names that `known.where` may use in an optimizer case, beside those of the sweep.
OPTIMIZER_NAMES = ("step", "numel", "rank", "amplified", "scenario", "input")
_ONLY_FOR = {
    "optimizer": ("params", "steps", "wraps", "rename", "state", "master", "state_scale"),
    "module": ("init", "train"),
}
_NOT_FOR_OPTIMIZERS = ("inputs", "call", "backward", "summation", "batch_invariant", "scratch", "padding")


def problems(case: Case, max_memory: int, unreadable: Collection[str] = ()) -> list[Problem]:
    """Every such mistake. Rules that rest on a key in `unreadable` are left out, so as not to report it twice."""
    rules: list[tuple[Iterator[Problem], tuple[str, ...]]] = [
        (_subject(case), (*SUBJECT_KEYS, "variants", "inputs", "examples")),
        (_optimizer_and_module_limits(case), (*SUBJECT_KEYS, "variants")),
        (_files(case), ()),
        (_reference(case), (*SUBJECT_KEYS, "variants")),
        (_input_names(case), ("inputs", "examples", *SUBJECT_KEYS)),
        (_known_variants(case, case.variants), ("variants",)),
        (_known_conditions(case), ("inputs", "sweep", "params", *SUBJECT_KEYS)),
        (_examples(case), ("inputs", *SUBJECT_KEYS)),
        (size_problems(case, max_memory), ("inputs", "sweep", "params", "where")),
    ]
    return [problem for found, keys in rules if not any(key in unreadable for key in keys) for problem in found]


def example_input(case: Case, name: str, literal: Any) -> Input:
    """An example's input: its literal values, with the settings that the case gives that input."""
    declared = case.inputs.get(name, Input(shape=()))
    dtype = declared.dtype or ("int64" if declared.integers is not None else None)
    keys: dict[str, Any] = {"keyword": declared.keyword, "grad": declared.grad, "dtype": dtype, "count": declared.count}
    if declared.quantisation:
        keys |= {"block": declared.block, "scale": declared.scale, "grad": False}
    return Input.model_validate({**keys, **(literal if isinstance(literal, dict) else {"data": literal})})


def _subject(case: Case) -> Iterator[Problem]:
    key = subject_key(case)
    if key is None:
        yield Problem("name the subject with op, optimizer or module")
        return
    for path, holder in [((), case), *((("variants", name), variant) for name, variant in case.variants.items())]:
        for other in SUBJECT_KEYS:
            if other != key and getattr(holder, other) is not None:
                yield Problem(f"this case has {key}; give only one of op, optimizer and module", (*path, other))
        if path and getattr(holder, key) is None and getattr(case, key) is None:
            yield Problem(f"give {key} here or in the case", path)
    for owner, keys in _ONLY_FOR.items():
        misplaced = [name for name in keys if name in case.model_fields_set and owner != key]
        yield from (Problem(f"this key is only for a case with {owner}", (name,)) for name in misplaced)
    if key == "optimizer":
        misplaced = [name for name in _NOT_FOR_OPTIMIZERS if name in case.model_fields_set]
        yield from (Problem("this key is for ops; an optimizer case has params", (name,)) for name in misplaced)
        partial = [name for name, entry in case.outputs.items() if entry.undefined is not None]
        yield from (Problem("this key is for ops", ("outputs", name, "undefined")) for name in partial)
    elif not case.inputs and not case.examples:
        yield Problem("give inputs, as in inputs: {x: [B, D]}")


def _optimizer_and_module_limits(case: Case) -> Iterator[Problem]:
    key = subject_key(case)
    variants = [(("variants", name), variant.backend) for name, variant in case.variants.items()]
    for path, backend in [((), case.backend), *variants]:
        traits = vocabulary.traits(backend or "eager")
        if (key == "optimizer" and not traits.optimizers) or (key == "module" and traits.framework):
            yield Problem(f"the backend {backend} does not run {key}s", (*path, "backend"))
    if key == "optimizer" and not all(map(vocabulary.is_for_parameters, case.dtypes or ())):
        yield Problem("an optimizer's parameters cannot be fp8 or integers", ("dtypes",))


def _files(case: Case) -> Iterator[Problem]:
    for path, target in targets(case):
        file, attribute = split_target(target)
        if file is not None and (message := _missing(case, file) or _undefined(case, file, attribute)):
            yield Problem(message, path)
    for name, spec in case.inputs.items():
        if spec.file is not None:
            file = spec.file.rpartition(":")[0] if ".safetensors:" in spec.file else spec.file
            if not file.endswith((".npy", ".safetensors")):
                yield Problem(f"{show(file)} must be a .npy or a .safetensors file", ("inputs", name, "file"))
            elif message := _missing(case, file):
                yield Problem(message, ("inputs", name, "file"))


def _missing(case: Case, file: str) -> str | None:
    path = folder(case) / file
    try:
        if path.is_file():
            return None
        match = nearest(path.name, (other.name for other in path.parent.glob(f"*{path.suffix}")))
    except (OSError, ValueError):
        match = None
    return f"there is no file {show(file)} beside the case" + (f"; did you mean {match!r}?" if match else "")


def _undefined(case: Case, file: str, attribute: str) -> str | None:
    try:
        names = defined_names(folder(case) / file)
    except SyntaxError as error:
        return f"{file}, line {error.lineno}, is not valid Python: {error.msg}"
    except (OSError, ValueError) as error:
        return f"cannot read {file}: {error}"
    name = attribute.partition(".")[0]
    return None if names is None or name in names else f"{file}: {unknown('name', name, sorted(names))}"


def _reference(case: Case) -> Iterator[Problem]:
    if case.reference is None:
        return
    rule, rules = case.reference.rule, built_in_rules()
    if subject_key(case) != "optimizer":
        if case.reference.options:
            yield Problem("only an optimizer's rule takes options", ("reference",))
    elif isinstance(rule, str) and rule.isidentifier():
        if rule not in rules:
            yield Problem(unknown("rule", rule, rules), ("reference",))
            return
        options = rules[rule].options
        for section, names in (("reference", case.reference.options), ("rename", case.rename)):
            wrong = [name for name in names if name not in options]
            yield from (Problem(unknown(f"option of {rule}", name, options), (section, name)) for name in wrong)
        for name, value in case.reference.options.items():
            if options.get(name) and value not in options[name] and not is_template(value):
                yield Problem(unknown(name, value, options[name]), ("reference", name))


def settings_problems(settings: Settings, inputs: Sequence[str]) -> list[Problem]:
    """The mistakes in settings that come with their own inputs, and so have no variants and no sizes."""
    found = [*_named_inputs(settings, inputs), *_known_variants(settings, ())]
    for index, entry in enumerate(settings.known):
        for condition in entry.where:
            found += [Problem(unknown("name", name, ()), ("known", index, "where")) for name in names_in(condition)]
    return found


def _named_inputs(settings: Settings, inputs: Sequence[str]) -> Iterator[Problem]:
    for index, name in enumerate(settings.mutates):
        if name not in inputs:
            yield Problem(unknown("input", name, inputs), ("mutates", index))
    writable = [*inputs, "upstream gradient" if "upstream" in inputs else "upstream"]
    for index, name in enumerate(settings.scratch):
        if name not in writable:
            yield Problem(unknown("input", name, writable), ("scratch", index))
        elif name in settings.mutates:
            yield Problem(f"{name} is also in mutates, which checks its new values; choose one", ("scratch", index))
    if isinstance(settings.batch_invariant, str) and settings.batch_invariant not in inputs:
        yield Problem(unknown("input", settings.batch_invariant, inputs), ("batch_invariant",))
    for name, output in settings.outputs.items():
        if output.quantisation and name in settings.mutates:
            yield Problem("a packed or block-scaled output must be returned", ("outputs", name))
        if output.indexes is not None and output.indexes not in inputs:
            yield Problem(unknown("input", output.indexes, inputs), ("outputs", name, "indexes"))


def _input_names(case: Case) -> Iterator[Problem]:
    kind = subject_key(case)
    inputs = (
        ["grad"] if kind == "optimizer" else list(case.inputs or (case.examples[0].inputs if case.examples else ()))
    )
    yield from _named_inputs(case, inputs)
    for index, name in enumerate(case.mutates):
        if name in case.inputs and case.inputs[name].quantisation:
            yield Problem("a packed or block-scaled input cannot be overwritten; return the result", ("mutates", index))
    for name in case.outputs:
        top, dot, rest = name.partition(".")
        # If an output is itself called `grad`, this may be one of its parts.
        is_gradient = kind == "op" and top == "grad" and dot and "grad" not in case.outputs
        if is_gradient and rest.partition(".")[0] not in inputs:
            yield Problem(unknown("gradient", name, [f"grad.{other}" for other in inputs]), ("outputs", name))
    called = [item for _, item in leaves(case.call or ()) if isinstance(item, str)]
    for name, spec in case.inputs.items():
        if spec.keyword and name in case.args:
            yield Problem("this name is also a keyword input", ("args", name))
        if case.call is not None and not spec.keyword and name not in called:
            typo = nearest(name, set(called) - set(inputs))
            yield Problem(unknown("input", typo, [name]) if typo else f"the input {name!r} is missing", ("call",))


def _known_variants(settings: Settings, variants: Collection[str]) -> Iterator[Problem]:
    for index, entry in enumerate(settings.known):
        for name in entry.variant or ():
            if name not in variants:
                yield Problem(unknown("variant", name, variants), ("known", index, "variant"))


def _examples(case: Case) -> Iterator[Problem]:
    is_optimizer = subject_key(case) == "optimizer"
    for index, example in enumerate(case.examples):
        path = ("examples", index, "inputs")
        names = ["param", "grad"] if is_optimizer else list(case.inputs or example.inputs)
        misplaced = ("upstream",) if is_optimizer else ("state", "steps")
        for key in example.model_fields_set.intersection(misplaced):
            yield Problem(f"this key is not for an {'optimizer' if is_optimizer else 'op'}", ("examples", index, key))
        for name in names:
            if name not in example.inputs and not (name in case.inputs and case.inputs[name].fixed):
                yield Problem(f"give the values of {name!r}", path)
        for name, literal in example.inputs.items():
            if name not in names:
                yield Problem(unknown("input", name, names), (*path, name))
                continue
            try:
                data = example_input(case, name, literal).data
            except (pydantic.ValidationError, CaseError):
                data = None
            if data is None or literal_shape(data) is None:
                yield Problem("expected a number, or lists of numbers of one length", (*path, name))


def _known_conditions(case: Case) -> Iterator[Problem]:
    """A condition may use a name that only some rows of the sweep have."""
    missing = [(at, name) for at, entry in enumerate(case.known) for text in entry.where for name in names_in(text)]
    seen = dict.fromkeys(OPTIMIZER_NAMES if subject_key(case) == "optimizer" else ())
    for row in itertools.islice(grid.rows(case), MAX_CHECKS):
        if not (missing := [(at, name) for at, name in missing if name not in seen]):
            return
        with contextlib.suppress(ExpressionError):
            seen |= dict.fromkeys([*row, *grid.free_names(case, row)])
    yield from (
        Problem(unknown("name", name, seen), ("known", at, "where")) for at, name in missing if name not in seen
    )
