"""Gathers the figures from all workers, writes the audit, and holds it to a baseline. It runs in the controller."""

from typing import Any

import pytest

from ..errors import CaseError
from ..reports import audit as views
from ..reports.audit_changes import Changes, against
from ..reports.files import prepare_folder
from ..reports.terminal import printable
from ..results.audit import AUDIT, Audit, read_audit
from ..spec.case import display_path
from ..spec.load import absolute
from .observer import PAYLOAD
from .sites import site
from .tally import Tally

DEFAULT_OUT = "reports/audit"


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        here, chosen = config.invocation_params.dir, config.getoption("harness_out")
        self._out = absolute(here / chosen if chosen else config.rootpath / DEFAULT_OUT)
        self._is_on = not (config.getoption("collectonly") or config.getoption("help"))
        earlier = config.getoption("harness_audit_baseline")
        if earlier is None and not (config.getoption("harness_cases") or config.getini("harness_cases")):
            earlier = config.getoption("harness_baseline")
        self._baseline, self._is_baseline_in_the_way = None, False
        try:
            if earlier is not None:
                path = here / earlier / AUDIT if (here / earlier).is_dir() else here / earlier
                self._baseline = read_audit(path)
                self._is_baseline_in_the_way = path.resolve() == (self._out / AUDIT).resolve()
            if self._is_on:
                prepare_folder(self._out)
        except CaseError as error:
            raise pytest.UsageError(printable(f"precision-harness:\n{error}")) from None
        self._totals: dict[object, tuple[dict[str, Any], Tally]] = {}
        self._weakest: dict[object, tuple[float, float, str]] = {}  # with the test in which each site was weakest
        self._problems: set[str] = set()
        self._summary = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # It is taken out, since pytest keeps every report until the end.
        if (payload := vars(report).pop(PAYLOAD, None)) is None:
            return
        if payload["problem"]:
            self._problems.add(payload["problem"])
        for entry in payload["entries"]:
            tally = Tally(**entry.pop("tally"))
            places = tuple((place["file"], place["line"], place["label"]) for place in entry["places"])
            key = places, entry["function"], entry["dtype"]
            self._totals.setdefault(key, (entry, Tally()))[1].add(tally)
            weakness = -tally.catches, -tally.used, report.nodeid
            self._weakest[key] = min(weakness, self._weakest.get(key, weakness))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._is_on:
            return
        sites = [site(entry, tally, self._weakest[key][2]) for key, (entry, tally) in self._totals.items()]
        audit = Audit(sites=sorted(sites, key=lambda one: one.key), problems=sorted(self._problems))
        changes: Changes | None = None if self._baseline is None else against(self._baseline, audit)
        if changes is not None and changes.regressions and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._summary = views.as_text(audit, changes, everything=session.config.get_verbosity() > 0)
        try:
            # A gate that overwrote its own baseline would pass the second time.
            names = views.write_audit(audit, changes, self._out, with_data=not self._is_baseline_in_the_way)
            self._summary += f"\nwrote {' and '.join(display_path(self._out / name) for name in names)}"
        except OSError as error:
            self._summary += f"\ncannot write to {self._out}: {error.strerror}"

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._summary:
            terminalreporter.section("precision-harness audit")
            terminalreporter.line(printable(self._summary))
