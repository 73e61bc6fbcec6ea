"""Gathers the results from all workers and writes the reports. This part runs in the controlling process alone."""

from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..errors import CaseError
from ..reports import tables, terminal
from ..reports.changes import Changes, against, as_text
from ..reports.files import PAGE, prepare_folder
from ..results import outcome
from ..results.result import Result
from ..results.run import Run
from ..runner.collector import Collector
from ..runner.runner import Answer
from ..spec.case import display_path
from ..spec.load import SUFFIXES
from ..spec.sources import digest
from .collection import DIGESTS, LACKING, PAYLOAD, unpacked


class Reporter:
    def __init__(self, config: pytest.Config, collector: Collector, out: Path, baseline: Run | None) -> None:
        self._config, self._collector, self._out, self._baseline = config, collector, out, baseline
        self._options = collector.options
        self._nodes: dict[str, str] = {}  # the node id of each selected check
        self._other_tests_ran = False
        self._run: Run | None = None
        self._changes: Changes | None = None

    def _check_at(self, nodeid: str) -> str | None:
        file, _, name = nodeid.rpartition("::")
        return name if name in self._collector.checks and file.lower().endswith(SUFFIXES) else None

    def _select(self, nodeids: Iterable[str]) -> None:
        nodes = {name: nodeid for nodeid in nodeids if (name := self._check_at(nodeid))}
        if nodes and not self._config.getoption("collectonly"):
            try:
                prepare_folder(self._out)
            except CaseError as error:
                pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        self._nodes, self._collector.selected = nodes, set(nodes)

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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = self._check_at(report.nodeid)
        if name is None:
            self._other_tests_ran |= report.when == "call" and not report.skipped
        elif payload := getattr(report, PAYLOAD, None):
            self._collector.add(unpacked(payload))
        elif not report.passed and name not in self._collector.results:
            # The worker died, or another plugin stopped the item before its check ran.
            lines = report.longreprtext.strip().splitlines() or [""]
            labels = self._collector.checks[name].labels
            if report.skipped:
                result = Result(**labels, status="skipped", reason=lines[-1])
            else:
                kind = "exception" if report.when in ("setup", "call", "teardown") else "crash"
                result = Result(**labels, status="error", kind=kind, reason=lines[-1])
            self._collector.add(Answer(result))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Only now is it known which entries are stale. Under `strict` they fail, in pytest's own reports too."""
        finished = yield
        for result in self._collector.judged():
            if result.kind == "stale":
                nodeid = self._nodes[result.id]
                location = (nodeid.rpartition("::")[0], None, result.id)
                report = pytest.TestReport(nodeid, location, {}, "failed", terminal.printable(str(result)), "call")
                self._config.hook.pytest_runtest_logreport(report=report)
        return finished

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.getoption("collectonly"):
            return
        if self._nodes or self._options.shard is not None:
            self._run = self._collector.finish()
            if self._baseline is not None and self._run.complete:
                selected = None if self._nodes.keys() == self._collector.checks.keys() else self._nodes.keys()
                self._changes = against(self._baseline, self._run, self._options, selected)
        results = [] if self._run is None else self._run.results
        if session.exitstatus == pytest.ExitCode.OK:
            if self._changes is not None and self._changes.regressed:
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
        lines.append(f"checks: {tables.counts(self._run.results)}; see {display_path(self._out / PAGE)}")
        terminalreporter.line("\n".join(lines))
        if self._changes is not None:
            terminalreporter.write(f"\nAgainst the baseline:\n{as_text(self._changes)}")
