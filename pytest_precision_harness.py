"""The pytest entry point of precision-harness.

pytest loads this in every project, so it only declares options. The package itself loads once cases are configured.
"""

import argparse
import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

_INIT = os.path.join(os.path.dirname(__file__), "harness", "__init__.py")


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.addini("harness_cases", "precision-harness case files, or folders of them", type="paths")
    add = parser.getgroup("harness", "precision-harness").addoption
    add("--harness-cases", action="append", metavar="PATH", help="case file or folder, in place of harness_cases")
    add("--harness-dtype", action="append", metavar="DTYPE", help="check only these dtypes")
    add("--harness-device", action="append", metavar="DEVICE", help="replaces each case's devices")
    add("--harness-backend", action="append", metavar="BACKEND", help="run the subjects this way, such as compile")
    add("--harness-shard", metavar="I/N", help="run only the I-th of N parts of the checks")
    add("--harness-require", action="append", metavar="DEVICE", help="fail unless a check is judged on this device")
    add("--harness-depth", metavar="DEPTH", help="quick, standard (the default) or full")
    add("--harness-seed", type=int, metavar="N", help="seed of the inputs (default 0)")
    add("--harness-strict", action="store_true", help="fail on inconclusive checks and stale known entries")
    add("--harness-timeout", type=float, metavar="SECONDS", help="limit for one sample (default 120)")
    add("--harness-threads", type=int, metavar="N", help="torch threads in each worker (default 1)")
    add("--harness-no-isolate", action="store_true", help="run checks in the worker itself, as for a debugger")
    add("--harness-max-memory", metavar="SIZE", help="limit for a pinned sample (default 4GiB)")
    add("--harness-out", metavar="DIR", help="folder for the reports (default reports/latest)")
    add("--harness-baseline", metavar="FILE", help="earlier results; fail on a regression from them")
    # How `harness record` and `harness verify` reach the workers.
    add("--harness-tapes-to", help=argparse.SUPPRESS)
    add("--harness-tapes-from", help=argparse.SUPPRESS)


def pytest_configure(config: "pytest.Config") -> None:
    if config.getoption("harness_cases") or config.getini("harness_cases"):
        importlib.import_module(f"{_package_name()}.plugin").configure(config)


def _package_name() -> str:
    """`harness`, unless the project has a package of that name: ours then loads under another."""
    found = importlib.util.find_spec("harness")
    if found is not None and found.origin is not None and os.path.realpath(found.origin) == os.path.realpath(_INIT):
        return "harness"
    name = "_precision_harness"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, _INIT)
        assert spec is not None and spec.loader is not None
        spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    return name
