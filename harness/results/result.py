"""`harness.Result`, and the text that a failing test shows of it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

from ..spec.vocabulary import Comparison
from .records import Failure, ResultFields

_MOST_RESOLUTIONS = 5
_MOST_FAILURES = 6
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
    parts += [sample.get("values", ""), sample.get("edge", "")]
    parts.append(" ".join(str(sample[key]) for key in ("input", "layout") if sample.get(key)))
    if "within" in sample:
        parts.append(f"scaled to within +-{sample['within']:g}")
    if sample.get("amplified"):
        parts.append("amplified hyper-parameters")
    if sample.get("scenario", "main") != "main":
        parts.append(f"scenario {sample['scenario']}")
    parts += [f"{key} {sample[key]}" for key in ("upstream", "step", "dtype", "shape") if key in sample]
    return ", ".join(str(part) for part in parts if part)


def headline(failure: Failure, samples: int) -> str:
    """One line that says what is wrong."""
    is_mean = failure.kind in ("bias", "mask") or failure.pooled
    count = f" in {failure.samples} of {samples} samples" if samples > 1 and not (is_mean or failure.probe) else ""
    if failure.detail:
        return f"{failure.detail}{count}"
    if failure.kind == "nonfinite":
        return f"{failure.output} is {failure.got:.6g} where the reference is {failure.want:.6g}{count}"
    if failure.ratio == float("inf"):
        return f"{failure.output} differs where no error is allowed{count}"
    return f"{failure.output} is {failure.ratio:.3g}x its bound{count}"


def _details(result: ResultFields, failure: Failure) -> list[tuple[str, str]]:
    worst = describe_sample(failure.sample)
    if failure.got is not None and failure.want is not None:
        digits = next((n for n in range(6, 17) if f"{failure.got:.{n}g}" != f"{failure.want:.{n}g}"), 17)
        other = "cpu gives" if result.comparison == Comparison.DEVICE else "want"
        worst += f"{', ' if worst else ''}at {failure.index}: got {failure.got:.{digits}g}"
        worst += f", {other} {failure.want:.{digits}g}"
        worst += "" if failure.allowed is None else f", allowed +-{failure.allowed:.3g}"
    sides = next((output.sides for output in result.outputs if output.name == failure.output), None)
    return [
        ("worst", worst),
        ("fp32", _CONTROL[failure.control] if failure.control else ""),
        ("nearer", _NEARER[sides.nearer].format(device=result.device) if sides else ""),
        ("pattern", failure.pattern),
        ("known", " ".join(filter(None, (failure.known, failure.link)))),
    ]


def percent(share: float) -> str:
    """To two digits, however small."""
    return f"{100 * share:.2g}%" if 1e-6 <= share < 0.995 else f"{share:.1e}" if share < 1e-6 else f"{share:.0%}"


def _resolutions(result: ResultFields) -> str:
    measured = [(output.resolution, output.name) for output in result.outputs if output.resolution]
    if not measured:
        return ""
    coarsest = sorted(measured, reverse=True)[:_MOST_RESOLUTIONS]
    shown = ", ".join(f"{percent(share)} in {name}" for share, name in measured if (share, name) in coarsest)
    rest = f" and less in {len(measured) - len(coarsest)} others" if len(measured) > len(coarsest) else ""
    return f"an error of {shown}{rest} would have failed"


def describe(result: ResultFields) -> str:
    lines: list[tuple[str, str]] = []
    for position, failure in enumerate(result.failures[:_MOST_FAILURES]):
        if position or headline(failure, result.samples) != result.reason:
            lines.append(("also" if position else "fault", headline(failure, result.samples)))
        lines += _details(result, failure)
    if len(result.failures) > _MOST_FAILURES:
        lines.append(("also", f"{len(result.failures) - _MOST_FAILURES} more, listed in the result's failures"))
    if result.status == "passed":
        lines.append(("sees", _resolutions(result)))
    for output in result.outputs:
        if output.sqnr is not None:
            lines.append(
                ("sqnr", f"{output.sqnr:.1f} dB in {output.name}; its format allows {output.best_sqnr:.1f} dB")
            )
    if result.batch is not None and not any(failure.kind == "batch" for failure in result.failures):
        lines.append(("batch", result.batch.detail))
    lines += [("note", note) for note in result.notes if note != result.reason]
    lines += [("trace", result.traceback), ("replay", result.replay if result.status != "passed" else "")]
    lines += [("saved", result.saved)]
    title = f"{result.status.upper()} {result.id}" + (f": {result.reason}" if result.reason else "")
    body = [f"  {label:<8}" + text.rstrip().replace("\n", "\n" + " " * 10) for label, text in lines if text]
    return "\n".join([title, *body])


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
        return describe(self)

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
