"""`harness list`, `lint`, `new` and `schema`: the commands that run no check."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import CaseError, Problem
from ..plan.planning import plan_all, shard_of
from ..results import outcome
from ..spec import load, resolve
from ..spec.case import Case, folder, locate, targets
from ..spec.option_text import parse_options
from ..spec.schema import case_file_schema
from ..spec.sources import is_library_name
from .arguments import Keyword, Paths, command
from .selection import case_paths, selected_checks


@command("dtype", "device", "backend", "depth", "shard", "max_memory")
def list_checks(paths: Paths = None, keyword: Keyword = None, **flags: Any) -> int:
    """Print the id of every check, one to a line."""
    options = parse_options(**flags)
    for check in shard_of(selected_checks(paths, options, keyword), options.shard):
        typer.echo(check.id)
    return outcome.OK


@command("max_memory")
def lint(paths: Paths = None, **flags: Any) -> int:
    """Validate case files without running any of their code."""
    options, paths = parse_options(**flags), case_paths(paths)
    cases, problems = load.read(paths, options.max_memory)
    for case in cases:
        problems += _unknown_library_names(case)
    if not cases and not problems:
        problems = [Problem("there is no .yaml or .yml file here", file=str(path)) for path in paths]
    if problems:
        raise CaseError(sorted(problems, key=lambda problem: (problem.file or "", problem.line or 0)))
    noun = "case" if len(cases) == 1 else "cases"
    typer.echo(f"{len(cases)} {noun} and {len(plan_all(cases, options))} checks: no problems")
    return outcome.OK


def _unknown_library_names(case: Case) -> Iterator[Problem]:
    """Importing these runs none of the user's code."""
    for path, target in targets(case):
        if is_library_name(target):
            try:
                resolve.target(target, folder(case))
            except ImportError as error:
                yield locate(case, Problem(str(error), path))


@command()
def new(
    subject: Annotated[str, Argument(help="Such as torch.nn.functional.gelu, kernels.py:rms_norm or torch.optim.SGD.")],
    out: Annotated[Path, Option(metavar="PATH", help="The file to write, or a folder for it.")] = Path("cases"),
    name: Annotated[str | None, Option(help="The case's name. Default: the subject's.")] = None,
) -> int:
    """Write a starter case. An existing file is never replaced."""
    from .starter import write_starter

    typer.echo(write_starter(subject, out, name))
    return outcome.OK


def schema() -> None:
    """Print the JSON Schema of case files, for an editor."""
    typer.echo(json.dumps(case_file_schema(), indent=1))
