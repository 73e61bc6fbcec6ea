"""`harness hunt` and `harness mutate`."""

import re
import shutil

import pytest
import torch
from hypothesis import find, given
from support import faults, invoke, write

import harness
from harness import strategies

KERNELS = """
    import torch

    def rms(x, w): return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * w
    def one_value(x): return torch.where(x == 13.25, x, x.tanh())
    def total(x, dim): return x.sum(dim)

    def odd_length(x, dim):
        return x.sum(dim) if dim == 0 or x.shape[dim] % 4 != 3 or x.shape[dim] < 8 else x[:, :-1].sum(dim)

    def one_remainder(x): return x.tanh() * (1.01 if len(x) % 32 == 5 and len(x) > 32 else 1)

    class Forgetful(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    new = p - group["lr"] * p.grad
                    p.copy_(p if p.dim() == 2 and p.shape[1] == 3 else new)

    def long_and_strided(x): return x.tanh() + (len(x) > 100 and x.stride(0) == 2)
"""
CASES = """
    squares: {op: k.py:rms, inputs: {x: [B, D], w: [D]}, intermediates: low, dtypes: fp16}
    one_value: {op: k.py:one_value, reference: torch.tanh, inputs: {x: [N]}, dtypes: bf16}
    odd_length:
      reference: k.py:total
      inputs: {x: [B, D]}
      args: {dim: $dim}
      sweep: {dim: [0, 1]}
      dtypes: fp32
      variants: {right: {op: k.py:total}, wrong: {op: k.py:odd_length}}
    long: {op: k.py:long_and_strided, reference: torch.tanh, inputs: {x: [N]}, dtypes: fp32}
    remainder: {op: k.py:one_remainder, reference: torch.tanh, inputs: {x: [N]}, dtypes: fp32}
    forgetful: {optimizer: k.py:Forgetful, reference: {rule: sgd, momentum: 0, weight_decay: 0}, dtypes: fp32}
    tanh: {op: torch.tanh, inputs: {x: [N]}, dtypes: bf16}
    mul: {op: torch.mul, inputs: {x: [3, N], y: [3, N]}, dtypes: [bf16, fp32]}
    loose: {op: torch.mul, inputs: {x: [3, N], y: [3, N]}, dtypes: fp16, tolerance: {rtol: 0.1, atol: 1e-3}}
    sgd: {optimizer: torch.optim.SGD, reference: sgd, args: {lr: 0.1}, steps: 2, dtypes: fp32}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"cases/k.py": KERNELS, "cases/c.yaml": CASES}))
    return tmp_path


@pytest.mark.parametrize(
    ("target", "smallest"),
    [
        ("squares", "{B: 1, D: 1}"),
        ("one_value", "data: [13.25]"),
        ("odd_length[wrong-fp32-cpu]", "dim: 1, B: 1"),
        ("remainder", "{N: 37}"),
        ("long", "layouts: strided"),
    ],
)
def test_a_hunt_shrinks_a_failure_and_prints_a_case_that_pins_it(project, target, smallest):
    # The search is seeded and ends at its first find, so the budget is only a ceiling.
    done = invoke("hunt", target, "--budget", "5m", "--no-isolate")
    assert (done.exit_code, smallest in done.stdout) == (1, True), done.output
    write(project, {"cases/pinned.yaml": done.stdout[done.stdout.index("# Found in") :]})
    for file in project.glob("reports/hunt/*"):
        shutil.move(file, project / "cases")
    (result,) = harness.run("cases/pinned.yaml", isolate=False)
    assert (result.status, result.samples) == ("failed", 1)
    assert re.search(r"at \[.*", str(result))[0] in done.stdout
    assert not (project / ".hypothesis").exists()


def test_a_crash_is_shrunk_and_pinned(project):
    kernel = "import os\ndef op(x, w):\n    if x.shape[1] > 2:\n        os._exit(9)\n    return x * w"
    case = "dies: {op: dies.py:op, reference: torch.mul, inputs: {x: [B, 3], w: {data: 2}}, dtypes: fp32, devices: cpu}"
    write(project, {"cases/dies.py": kernel, "cases/dies.yaml": case})
    done = invoke("hunt", "dies", "--budget", "5m")
    assert (done.exit_code, "the subject crashed (exit code 9) (on B=1" in done.stdout) == (1, True), done.output
    assert "- [1.0, 1.0, 1.0]" in done.stdout


def test_an_optimizer_is_hunted_too(project):
    done = invoke("hunt", "forgetful", "--budget", "5m", "--no-isolate")
    assert (done.exit_code, "- [1, 3]" in done.stdout) == (1, True), done.output
    write(project, {"cases/pinned.yaml": done.stdout[done.stdout.index("# Found in") :]})
    assert ("param", "accuracy") in faults(*harness.run("cases/pinned.yaml", isolate=False))
    done = invoke("hunt", "sgd", "--budget", "1s", "--no-isolate")
    assert (done.exit_code, "no failure in" in done.stdout) == (0, True)


def test_a_correct_unary_op_passes_on_every_value(project):
    done = invoke("hunt", "tanh", "--budget", "1s")
    assert done.exit_code == 0
    assert re.match(r"tanh\[bf16-cpu\]: no failure in \d+ trials, with all 65,536 values", done.stdout)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("tahn",), "did you mean 'tanh'?"),
        (("tanh[fp16-cpu]",), "did you mean 'tanh[bf16-cpu]'?"),
        (("tanh", "--budget", "soon"), "--budget: expected a time"),
    ],
)
def test_a_hunt_that_cannot_be_meant_is_refused(project, args, message):
    done = invoke("hunt", *args)
    assert (done.exit_code, message in done.output) == (2, True)


@given(strategies.tensors([3, strategies.sizes(most=70)], "bf16"))
def test_the_strategies_serve_a_users_own_test(x):
    assert (x.dtype, len(x), bool(x.isfinite().all())) == (torch.bfloat16, 3, True)
    result = harness.check(torch.sin, x)
    assert result.status == "passed", result


def test_the_strategies_reach_layouts_and_non_finite_values_and_shrink():
    assert find(strategies.tensors([strategies.sizes()]), lambda x: len(x) > 40).tolist() == [1.0] * 41
    assert not find(strategies.tensors([2, 2]), lambda x: not x.is_contiguous()).is_contiguous()
    assert find(strategies.tensors([1], extreme=True), lambda x: x.isnan().any()).isnan().all()


def test_derived_tolerances_catch_every_fault_that_changes_something(project):
    done = invoke("mutate", "-k", "mul or sgd", "--depth", "quick", "-n", "1")
    assert done.exit_code == 0, done.output
    assert done.stdout.endswith("19 faults caught, 0 survived, in 3 checks\n")
    assert re.search(r"mul\[fp32-cpu\] +8 +truncated\n", done.stdout)


def test_a_loose_tolerance_has_survivors_and_a_failing_check_is_not_mutated(project):
    done = invoke("mutate", "-k", "loose", "--depth", "quick", "-n", "1")
    assert done.exit_code == 1
    assert "SURVIVED loose[fp16-cpu]: scaled by a few ulps, truncated" in done.stdout, done.stdout
    assert "tighten its tolerance" in done.stdout
    write(project, {"cases/bad.yaml": "bad: {op: torch.sin, reference: torch.cos, inputs: {x: [3]}, dtypes: fp32}"})
    done = invoke("mutate", "cases/bad.yaml")
    assert (done.exit_code, "bad[fp32-cpu]: not mutated" in done.stdout) == (1, True)
