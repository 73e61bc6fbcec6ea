"""The package, installed outside the checkout."""

import importlib.metadata
import shutil
import sys
import sysconfig
import venv

import pytest
from packaging.requirements import Requirement
from support import ROOT, command, statuses, write


def succeed(folder, *words):
    done = command(folder, *words)
    assert done.returncode == 0, done.output
    return done


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_registry_and_a_users_cases(tmp_path, source):
    copy, empty, own = (tmp_path / name for name in ("copy", "empty", "own"))
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "latest"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "git":
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            succeed(copy, *git, *words)
    succeed(tmp_path, *pip, "wheel", *offline, "-w", "dist", f"git+{copy.as_uri()}" if source == "git" else copy)
    shutil.rmtree(copy)
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    succeed(tmp_path, *pip, "--python", python, "install", *offline, *(tmp_path / "dist").iterdir())
    # The dependencies are borrowed. A path in a .pth file does not bring in the editable install that lies there.
    (site,) = (tmp_path / "venv/lib").glob("python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    empty.mkdir()
    assert succeed(empty, python, "-c", "import harness; print(harness.__file__)").stdout.startswith(str(site))
    succeed(empty, python.with_name("harness"), "run", "-k", "lars and fp32", "--depth", "quick", "--device", "cpu")
    assert statuses(empty)["lars[fp32-cpu]"] == "passed"
    write(
        own, {"pytest.ini": "[pytest]\nharness_cases = cases", "cases/c.yaml": "c: {op: torch.abs, inputs: {x: [9]}}"}
    )
    assert "3 passed" in succeed(own, python, "-m", "pytest", "-n", "auto", "--harness-device=cpu").stdout


def test_no_supported_torch_would_be_replaced():
    requirements = map(Requirement, importlib.metadata.requires("precision-harness"))
    (torch,) = (requirement for requirement in requirements if requirement.name == "torch")
    assert all(version in torch.specifier for version in ("2.11.0", "2.11.0a0+git1234", "2.13.0+cpu", "2.14.1", "3.0"))
