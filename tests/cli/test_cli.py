"""The `harness` command, as a user runs it."""

import os
import shlex
import signal
import sys
import typing

import pytest
import typer
from support import cli, command, interrupted, invoke, statuses, stored, write

import harness
from harness.cli import app

PROJECT = {
    "cases/kernels.py": """
        def wrong(x):
            return x.tanh() * 1.01
    """,
    "typo.yaml": "typo: {op: torch.epx, inputs: {x: [N]}}",
    "cases/ops.yaml": """
        good: {op: torch.softmax, inputs: {x: [B, D]}, args: {dim: -1}, tags: [smoke]}
        bad: {op: kernels.py:wrong, reference: torch.tanh, inputs: {x: [N]}}
        vague: {op: torch.tanh, inputs: {x: [N]}, tolerance: {atol: 9}}
        step: {optimizer: torch.optim.SGD, reference: sgd, steps: 2, params: [[9]], dtypes: fp32}
    """,
}
QUICK = ("--depth", "quick", "--dtype", "fp32", "-n", "0")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, PROJECT))
    return tmp_path


def test_figures_are_identical_on_one_process_and_on_two(project):
    def figures(workers):
        done = cli(project, "run", "--depth", "quick", "-n", workers, "--out", workers)
        assert done.returncode == 1, done.output
        assert "FAILED bad[fp32-cpu]: " in done.stdout
        assert "30/30" in done.stderr
        run = stored(project, workers)
        assert run["environment"]["threads"] == 1
        return run["environment"], [{**result, "seconds": 0} for result in run["results"]]

    assert figures("0") == figures("2")
    assert (project / "0/report.md").read_text() == (project / "2/report.md").read_text()


def test_the_replay_command_repeats_the_failure(project):
    cli(project, "run", "-k", "bad", "--seed", "5", "--device", "lazy", *QUICK)
    first = stored(project)["results"][0]
    assert cli(project, *shlex.split(first["replay"])[1:], "-n", "0").returncode == 1
    assert [result["failures"] for result in stored(project)["results"]] == [first["failures"]]


@pytest.mark.parametrize(
    ("args", "code"),
    [
        (("-k", "smoke or vague"), 0),
        (("-k", "smoke or vague", "--strict"), 1),
        (("-k", "vague"), 3),
        (("typo.yaml", "cases"), 2),
        (("-k", "good", "--require", "ipu"), 3),
        (("-k", "bad", "--require", "ipu"), 1),
        (("-k", "matches_nothing"), 3),
    ],
)
def test_exit_codes(project, args, code):
    done = cli(project, "run", *args, *QUICK)
    assert done.returncode == code, done.output
    assert stored(project)["complete"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("run", "case"), "no such file or folder; did you mean 'cases'?"),
        (("run", "--dtype", "bf61"), "--dtype: unknown dtype 'bf61'; did you mean 'bf16'?"),
        (("run", "--timeout", "0"), "--timeout: must be above 0"),
        (("run", "-k", "a and"), "-k: cannot read"),
        (("run", "-n", "many"), "-n: expected a number"),
        (("run", "--out", "cases/ops.yaml"), "it is a file"),
        (("new", "torch.nn.functional.gleu"), "did you mean 'gelu'?"),
        (("new", "torch.abs", "--out", "cases/ops.yaml"), "it exists already"),
        (("new", "torch.abs", "--name", "../x"), "may hold only"),
    ],
)
def test_bad_usage_exits_2(project, args, message):
    done = invoke(*args)
    assert done.exit_code == 2
    assert message in done.output
    assert not (project / "reports").exists()


@pytest.mark.parametrize("subcommand", ["run", "list", "lint"])
def test_a_bad_file_exits_2(project, subcommand):
    write(project, {"cases/typo.yaml": "c:\n  op: torch.abs\n  inputs: {x: [N]}\n  dtype: fp32\n"})
    done = invoke(subcommand)
    assert (done.exit_code, done.output) == (
        2,
        "cases/typo.yaml:4: c.dtype: unknown key 'dtype'; did you mean 'dtypes'?\n",
    )


def test_lint_knows_torchs_names_and_runs_no_user_code(project):
    write(project, {"cases/kernels.py": "raise SystemExit(7)\ndef wrong(x): ..."})
    assert invoke("lint").output == "4 cases and 30 checks: no problems\n"
    write(project, {"cases/typo.yaml": "c: {op: torch.nn.functional.gleu, inputs: {x: [N]}}"})
    assert "typo.yaml:1: c.op: torch.nn.functional: unknown name 'gleu'; did you mean 'gelu'?" in invoke("lint").output


