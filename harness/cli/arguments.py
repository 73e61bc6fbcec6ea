"""Makes a subcommand of a function, and has the arguments that several share."""

import errno
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import CaseError
from ..reports.terminal import printable
from ..results import outcome
from ..spec.options import FLAGS, Flag

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)

Paths = Annotated[
    list[Path] | None,
    Argument(help="Case files or folders. Default: pytest's harness_cases, else ./cases, else the shipped registry."),
]
Keyword = Annotated[str | None, Option("-k", metavar="EXPRESSION", help="Select checks by id or tag, as in pytest.")]
Workers = Annotated[str, Option("-n", metavar="N", help="Worker processes: a number, or auto.")]
Out = Annotated[Path, Option(metavar="DIR", help="Folder for results.json and the reports.")]


def command(*names: str, opposites: bool = False) -> Callable[[Callable[..., int]], Callable[..., None]]:
    """For a function that returns its exit code. Its `**flags` get those of the named `FLAGS` that the user gave.

    With `opposites`, a switch such as `--strict` also has `--no-strict`.
    """

    def decorate(function: Callable[..., int]) -> Callable[..., None]:
        @functools.wraps(function)
        def wrapper(**values: Any) -> None:
            for name in names:
                typed = values.pop(name)
                if typed is not None:
                    is_switch = FLAGS[name].metavar is None
                    values[name] = typed != FLAGS[name].default if is_switch else typed
            try:
                code = function(**values)
            except CaseError as error:
                typer.echo(printable(str(error)), err=True)
                code = outcome.BAD_INPUT
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                typer.echo(printable(f"cannot write {error.filename or 'a file'}: {error.strerror}"), err=True)
                code = outcome.BAD_INPUT
            except KeyboardInterrupt:
                code = outcome.INTERRUPTED
            raise typer.Exit(code)

        parameters = [own for own in inspect.signature(function).parameters.values() if own.kind is not own.VAR_KEYWORD]
        parameters += [_parameter(FLAGS[name], opposites) for name in names]
        # typer reads both.
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parameter(flag: Flag, opposites: bool) -> inspect.Parameter:
    """Values stay text, since `parse_options` reads them for every door."""
    spelling = f"--{flag.spelling}"
    kind: Any = list[str] if flag.can_repeat else str
    if flag.metavar is None:
        kind = bool
        if opposites:
            spelling += f"/--{flag.name}" if flag.default else f"/--no-{flag.name}"
    annotation = Annotated[kind | None, Option(spelling, metavar=flag.metavar, help=flag.help, show_default=False)]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
