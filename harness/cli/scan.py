"""`harness scan`."""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .. import outcome, resolve
from ..checks.scan import scan as scan_model
from ..checks.scan.emit import FILE
from ..reports.files import prepare_folder
from ..reports.scan import DATA, PAGE, write_scan
from ..reports.terminal import printable
from ..spec.case import display_path
from ..spec.errors import CaseError, Problem
from ..spec.load import absolute
from ..spec.symbols import split_target


def scan(build: str, metric: str, loss: str | None, out: Path, **keys: Any) -> int:
    if build.endswith(".py"):
        raise CaseError([Problem(f"name the function too, as in {build}:build", ("BUILD",))])
    file = split_target(build)[0]
    prepare_folder(out := absolute(out))
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with resolve.importing_from(absolute(file or "x").parent):
        builder = _named(build, "BUILD")
        keys |= {"metric": _named(metric, "--metric") if {*metric} & {*":."} else metric}
        keys |= {"loss": loss and _named(loss, "--loss")}
        try:
            model, args, kwargs = _unpacked(builder())
            with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
                tasks: dict[str, Any] = {}

                def progress(stage: str, done: int, total: int | None) -> None:
                    if stage not in tasks:
                        tasks[stage] = bar.add_task(stage, total=total)
                    bar.update(tasks[stage], completed=done)

                found = scan_model(model, *args, kwargs=kwargs, progress=progress, **keys)
        except CaseError:
            raise
        except Exception as error:
            typer.echo(printable("".join(traceback.format_exception(error, limit=-6))), err=True)
            typer.echo("the scan stopped, since the model or a function that it was given raised", err=True)
            return outcome.FAILED
    write_scan(found, out)
    typer.echo(f"{found}\n\nwrote {display_path(out / PAGE)} and {DATA}")
    if keys["emit_cases"] is not None:
        typer.echo(f"wrote {display_path(absolute(keys['emit_cases']) / FILE)}; check its ops with harness run")
    if found.first_nonfinite or any(layer.grade == "outside" for layer in found.layers):
        return outcome.FAILED
    return outcome.OK if any(layer.own_error is not None for layer in found.layers) else outcome.NOT_JUDGED


def _named(name: str, option: str) -> Any:
    try:
        return resolve.target(name, Path.cwd())
    except Exception as error:
        raise CaseError([Problem(f"cannot load {name}: {type(error).__name__}: {error}", (option,))]) from None


def _unpacked(built: Any) -> tuple[Any, tuple[Any, ...], Mapping[str, Any]]:
    """From `(model, x)`, `(model, x, y)`, `(model, (x, y))`, `(model, {"mask": m})` or `(model, (x,), {"mask": m})`."""
    if not isinstance(built, tuple | list) or len(built) < 2:
        raise CaseError([Problem(f"it must return the model and its inputs, not a {type(built).__name__}", ("BUILD",))])
    model, *inputs = built
    kwargs = inputs.pop() if isinstance(inputs[-1], Mapping) else {}
    is_packed = len(inputs) == 1 and isinstance(inputs[0], tuple | list)
    return model, tuple(inputs[0] if is_packed else inputs), kwargs
