"""`pytest --harness-audit` on a suite with planted weaknesses."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import ROOT, made_once, pytest_in, write

import harness
from harness.audit.measure import measure
from harness.audit.sites import site
from harness.audit.watch import Comparison
from harness.reports.audit_changes import against
from harness.results.audit import Audit, read_audit

SUITE = (Path(__file__).with_name("suite") / "sample_suite.py").read_text()
CONFTEST = """
import sys
assert "torch" not in sys.modules and "numpy" not in sys.modules
from torch.testing import assert_close as same
"""
OTHER = "from conftest import same\ndef test_alias(): same([1.0, 2.0], [1.0, 2.0])"
NUMPY = "import numpy as np\ndef test_it():\n    np.testing.assert_allclose(np.ones(3), np.ones(3), rtol={})"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def make(folder):
        write(folder, {"test_suite.py": SUITE, "conftest.py": CONFTEST, "test_other.py": OTHER})
        (folder / "output.txt").write_text(pytest_in(folder, "--harness-audit", "-n", "1").output)

    return made_once(tmp_path_factory, "audited", make)


@pytest.fixture(scope="module")
def audit(folder):
    return read_audit(folder / "reports/audit/audit.json")


def sites(audit, test):
    found = [site for site in audit.sites if site.places[0].scope.endswith(test)]
    return sorted(found, key=lambda site: (site.places[0].line, site.dtype))


def test_no_outcome_changes(folder, audit):
    output = (folder / "output.txt").read_text()
    assert re.findall(r"^FAILED (\S+)", output, re.MULTILINE) == ["test_suite.py::test_fails"], output
    assert "1 failed, 24 passed" in output
    assert audit.problems == []


@pytest.mark.parametrize("test", ["test_figures", "test_large_figures"])
def test_figures(audit, test):
    (found,) = sites(audit, test)
    assert (found.dtype, found.rtol, found.atol) == ("fp32", 1e-3, 1e-2)
    assert (found.error, found.used, found.catches) == pytest.approx((1e-4, 1e-2, 6e-3), rel=0.01)


def test_just_the_planted_assertions_cannot_fail(audit):
    blind = sorted(site.places[0].scope for site in audit.sites if site.cannot_fail)
    assert blind == ["test_helper", "test_same_tensor", *["test_thrown_away"] * 4, "test_zeros_pass"]
    assert [site.failed for site in sites(audit, "test_thrown_away")] == [1, 0, 0, 0]
    assert [site.test for site in audit.sites if site.is_partly_blind] == [
        "test_suite.py::test_zeros_pass_once[0.0001]"
    ]
    assert [site.places[0].scope for site in audit.sites if site.is_near_limit] == ["test_near_limit"]


def test_which_calls_count(audit):
    counts = {"are_used": 5, "of_closeness": 0, "test_helper": 2, "container": 2, "unittest": 1, "alias": 1}
    assert {test: len(sites(audit, test)) for test in counts} == counts
    assert [site.dtype for site in sites(audit, "test_loose")] == ["bf16 as fp32", "fp32"]
    assert [site.unmeasured for site in sites(audit, "test_unreadable")] == [1, 0]
    assert [(site.comparisons, site.unmeasured) for site in sites(audit, "many_calls")] == [(300, 94)]
    assert [site.failed for site in sites(audit, "test_fails")] == [1]


def test_the_line_to_paste_runs(audit):
    line = sites(audit, "test_loose")[0].replacement
    assert line == "harness.assert_accurate(kernel, x, w, reference=formula)"
    names = {"harness": harness, "x": torch.linspace(1, 2, 64), "w": torch.linspace(-1, 3, 64)}
    assert eval(line, {**names, "kernel": torch.mul, "formula": torch.mul}).status == "passed"
    assert sites(audit, "test_zeros_pass_once")[0].replacement == ""


def test_the_weakest_come_first_and_text_stays_text(folder):
    output, page = (folder / "output.txt").read_text(), (folder / "reports/audit/audit.html").read_text()
    assert output.index("is thrown away") < output.index("zeros would pass") < output.index("near its limit")
    assert "# measured on this run, not derived" in output
    assert ("<script>alert" in page, "<img" in page, "&lt;script&gt;alert" in page) == (False, False, True)


def measured(actual, expected, rtol, atol, label="check", scope="test"):
    ((dtype, tally),) = measure(Comparison("assert_close", actual, expected, rtol, atol, True), None, False)
    place = {"file": "test_it.py", "line": 1, "scope": scope, "text": "", "label": label}
    return site({"function": "assert_close", "dtype": dtype, "places": [place]}, tally, "test")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize(("rtol", "atol"), [(0.1, 0.3), (0, 0.5), (0.4, 0)])
def test_assert_close_agrees_with_the_figures(dtype, rtol, atol):
    expected = torch.linspace(0.5, 3, 99).to(dtype)
    actual = expected * 1.002
    found = measured(actual, expected, rtol, atol)
    torch.testing.assert_close(actual, expected, rtol=found.tighter.rtol, atol=found.tighter.atol)
    assert (found.tighter.rtol <= rtol, found.tighter.atol <= atol) == (True, True)
    assert torch.allclose(expected * (1 + 0.9 * found.catches), expected, rtol, atol)
    assert not torch.allclose(expected * (1 + 1.1 * found.catches), expected, rtol, atol)


@pytest.mark.parametrize(
    ("scale", "rtol", "atol", "keys", "why"),
    [
        (1.5, 1e-3, 1e-3, {}, None),
        (1, 2e-3, 1e-5, {}, None),
        (1, 1e-3, 1e-2, {}, "its tolerance grew"),
        (1, 1e-3, 1e-2, {"label": "edited"}, "its tolerance grew"),
        (1e-2, 1e-3, 1e-3, {}, "it caught an error of 0.2%, and now only one of 10%"),
        (1e-4, 1e-3, 1e-3, {}, "it can no longer fail"),
        (1, 1e-3, 1e-3, {"scope": "other"}, "none of the baseline's assertions ran"),
    ],
)
def test_regressions(scale, rtol, atol, keys, why):
    x = torch.linspace(-1, 1, 64)
    before, after = measured(x, x.clone(), 1e-3, 1e-3), measured(x * scale, x * scale, rtol, atol, **keys)
    regressions = against(Audit(sites=[before]), Audit(sites=[after])).regressions
    assert [text[: len(why or "")] for _, text in regressions] == ([] if why is None else [why])


def test_the_gate_holds_to_a_stored_baseline_and_leaves_it_alone(tmp_path):
    stored = (ROOT / "tests/stored/audit_1.json").read_text()
    for rtol, code in [(1e-6, 0), (1e-2, 1)]:
        write(
            tmp_path, {"test_it.py": f"# {code * 'moved'}\n" + NUMPY.format(rtol), "reports/audit/audit.json": stored}
        )
        done = pytest_in(tmp_path, "--harness-audit-baseline=reports/audit")
        assert (done.returncode, "1 passed" in done.stdout) == (code, True), done.output
        assert (tmp_path / "reports/audit/audit.json").read_text() == stored
    assert "REGRESSION test_it.py:4 [fp64]: its tolerance grew from rtol=1e-06" in done.stdout


def test_a_baseline_of_a_later_format_is_a_usage_error(tmp_path):
    write(tmp_path, {"later.json": json.dumps({"format": 2, "sites": []})})
    done = pytest_in(tmp_path, "--harness-audit-baseline=later.json")
    assert (done.returncode, "later.json: this file has format 2" in done.stderr) == (4, True), done.output
