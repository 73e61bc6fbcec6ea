"""`harness.Result`, and the text that a failing test shows of it."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

from ..spec.vocabulary import Comparison
from .figures import multiple_of, number
from .opening import OWN_REFERENCE, is_of_a_call, opening
from .records import IN_SMALLER_CALL, Failure, ResultFields
from .spelling import advised_arguments

Line = tuple[str, str]  # a label and its text. One without text is not shown

_MOST_FAILURES = 6
_GIVEN = "the given inputs"
_CONTROL = {
    "passes": "passes, so the formula is right and precision is lost on the way",
    "fails": "fails too, so the cause is not the 16-bit format",
}
_NEARER = {
    "cpu": "cpu is nearer the reference",
    "device": "{device} is nearer the reference",
    "equal": "both sides are equally far from the reference",
}


def describe_sample(sample: Mapping[str, Any]) -> str:
    """A sample's coordinates in words: `B=4099 D=7, positive, x transposed`."""
    parts = []
    if "example" in sample:
        parts.append(f"example {sample['example']}")
    parts.append(" ".join(f"{name}={value}".replace("'", "") for name, value in sample.get("sizes", {}).items()))
    values = sample.get("values", "")
    parts += [_GIVEN if values == "given" else values, sample.get("edge", "")]
    parts.append(" ".join(str(sample[key]) for key in ("input", "layout") if sample.get(key)))
    if "within" in sample:
        parts.append(f"scaled to within +-{sample['within']:g}")
    if "alone" in sample:
        parts.append(f"in {sample['alone']} alone")
    if sample.get("amplified"):
        parts.append("amplified hyper-parameters")
    if sample.get("scenario", "main") != "main":
        parts.append(f"scenario {sample['scenario']}")
    if "upstream" in sample:
        parts.append(f"a {sample['upstream']} upstream gradient")
    parts += [f"{key} {sample[key]}" for key in ("step", "dtype", "shape") if key in sample]
    return ", ".join(str(part) for part in parts if part)


def headline(failure: Failure, samples: int) -> str:
    """One line that says what is wrong."""
    is_mean = failure.kind in ("bias", "mask") or failure.pooled
    # The samples of a call differ only in their upstream gradients.
    is_given = failure.sample.get("values") == "given" and "upstream" in failure.sample
    is_counted = samples > 1 and not (is_mean or failure.probe or is_given)
    count = f" in {failure.samples} of {samples} samples" if is_counted else ""
    if failure.detail:
        return f"{failure.detail}{count}"
    if failure.kind == "nonfinite":
        return f"{failure.output} is {failure.got:.6g} where the reference is {failure.want:.6g}{count}"
    if failure.ratio == math.inf:
        return f"{failure.output} differs where no error is allowed{count}"
    times = multiple_of(failure)
    # Just below a power of two a rounding is worth half as much, so an element may fail a little inside `allowed`.
    size = "just over" if times is None or times < 1.005 else f"{number(times)} times"
    return f"{failure.output} is off by {size} its tolerance{count}"


def summary(result: ResultFields) -> str:
    """Its reason. That of a failure is worded afresh, so that a stored one agrees with the lines below it."""
    first = next(iter(result.failures), None)
    is_headline = first is not None and result.status == "failed" and result.kind == first.kind
    return headline(result.failures[0], result.samples) if is_headline else result.reason


def _digits(got: float, want: float) -> int:
    """So many that the difference of the two can be worked out to three."""
    if not 0 < abs(got - want) < math.inf:
        return 6
    shared = math.ceil(math.log10(max(abs(got), abs(want)) / abs(got - want)))
    return min(max(6, shared + 4), 17)


def _evidence(result: ResultFields, failure: Failure) -> list[Line]:
    sample = dict(failure.sample)
    if sample.get("values") == "given" and failure.output and not failure.output.startswith("grad."):
        # A forward does not depend on it.
        sample.pop("upstream", None)
    worst = describe_sample(sample)
    if failure.setup.get(IN_SMALLER_CALL):
        worst += ", in the smaller call"
    if failure.got is not None and failure.want is not None:
        digits = _digits(failure.got, failure.want)
        other = "cpu gives" if result.comparison == Comparison.DEVICE else "want"
        worst += f"{', ' if worst else ''}at {failure.index}: got {failure.got:.{digits}g}"
        worst += f", {other} {failure.want:.{digits}g}"
        worst += "" if failure.allowed is None else f", allowed +-{number(failure.allowed)}"
    sides = next((output.sides for output in result.outputs if output.name == failure.output), None)
    is_first = result.status == "failed" and failure is result.failures[0]
    is_in_opening = is_first and failure.kind in ("accuracy", "bias")
    known = " ".join(filter(None, (failure.known, failure.link)))
    return [
        ("worst", "" if worst == _GIVEN else worst),
        ("fp32", _CONTROL[failure.control] if failure.control and not is_in_opening else ""),
        ("nearer", _NEARER[sides.nearer].format(device=result.device) if sides else ""),
        ("pattern", failure.pattern),
        ("known", "" if known == result.reason else known),
    ]


