"""Test reports that wait for the end of the run, since only then is it known whether a `known` entry is stale."""

import copy
from collections.abc import Mapping

import pytest


class HeldReports:
    """A second report for one test would count twice, in pytest's summary and in its JUnit XML."""

    def __init__(self) -> None:
        self._reports: dict[str, list[pytest.TestReport]] = {}
        self.is_released = False

    def __contains__(self, nodeid: str) -> bool:
        return nodeid in self._reports

    def hold(self, report: pytest.TestReport) -> None:
        self._reports.setdefault(report.nodeid, []).append(copy.copy(report))
        # A hook cannot keep a report from the other plugins, but none of them counts a setup that passed.
        report.when, report.outcome, report.longrepr, report.duration = "setup", "passed", None, 0.0
        vars(report).pop("wasxfail", None)

    def release(self, config: pytest.Config, failures: Mapping[str, str]) -> None:
        """`failures` has a message for each node that fails after all."""
        self.is_released = True
        for nodeid, reports in self._reports.items():
            for report in reports:
                if report.when == "call" and nodeid in failures:
                    report.outcome, report.longrepr = "failed", failures[nodeid]
                    vars(report).pop("wasxfail", None)
                config.hook.pytest_runtest_logreport(report=report)
