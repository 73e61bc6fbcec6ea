"""Cases under plain pytest, and projects that have none."""

from xml.etree import ElementTree

import pytest
from support import pytest_in, statuses, write

CASES = """
    good: {op: torch.abs, inputs: {x: [N]}}
    bad: {op: torch.sin, reference: torch.tanh, inputs: {x: [N]}}
    accepted: {op: torch.sin, reference: torch.tanh, inputs: {x: [N]}, known: [{reason: on purpose}]}
    vague: {op: torch.abs, inputs: {x: [N]}, tolerance: {atol: 9}}
    outdated: {op: torch.abs, inputs: {x: [N]}, known: [{reason: mended since}]}
"""
SETTINGS = "[pytest]\nharness_cases = cases\ntestpaths = tests\naddopts = --harness-depth=quick --harness-dtype=fp32"


@pytest.fixture
def project(tmp_path):
    files = {"pytest.ini": SETTINGS, "cases/c.yaml": CASES, "tests/test_own.py": "def test_own(): assert 1 + 1 == 2"}
    return write(tmp_path, {**files, "tests/other.yaml": "not: [a, case]"})


def test_each_status_has_its_outcome(project):
    done = pytest_in(project, "-n", "2", "--harness-device", "cpu", "--harness-depth=standard")
    assert done.returncode == 1
    assert "1 failed, 3 passed, 1 skipped, 1 xfailed, 1 warning" in done.stdout, done.output
    assert "FAILED bad[fp32-cpu]: " in done.stdout
    assert "stale known entry 1" in done.stdout
    assert list(statuses(project).values()) == ["passed", "failed", "known", "inconclusive", "passed"]


def test_strict_fails_inconclusive_checks_and_stale_entries(project):
    options = ("--harness-strict", "--harness-depth=standard", "--junitxml=junit.xml")
    done = pytest_in(project, "cases", *options, "-k", "(vague or outdated) and not cuda")
    assert done.returncode == 1
    assert "2 failed, 13 deselected" in done.stdout, done.output
    cases = ElementTree.parse(project / "junit.xml").iter("testcase")
    assert [(case.get("name"), [child.tag for child in case]) for case in cases] == [
        ("vague[fp32-cpu]", ["failure"]),
        ("outdated[fp32-cpu]", ["failure"]),
    ]
    assert statuses(project) == {"vague[fp32-cpu]": "failed", "outdated[fp32-cpu]": "failed"}


def test_a_run_that_judged_nothing_exits_5(project):
    assert pytest_in(project, "cases/c.yaml::vague[fp32-cpu]").returncode == 5


def test_a_bad_case_stops_the_run_before_the_workers_start(project):
    write(project, {"cases/typo.yaml": "c: {op: torch.abs, input: {x: [N]}}"})
    done = pytest_in(project, "-n", "2")
    assert done.returncode == 4
    assert "cases/typo.yaml:1: c.input: unknown key 'input'; did you mean 'inputs'?" in done.stderr
    assert "Traceback" not in done.output


def test_choosing_other_tests_leaves_the_cases_and_the_report_alone(project):
    assert "1 passed in" in pytest_in(project, "tests").stdout
    assert not (project / "reports").exists()


@pytest.mark.parametrize("option", ["--setup-plan", "--fixtures-per-test"])
def test_a_session_that_runs_no_test_leaves_the_report_alone(project, option):
    write(project, {"reports/latest/results.json": "the run before"})
    assert pytest_in(project, option).returncode == 0
    assert [path.read_text() for path in (project / "reports/latest").iterdir()] == ["the run before"]


def test_ignore_glob_applies_to_case_files_and_their_folders(project):
    case = "{}: {{op: torch.abs, inputs: {{x: [3]}}}}".format
    write(project, {"cases/slow_one.yaml": case("by_name"), "cases/gpu/d.yaml": case("by_folder")})
    listed = pytest_in(project, "--collect-only", "-q", "--ignore-glob=*/slow_*", "--ignore-glob=*/gp?").stdout
    assert ("good[" in listed, "by_name[" in listed, "by_folder[" in listed) == (True, False, False)


def test_a_worker_that_dies_is_an_error_row(project):
    write(project, {"k.py": "import os\ndef op(x): os._exit(1)", "c.yaml": "dies: {op: k.py:op, inputs: {x: [3]}}"})
    pytest_in(project, "-n", "1", "--harness-cases", "c.yaml", "--harness-no-isolate", "--harness-device", "cpu")
    assert statuses(project) == {"dies[fp32-cpu]": "error"}


def test_without_cases_the_package_is_not_even_imported(tmp_path):
    write(tmp_path, {"test_it.py": "import sys\ndef test_it(): assert not {'harness', 'torch'} & set(sys.modules)"})
    assert pytest_in(tmp_path).returncode == 0


@pytest.mark.parametrize("marker", ["harness/__init__.py", "harness/no_init.txt"])
def test_a_project_with_its_own_harness_folder_runs_its_tests_and_its_cases(project, marker):
    test = "from harness.rig import ANSWER\ndef test_own(): assert ANSWER == 42"
    write(project, {marker: "", "harness/rig.py": "ANSWER = 42", "tests/test_own.py": test})
    assert "1 passed" in pytest_in(project, "-o", "harness_cases=").stdout
    done = pytest_in(project, "-k", "own or good", "--harness-device", "cpu")
    assert (done.returncode, statuses(project)) == (0, {"good[fp32-cpu]": "passed"}), done.output
    assert "2 passed" in done.stdout


def test_only_the_child_imports_torch(project):
    write(project, {"conftest.py": "import sys\ndef pytest_unconfigure(): print('torch:', 'torch' in sys.modules)"})
    done = pytest_in(project, "-k", "good", "--harness-device", "cpu")
    assert (statuses(project), "torch: False" in done.stdout) == ({"good[fp32-cpu]": "passed"}, True), done.output
