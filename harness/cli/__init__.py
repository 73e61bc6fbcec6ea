"""The `harness` command. Each subcommand imports what it needs, so that `--help` and `list` stay quick."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from .arguments import (
    Backend,
    Baseline,
    Depth,
    Device,
    Dtype,
    Keyword,
    MaxMemory,
    NoIsolate,
    Out,
    Paths,
    Require,
    Seed,
    Shard,
    Strict,
    Threads,
    Timeout,
    Workers,
)

if TYPE_CHECKING:
    from ..options import Options

app = typer.Typer(
    help="Is this op or optimizer as accurate as its dtype allows, on this device?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


def _options(given: dict[str, Any]) -> "Options":
    """From a command's own arguments."""
    from ..options import Options, parse_options

    values = {field.name: given.get(field.name) for field in dataclasses.fields(Options)}
    return parse_options(**{**values, "isolate": not given.get("no_isolate")})


@app.command()
def run(
    paths: Paths = None,
    keyword: Keyword = None,
    workers: Workers = "auto",
    dtype: Dtype = None,
    device: Device = None,
    backend: Backend = None,
    depth: Depth = "standard",
    seed: Seed = 0,
    require: Require = None,
    strict: Strict = False,
    shard: Shard = None,
    timeout: Timeout = 120.0,
    threads: Threads = 1,
    no_isolate: NoIsolate = False,
    max_memory: MaxMemory = "4GiB",
    out: Out = Path("reports/latest"),
    record: Annotated[
        Path | None, Option(metavar="DIR", help="Also leave a recording, as harness record does.")
    ] = None,
    baseline: Baseline = None,
) -> None:
    """Run the checks and write the reports.

    Exit codes: 2 for a bad case or option; 1 if a check failed or erred, or on a regression from --baseline; 3 if a
    required device is missing or nothing was judged; 130 after an interrupt; else 0.
    """
    with _exit_codes():
        from .run import run_checks

        raise typer.Exit(run_checks(paths or [], _options(locals()), keyword, workers, out, record, baseline))


@app.command()
def record(
    paths: Paths = None,
    keyword: Keyword = None,
    workers: Workers = "auto",
    dtype: Dtype = None,
    device: Device = None,
    backend: Backend = None,
    depth: Depth = "standard",
    seed: Seed = 0,
    require: Require = None,
    shard: Shard = None,
    timeout: Timeout = 120.0,
    threads: Threads = 1,
    no_isolate: NoIsolate = False,
    max_memory: MaxMemory = "4GiB",
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the recording.")] = Path("reports/recording"),
) -> None:
    """Store the subjects' outputs, for harness verify on another machine.

    It exits 0 once the recording is whole, even if checks failed. Otherwise an earlier recording stays as it was, and
    the exit code is that of harness run.
    """
    with _exit_codes():
        from .run import record_checks

        raise typer.Exit(record_checks(paths or [], _options(locals()), keyword, workers, out))


@app.command()
def verify(
    recording: Annotated[Path, Argument(metavar="DIR", help="A folder that harness record wrote.")],
    paths: Annotated[list[Path] | None, Argument(help="Its case files or folders, if they have moved.")] = None,
    keyword: Keyword = None,
    workers: Workers = "auto",
    require: Require = None,
    strict: Strict = False,
    shard: Shard = None,
    timeout: Timeout = 120.0,
    threads: Threads = 1,
    no_isolate: NoIsolate = False,
    max_memory: MaxMemory = "4GiB",
    out: Out = Path("reports/latest"),
) -> None:
    """Judge a recording against the reference, and against this machine's CPU.

    The exit codes are those of harness run. A stale, truncated or altered recording exits 2.
    """
    with _exit_codes():
        from .run import verify_recording

        raise typer.Exit(verify_recording(recording, paths or [], _options(locals()), keyword, workers, out))


