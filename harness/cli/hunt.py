"""`harness hunt`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from ..errors import CaseError, Problem, show, unknown
from ..plan.check import CaseCheck
from ..plan.planning import plan_all
from ..reports.files import prepare_folder
from ..reports.tables import lacks_device
from ..reports.terminal import printable
from ..results import outcome
from ..results.result import Result
from ..results.run import replace_files
from ..runner.hunting import hunt_check
from ..runner.tasks import ReadinessTask
from ..spec import load
from ..spec.case import display_path, source_file
from ..spec.document import parse
from ..spec.option_text import parse_options, spelled
from ..spec.options import RUNNING, Options
from ..spec.text import as_yaml, read_text
from ..tools.records import Find
from .arguments import Keyword, Paths, command
from .driving import project_driver
from .selection import case_paths, matching

Choice = TypeVar("Choice")
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
# The pinned sample takes the place of these.
_REPLACED = ("sweep", "where", "layouts", "examples", "known", "description", "min_depth", "dtypes", "devices")


@command("dtype", "device", "backend", "seed", "timeout", "threads", "isolate", "max_memory")
def hunt(
    case: Annotated[str, Argument(help="A case's name, a check's id, or a case file.")],
    paths: Paths = None,
    budget: Annotated[str, Option(metavar="TIME", help="Shared by its checks, such as 60s or 5m.")] = "60s",
    keyword: Keyword = None,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for inputs too large to print.")] = Path("reports/hunt"),
    **flags: Any,
) -> int:
    """Search for inputs on which an op fails, shrink them, and print a case that pins them.

    The exit codes are those of harness run: 1 if a failure was found.
    """
    options, seconds = parse_options(**flags, depth="full"), _seconds(budget)
    checks = matching(_checks(case, paths or [], options), keyword)
    ready, results = [], []
    with project_driver(options) as driver:
        # A missing device must not take a share of the time.
        for check, answer in zip(checks, driver.run([ReadinessTask(check) for check in checks]), strict=True):
            if answer.result.status != "skipped":
                ready.append(check)
            elif not lacks_device(answer.result):
                typer.echo(printable(str(answer.result)))
        for check in ready:
            # Upstream gradients and a module's parameters depend on the name, so the hunt has that of the pinned case.
            renamed = replace(check, settings=check.case.model_copy(update={"name": _pinned_name(check)}))
            result, find = hunt_check(driver, renamed, seconds / len(ready))
            results.append(result.model_copy(update={**check.labels, "replay": ""}))
            typer.echo(printable(_outcome(check, results[-1], find, options, load.absolute(out))))
    code = outcome.exit_code(results, ())
    if code == outcome.NOT_JUDGED:
        typer.echo("nothing was judged", err=True)
    return code


def _seconds(budget: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*) ?(s|m|min|h|)", budget.strip().lower())
    if match is None or not float(match[1]):
        raise CaseError([Problem(f"expected a time such as 60s or 5m, got {show(budget)}", ("--budget",))])
    return float(match[1]) * _SECONDS[match[2]]


def _checks(target: str, paths: Sequence[Path], options: Options) -> list[CaseCheck]:
    """`target` is a case's name, a check's id, or a file or folder."""
    is_path = not re.fullmatch(r"\w+(\[.*\])?", target) or (not paths and Path(target).is_dir())
    cases = load.load(case_paths([Path(target), *paths] if is_path else paths), options.max_memory)
    if not is_path:
        cases = [_named("case", target.partition("[")[0], {case.name: case for case in cases})]
    checks = plan_all(cases, options)
    if "[" in target and not is_path:
        checks = [_named("check", target, {check.id: check for check in checks})]
    else:
        checks = [check for check in checks if not check.compares_devices]
    searchable = [check for check in checks if check.is_optimizer or check.case.inputs]
    if checks and not searchable:
        raise CaseError([Problem("hunt searches a case's inputs, and this has only examples", (target,))])
    return searchable


def _named(what: str, name: str, choices: dict[str, Choice]) -> Choice:
    if name not in choices:
        raise CaseError([Problem(unknown(what, name, choices))])
    return choices[name]


def _pinned_name(check: CaseCheck) -> str:
    return re.sub(r"\W+", "_", check.id).rstrip("_")


def _outcome(check: CaseCheck, result: Result, find: Find | None, options: Options, out: Path) -> str:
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
        try:
            prepare_folder(out)
            replace_files({out / f"{name}.safetensors": find.tensors})
        except (CaseError, OSError) as error:
            return f"{result}\n\nIt cannot be pinned, since its inputs could not be written: {error}"
        lines.append(f"# and move {display_path(out / f'{name}.safetensors')} beside that file.")
    return "\n".join([*lines, as_yaml({name: _pinned(check, find, home, options)})])


def _pinned(check: CaseCheck, find: Find, home: Path, options: Options) -> dict[str, Any]:
    """From the case as it was written, so that it keeps its shorthands."""
    written = parse(read_text(home))[0].value[check.case.name]
    keys = {key: value for key, value in written.items() if key not in _REPLACED}
    keys |= {key: value for key, value in find.keys.items() if value is not None}
    for stored in find.stored:
        keys["inputs"][stored] = {"file": f"{_pinned_name(check)}.safetensors:{stored}", **keys["inputs"][stored]}
    backend = {} if check.backend == check.stated_backend else {"backend": check.backend}
    if check.variant is None:
        keys |= backend
    else:
        # A variant that changes nothing is written without a value.
        keys["variants"] = {check.variant: (keys["variants"][check.variant] or {}) | backend}
    keys |= {"layouts": keys.get("layouts", "contiguous"), "dtypes": check.dtype, "devices": check.device}
    if words := spelled(options, ("seed", *RUNNING)):
        keys["description"] = f"This fails with {' '.join(words)}."
    return keys
