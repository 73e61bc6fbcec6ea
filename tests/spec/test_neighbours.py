"""The files beside a case are the user's own, whatever else has their names."""

import pytest
from support import set_aside, write

import harness
from harness.plan.planning import plan
from harness.spec.load import load
from harness.spec.option_text import parse_options


@pytest.mark.parametrize("file", ["nn.py", "F.py", "torch.py", "torch_ops.py"])
def test_a_file_is_not_taken_for_a_name_in_torch(tmp_path, file):
    write(tmp_path, {file: "def op(x): return x", "c.yaml": f"c: {{op: '{file}:op', inputs: {{x: [3]}}}}"})
    (case,) = load([tmp_path / "c.yaml"], 2**30)
    checks = plan(case, parse_options(backend="numpy", dtype="fp32"))
    assert [check.id for check in checks] == ["c[numpy-fp32-cpu]"]


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("op", ["kernels:double", "kernels.double", "uses.py:double"])
def test_a_neighbour_wins_over_an_installed_package(tmp_path, monkeypatch, op, is_imported):
    files = {
        "site/kernels/__init__.py": "def double(x): return x * 3",
        "cases/kernels.py": "def double(x): return x * 2",
        "cases/uses.py": "from kernels import double",
        "cases/right.py": "def double(x): return x + x",
        "cases/c.yaml": f"c: {{op: '{op}', reference: right.py:double, inputs: {{x: [3]}}}}",
    }
    write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path / "site")
    with set_aside("kernels"):
        if is_imported:
            __import__("kernels")
        (result,) = harness.run(tmp_path / "cases", device="cpu", dtype="fp32", depth="quick", isolate=False)
        assert result.status == "passed", result
        assert __import__("kernels").double(1) == 3
