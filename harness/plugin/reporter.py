"""Gathers the results from all workers and writes the reports. This part runs in the controlling process alone."""

import contextlib
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..errors import CaseError
from ..reports import tables, terminal
from ..reports.changes import Changes, against, as_text
from ..reports.files import PAGE, claimed
from ..results import outcome
from ..results.result import Result
from ..results.run import Run
from ..runner.collector import Collector
from ..runner.runner import Answer
from ..spec.case import display_path
from ..spec.load import SUFFIXES
from ..spec.sources import digest
from .collection import DIGESTS, LACKING, PAYLOAD, unpacked
from .held import HeldReports

# With these options, pytest runs no test.
_DRY = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")


class Reporter:
    def __init__(self, config: pytest.Config, collector: Collector, out: Path, baseline: Run | None) -> None:
        self._config, self._collector, self._out, self._baseline = config, collector, out, baseline
        self._options = collector.options
        self._nodes: dict[str, str] = {}  # the node id of each selected check
        self._other_tests_ran = False
        self._is_dry = any(config.getoption(name, False) for name in _DRY)
        self._claim = contextlib.ExitStack()
        self._has_begun = False
        self._held = HeldReports()
        self._run: Run | None = None
        self._changes: Changes | None = None

    def _check_at(self, nodeid: str) -> str | None:
        file, _, name = nodeid.rpartition("::")
        return name if name in self._collector.checks and file.lower().endswith(SUFFIXES) else None

    def _select(self, nodeids: Iterable[str]) -> None:
        nodes = {name: nodeid for nodeid in nodeids if (name := self._check_at(nodeid))}
        self._nodes, self._collector.selected = nodes, set(nodes)

    def _begin(self) -> None:
        """Only when tests really run, so that a session which runs none leaves the last reports alone."""
        if self._has_begun or self._is_dry or not (self._nodes or self._options.shard):
            return
        try:
            self._claim.enter_context(claimed(self._out))
            self._collector.begin()
        except CaseError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        self._has_begun = True

    def pytest_runtest_logstart(self) -> None:
        self._begin()

    def pytest_unconfigure(self) -> None:
        self._claim.close()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A worker with a checkout of its own must have the same cases."""
        if not node.gateway.spec.popen or node.gateway.spec.chdir:
            cases = {check.case.name: check.case for check in self._collector.checks.values()}
            node.workerinput[DIGESTS] = {name: digest(case) for name, case in cases.items()}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.nodeid == LACKING:
            self._collector.mark_incomplete()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._select(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not self._nodes:
            self._select(ids)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = self._check_at(report.nodeid)
        if name is None:
            self._other_tests_ran |= report.when == "call" and not report.skipped
        elif self._held.is_released:
            return
        elif payload := getattr(report, PAYLOAD, None):
            self._add(unpacked(payload), report)
        elif report.when == "teardown" and report.nodeid in self._held:
            self._held.hold(report)
        elif not report.passed and name not in self._collector.entries:
            # The worker died, or another plugin stopped the item before its check ran.
            lines = report.longreprtext.strip().splitlines() or [""]
            labels = self._collector.checks[name].labels
            if report.skipped:
                result = Result(**labels, status="skipped", reason=lines[-1])
            else:
                kind = "exception" if report.when in ("setup", "call", "teardown") else "crash"
                result = Result(**labels, status="error", kind=kind, reason=lines[-1])
            self._collector.add(Answer(result))

    def _add(self, answer: Answer[None], report: pytest.TestReport) -> None:
        result = self._collector.add(answer)
        if report.failed and result.saved != answer.result.saved:
            # The worker's message names a folder that could not be written.
            report.longrepr = terminal.printable(str(result))
        if self._options.strict and not report.failed and any(not use.matched for use in result.known):
            self._held.hold(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Only now is it known which entries are stale. Under `strict` they fail, in pytest's own reports too."""
        try:
            finished = yield
        finally:
            stale = [result for result in self._collector.so_far().results if result.kind == "stale"]
            self._held.release(self._config, {self._nodes[r.id]: terminal.printable(str(r)) for r in stale})
        # A shard without checks has a report too.
        self._begin()
        return finished

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_dry:
            return
        if self._has_begun:
            self._run = self._collector.finish()
            if self._baseline is not None and self._run.complete:
                selected = None if self._nodes.keys() == self._collector.checks.keys() else self._nodes.keys()
                self._changes = against(self._baseline, self._run, self._options, selected)
        results = [] if self._run is None else self._run.results
        if session.exitstatus == pytest.ExitCode.OK:
            if self._collector.trouble:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
            elif self._changes is not None and self._changes.regressed:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif self._nodes and not any(map(outcome.is_judged, results)) and not self._other_tests_ran:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            elif outcome.unmet(results, self._options.require):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._run is None:
            if self._options.require:
                terminalreporter.line("\n".join(outcome.shortfalls([], self._options.require)))
            return
        terminalreporter.section("precision-harness")
        lines = [*terminal.remarks(self._run), *outcome.shortfalls(self._run.results, self._options.require)]
        where = self._collector.trouble or f"see {display_path(self._out / PAGE)}"
        lines.append(f"checks: {tables.counts(self._run.results)}; {where}")
        terminalreporter.line("\n".join(lines))
        if self._changes is not None:
            terminalreporter.write(f"\nAgainst the baseline:\n{as_text(self._changes)}")
