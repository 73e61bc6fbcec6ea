"""The `harness` command. Each subcommand imports what it needs, so that `--help` and `list` stay quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Is this op or optimizer as accurate as its dtype allows, on this device?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Paths = Annotated[
    list[Path] | None,
    Argument(help="Case files or folders. Default: pytest's harness_cases, else ./cases, else the shipped registry."),
]
Keyword = Annotated[str | None, Option("-k", metavar="EXPRESSION", help="Select checks by id or tag, as in pytest.")]
Dtype = Annotated[list[str] | None, Option(metavar="DTYPE", help="Check only this dtype. Repeat it, or use commas.")]
Device = Annotated[list[str] | None, Option(metavar="DEVICE", help="Replaces each case's devices.")]
Depth = Annotated[str, Option(metavar="DEPTH", help="How many inputs: quick, standard or full.")]
MaxMemory = Annotated[str, Option(metavar="SIZE", help="Refuse a pinned sample that needs more.")]


@contextmanager
def _exit_codes() -> Iterator[None]:
    from .. import outcome
    from ..reports.terminal import printable
    from ..spec.errors import CaseError

    try:
        yield
    except CaseError as error:
        typer.echo(printable(str(error)), err=True)
        raise typer.Exit(outcome.BAD_INPUT) from None
    except KeyboardInterrupt:
        raise typer.Exit(outcome.INTERRUPTED) from None


@app.command()
def run(
    paths: Paths = None,
    keyword: Keyword = None,
    workers: Annotated[str, Option("-n", metavar="N", help="Worker processes: a number, or auto.")] = "auto",
    dtype: Dtype = None,
    device: Device = None,
    depth: Depth = "standard",
    seed: Annotated[int, Option(help="Seed of the inputs.")] = 0,
    require: Annotated[
        list[str] | None, Option(metavar="DEVICE", help="Exit 3 unless a check is judged on it.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on inconclusive checks and stale known entries.")] = False,
    timeout: Annotated[float, Option(metavar="SECONDS", help="Limit for one sample.")] = 120.0,
    threads: Annotated[int, Option(help="torch threads in each worker.")] = 1,
    no_isolate: Annotated[bool, Option("--no-isolate", help="Run checks in the worker itself.")] = False,
    max_memory: MaxMemory = "4GiB",
    out: Annotated[Path, Option(metavar="DIR", help="Folder for results.json and report.md.")] = Path("reports/latest"),
) -> None:
    """Run the checks and write the reports.

    Exit codes: 2 for a bad case or option; 1 if a check failed or erred; 3 if a required device is missing or nothing
    was judged; 130 after an interrupt; else 0.
    """
    with _exit_codes():
        from ..options import parse_options
        from .run import run_checks

        options = parse_options(
            dtype=dtype,
            device=device,
            depth=depth,
            seed=seed,
            require=require,
            strict=strict,
            timeout=timeout,
            threads=threads,
            isolate=not no_isolate,
            max_memory=max_memory,
        )
        raise typer.Exit(run_checks(paths or [], options, keyword, workers, out))


@app.command("list")
def list_checks(
    paths: Paths = None,
    keyword: Keyword = None,
    dtype: Dtype = None,
    device: Device = None,
    depth: Depth = "standard",
    max_memory: MaxMemory = "4GiB",
) -> None:
    """Print the id of every check, one to a line."""
    with _exit_codes():
        from ..options import parse_options
        from .selection import selected_checks

        options = parse_options(dtype=dtype, device=device, depth=depth, max_memory=max_memory)
        for check in selected_checks(paths or [], options, keyword):
            typer.echo(check.id)


@app.command()
def lint(paths: Paths = None, max_memory: MaxMemory = "4GiB") -> None:
    """Validate case files without running any of their code."""
    with _exit_codes():
        from ..options import parse_options
        from .lint import lint_cases

        typer.echo(lint_cases(paths or [], parse_options(max_memory=max_memory)))


@app.command()
def new(
    subject: Annotated[str, Argument(help="Such as torch.nn.functional.gelu, kernels.py:rms_norm or torch.optim.SGD.")],
    out: Annotated[Path, Option(metavar="PATH", help="The file to write, or a folder for it.")] = Path("cases"),
    name: Annotated[str | None, Option(help="The case's name. Default: the subject's.")] = None,
) -> None:
    """Write a starter case. An existing file is never replaced."""
    with _exit_codes():
        from .starter import write_starter

        typer.echo(write_starter(subject, out, name))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A reason with accents must not crash a terminal that lacks them.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="harness")
