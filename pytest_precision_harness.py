"""The pytest entry point of precision-harness.

pytest loads this in every project, so it only declares options. The package itself loads for cases or an audit.
"""

import importlib
import importlib.util
import os
import runpy
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import argparse

    import pytest

_PACKAGE = os.path.join(os.path.dirname(__file__), "harness")
_INIT = os.path.join(_PACKAGE, "__init__.py")


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.addini("harness_cases", "precision-harness case files, or folders of them", type="paths")
    add = parser.getgroup("harness", "precision-harness").addoption
    add("--harness-cases", action="append", metavar="PATH", help="case file or folder, in place of harness_cases")
    # By its path, since an import would load the package, or a project's own of the same name.
    for flag in runpy.run_path(os.path.join(_PACKAGE, "spec", "options.py"))["FLAGS"].values():
        if flag.metavar is None:
            add(f"--harness-{flag.spelling}", action="store_true", help=flag.help)
        else:
            action = "append" if flag.can_repeat else "store"
            add(f"--harness-{flag.spelling}", action=action, metavar=flag.metavar, help=flag.help)
    add("--harness-out", metavar="DIR", help="folder for the reports (default reports/latest)")
    add("--harness-baseline", metavar="FILE", help="earlier results; fail on a regression from them")
    add("--harness-audit", action="store_true", help="measure the suite's assert_close and allclose calls")
    add("--harness-audit-baseline", metavar="FILE", help="an earlier audit.json; audit, and fail on a weaker assertion")


def pytest_load_initial_conftests(early_config: "pytest.Config") -> None:
    if _audits(early_config.known_args_namespace):
        importlib.import_module(f"{_package_name()}.audit").start(early_config)


def pytest_configure(config: "pytest.Config") -> None:
    if config.getoption("harness_cases") or config.getini("harness_cases"):
        with importlib.import_module(f"{_package_name()}.spec.garbage").no_garbage_collection():
            importlib.import_module(f"{_package_name()}.plugin").configure(config)
    if _audits(config.option):
        importlib.import_module(f"{_package_name()}.audit").configure(config)


def _audits(options: "argparse.Namespace") -> bool:
    return bool(options.harness_audit or options.harness_audit_baseline)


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
