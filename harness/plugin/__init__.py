"""The pytest door: each check is one test item, and its result rides back on the test report."""

import gc

import pytest

from ..errors import CaseError
from ..plan.planning import deferred, plan_all
from ..reports.files import DEFAULT_OUT, read_baseline
from ..reports.terminal import printable
from ..results.run import Run
from ..runner.collector import Collector
from ..spec import load
from ..spec.option_text import parse_options
from ..spec.options import FLAGS
from .collection import Collection
from .reporter import Reporter


def configure(config: pytest.Config) -> None:
    """Runs before any worker starts, so that a bad case is one clear error."""
    here, is_worker = config.invocation_params.dir, hasattr(config, "workerinput")
    given = config.getoption("harness_cases")
    paths = [here / path for path in given] if given else config.getini("harness_cases")
    values = {name: flag.value(config.getoption(f"--harness-{flag.spelling}")) for name, flag in FLAGS.items()}
    earlier = None if is_worker else config.getoption("harness_baseline")
    chosen = config.getoption("harness_out")
    out = load.absolute(here / chosen if chosen else config.rootpath / DEFAULT_OUT)
    try:
        options = parse_options(**values)
        cases = load.load(paths, options.max_memory)
        baseline = None if earlier is None else read_baseline(here / earlier, out)
    except CaseError as error:
        raise pytest.UsageError(printable(f"precision-harness:\n{error}")) from None
    checks = plan_all(cases, options)
    # The cases last as long as pytest does, and each of its many collections of garbage would search them all.
    gc.freeze()
    config.pluginmanager.register(Collection(config, checks, options, out), "harness-collection")
    if not is_worker:
        collector = Collector(checks, Run(deferred=deferred(cases, options)), options, out, config.getoption("keyword"))
        config.pluginmanager.register(Reporter(config, collector, out, baseline), "harness-reporter")
