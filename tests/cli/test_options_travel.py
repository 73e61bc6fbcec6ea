"""What a user asks for reaches the checks through every door, and the commands that run a check again."""

import json
import shlex
import shutil

import pytest
from support import ROOT, invoke, pytest_in, statuses, stored, write

import harness

KERNELS = """
    import torch

    def racy(x):
        return x.tanh() * (1.01 if torch.get_num_threads() == 3 else 1)
"""
CASES = """
    good: {op: torch.abs, inputs: {x: [3]}}
    racy: {op: k.py:racy, reference: torch.tanh, inputs: {x: [N]}, devices: cpu, dtypes: fp32}
"""
QUICK = ("--depth", "quick", "--dtype", "fp32")
BOTH = ["good[fp32-lazy]", "good[fp32-lazy-vs-cpu]", "good[cpu:default-fp32-cpu]"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"cases/k.py": KERNELS, "cases/c.yaml": CASES}))
    return tmp_path


def selected_by(command):
    """The ids that a `harness run` command would run."""
    program, subcommand, *words = shlex.split(command)
    assert (program, subcommand) == ("harness", "run")
    return invoke("list", *words).output.split()


def test_an_instruction_set_among_the_devices_keeps_cuda(project):
    listed = invoke("list", "-k", "good", "--device", "cpu:avx2,cuda", *QUICK).output.split()
    assert sorted(listed) == ["good[cpu:avx2-fp32-cpu]", "good[fp32-cuda-vs-cpu]", "good[fp32-cuda]"]


@pytest.mark.parametrize("door", ["command", "pytest", "python"])
def test_an_instruction_set_runs_beside_another_device(project, door):
    write(project, {"cases/c.yaml": "good: {op: torch.abs, inputs: {x: [3]}, devices: cuda}"})
    if door == "command":
        invoke("run", "--device", "cpu:default,lazy", "--require", "lazy", *QUICK)
    elif door == "pytest":
        twins = "--harness-device=cpu:default,lazy", "--harness-depth=quick", "--harness-dtype=fp32"
        pytest_in(project, "--harness-cases=cases", *twins)
    else:
        harness.run("cases", device=["cpu:default", "lazy"], depth="quick", dtype="fp32", out="reports/latest")
    assert statuses(project) == dict.fromkeys(BOTH, "passed")
    for result in stored(project)["results"]:
        assert selected_by(result["replay"]) == [result["id"]]


def test_a_failure_is_replayed_with_the_options_of_its_run(project):
    given = ("--timeout", "99.5", "--threads", "3", "--no-isolate", "--max-memory", "512MiB")
    assert invoke("run", "-k", "racy", "--strict", *given, *QUICK).exit_code == 1
    (result,) = stored(project)["results"]
    assert result["replay"] == f"harness run cases/c.yaml -k 'racy[fp32-cpu]' --depth quick --strict {' '.join(given)}"
    saved = project / "reports/latest" / result["saved"]

    done = invoke("replay", saved)
    assert (done.exit_code, f"replay  {result['replay']}\n" in done.stdout) == (1, True), done.output
    done = invoke("replay", saved, "--no-strict", "--isolate", "--timeout", "120")
    assert done.stdout.endswith("--depth quick --threads 3 --max-memory 512MiB\n")
    done = invoke("replay", saved, "--threads", "1")
    assert (done.exit_code, done.stdout.startswith("PASSED racy[fp32-cpu]")) == (0, True), done.output


def test_a_saved_failure_without_options_gets_the_defaults(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/failures_1", tmp_path / "stored") / "failures/op-fp32-cpu"
    assert "options" not in json.loads((folder / "failure.json").read_text())
    done = invoke("replay", folder, "--no-isolate")
    assert (done.exit_code, done.stdout.startswith("FAILED op[fp32-cpu]: ")) == (1, True), done.output
    assert "--threads" not in done.stdout


@pytest.mark.parametrize("variants", ["", "\n  variants:\n    plain:", "\n  variants: {plain: {}}"])
def test_a_hunt_pins_its_backend_and_names_its_options(project, variants):
    case = "racy:\n  op: k.py:racy\n  reference: torch.tanh\n  inputs: {x: [N]}\n  devices: cpu\n  dtypes: bf16"
    write(project, {"cases/c.yaml": case + variants, "cases/k.py": KERNELS.replace("1.01", "2")})
    given = ("--seed", "2", "--threads", "3", "--no-isolate")
    done = invoke("hunt", "racy", "--backend", "autocast", "--budget", "5m", *given)
    assert (done.exit_code, f"description: This fails with {' '.join(given)}." in done.stdout) == (1, True), done.output
    write(project, {"cases/pinned.yaml": done.stdout[done.stdout.index("# Found in") :]})
    (result,) = harness.run("cases/pinned.yaml", seed=2, threads=3, isolate=False)
    assert (result.status, result.backend) == ("failed", "autocast")
