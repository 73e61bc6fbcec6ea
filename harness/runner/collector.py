"""Makes the `Run` and its reports from the answers, for the command line, pytest and `harness.run` alike."""

import contextlib
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..plan.check import CaseCheck
from ..plan.planning import describe_shard
from ..reports.files import make_room, remove_reports, unwritten, write_reports
from ..results import failures, journal
from ..results.journal import Entry, Plan
from ..results.result import Result
from ..results.run import RESULTS, Environment, Run, replace_file, results_text
from ..spec.case import OpInfoCase, source_file
from ..spec.options import Options
from . import resuming
from .runner import Answer


class Collector:
    """`checks` are all that were planned, before `keyword` and the shard chose among them.

    `scope` is the run without results: it says what these checks leave out. Nothing is written without `out`, which the
    caller must have claimed. Once the run has begun, no failure to write stops it.
    """

    def __init__(
        self, checks: Sequence[CaseCheck], scope: Run, options: Options, out: Path | None, keyword: str = ""
    ) -> None:
        self.checks = {check.id: check for check in checks}
        self.options, self.out = options, out
        environment = Environment(seed=options.seed, depth=options.depth, threads=options.threads)
        shard = describe_shard(checks, options, keyword) or scope.shard
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self._scope = scope.model_copy(update={"started": started, "environment": environment, "shard": shard})
        self.selected: Collection[str] = self.checks.keys()  # the ids that need a result for the run to be complete
        self.entries: dict[str, Entry] = {}
        self.trouble = ""  # why the reports could not be written
        self._fingerprints: dict[str, str] = {}
        self._has_journal = False

    def _plan(self) -> Plan:
        positions = {name: position for position, name in enumerate(self.checks) if name in self.selected}
        is_split = self.options.shard is not None
        return Plan(scope=self._scope, strict=self.options.strict, is_split=is_split, positions=positions)

    def begin(self, *, resume: bool = False) -> None:
        """From here on the folder shows this run. With `resume`, it keeps what still holds of an unfinished one."""
        if self.out is None:
            return
        plan = self._plan()
        if self._scope.recorded is None:
            checks = [self.checks[name] for name in plan.positions]
            stored = [check for check in checks if source_file(check.case) or isinstance(check.case, OpInfoCase)]
            self._fingerprints = resuming.fingerprints(stored)
        if resume and (earlier := journal.read(self.out)):
            self.entries = resuming.still_valid(*earlier, plan, self._fingerprints)
        else:
            make_room(self.out)
        # `finish` says so if the disk is still full by then.
        with contextlib.suppress(OSError):
            journal.begin(self.out, plan, self.entries.values())
            self._has_journal = True
        self._show_as_unfinished(self.out)

    def _show_as_unfinished(self, out: Path) -> None:
        remove_reports(out)
        failures.keep_only(out, [entry.result for entry in self.entries.values()])
        with contextlib.suppress(OSError):
            replace_file(out / RESULTS, results_text(self._scope.model_copy(update={"complete": False})))

    def add(self, answer: Answer[Any]) -> Result:
        """The result as it is kept, which names a saved failure only if that could be written."""
        result = answer.result if self.out is None else failures.save(self.out, answer.result, answer.files)
        fingerprint = self._fingerprints.get(result.id, "")
        entry = Entry(result=result, environment=answer.environment, fingerprint=fingerprint)
        self.entries[result.id] = entry
        if self.out is not None and self._has_journal:
            with contextlib.suppress(OSError):
                journal.append(self.out, entry)
        return result

    def mark_incomplete(self) -> None:
        """Some checks could not even be selected."""
        self._scope = self._scope.model_copy(update={"complete": False})

    def so_far(self) -> Run:
        return journal.assembled(self._plan(), self.entries)

    def finish(self) -> Run:
        """Writes the reports of the run as far as it has come."""
        run = self.so_far()
        if self.out is not None:
            try:
                write_reports(run, self.out)
                if run.complete:
                    (self.out / journal.JOURNAL).unlink(missing_ok=True)
            except OSError as error:
                self.trouble = unwritten(self.out, error)
        return run
