"""What differs between two runs."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..results import outcome
from ..results.records import GRADES, OutputSummary
from ..results.result import Result, headline
from ..results.run import Environment, Run
from ..spec.options import Options
from ..spec.vocabulary import device_type, split_instruction_sets
from . import markdown, tables
from .terminal import printable

NEW, LOST, GREW, FIXED, ADDED = "New failures", "Lost coverage", "Errors that grew", "Fixed", "New checks"
_REGRESSIONS = (NEW, LOST, GREW)
_WRONG = ("failed", "error", "known")
# How much an error may grow, on the same inputs and on others. The worst of a few samples is a noisy figure.
_SAME_INPUTS, _OTHER_INPUTS = 2.0, 8.0
# Growth by less than this share of the bound, or by less than two ulps, is a reordered sum and no news.
_LEAST_RATIO = 0.03
_EPS = {"e4m3fn": 2.0**-3, "e4m3fnuz": 2.0**-3, "e5m2": 2.0**-2, "e5m2fnuz": 2.0**-2, "e8m0": 1.0}
_EPS |= {"fp16": 2.0**-10, "bf16": 2.0**-7, "fp32": 2.0**-23, "fp64": 2.0**-52}
_MORE_UNVERIFIED, _MORE_SAMPLES = 0.2, 1.25
# A few elements may all cancel in one sample, and their scaled error is then huge by chance.
_STEADY_ELEMENTS = 32


@dataclass(frozen=True)
class Changes:
    found: dict[str, list[tuple[str, str]]]  # under each heading: a check's id, and what happened to it
    settings: list[str]  # how the environments differ
    compared: int

    @property
    def regressed(self) -> bool:
        return any(heading in self.found for heading in _REGRESSIONS)

    @property
    def verdict(self) -> str:
        counts = ", ".join(f"{heading.lower()}: {len(lines)}" for heading, lines in self.found.items())
        return f"{counts or 'no changes'} ({self.compared} checks compared)"


def changes(old: Run, new: Run) -> Changes:
    before, after = ({result.id: result for result in run.results} for run in (old, new))
    same_inputs = all(getattr(old.environment, key) == getattr(new.environment, key) for key in ("seed", "depth"))
    found: dict[str, dict[str, list[str]]] = {heading: {} for heading in (NEW, LOST, GREW, FIXED, ADDED)}
    for name in before | after:
        for heading, text in _of_check(before.get(name), after.get(name), same_inputs):
            found[heading].setdefault(name, []).append(text)
    listed = {}
    for heading, checks in found.items():
        if checks:
            listed[heading] = [(name, "; ".join(texts)) for name, texts in checks.items()]
    settings = _settings(old.environment, new.environment)
    for label, run in (("old", old), ("new", new)):
        if extent := tables.extent(run):
            settings.append(f"the {label} run is {extent}")
    return Changes(listed, settings, len(before.keys() & after.keys()))


def _settings(old: Environment, new: Environment) -> list[str]:
    before, after = (dict(tables.environment_rows(environment)) for environment in (old, new))
    differing = (name for name in before | after if before.get(name) != after.get(name))
    return [f"{name}: {before.get(name) or 'none'} -> {after.get(name) or 'none'}" for name in differing]


def _of_check(old: Result | None, new: Result | None, same_inputs: bool) -> Iterator[tuple[str, str]]:
    was = "absent" if old is None else old.status
    ran = was in _WRONG or was == "passed"
    if new is None or new.status in ("skipped", "inconclusive"):
        if ran or (was == "inconclusive" and (new is None or new.status == "skipped")):
            yield LOST, f"{was} -> " + ("absent" if new is None else f"{new.status}: {new.reason}")
    elif old is None or not ran:
        yield (NEW, f"{was} -> {new.status}: {new.reason}") if _is_red(new) else (ADDED, f"{was} -> {new.status}")
    elif new.status == "passed" and was in _WRONG:
        yield FIXED, f"{was} -> passed; it was: {old.reason}"
    elif new.status in _WRONG and (was == "passed" or (was != new.status and _is_red(new) and was != "error")):
        yield NEW, f"{was} -> {new.status}: {new.reason}"
    else:
        yield from _of_faults(old, new, same_inputs)
    if old is not None and new is not None and outcome.is_judged(old) and outcome.is_judged(new):
        yield from _of_outputs(old, new, same_inputs)


def _is_red(result: Result) -> bool:
    return result.status in ("failed", "error")


def _of_faults(old: Result, new: Result, same_inputs: bool) -> Iterator[tuple[str, str]]:
    """One old failure must not hide a second. On other inputs, though, a known fault may show in other ways."""
    if old.status == "error":
        return
    before, after = Counter[tuple[str | None, str]](), Counter[tuple[str | None, str]]()
    for counts, result in ((before, old), (after, new)):
        for failure in result.failures:
            counts[failure.output, failure.kind] += failure.samples
    is_steady = same_inputs and new.samples == old.samples and all(o.nondeterminism is None for o in new.outputs)
    for key, failure in {(f.output, f.kind): f for f in reversed(new.failures)}.items():
        if key not in before and (same_inputs or not failure.known):
            yield NEW, f"it now also fails so: {headline(failure, new.samples)}"
        elif is_steady and after[key] > max(_MORE_SAMPLES * before[key], before[key] + 1):
            yield NEW, f"{failure.output or 'it'} fails in {after[key]} samples, and did in {before[key]}"


def _of_outputs(old: Result, new: Result, same_inputs: bool) -> Iterator[tuple[str, str]]:
    if new.samples < old.samples * (1 if same_inputs else 0.9) and old.status == new.status:
        yield LOST, f"{old.samples} -> {new.samples} samples"
    outputs = {output.name: output for output in new.outputs}
    for before in old.outputs:
        if (after := outputs.get(before.name)) is None:
            yield LOST, f"{before.name} is no longer checked"
        elif growth := _growth(before, after, same_inputs, new.samples):
            if new.status == "passed" or old.status == new.status:
                yield GREW, f"{before.name}: {growth}"
        elif after.unverified > before.unverified + _MORE_UNVERIFIED and after.grade == before.grade:
            yield LOST, f"{before.name}: {before.unverified:.0%} -> {after.unverified:.0%} unverified"


def _growth(old: OutputSummary, new: OutputSummary, same_inputs: bool, samples: int) -> str:
    is_steady = same_inputs and old.nondeterminism is None and new.nondeterminism is None
    factor = _SAME_INPUTS if is_steady else _OTHER_INPUTS
    figures = []
    # An exact output's ratio is 0 against the fp32 bound.
    before, after = (max(GRADES.index(output.grade), 1) for output in (old, new))
    if after > before and is_steady:
        figures.append(f"grade {old.grade} -> {new.grade}")
    least = _LEAST_RATIO * factor / _SAME_INPUTS
    is_comparable = after == before and (is_steady or new.grade != "outside")
    if is_comparable and math.isfinite(old.ratio) and new.ratio > max(factor * old.ratio, old.ratio + least):
        figures.append(f"{old.ratio:.2g} -> {new.ratio:.2g} of its bound")
    # The ratio says nothing where the tolerance or the promise was widened too.
    is_telling = is_steady or (new.grade != "outside" and sum(new.ulps) >= _STEADY_ELEMENTS * samples)
    if old.error is not None and new.error is not None and is_telling:
        floor = factor * _EPS.get(new.dtype, 0.0)
        if new.error > factor * old.error and new.error > old.error + floor:
            figures.append(f"scaled error {old.error:.2g} -> {new.error:.2g}")
    return ", ".join(figures)


def as_text(found: Changes) -> str:
    sections = {"Settings": found.settings} if found.settings else {}
    for heading, checks in found.found.items():
        sections[heading] = [f"{name}: {text}" for name, text in checks]
    lines = []
    for heading, entries in sections.items():
        lines += [f"{heading}:", *("  " + printable(entry).replace("\n", " ") for entry in entries), ""]
    return "\n".join([*lines, found.verdict, ""])


def as_markdown(found: Changes) -> str:
    parts = ["# Precision changes", f"**{markdown.text(found.verdict)}**"]
    if found.settings:
        parts.append("\n".join(f"- {markdown.text(line)}" for line in found.settings))
    for heading, lines in found.found.items():
        parts += [f"## {heading}", "\n".join(markdown.table(["check", "change"], map(list, lines)))]
    return "\n\n".join(parts) + "\n"


def against(baseline: Run, run: Run, options: Options, selected: Collection[str] | None) -> Changes:
    """What the command line left out is not lost coverage. `selected` is given if `-k` or a shard chose the checks."""
    asked_for = []
    for result in baseline.results:
        is_selected = selected is None or result.id in selected
        if is_selected and result.dtype in (options.dtype or [result.dtype]) and _runs_as_asked(result, options):
            asked_for.append(result)
    return changes(baseline.model_copy(update={"results": asked_for}), run)


def _runs_as_asked(result: Result, options: Options) -> bool:
    devices, instruction_sets = split_instruction_sets(options.device)
    if result.backend in instruction_sets:
        return True
    if options.backend and result.backend not in options.backend:
        return False
    if instruction_sets and options.backend:
        devices.append("cpu")
    return not options.device or device_type(result.device) in map(device_type, devices)