@app.command()
def report(
    parts: Annotated[
        list[Path] | None, Argument(help="Results files, or their folders. Default: reports/latest.")
    ] = None,
    form: Annotated[
        str | None, Option("--format", metavar="FORMAT", help="text (the default), markdown, csv, html or python.")
    ] = None,
    keyword: Annotated[
        str | None, Option("-k", metavar="EXPRESSION", help="Only the checks whose ids match, each with its figures.")
    ] = None,
    tolerances: Annotated[bool, Option("--tolerances", help="Only the table of rtol and atol.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="PATH", help="A file such as x.csv for this view, or a folder for all the reports."),
    ] = None,
) -> None:
    """Show stored results, and merge the parts of a run into reports/latest.

    --format python prints the tolerances as a dict.

    Exit codes: 2 if the parts cannot be read or do not fit together; 1 if shards that ran with --strict have a stale
    known entry; 3 if a shard is missing or partial; else 0, even if checks failed.
    """
    with _exit_codes():
        from .report import report as merge_and_show

        raise typer.Exit(merge_and_show(parts or [], out, form, keyword, tolerances))


@app.command()
def diff(
    old: Annotated[Path, Argument(help="A results file, or its folder.")],
    new: Annotated[Path, Argument(help="Another.")] = Path("reports/latest"),
    form: Annotated[str, Option("--format", metavar="FORMAT", help="text or markdown.")] = "text",
) -> None:
    """Show new and fixed failures, lost coverage, and errors that grew.

    Exit codes: 2 if a file cannot be read; 1 on a regression; else 0.
    """
    with _exit_codes():
        from .diff import diff as compare_runs

        raise typer.Exit(compare_runs(old, new, form))


@app.command()
def replay(
    folder: Annotated[Path, Argument(metavar="DIR", help="A saved failure, such as reports/latest/failures/NAME.")],
    case_file: Annotated[Path | None, Argument(metavar="[PATH]", help="Its case file, if that has moved.")] = None,
    timeout: Timeout = 120.0,
    threads: Threads = 1,
    no_isolate: NoIsolate = False,
    max_memory: MaxMemory = "4GiB",
) -> None:
    """Judge a saved failure's inputs again, with the code as it is now.

    The exit codes are those of harness run: 1 while it still fails, and 0 once it is mended.
    """
    with _exit_codes():
        from .replay import replay as replay_failure

        raise typer.Exit(replay_failure(folder, case_file, _options(locals())))


@app.command()
def hunt(
    case: Annotated[str, Argument(help="A case's name, a check's id, or a case file.")],
    paths: Paths = None,
    budget: Annotated[str, Option(metavar="TIME", help="Shared by its checks, such as 60s or 5m.")] = "60s",
    keyword: Keyword = None,
    dtype: Dtype = None,
    device: Device = None,
    backend: Backend = None,
    seed: Seed = 0,
    timeout: Timeout = 120.0,
    threads: Threads = 1,
    no_isolate: NoIsolate = False,
    max_memory: MaxMemory = "4GiB",
    out: Annotated[Path, Option(metavar="DIR", help="Folder for inputs too large to print.")] = Path("reports/hunt"),
) -> None:
    """Search for inputs on which an op fails, shrink them, and print a case that pins them.

    The exit codes are those of harness run: 1 if a failure was found.
    """
    with _exit_codes():
        from .hunt import hunt as hunt_case

        raise typer.Exit(hunt_case(case, paths or [], _options(locals()), keyword, budget, out))


@app.command()
def mutate(
    paths: Paths = None,
    keyword: Keyword = None,
    workers: Workers = "auto",
    dtype: Dtype = None,
    device: Device = None,
    backend: Backend = None,
    depth: Depth = "standard",
    seed: Seed = 0,
    timeout: Timeout = 120.0,
    threads: Threads = 1,
    max_memory: MaxMemory = "4GiB",
) -> None:
    """Plant faults in each subject, and list those that its check does not catch.

    The exit codes are those of harness run, and 1 if a fault survives.
    """
    with _exit_codes():
        from .mutate import mutate as mutate_cases

        raise typer.Exit(mutate_cases(paths or [], _options(locals()), keyword, workers))


@app.command()
def scan(
    build: Annotated[str, Argument(help="A function that returns the model and its inputs, such as model.py:build.")],
    dtype: Annotated[str, Option("--dtype", metavar="DTYPE", help="fp16, bf16 or fp32.")] = "bf16",
    device: Annotated[str, Option("--device", metavar="DEVICE", help="Where the model runs.")] = "cpu",
    metric: Annotated[str, Option(metavar="NAME", help="relative, kl, or file.py:function.")] = "relative",
    loss: Annotated[str | None, Option(metavar="NAME", help="file.py:function. Measures gradients too.")] = None,
    target: Annotated[float | None, Option(metavar="ERROR", help="Find modules to keep in fp32 for this.")] = None,
    emit_cases: Annotated[Path | None, Option(metavar="DIR", help="Write the model's distinct ops as cases.")] = None,
    emit_tensors: Annotated[bool, Option("--emit-tensors", help="Give those cases the real tensors.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for scan.html and scan.json.")] = Path("reports/scan"),
) -> None:
    """Show which layer of a model loses the precision, and whether that matters.

    Exit codes: 2 for bad usage; 1 if a layer is outside its bound or not finite, or the model raised; 3 if no layer
    could be judged; else 0.
    """
    with _exit_codes():
        from .scan import scan as scan_model

        keys = {"dtype": dtype, "device": device, "emit_cases": emit_cases, "emit_tensors": emit_tensors}
        raise typer.Exit(scan_model(build, metric, loss, out, target=target, **keys))


@app.command("list")
def list_checks(
    paths: Paths = None,
    keyword: Keyword = None,
    dtype: Dtype = None,
    device: Device = None,
    backend: Backend = None,
    depth: Depth = "standard",
    shard: Shard = None,
    max_memory: MaxMemory = "4GiB",
) -> None:
    """Print the id of every check, one to a line."""
    with _exit_codes():
        from ..shards import share
        from .selection import selected_checks

        options = _options(locals())
        for check in share(selected_checks(paths or [], options, keyword), options.shard):
            typer.echo(check.id)


@app.command()
def lint(paths: Paths = None, max_memory: MaxMemory = "4GiB") -> None:
    """Validate case files without running any of their code."""
    with _exit_codes():
        from .lint import lint_cases

        typer.echo(lint_cases(paths or [], _options(locals())))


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


@app.command()
def schema() -> None:
    """Print the JSON Schema of case files, for an editor."""
    from ..spec.schema import SCHEMA

    typer.echo(json.dumps(SCHEMA, indent=1))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A reason with accents must not crash a terminal that lacks them.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="harness")