def first_failure(result: ResultFields) -> list[Line]:
    if not result.failures:
        return []
    fault = headline(result.failures[0], result.samples)
    return [("fault", "" if fault == summary(result) else fault), *_evidence(result, result.failures[0])]


def further_failures(result: ResultFields) -> list[Line]:
    lines = []
    for failure in result.failures[1:_MOST_FAILURES]:
        lines += [("also", headline(failure, result.samples)), *_evidence(result, failure)]
    if len(result.failures) > _MOST_FAILURES:
        lines.append(("also", f"{len(result.failures) - _MOST_FAILURES} more, listed in the result's failures"))
    return lines


def remarks(result: ResultFields) -> list[Line]:
    lines = []
    for output in result.outputs:
        if output.sqnr is not None:
            lines.append(
                ("sqnr", f"{output.sqnr:.1f} dB in {output.name}; its format allows {output.best_sqnr:.1f} dB")
            )
    # Beside a failure, it would read as one more.
    if result.batch is not None and not result.failures:
        lines.append(("batch", result.batch.detail))
    # The opening has said that it was compared with itself.
    lines += [("note", note) for note in result.notes if note != result.reason and not note.startswith(OWN_REFERENCE)]
    return [*lines, ("trace", result.traceback)]


def describe(result: ResultFields) -> str:
    """A title, the opening sentences, and the details."""
    title = f"{result.status.upper()} {result.id}" + (f": {summary(result)}" if summary(result) else "")
    lines = [*first_failure(result), *further_failures(result), *remarks(result)]
    lines += [("replay", result.replay if result.status != "passed" else ""), ("saved", result.saved)]
    body = [f"  {label:<8}" + text.rstrip().replace("\n", "\n" + " " * 10) for label, text in lines if text]
    return "\n".join([title, *(f"  {sentence}" for sentence in opening(result)), *body])


class _Later:
    """Stands for the fields that explain a result until they are first needed. Copies of the result share it."""

    def __init__(self, explain: Callable[[], dict[str, Any]]) -> None:
        self._explain: Callable[[], dict[str, Any]] | None = explain
        self._fields: dict[str, Any] = {}

    def fields(self) -> dict[str, Any]:
        if (explain := self._explain) is not None:
            self._fields = explain()
            self._explain = None
        return self._fields


# pydantic reads `__dict__` to dump, compare, copy, pickle or show a model.
_NEED_EXPLANATIONS = frozenset({"outputs", "notes", "__dict__"})


def _as_stored(result: "Result") -> dict[str, Any]:
    fields: dict[str, Any] = object.__getattribute__(result, "__dict__")
    return fields


class Result(ResultFields):
    """What one check found. `str(result)` is the failure message."""

    def __str__(self) -> str:
        message = describe(self)
        arguments = advised_arguments(message) if is_of_a_call(self) and not self else []
        return "\n".join([message, *(f"  python  in a call, that is {argument}" for argument in arguments)])

    def __bool__(self) -> bool:
        """True only if it is `passed` or `known`. An inconclusive or skipped check has shown nothing."""
        return self.status in ("passed", "known")

    def explained_by(self, explain: Callable[[], dict[str, Any]]) -> Self:
        """`explain` gives its `outputs` and its `notes`, when either is first needed."""
        _as_stored(self)["outputs"] = _Later(explain)
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        fields = _as_stored(self)
        if isinstance(fields["outputs"], _Later) and update and not deep and _NEED_EXPLANATIONS.isdisjoint(update):
            model: Any = type(self)
            return cast(Self, model.model_construct(self.model_fields_set | set(update), **{**fields, **update}))
        return super().model_copy(update=update, deep=deep)

    # A type checker would take this to mean that any attribute exists.
    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            if name in _NEED_EXPLANATIONS and isinstance(later := _as_stored(self).get("outputs"), _Later):
                _as_stored(self).update(later.fields())
            return object.__getattribute__(self, name)