def test_a_file_named_like_a_part_of_torch_is_the_users_own(project):
    write(
        project,
        {"own/nn.py": "raise SystemExit(7)\ndef op(x): ...", "own/c.yaml": "c: {op: nn.py:op, inputs: {x: [3]}}"},
    )
    assert invoke("lint", "own").output == "1 case and 9 checks: no problems\n"
    assert invoke("list", "own", "--backend", "numpy", "--dtype", "fp32").output == "c[numpy-fp32-cpu]\n"
    write(project, {"own/c.yaml": "c: {op: 'F:gleu', inputs: {x: [3]}}"})
    assert "did you mean 'gelu'?" in invoke("lint", "own").output


def test_a_run_follows_the_projects_pythonpath_and_imports_torch_only_in_the_child(tmp_path):
    files = {
        "pytest.ini": "[pytest]\npythonpath = src\nharness_cases = checks",
        "src/mine.py": "def op(x):\n    print('chatter')\n    return x.tanh() * 1.01",
        "checks/c.yaml": "c: {op: mine.op, reference: torch.tanh, inputs: {x: [3]}, devices: cpu}",
    }
    done = command(write(tmp_path, files), sys.executable, "-X", "importtime", "-m", "harness", "run", *QUICK)
    assert statuses(tmp_path) == {"c[fp32-cpu]": "failed"}
    assert " torch\n" not in done.stderr
    assert "chatter" not in done.output
    again = cli(tmp_path, "replay", "reports/latest/failures/c-fp32-cpu")
    assert "FAILED c[fp32-cpu]: " in again.stdout, again.output
    assert "chatter" in again.stdout


def test_without_isolation_the_subject_runs_in_the_commands_process(project):
    kernel = "import os\ndef op(x):\n    print('process', os.getpid())\n    return x.abs()"
    write(project, {"k.py": kernel, "c.yaml": "c: {op: k.py:op, inputs: {x: [3]}, devices: cpu}"})
    done = invoke("run", "c.yaml", "--depth", "quick", "--no-isolate")
    assert list(statuses(project).values()) == ["passed"] * 3
    assert f"process {os.getpid()}\n" in done.stderr
    assert "process" not in done.stdout


def test_list_follows_the_projects_settings_and_never_imports_torch(project):
    write(project, {"pyproject.toml": '[tool.pytest.ini_options]\nharness_cases = ["other"]'})
    write(project, {"other/a.yml": "a: {op: torch.abs, inputs: {x: [N]}, dtypes: half}"})
    done = command(project, sys.executable, "-X", "importtime", "-m", "harness", "list", "-k", "not vs")
    assert done.stdout == "a[fp16-cpu]\na[fp16-cuda]\n"
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize(
    "subject",
    [
        *("torch.nn.functional.gelu", "torch.nn.functional.layer_norm", "torch.matmul", "torch.stack"),
        *("torch.softmax", "torch.nn.Linear", "torch.optim.AdamW", "cases/kernels.py:wrong"),
    ],
)
def test_new_writes_a_case_that_runs(project, subject):
    assert invoke("new", subject, "--name", "fresh").exit_code == 0
    (result,) = harness.run("cases/fresh.yaml", dtype="fp32", device="cpu", depth="quick", isolate=False)
    assert result.status == "passed", result


@pytest.mark.parametrize(("workers", "sent"), [("0", signal.SIGINT), ("2", signal.SIGINT), ("2", signal.SIGTERM)])
def test_an_interrupt_leaves_a_partial_report_and_no_child(tmp_path, workers, sent):
    assert interrupted(tmp_path, "run", "-n", workers, sent=sent) == 130
    assert stored(tmp_path)["complete"] is False
    assert workers == "2" or statuses(tmp_path) == {"a[fp32-cpu]": "passed"}
    state = command(tmp_path, "ps", "-o", "stat=", "-p", (tmp_path / "pid").read_text()).stdout
    assert state.strip()[:1] in ("", "Z")


def test_no_option_depends_on_how_typer_reads_its_metavar():
    """typer 0.27 would name such an option --DEVICE."""
    for registered in app.registered_commands:
        for name, hint in typing.get_type_hints(registered.callback, include_extras=True).items():
            option = getattr(hint, "__metadata__", [None])[0]
            if isinstance(option, typer.models.OptionInfo) and (option.metavar or "").lower() == name:
                assert option.default == f"--{name}"
