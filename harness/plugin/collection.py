"""Checks as pytest items. This part runs in every worker."""

import base64
import os
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from .. import failures, shards
from ..options import Options
from ..plan import Check, running_order
from ..reports.files import DEFAULT_OUT
from ..reports.terminal import printable
from ..results import Result
from ..runner import Runner
from ..spec.case import locate, source_file
from ..spec.digest import digest
from ..spec.errors import Problem
from ..spec.load import absolute

# The attribute of a test report that holds a result and its environment, as JSON, and a saved failure's files.
PAYLOAD = "harness_result"
# What the controller tells a worker in another folder: the hash of each of its own cases.
DIGESTS = "harness_digests"
LACKING = "precision-harness cases"


def reports_folder(config: pytest.Config) -> Path:
    out = config.getoption("harness_out")
    return absolute(config.invocation_params.dir / out if out else config.rootpath / DEFAULT_OUT)


class InconclusiveWarning(pytest.PytestWarning):
    """A check could not have failed."""


class CheckItem(pytest.Item):
    def __init__(self, *, check: Check, runner: Runner, **keys: Any) -> None:
        super().__init__(**keys)
        self.check, self.runner = check, runner
        self.result: Result | None = None
        self.files: dict[str, bytes] = {}
        self.extra_keyword_matches.update(check.case.tags)

    def runtest(self) -> None:
        result = self.result = self._mismatch() or self.runner.run(self.check)
        out, staging = reports_folder(self.config), self.config.getoption("harness_tapes_to")
        # The reports of `harness record` are moved afterwards.
        if staging is None or out != Path(staging):
            self.result, self.files = self.runner.capture(self.check, result, out)
            result = failures.located(self.result, out)
        reason = printable(result.reason)
        if result.status in ("failed", "error"):
            pytest.fail(printable(str(result)), pytrace=False)
        if result.status == "known":
            pytest.xfail(reason)
        if result.status == "inconclusive":
            with warnings.catch_warnings(action="always"):
                self.warn(InconclusiveWarning(f"{result.id} is inconclusive: {reason}"))
            pytest.skip(f"inconclusive: {reason}")
        if result.status == "skipped":
            pytest.skip(reason)

    def _mismatch(self) -> Result | None:
        worker = getattr(self.config, "workerinput", {})
        if DIGESTS not in worker or worker[DIGESTS].get(self.check.case.name) == digest(self.check.case):
            return None
        reason = f"the worker {worker['workerid']} has another version of this case or its code; update its checkout"
        return Result(**self.check.labels, status="error", kind="case", reason=reason)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (locate(self.check.case, Problem("")).line or 1) - 1, self.name


class CaseFile(pytest.File):
    def __init__(self, *, checks: Sequence[Check], runner: Runner, **keys: Any) -> None:
        super().__init__(**keys)
        self._checks, self._runner = checks, runner

    def collect(self) -> Iterator[CheckItem]:
        for check in self._checks:
            yield CheckItem.from_parent(self, name=check.id, check=check, runner=self._runner)


class Collection:
    def __init__(self, config: pytest.Config, checks: Sequence[Check], options: Options) -> None:
        number = re.search(r"[0-9]+$", getattr(config, "workerinput", {}).get("workerid", ""))
        self._config, self._runner = config, Runner(options, int(number[0]) if number else None)
        self._shard = options.shard
        self._files: dict[Path, list[Check]] = {}
        for check in checks:
            self._files.setdefault(source_file(check.case) or Path(), []).append(check)

    def _case_file(self, parent: pytest.Collector, path: Path, **keys: Any) -> CaseFile:
        return CaseFile.from_parent(parent, path=path, checks=self._files[path], runner=self._runner, **keys)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> CaseFile | None:
        return self._case_file(parent, file_path) if file_path in self._files else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Adds the configured files that pytest's walk does not reach, such as those outside `testpaths`."""
        worker = getattr(self._config, "workerinput", {})
        own = {check.case.name for checks in self._files.values() for check in checks}
        if lacking := sorted(worker.get(DIGESTS, {}).keys() - own):
            text = f"the worker {worker['workerid']} lacks the cases {', '.join(lacking)}; update its checkout"
            self._config.hook.pytest_collectreport(report=pytest.CollectReport(LACKING, "failed", text, []))
        for path in self._unreached({item.path for item in items}):
            root = self._config.rootpath
            name = Path(os.path.relpath(path, root)) if path.anchor == root.anchor else path
            items += session.genitems(self._case_file(session, path, nodeid=name.as_posix()))
        yield
        if self._shard is not None:
            # After `-k`, so that the chosen checks are spread evenly.
            checks = [item.check for item in items if isinstance(item, CheckItem)]
            own = {check.id for check in shards.share(checks, self._shard)}
            others = {item for item in items if isinstance(item, CheckItem) and item.check.id not in own}
            self._config.hook.pytest_deselected(items=list(others))
            items[:] = [item for item in items if item not in others]
        slots = {at: item for at, item in enumerate(items) if isinstance(item, CheckItem)}
        ours = list(slots.values())
        for at, position in zip(slots, running_order([item.check for item in ours]), strict=True):
            items[at] = ours[position]

    def _unreached(self, collected: set[Path]) -> list[Path]:
        config = self._config
        here = config.invocation_params.dir
        if config.args_source == pytest.Config.ArgsSource.ARGS or here != config.rootpath:
            # The user chose what to run. That outranks the ini file, and narrows a path on the command line.
            if not config.getoption("harness_cases"):
                return []
            if config.args_source == pytest.Config.ArgsSource.ARGS:
                chosen = [absolute(here / argument.partition("::")[0]) for argument in config.args]
                if any(path.is_relative_to(choice) for path in self._files for choice in chosen):
                    return []
        ignored = [absolute(here / path) for path in config.getoption("ignore") or ()]
        return [path for path in self._files if path not in collected and not any(map(path.is_relative_to, ignored))]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CheckItem) and call.when == "call" and item.result is not None:
            files = {name: base64.b64encode(data).decode() for name, data in item.files.items()}
            item.files = {}
            environment = self._runner.latest.to_json()
            setattr(report, PAYLOAD, {"result": item.result.to_json(), "environment": environment, "files": files})
            if report.skipped and isinstance(report.longrepr, tuple):
                # Shown at the case, and not at the line of this plugin that skipped it.
                report.longrepr = (str(item.path), item.reportinfo()[1] + 1, report.longrepr[2])
        return report

    def pytest_unconfigure(self) -> None:
        self._runner.close()
