"""A check that cannot run as it was written is refused or is an error. It is never skipped or passed over."""

import json
import sys

import pytest
import torch
from support import ROOT, command, run_one, write

import harness
from harness.spec.load import load

CASE = "{op: torch.abs, inputs: {x: [3]}}"
X = {"x": [33]}


def names(folder):
    return [case.name for case in load([folder], 2**30)]


@pytest.mark.parametrize(
    ("requires", "status"),
    [
        (["bad_symbol"], "error"),
        (["lost_extension"], "error"),
        (["lost_extension", "its_extension"], "skipped"),
        (["sound.newer"], "skipped"),
        (["sound"], "passed"),
    ],
)
def test_a_required_module_that_fails_to_load_is_an_error(tmp_path, monkeypatch, requires, status):
    files = {
        "bad_symbol.py": "raise ImportError('_C.so: undefined symbol: _ZN2at')",
        "lost_extension.py": "import its_extension",
        "sound/__init__.py": "",
    }
    monkeypatch.chdir(write(tmp_path, files))
    assert run_one(op=torch.abs, inputs=X, requires=requires).status == status


def masked_backward(x):
    class Relu(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.relu())
        backward = staticmethod(lambda ctx, grad: (grad > 0) & grad)

    return Relu.apply(x)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("op", [lambda x: (x > 0) & x, lambda x: x.repeat_interleave(x.abs()), masked_backward])
def test_a_type_error_is_no_missing_kernel(op, dtype):
    found = run_one(dtype, op=op, reference=torch.relu, inputs=X)
    assert (found.status, found.kind) == ("error", "exception")


def test_a_kernel_for_16_bits_alone_is_skipped_in_fp32():
    def op(x):
        if x.element_size() > 2:
            raise RuntimeError(f"\"op\" not implemented for '{'Float' if x.element_size() == 4 else 'Double'}'")
        return x.relu()

    assert [run_one(d, op=op, reference=torch.relu, inputs=X).status for d in ("fp32", "bf16")] == ["skipped", "passed"]


def test_a_linked_folder_is_read_once(tmp_path):
    write(tmp_path, {"cases/a.yaml": f"a: {CASE}", "shared/b.yaml": f"b: {CASE}", "other.yaml": "no: case"})
    for link, target in {
        "cases/more": "shared",
        "cases/same": "shared",
        "shared/back": "cases",
        "cases/up": "",
    }.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert names(tmp_path / "cases") == ["a", "b"]
    (tmp_path / "cases/gone").symlink_to(tmp_path / "nowhere")
    with pytest.raises(harness.CaseError, match="gone: this link leads nowhere"):
        names(tmp_path / "cases")


def test_a_misnamed_case_file_is_refused(tmp_path):
    assert names(write(tmp_path, {"a.yaml": f"a: {CASE}", "a.yaml.bak": "", "notes.txt": ""})) == ["a"]
    with pytest.raises(harness.CaseError, match=r"x.yaml.txt: .* name it x.yaml"):
        names(write(tmp_path, {"x.yaml.txt": f"x: {CASE}"}))


@pytest.mark.parametrize("shape", ["[1,000]", "[2, 4,096]", "(1,024)"])
def test_a_comma_between_thousands_is_refused(tmp_path, shape):
    with pytest.raises(harness.CaseError, match="would be read as two numbers"):
        names(write(tmp_path, {"c.yaml": f"c: {{op: torch.abs, inputs: {{x: {shape}}}}}"}))
    assert names(write(tmp_path, {"c.yaml": "c: {op: torch.abs, inputs: {x: [16,384,0]}}"})) == ["c"]


@pytest.mark.parametrize("cases", ["tests", "cases", "../cases"])
def test_last_failed_selects_the_failed_check(tmp_path, cases):
    failed = [f"{cases}/c.yaml::c[bf16-cpu]", "tests/test_own.py::test_mended"]
    files = {
        "pytest.ini": f"[pytest]\nharness_cases = {cases}\ntestpaths = tests",
        "tests/test_own.py": "def test_mended(): pass",
        f"{cases}/c.yaml": f"c: {CASE}",
        ".pytest_cache/v/cache/lastfailed": json.dumps(dict.fromkeys(failed, True)),
    }
    project = write(tmp_path / "project", files)
    words = ["-m", "pytest", "-p", "pytest_precision_harness", "--lf", "--collect-only", "-q"]
    done = command(project, sys.executable, *words, PYTHONPATH=str(ROOT), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert {line for line in done.stdout.splitlines() if "::" in line} == set(failed), done.output
