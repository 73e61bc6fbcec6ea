"""`harness diff` and `--baseline`."""

import pytest
import torch
from support import HOSTILE, cli, invoke, pytest_in, result, run_one, write

from harness.reports import changes, files
from harness.results.records import Failure
from harness.results.run import Environment, Run


def found(old, new, seed=0):
    runs = Run(results=old), Run(results=new, environment=Environment(seed=seed))
    return changes.changes(*runs)


@pytest.mark.parametrize(
    ("old", "new", "heading"),
    [
        *((old, new, changes.NEW) for old in ("passed", "known", "skipped", None) for new in ("failed", "error")),
        ("passed", "known", changes.NEW),
        ("failed", "error", changes.NEW),
        *((old, "passed", changes.FIXED) for old in ("failed", "error", "known")),
        *((old, new, changes.LOST) for old in ("passed", "failed") for new in ("skipped", "inconclusive", None)),
        *((old, "passed", changes.ADDED) for old in ("skipped", "inconclusive", None)),
        *((same, same, None) for same in ("passed", "failed", "error", "known", "skipped", "inconclusive")),
        ("failed", "known", None),
        ("skipped", None, None),
    ],
)
def test_each_change_of_status(old, new, heading):
    difference = found(*([result(status=status)] if status else [] for status in (old, new)))
    assert list(difference.found) == [heading] * bool(heading)
    assert difference.regressed == (heading in (changes.NEW, changes.LOST))


def test_an_old_failure_does_not_hide_a_second():
    first, second = (Failure(kind="accuracy", output=name, ratio=3) for name in ("out", "grad.x"))
    old, new = (result(status="failed", failures=failures) for failures in ([first], [first, second]))
    assert "grad.x is off by 3 times its tolerance" in changes.as_text(found([old], [new]))


def test_a_failure_that_spreads_to_more_samples():
    old, new = (result(status="known", failures=[Failure(kind="accuracy", ratio=3, samples=n)]) for n in (2, 6))
    assert (found([old], [new]).regressed, found([new], [old]).regressed) == (True, False)


def test_a_scalar_that_cancels_at_another_seed_is_no_regression():
    old, new = (result(samples=9, outputs=[{"name": "out", "ulps": [9], "error": error}]) for error in (0.006, 1))
    assert (found([old], [new], seed=1).regressed, found([old], [new]).regressed) == (False, True)


def sloppy(ulps):
    def op(x):
        return x.tanh() * (1 + ulps * 2.0**-23 * torch.arange(len(x)).cos().sign())

    return op


KEYS = {"reference": torch.tanh, "inputs": {"x": ["N"]}}


@pytest.mark.parametrize("keys", [{}, {"tolerance": {"rtol": 1e-2}}])
def test_an_error_that_grew_and_still_passes(keys):
    old, new = (run_one(op=sloppy(ulps), **KEYS, **keys) for ulps in (0, 8))
    assert new.status == "passed"
    assert list(found([old], [new]).found) == [changes.GREW]
    assert not found([new], [old]).found


def test_a_worse_grade_and_a_dropped_gradient():
    keys = {"reference": lambda x: x * x * x, "inputs": {"x": ["N"]}, "intermediates": "low"}
    old = run_one("bf16", op=lambda x: (x.float() ** 3).to(x.dtype), **keys)
    text = changes.as_text(found([old], [run_one("bf16", op=keys["reference"], backward=False, **keys)]))
    assert "out: grade exact -> low" in text
    assert "grad.x is no longer checked" in text


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_another_seed_or_order_of_summation_is_no_regression(dtype):
    keys = {"reference": lambda x: x.sum(1), "inputs": {"x": [7, "N"]}}
    old = run_one(dtype, op=keys["reference"], **keys)
    for seed in range(1, 4):
        assert not found([old], [run_one(dtype, seed=seed, op=keys["reference"], **keys)], seed).found
    assert not found([old], [run_one(dtype, op=lambda x: x.flip(1).sum(1), **keys)]).found


def test_the_command_exits_1_on_a_regression_and_keeps_text_as_text(tmp_path):
    files.write_reports(Run(results=[result()], environment=Environment(torch="2.13")), tmp_path / "old")
    broken = result(status="failed", reason=HOSTILE)
    files.write_reports(Run(results=[broken], environment=Environment(torch="2.14")), tmp_path / "new")
    done = invoke("diff", tmp_path / "old", tmp_path / "new/results.json")
    assert (done.exit_code, "torch: 2.13 -> 2.14" in done.stdout, "\x1b" in done.stdout) == (1, True, False)
    assert "<script" not in invoke("diff", tmp_path / "old", tmp_path / "new", "--format", "markdown").stdout
    assert invoke("diff", tmp_path / "new", tmp_path / "old").exit_code == 0
    assert invoke("diff", tmp_path / "new", tmp_path / "new").stdout == "no changes (1 checks compared)\n"


def test_a_run_against_its_baseline(tmp_path):
    cases = "a: {op: k.py:op, reference: torch.tanh, inputs: {x: [N]}}\nb: {op: torch.abs, inputs: {x: [3]}}"
    write(tmp_path, {"cases/c.yaml": cases, "cases/k.py": "def op(x): return x.tanh()"})
    quick = ["--depth", "quick", "--device", "cpu", "-n", "0", "--no-isolate"]
    assert cli(tmp_path, "run", *quick, "--out", "old").returncode == 0
    done = cli(tmp_path, "run", *quick, "--dtype", "fp32", "--baseline", "old")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "no changes (2 checks compared)")

    write(tmp_path, {"cases/k.py": "def op(x): return x.tanh() * (1 + 2**-21 * (x * 1e4).sin().sign().detach())"})
    done = cli(tmp_path, "run", *quick, "-k", "a[fp32", "--baseline", "reports/latest/results.json")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "errors that grew: 1 (1 checks compared)")
    twins = ["--harness-cases=cases", "--harness-depth=quick", "--harness-device=cpu", "--harness-no-isolate"]
    done = pytest_in(tmp_path, *twins, "--harness-baseline=old")
    assert (done.returncode, "6 passed" in done.stdout, "Errors that grew" in done.stdout) == (1, True, True)
