"""`harness hunt`."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from ruamel.yaml import YAML

from .. import outcome
from ..options import Options
from ..plan import Check, plan
from ..reports.files import prepare_folder
from ..reports.terminal import printable
from ..results import Find, Result
from ..runner import Runner
from ..spec import load
from ..spec.case import Case, display_path, source_file
from ..spec.document import parse
from ..spec.errors import CaseError, Problem, show, unknown
from ..spec.text import read_text
from .project import case_paths
from .selection import matching

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
# The pinned sample takes the place of these.
_REPLACED = ("sweep", "where", "layouts", "examples", "known", "description", "min_depth", "dtypes", "devices")


def hunt(target: str, paths: Sequence[Path], options: Options, keyword: str | None, budget: str, out: Path) -> int:
    seconds = _seconds(budget)
    checks = matching(_checks(target, paths, options), keyword)
    with Runner(options) as runner:
        # A missing device must not take a share of the time.
        probes = [runner.run(replace(check, probes=True)) for check in checks]
        ready = [check for check, probe in zip(checks, probes, strict=True) if probe.status != "skipped"]
        results = [probe for probe in probes if probe.status == "skipped"]
        for probe in (probe for probe in results if probe.kind != "device"):
            typer.echo(printable(str(probe)))
        for check in ready:
            # Upstream gradients and a module's parameters depend on the name, so the hunt has that of the pinned case.
            renamed = check.case.model_copy(update={"name": _pinned_name(check)})
            found = runner.run(replace(check, case=renamed, hunts=seconds / len(ready)))
            results.append(found.model_copy(update={**check.labels, "replay": ""}))
            typer.echo(printable(_outcome(check, results[-1], load.absolute(out))))
    code = outcome.exit_code(results, ())
    if code == outcome.NOT_JUDGED:
        typer.echo("nothing was judged", err=True)
    return code


def _seconds(budget: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*) ?(s|m|min|h|)", budget.strip().lower())
    if match is None or not float(match[1]):
        raise CaseError([Problem(f"expected a time such as 60s or 5m, got {show(budget)}", ("--budget",))])
    return float(match[1]) * _SECONDS[match[2]]


def _checks(target: str, paths: Sequence[Path], options: Options) -> list[Check]:
    """`target` is a case's name, a check's id, or a file or folder."""
    is_path = not re.fullmatch(r"\w+(\[.*\])?", target) or (not paths and Path(target).is_dir())
    cases: list[Case] = load.load(case_paths([Path(target), *paths] if is_path else paths), options.max_memory)
    name = target.partition("[")[0]
    if not is_path and name not in (names := [case.name for case in cases]):
        raise CaseError([Problem(unknown("case", name, names))])
    checks = [c for case in cases if is_path or case.name == name for c in plan(case, replace(options, depth="full"))]
    if "[" in target and not is_path and target not in (ids := [check.id for check in checks]):
        raise CaseError([Problem(unknown("check", target, ids))])
    chosen = [c for c in checks if (c.id == target if "[" in target and not is_path else c.comparison == "precision")]
    if chosen and not (chosen := [check for check in chosen if check.kind == "optimizer" or check.case.inputs]):
        raise CaseError([Problem("hunt searches a case's inputs, and this has only examples", (target,))])
    return chosen


def _pinned_name(check: Check) -> str:
    return re.sub(r"\W+", "_", check.id).rstrip("_")


def _outcome(check: Check, result: Result, out: Path) -> str:
    find = result.find
    if find is None:
        return str(result)
    effort = f"{find.trials:,} trials" + (f", with all {find.values:,} values" if find.values else "")
    if result.status == "passed":
        return f"{check.id}: no failure in {effort}; the worst ratio was {find.worst:.3g}"
    if not find.keys:
        return str(result)
    name, home = _pinned_name(check), source_file(check.case) or Path()
    lines = [str(result), "", f"# Found in {effort}. To pin it, add this to {display_path(home)}:"]
    if find.stored:
        prepare_folder(out)
        (out / f"{name}.safetensors").write_bytes(find.tensors)
        lines.append(f"# and move {display_path(out / f'{name}.safetensors')} beside that file.")
    return "\n".join([*lines, _yaml({name: _pinned(check, find, home, name)})])


def _pinned(check: Check, find: Find, home: Path, name: str) -> dict[str, Any]:
    """From the case as it was written, so that it keeps its shorthands."""
    written = parse(read_text(home))[0].value[check.case.name]
    keys = {key: value for key, value in written.items() if key not in _REPLACED}
    keys |= {key: value for key, value in find.keys.items() if value is not None}
    for stored in find.stored:
        keys["inputs"][stored] = {"file": f"{name}.safetensors:{stored}", **keys["inputs"][stored]}
    if check.variant is not None:
        keys["variants"] = {check.variant: keys["variants"][check.variant]}
    if check.backend != (check.overrides.backend or check.case.backend):
        holder = keys if check.variant is None else keys["variants"].setdefault(check.variant, {})
        holder["backend"] = check.backend
    keys |= {"layouts": keys.get("layouts", "contiguous"), "dtypes": check.dtype, "devices": check.device}
    return keys | ({"description": f"This fails with --seed {check.seed}."} if check.seed else {})


def _yaml(data: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {plain(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return next((kind(value) for kind in (bool, int, float, str) if isinstance(value, kind)), value)

    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.width, writer.sort_base_mapping_type_on_output = 120, False  # type: ignore[assignment]
    writer.dump(plain(data), text)
    return re.sub(r" +\n", "\n", text.getvalue())
