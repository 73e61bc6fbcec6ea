"""Gathers the results from all workers and writes the reports. This part runs in the controlling process alone."""

import base64
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import pytest

from .. import failures, outcome, shards
from ..baseline import against
from ..options import Options
from ..plan import Check
from ..reports import tables, terminal
from ..reports.changes import Changes, as_text
from ..reports.files import PAGE, prepare_folder, write_reports
from ..results import Environment, Result, Run
from ..spec.case import display_path
from ..spec.digest import digest
from ..spec.errors import CaseError
from .collection import DIGESTS, LACKING, PAYLOAD, reports_folder


class Reporter:
    NAME = "harness-reporter"

    def __init__(
        self, config: pytest.Config, checks: Sequence[Check], scope: Run, options: Options, baseline: Run | None
    ) -> None:
        """`scope` says what these checks leave out."""
        self._config, self._options, self._scope = config, options, scope
        self._baseline = baseline
        self._changes: Changes | None = None
        self._checks = {check.id: check for check in checks}
        self.out = reports_folder(config)
        self.selected: set[str] = set()
        self.run: Run | None = None
        self.on_change: Callable[[int, int], None] = lambda done, total: None
        self.environments: dict[str, Environment] = {}  # by check
        self._results: dict[str, Result] = {}
        self._nodes: dict[str, str] = {}
        self._environment = Environment(seed=options.seed, depth=options.depth, threads=options.threads)
        self._other_tests_ran = self._lacks_cases = False

    def _check_at(self, nodeid: str) -> str | None:
        name = nodeid.rpartition("::")[2]
        return name if name in self._checks and ".y" in nodeid.rpartition("::")[0][-5:].lower() else None

    def _select(self, nodeids: Iterable[str]) -> None:
        self._nodes = {name: nodeid for nodeid in nodeids if (name := self._check_at(nodeid))}
        self.selected = set(self._nodes)
        if self.selected and not self._config.getoption("collectonly"):
            try:
                prepare_folder(self.out)
            except CaseError as error:
                self.selected = set()
                pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        self.on_change(0, len(self.selected))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A worker with a checkout of its own must have the same cases."""
        if not node.gateway.spec.popen or node.gateway.spec.chdir:
            cases = {check.case.name: check.case for check in self._checks.values()}
            node.workerinput[DIGESTS] = {name: digest(case) for name, case in cases.items()}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._lacks_cases |= report.nodeid == LACKING

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._select(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not self.selected:
            self._select(ids)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = self._check_at(report.nodeid)
        if name is None:
            self._other_tests_ran |= report.when == "call" and not report.skipped
        elif payload := getattr(report, PAYLOAD, None):
            self._results[name] = Result.model_validate_json(payload["result"])
            files = payload.pop("files", {})
            failures.write(self.out, name, {file: base64.b64decode(data) for file, data in files.items()})
            self.environments[name] = Environment.model_validate_json(payload["environment"])
            self._environment = self._environment.merged(self.environments[name])
        elif not report.passed and name not in self._results:
            # The worker died, or another plugin stopped the item before its check ran.
            lines = report.longreprtext.strip().splitlines() or [""]
            labels = self._checks[name].labels
            if report.skipped:
                self._results[name] = Result(**labels, status="skipped", reason=lines[-1])
            else:
                kind = "exception" if report.when in ("setup", "call", "teardown") else "crash"
                self._results[name] = Result(**labels, status="error", kind=kind, reason=lines[-1])
        self.on_change(len(self._results), len(self.selected))

    def _finished_results(self) -> list[Result]:
        in_order = [self._results[name] for name in self._checks if name in self._results]
        # Another shard may match an entry that this one does not.
        return (
            in_order if self._options.shard or self._scope.shard else outcome.mark_stale(in_order, self._options.strict)
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Only now is it known which entries are stale. Under `strict` they fail, in pytest's own reports too."""
        finished = yield
        for result in self._finished_results():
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
        results = self._finished_results()
        if self.selected or self._options.shard is not None:
            checks = list(self._checks.values())
            recorded = [check.recorded.environment for check in checks if check.recorded is not None]
            self.run = Run(
                complete=self.selected <= self._results.keys() and not self._lacks_cases,
                shard=shards.describe(checks, results, self._options, self._config.getoption("keyword"))
                or self._scope.shard,
                environment=self._environment,
                recorded=functools.reduce(Environment.merged, recorded) if recorded else None,
                deferred=self._scope.deferred,
                unrecorded=self._scope.unrecorded,
                results=results,
            )
            write_reports(self.run, self.out)
            failures.keep_only(self.out, results)
            if self._baseline is not None and self.run.complete:
                is_narrowed = self.selected != self._checks.keys()
                self._changes = against(self._baseline, self.run, self._options, self.selected if is_narrowed else None)
        if session.exitstatus == pytest.ExitCode.OK:
            if self._changes is not None and self._changes.regressed:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif self.selected and not any(map(outcome.is_judged, results)) and not self._other_tests_ran:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            elif outcome.unmet(results, self._options.require):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self.run is None:
            for line in outcome.shortfalls([], self._options.require) if self._options.require else ():
                terminalreporter.line(line)
            return
        terminalreporter.section("precision-harness")
        lines = [*terminal.remarks(self.run), *outcome.shortfalls(self.run.results, self._options.require)]
        for line in (*lines, f"checks: {tables.counts(self.run.results)}; see {display_path(self.out / PAGE)}"):
            terminalreporter.line(line)
        if self._changes is not None:
            terminalreporter.write(f"\nAgainst the baseline:\n{as_text(self._changes)}")
