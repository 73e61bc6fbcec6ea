"""The pytest door: each check is one test item, and its result rides back on the test report."""

from dataclasses import fields

import pytest

from ..options import Options, parse_options
from ..plan import deferred, plan
from ..reports.terminal import printable
from ..spec import load
from ..spec.errors import CaseError
from .collection import Collection
from .recorder import Recorder


def configure(config: pytest.Config) -> None:
    """Runs before any worker starts, so that a bad case is one clear error."""
    given = config.getoption("harness_cases")
    paths = [config.invocation_params.dir / path for path in given] if given else config.getini("harness_cases")
    values = {field.name: config.getoption(f"harness_{field.name}", None) for field in fields(Options)}
    try:
        options = parse_options(**{**values, "isolate": not config.getoption("harness_no_isolate")})
        cases = load.load(paths, options.max_memory)
    except CaseError as error:
        raise pytest.UsageError(printable(f"precision-harness:\n{error}")) from None
    checks = [check for case in cases for check in plan(case, options)]
    config.pluginmanager.register(Collection(config, checks, options), "harness-collection")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config, checks, deferred(cases, options), options), Recorder.NAME)
