"""Checks as pytest items. This part runs in every worker."""

import base64
import fnmatch
import itertools
import os
import re
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from ..errors import Problem
from ..plan.check import CaseCheck
from ..plan.planning import families, shard_of
from ..reports.terminal import printable
from ..results import failures
from ..results.result import Result
from ..results.run import Environment
from ..runner.runner import Answer, Runner
from ..runner.tasks import RunTask
from ..spec.case import source_file
from ..spec.load import absolute
from ..spec.options import Options
from ..spec.sources import digest

# The attribute of a test report that holds a check's answer.
PAYLOAD = "harness_result"
# What the controller tells a worker in another folder: the hash of each of its own cases.
DIGESTS = "harness_digests"
LACKING = "precision-harness cases"


def _packed(answer: Answer[None]) -> dict[str, Any]:
    """As text, which any plugin that stores or sends test reports can handle."""
    files = {name: base64.b64encode(data).decode() for name, data in answer.files.items()}
    return {"result": answer.result.to_json(), "environment": answer.environment.to_json(), "files": files}


def unpacked(payload: dict[str, Any]) -> Answer[None]:
    """It takes the files out, since pytest keeps every report until the end."""
    files = {name: base64.b64decode(text) for name, text in payload.pop("files", {}).items()}
    environment = Environment.model_validate_json(payload["environment"])
    return Answer(Result.model_validate_json(payload["result"]), environment, files=files)


class InconclusiveWarning(pytest.PytestWarning):
    """A check could not have failed."""


class CheckItem(pytest.Item):
    def __init__(self, *, check: CaseCheck, run: Callable[[CaseCheck], Result], **keys: Any) -> None:
        super().__init__(**keys)
        self.check, self._run = check, run
        self.extra_keyword_matches.update(check.case.tags)

    def runtest(self) -> None:
        result = self._run(self.check)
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

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, (self.check.locate(Problem("")).line or 1) - 1, self.name


class CaseFile(pytest.File):
    def __init__(self, *, checks: Sequence[CaseCheck], run: Callable[[CaseCheck], Result], **keys: Any) -> None:
        super().__init__(**keys)
        self._checks, self._run = checks, run

    def collect(self) -> Iterator[CheckItem]:
        for check in self._checks:
            # From a name, pytest 9.2 makes an id that differs from the one that `--lf` reads back, if it has brackets.
            nodeid = f"{self.nodeid}::{check.id}"
            yield CheckItem.from_parent(self, name=check.id, nodeid=nodeid, check=check, run=self._run)


class Collection:
    def __init__(self, config: pytest.Config, checks: Sequence[CaseCheck], options: Options, out: Path) -> None:
        self._config, self._shard, self._out = config, options.shard, out
        self._worker: dict[str, Any] = getattr(config, "workerinput", {})
        number = re.search(r"[0-9]+$", self._worker.get("workerid", ""))
        self._runner = Runner(options, int(number[0]) if number else None)
        self._answer: Answer[None] | None = None  # of the item whose report is yet to be made
        self._files: dict[Path, list[CaseCheck]] = {}
        for check in checks:
            self._files.setdefault(source_file(check.case) or Path(), []).append(check)

    def _run(self, check: CaseCheck) -> Result:
        if DIGESTS in self._worker and self._worker[DIGESTS].get(check.case.name) != digest(check.case):
            name = self._worker["workerid"]
            reason = f"the worker {name} has another version of this case or its code; update its checkout"
            self._answer = Answer(Result(**check.labels, status="error", kind="case", reason=reason))
        else:
            self._answer = self._runner.run(RunTask(check), self._out)
        return failures.located(self._answer.result, self._out)

    def _case_file(self, parent: pytest.Collector, path: Path, **keys: Any) -> CaseFile:
        return CaseFile.from_parent(parent, path=path, checks=self._files[path], run=self._run, **keys)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> CaseFile | None:
        return self._case_file(parent, file_path) if file_path in self._files else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Adds the configured files that pytest's walk does not reach, such as those outside `testpaths`."""
        names = {check.case.name for checks in self._files.values() for check in checks}
        if lacking := sorted(self._worker.get(DIGESTS, {}).keys() - names):
            text = f"the worker {self._worker['workerid']} lacks the cases {', '.join(lacking)}; update its checkout"
            self._config.hook.pytest_collectreport(report=pytest.CollectReport(LACKING, "failed", text, []))
        for path in self._unreached({item.path for item in items}):
            root = self._config.rootpath
            name = Path(os.path.relpath(path, root)) if path.anchor == root.anchor else path
            file = self._case_file(session, path, nodeid=name.as_posix())
            # Not through pytest's own hook, in which `--lf` drops a file that lies outside the root.
            found: list[pytest.Item | pytest.Collector] = list(file.collect())
            items += itertools.chain.from_iterable(map(session.genitems, found))
            self._config.hook.pytest_collectreport(report=pytest.CollectReport(file.nodeid, "passed", None, found))
        yield
        if self._shard is not None:
            # After `-k`, so that the chosen checks are spread evenly.
            checks = [item.check for item in items if isinstance(item, CheckItem)]
            own = {check.id for check in shard_of(checks, self._shard)}
            others = {item for item in items if isinstance(item, CheckItem) and item.check.id not in own}
            self._config.hook.pytest_deselected(items=list(others))
            items[:] = [item for item in items if item not in others]
        # Each family runs together, and other tests keep their places.
        slots = {at: item for at, item in enumerate(items) if isinstance(item, CheckItem)}
        ours = list(slots.values())
        for at, position in zip(slots, itertools.chain(*families([item.check for item in ours])), strict=True):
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
        return [path for path in self._files if path not in collected and not self._is_ignored(path)]

    def _is_ignored(self, file: Path) -> bool:
        """Only by the command line. pytest's own test would also pass over cases under `build` or in a virtual env."""
        here = self._config.invocation_params.dir
        paths = [absolute(here / path) for path in self._config.getoption("ignore") or ()]
        patterns = [str(absolute(here / pattern)) for pattern in self._config.getoption("ignore_glob") or ()]
        for path in (file, *file.parents):
            if path in paths or any(fnmatch.fnmatch(str(path), pattern) for pattern in patterns):
                return True
        return False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CheckItem) and call.when == "call" and self._answer is not None:
            setattr(report, PAYLOAD, _packed(self._answer))
            self._answer = None
            if report.skipped and isinstance(report.longrepr, tuple):
                # Shown at the case, and not at the line of this plugin that skipped it.
                report.longrepr = (str(item.path), item.reportinfo()[1] + 1, report.longrepr[2])
        return report

    def pytest_unconfigure(self) -> None:
        self._runner.close()
