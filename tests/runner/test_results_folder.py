"""No result is lost or mixed with an older one: after a kill, beside another run, or on a full disk."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from safetensors import SafetensorError
from support import cli, invoke, made_once, result, statuses, stored, write

import harness
from harness.reports.files import write_reports
from harness.results.run import Run

KERNELS = """
    import os, signal

    def killer(x):
        if "KILL" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        return x.abs()
"""
COUNTED = """
    def op(x):
        open("calls", "a").write(".")
        return x.abs()
"""
CASES = """
    good: {op: counted.py:op, inputs: {x: [3]}}
    bad: {op: torch.sin, reference: torch.tanh, inputs: {x: [3]}}
    packaged: {op: mine_to_edit.op, inputs: {x: [3]}}
    killer: {op: k.py:killer, inputs: {x: [3]}}
"""
PROJECT = {
    "pytest.ini": "[pytest]\npythonpath = src",
    "src/mine_to_edit/__init__.py": "from .inner import op",
    "src/mine_to_edit/inner.py": "def op(x): return x.abs()",
    "cases/k.py": KERNELS,
    "cases/counted.py": COUNTED,
    "cases/c.yaml": CASES,
}
QUICK = ("--depth", "quick", "--dtype", "fp32", "--device", "cpu", "--no-isolate")
LATEST = Path("reports/latest")


@pytest.fixture(autouse=True)
def forget_package():
    """Each test has a copy of its own."""
    yield
    for name in ("mine_to_edit", "mine_to_edit.inner"):
        sys.modules.pop(name, None)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, PROJECT))
    return tmp_path


@pytest.fixture
def killed(tmp_path_factory, tmp_path, monkeypatch):
    """A whole run, and then one that was killed in its fourth check."""

    def make(folder):
        write_reports(Run(results=[result("old[fp32-cpu]")]), write(folder, PROJECT) / LATEST)
        assert cli(folder, "run", *QUICK, KILL="1").returncode == -signal.SIGKILL
        (folder / "calls").unlink()

    monkeypatch.chdir(shutil.copytree(made_once(tmp_path_factory, "killed", make), tmp_path / "project"))
    return tmp_path / "project"


def test_a_killed_run_shows_its_own_results_as_partial(killed):
    done = invoke("report")
    assert (done.exit_code, "1 failed, 2 passed (partial" in done.output) == (3, True), done.output
    assert "harness replay reports/latest/failures/bad-fp32-cpu" in done.output
    assert stored(killed)["complete"] is False
    assert not (LATEST / "report.html").exists()
    assert statuses(killed, LATEST / "previous") == {"old[fp32-cpu]": "passed"}


def test_resume_runs_only_what_is_missing_even_after_a_cut_line(killed, monkeypatch):
    vendored = write(killed, {"site-packages/tool/vendored/inner-1.0.dist-info/METADATA": "Name: inner"})
    monkeypatch.syspath_prepend(vendored / "site-packages/tool/vendored")
    journal = LATEST / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])
    done = invoke("run", *QUICK, "--resume")
    assert (done.exit_code, "resuming: 2 of 4 checks" in done.output) == (1, True), done.output
    assert list(statuses(killed).values()) == ["passed", "failed", "passed", "passed"]
    assert (stored(killed)["complete"], journal.exists(), Path("calls").exists()) == (True, False, False)
    assert (LATEST / "failures/bad-fp32-cpu/repro.py").is_file()
    assert statuses(killed, LATEST / "previous") == {"old[fp32-cpu]": "passed"}
    assert "resuming: 0 of 4 checks" in invoke("run", *QUICK, "--resume").output


@pytest.mark.parametrize(
    ("edits", "kept"),
    [
        ({"cases/k.py": KERNELS + "    # mended"}, 3),
        ({"cases/counted.py": COUNTED + "    # edited"}, 2),
        ({"src/mine_to_edit/inner.py": "def op(x): return x.abs() * 1"}, 2),
        ({"cases/c.yaml": CASES.replace("tanh,", "tanh, known: [{reason: why}],")}, 2),
        ({"src/new-1.0.dist-info/METADATA": "Name: new"}, 0),
    ],
)
def test_resume_keeps_no_result_of_other_code(killed, edits, kept):
    write(killed, edits)
    assert f"resuming: {kept} of 4 checks" in invoke("run", *QUICK, "--resume").output


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--seed", "1"), "had --seed 0"), (("--strict",), "had no --strict"), (("--record", "r"), "in one go")],
)
def test_resume_refuses_other_options_and_loses_nothing(killed, options, message):
    done = invoke("run", *QUICK, "--resume", *options)
    assert (done.exit_code, message in done.output) == (2, True), done.output
    assert "1 failed, 2 passed" in invoke("report").output


def test_a_resumed_run_is_not_its_own_baseline(killed):
    done = invoke("run", *QUICK, "--resume", "--baseline", LATEST)
    assert "old[fp32-cpu]" in done.output.partition("Against the baseline")[2]


def test_a_journal_from_a_later_release_is_refused(killed):
    (LATEST / "journal.jsonl").write_text(json.dumps({"format": 2}))
    assert "has format 2" in invoke("report").output


def test_the_previous_run_is_the_last_whole_one(killed):
    invoke("run", *QUICK, "-k", "bad")
    assert statuses(killed, LATEST / "previous") == {"old[fp32-cpu]": "passed"}
    invoke("run", *QUICK, "-k", "nothing")
    write(killed, {"cases/c.yaml": CASES.replace("tanh", "sin")})
    invoke("run", *QUICK, "-k", "bad")
    assert statuses(killed, LATEST / "previous") == {"bad[fp32-cpu]": "failed"}
    done = invoke("diff")
    assert (done.exit_code, "fixed" in done.output.lower()) == (0, True), done.output
    assert "harness run cases/c.yaml" in invoke("report", LATEST / "previous").output


@pytest.mark.parametrize(
    "second", [("run", "--out", "busy"), ("run", "--record", "busy"), ("record", "--out", "busy")], ids=" ".join
)
def test_a_second_run_in_one_folder_is_refused(project, second):
    attempts = []

    def op(x):
        attempts.append(attempts[0] if attempts else invoke(*second, "-k", "good", *QUICK))
        return x.abs()

    case = harness.Case(name="c", op=op, inputs={"x": [3]})
    harness.run(case, dtype="fp32", device="cpu", depth="quick", out="busy")
    assert (attempts[0].exit_code, "another run is writing to busy" in attempts[0].output) == (2, True)
    assert statuses(project, "busy") == {"c[fp32-cpu]": "passed"}
    assert invoke(*second, "-k", "good", *QUICK).exit_code == 0


@pytest.fixture
def fill_disk(monkeypatch):
    """From then on, no file of more than that many bytes can be written whole."""

    def fill(most):
        def fsync(descriptor):
            if os.fstat(descriptor).st_size > most:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)

    return fill


def test_a_full_disk_costs_neither_the_verdict_nor_the_results(project, fill_disk):
    invoke("run", *QUICK, "-k", "good")
    fill_disk(1000)
    done = invoke("run", *QUICK, "-k", "bad")
    assert (done.exit_code, "FAILED bad[fp32-cpu]" in done.stdout) == (2, True), done.output
    assert "cannot write the reports to reports/latest: No space left" in done.stderr
    assert "harness replay" not in done.output
    files = sorted(str(path.relative_to(LATEST)) for path in LATEST.rglob("*") if path.is_file())
    assert files == ["journal.jsonl", "previous/results.json", "results.json"]
    fill_disk(10**9)
    assert "resuming: 1 of 1" in invoke("run", *QUICK, "-k", "bad", "--resume").output
    assert statuses(project) == {"bad[fp32-cpu]": "failed"}


def test_harness_run_warns_of_a_full_disk_and_returns_its_results(project, fill_disk):
    fill_disk(0)
    case = harness.Case(name="c", op="torch.abs", inputs={"x": [3]})
    with pytest.warns(RuntimeWarning, match="No space left"):
        (found,) = harness.run(case, dtype="fp32", device="cpu", depth="quick", isolate=False, out="out")
    assert found.status == "passed"


def test_a_failure_that_cannot_be_saved_gets_the_command_that_runs_it(project):
    write(project, {"reports/latest/failures": "a file"})
    done = invoke("run", *QUICK, "-k", "bad")
    assert (done.exit_code, "replay  harness run cases/c.yaml" in done.output) == (1, True), done.output
    assert "its inputs could not be saved under reports/latest/failures" in done.output
    assert stored(project)["results"][0]["saved"] == ""


def test_a_recording_that_does_not_fit_leaves_the_one_before(project, monkeypatch):
    def no_room(*arguments):
        raise SafetensorError("No space left on device")

    invoke("record", *QUICK, "-k", "good", "--out", "rec")
    before = {path.name: path.read_bytes() for path in Path("rec").iterdir()}
    monkeypatch.setattr("harness.subjects.call_log.save_file", no_room)
    done = invoke("record", *QUICK, "-k", "good", "--out", "rec")
    assert (done.exit_code, "no recording was made" in done.output, "1 passed" in done.output) == (3, True, True)
    assert {path.name: path.read_bytes() for path in Path("rec").iterdir()} == before
