"""The pytest door: each check is one test item, and its result rides back on the test report."""

from dataclasses import fields
from pathlib import Path

import pytest

from .. import recording
from ..options import Options, parse_options
from ..plan import deferred, plan
from ..reports.files import read_results
from ..reports.terminal import printable
from ..results import Run
from ..spec import load
from ..spec.errors import CaseError
from .collection import Collection
from .reporter import Reporter


def configure(config: pytest.Config) -> None:
    """Runs before any worker starts, so that a bad case is one clear error."""
    given = config.getoption("harness_cases")
    paths = [config.invocation_params.dir / path for path in given] if given else config.getini("harness_cases")
    values = {field.name: config.getoption(f"harness_{field.name}", None) for field in fields(Options)}
    source, staging = config.getoption("harness_tapes_from"), config.getoption("harness_tapes_to")
    try:
        options = parse_options(**{**values, "isolate": not config.getoption("harness_no_isolate")})
        cases = load.load(paths, options.max_memory)
        if source is None:
            checks = [check for case in cases for check in plan(case, options)]
            scope = Run(deferred=deferred(cases, options))
        else:
            manifest = recording.read_manifest(Path(source))
            checks = recording.checks_of(manifest, Path(source), cases, options.max_memory)
            scope = recording.scope(manifest, cases)
        earlier = None if hasattr(config, "workerinput") else config.getoption("harness_baseline")
        baseline = None if earlier is None else read_results(config.invocation_params.dir / earlier)
    except CaseError as error:
        raise pytest.UsageError(printable(f"precision-harness:\n{error}")) from None
    checks = checks if staging is None else recording.recording_to(checks, Path(staging))
    config.pluginmanager.register(Collection(config, checks, options), "harness-collection")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config, checks, scope, options, baseline), Reporter.NAME)
