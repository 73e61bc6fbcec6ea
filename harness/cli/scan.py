"""`harness scan`."""

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import CaseError, Problem
from ..reports.files import prepare_folder
from ..reports.scan import DATA, PAGE, write_scan
from ..reports.terminal import printable
from ..results import outcome
from ..spec import resolve
from ..spec.case import display_path
from ..spec.load import absolute
from ..spec.sources import split_target
from .arguments import command
from .driving import progress_bars


@command()
def scan(
    build: Annotated[str, Argument(help="A function that returns the model and its inputs, such as model.py:build.")],
    # Some releases of typer name an option after a metavar that spells it, as in --DTYPE, unless it is given a name.
    dtype: Annotated[str, Option("--dtype", metavar="DTYPE", help="fp16, bf16 or fp32.")] = "bf16",
    device: Annotated[str, Option("--device", metavar="DEVICE", help="Where the model runs.")] = "cpu",
    metric: Annotated[str, Option(metavar="NAME", help="relative, kl, or file.py:function.")] = "relative",
    loss: Annotated[str | None, Option(metavar="NAME", help="file.py:function. Measures gradients too.")] = None,
    target: Annotated[float | None, Option(metavar="ERROR", help="Find modules to keep in fp32 for this.")] = None,
    emit_cases: Annotated[Path | None, Option(metavar="DIR", help="Write the model's distinct ops as cases.")] = None,
    emit_tensors: Annotated[bool, Option("--emit-tensors", help="Give those cases the real tensors.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for scan.html and scan.json.")] = Path("reports/scan"),
) -> int:
    """Show which layer of a model loses the precision, and whether that matters.

    Exit codes: 2 for bad usage; 1 if a layer is outside its bound or not finite, or the model raised; 3 if no layer
    could be judged; else 0.
    """
    from ..tools.scan import scan as scan_model
    from ..tools.scan.emit import FILE

    if build.endswith(".py"):
        raise CaseError([Problem(f"name the function too, as in {build}:build", ("BUILD",))])
    file = split_target(build)[0]
    prepare_folder(out := absolute(out))
    with resolve.importing_from(Path.cwd() if file is None else absolute(file).parent):
        builder = _named(build, "BUILD")
        keys: dict[str, Any] = {"dtype": dtype, "device": device, "target": target}
        keys |= {"emit_cases": emit_cases, "emit_tensors": emit_tensors, "loss": loss and _named(loss, "--loss")}
        keys["metric"] = _named(metric, "--metric") if ":" in metric or "." in metric else metric
        try:
            model, args, kwargs = _unpacked(builder())
            with progress_bars(transient=True) as bars:
                tasks: dict[str, Any] = {}

                def progress(stage: str, done: int, total: int | None) -> None:
                    if stage not in tasks:
                        tasks[stage] = bars.add_task(stage, total=total)
                    bars.update(tasks[stage], completed=done)

                found = scan_model(model, *args, kwargs=kwargs, progress=progress, **keys)
        except CaseError:
            raise
        except Exception as error:
            typer.echo(printable("".join(traceback.format_exception(error, limit=-6))), err=True)
            typer.echo("the scan stopped, since the model or a function that it was given raised", err=True)
            return outcome.FAILED
    typer.echo(f"{found}\n")
    write_scan(found, out)
    typer.echo(f"wrote {display_path(out / PAGE)} and {DATA}")
    if emit_cases is not None:
        typer.echo(f"wrote {display_path(absolute(emit_cases) / FILE)}; check its ops with harness run")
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
