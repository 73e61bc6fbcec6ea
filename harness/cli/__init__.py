"""The `harness` command. No module here imports torch until a subcommand needs it in this process."""

import signal
import sys

import typer

from . import case_files, compare, hunt, mutate, replay, report, run, scan

app = typer.Typer(
    help="Is this op or optimizer as accurate as its dtype allows, on this device?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = {
    "run": run.run,
    "record": run.record,
    "verify": run.verify,
    "report": report.report,
    "diff": report.diff,
    "replay": replay.replay,
    "hunt": hunt.hunt,
    "mutate": mutate.mutate,
    "scan": scan.scan,
    "compare": compare.compare,
    "list": case_files.list_checks,
    "lint": case_files.lint,
    "new": case_files.new,
    "schema": case_files.schema,
}
for _name, _function in _COMMANDS.items():
    app.command(_name)(_function)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A reason with accents must not crash a terminal that lacks them.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # A CI job that is cancelled then ends as after Ctrl-C, with a partial report.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="harness")
