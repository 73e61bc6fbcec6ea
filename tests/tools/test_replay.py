"""Every failure leaves a script that shows it in plain torch, and inputs that `harness replay` judges again."""

import json
import runpy
import shutil
import sys

import pytest
import torch
from support import ROOT, cli, command, invoke, run_one, set_aside, write

import harness

KERNELS = """
    import ctypes, os
    import torch

    def broken():
        return "MENDED" not in os.environ

    def double(x): return x * 2
    def scaled(x): return x * (2.01 if broken() else 2)
    def ignores_strides(x): return (x.as_strided(x.shape, x.contiguous().stride()) if broken() else x) * 2
    def not_finite(x): return x * 2 / (0 if broken() else 1)
    def squeezes(x): return (x * 2)[0 if broken() else ...]
    def widens(x): return (x * 2).to(torch.float64 if broken() else x.dtype)
    def mutates(x): return (x.detach().mul_(2) if broken() else x * 2) + 0 * x
    def raises(x): return x * 2 if len(x) < 100 or not broken() else 1 / 0
    def wrong_gradient(x): return x + (x.detach() if broken() else x)

    def scribbles(x):
        ctypes.memset(x.data_ptr() + x.numel() * 4, 0, 4 * broken() * x.is_contiguous())
        return x * 2

    def unwritten(x):
        out = torch.empty_like(x)
        out[:-1 if broken() else None] = x[:-1 if broken() else None] * 2
        return out

    def several(xs, *, scale, shift):
        return {"total": sum(xs) * scale, "first": xs[0] + shift * (2 if broken() else 1)}

    def several_right(xs, *, scale, shift):
        return {"first": xs[0] + shift, "total": sum(xs) * scale}

    def truncates(x):
        exact = x.float() * 1.3
        return ((exact.view(torch.int32) >> 16 << 16).view(torch.float32) if broken() else exact).to(x.dtype)

    def times(x): return x * 1.3

    def dithered(exact, noise):
        return ((exact.view(torch.int32) + noise) >> 16 << 16).view(torch.float32)

    def rounds(x, faulty):
        exact = x.float() * 1.3
        noise = torch.randint(2**16, x.shape, dtype=torch.int32)
        return dithered(exact, faulty(noise) if broken() else noise).to(x.dtype)

    def to_nearest(x): return rounds(x, lambda noise: 2**15)
    def too_little_noise(x): return rounds(x, lambda noise: noise // 2)
    def rarely_far(x): return rounds(x, lambda noise: noise + (noise < 300) * 2**18)

    def on_threads(x): return x * (2.01 if broken() and torch.get_num_threads() == 3 else 2)

    class Spoils(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return x * 2
        @staticmethod
        def backward(ctx, grad): return grad.mul_(2) if broken() else grad * 2

    def spoils_upstream(x): return Spoils.apply(x)

    def named_grad(x): return {"grad": x * (2.01 if broken() else 2)}
    def named_grad_right(x): return {"grad": x * 2}

    class Linear(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight, self.bias.detach() if broken() else self.bias)

    class Late(torch.optim.SGD):
        def step(self, closure=None):
            self.steps = getattr(self, "steps", 0) + 1
            if self.steps != 2 or not broken():
                super().step(closure)

    class Forgetful(torch.optim.SGD):
        def load_state_dict(self, saved):
            super().load_state_dict({**saved, "state": {}} if broken() else saved)

    def crashes(x):
        return os.abort() if broken() and len(x) > 100 else x * 2
"""
SIMPLE = [
    "scaled",
    "ignores_strides",
    "not_finite",
    "squeezes",
    "widens",
    "mutates",
    "raises",
    "wrong_gradient",
    "scribbles",
    "unwritten",
    "on_threads",
    "spoils_upstream",
]
VARIANTS = ", ".join(f"{name}: {{op: kernels.py:{name}}}" for name in SIMPLE)
CASES = f"""
    op:
      reference: kernels.py:double
      inputs: {{x: [B, 3]}}
      dtypes: fp32
      variants: {{{VARIANTS}}}
    several:
      op: kernels.py:several
      reference: kernels.py:several_right
      inputs: {{xs: {{shape: [3], count: 2}}, shift: {{shape: [], keyword: true}}}}
      args: {{scale: $s}}
      sweep: {{s: [0.5]}}
      dtypes: fp16
    bias: {{op: kernels.py:truncates, reference: kernels.py:times, inputs: {{x: [N]}}, intermediates: low, dtypes: bf16,
            backward: false}}
    random:
      reference: kernels.py:times
      inputs: {{x: [4099]}}
      rounding: stochastic
      dtypes: bf16
      backward: false
      variants:
        to_nearest: {{op: kernels.py:to_nearest}}
        too_little_noise: {{op: kernels.py:too_little_noise}}
        rarely_far: {{op: kernels.py:rarely_far}}
    named: {{op: kernels.py:named_grad, reference: kernels.py:named_grad_right, inputs: {{want: [3]}}, dtypes: fp32}}
    module: {{module: kernels.py:Linear, reference: torch.nn.Linear, init: [3, 2], inputs: {{x: [B, 3]}}, dtypes: fp32}}
    sgd:
      reference: sgd
      args: {{lr: 0.1, momentum: 0.9}}
      params: [[3]]
      steps: 2
      dtypes: fp32
      variants: {{late: {{optimizer: kernels.py:Late}}, forgetful: {{optimizer: kernels.py:Forgetful}}}}
"""
NAMES = [f"op-{name}-fp32" for name in SIMPLE]
NAMES += ["several-fp16", "bias-bf16", "module-fp32", "sgd-late-fp32", "sgd-forgetful-fp32", "named-fp32"]
NAMES += [f"random-{name}-bf16" for name in ("to_nearest", "too_little_noise", "rarely_far")]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("project"), {"cases/kernels.py": KERNELS, "cases/c.yaml": CASES})
    results = harness.run(folder / "cases", device="cpu", depth="quick", isolate=False, threads=3, out=folder / "out")
    assert all(result.replay.startswith("harness replay ") for result in results)
    return folder


def replay(*args):
    return invoke("replay", *map(str, args), "--no-isolate")


def run_script(path):
    before, threads = list(sys.path), torch.get_num_threads()
    try:
        with set_aside("kernels"):
            runpy.run_path(str(path))
    finally:
        sys.path[:] = before
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", NAMES)
def test_the_script_and_the_replay_fail_until_the_code_is_mended(project, name, monkeypatch):
    folder = project / "out/failures" / f"{name}-cpu"
    saved = json.loads((folder / "failure.json").read_text())["result"]
    assert "harness" not in (folder / "repro.py").read_text().replace(str(project), "")
    with pytest.raises(ZeroDivisionError if "raises" in name else AssertionError):
        run_script(folder / "repro.py")
    done = replay(folder)
    assert done.exit_code == 1, done.output
    for failure in saved["failures"][:1]:
        assert failure["index"] is None or f"at {failure['index']}: got {float(failure['got']):.3g}"[:-2] in done.output

    monkeypatch.setenv("MENDED", "1")
    run_script(folder / "repro.py")
    assert replay(folder).exit_code == 0


def test_a_crash_is_saved_and_its_script_needs_no_harness(tmp_path):
    cases = "c: {op: kernels.py:crashes, reference: kernels.py:double, inputs: {x: [N, 3]}}"
    write(
        tmp_path, {"cases/kernels.py": KERNELS, "cases/c.yaml": cases, "reports/latest/failures/old/failure.json": ""}
    )
    done = cli(tmp_path, "run", "--device", "cpu", "--dtype", "fp32", "--depth", "quick", "-n", "1")
    assert "replay  harness replay reports/latest/failures/c-fp32-cpu\n" in done.stdout, done.output
    assert [path.name for path in tmp_path.glob("reports/latest/failures/*")] == ["c-fp32-cpu"]
    moved = shutil.move(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    script = f"{moved}/reports/latest/failures/c-fp32-cpu/repro.py"
    hidden = "import sys, runpy; sys.modules.update(harness=None, safetensors=None); runpy.run_path(sys.argv[1])"
    installed = write(tmp_path.with_name(f"{tmp_path.name}-site"), {"kernels.py": "'Another package of that name.'"})
    assert command(tmp_path.parent, sys.executable, "-c", hidden, script, PYTHONPATH=str(installed)).returncode == -6
    done = cli(moved, "replay", "reports/latest/failures/c-fp32-cpu")
    assert (done.returncode, "the subject crashed (SIGABRT) (on N=130" in done.stdout) == (1, True)


def test_what_cannot_be_replayed_is_named(project, tmp_path):
    folder = shutil.copytree(project / "out/failures/op-scaled-fp32-cpu", tmp_path / "deep/copy")
    description = json.loads((folder / "failure.json").read_text())
    (folder / "failure.json").write_text(json.dumps({**description, "files": ["gone.yaml"]}))
    assert "give its path after the folder" in replay(folder).output
    assert replay(folder, project / "cases").exit_code == 1
    (folder / "tensors.safetensors").write_bytes(b"short")
    done = replay(folder, project / "cases")
    assert (done.exit_code, "is damaged" in done.output) == (2, True)
    assert "did you mean" in replay(tmp_path).output


@pytest.mark.parametrize("name", ["op", "optimizer"])
def test_a_saved_failure_of_format_1_still_replays(name):
    done = replay(ROOT / f"tests/stored/failures_1/failures/{name}-fp32-cpu")
    assert (done.exit_code, "its tolerance" in done.output) == (1, True), done.output


def dropped(x):
    return x[..., : x.shape[-1] // 16 * 16].sum(-1)


def stale_tail(x):
    return torch.cat([x[..., : x.shape[-1] // 16 * 16].exp(), x[..., x.shape[-1] // 16 * 16 :]], -1)


@pytest.mark.parametrize(
    ("op", "reference", "pattern"),
    [
        (stale_tail, torch.exp, "only in the tail: the last 7 elements of each row"),
        (dropped, lambda x: x.sum(-1), "fails only where D is not a multiple of 16"),
        (lambda x: x.exp() * 1.003, torch.exp, "a constant factor: 1.003 times the reference"),
        (lambda x: x * 0, torch.exp, "always zero"),
        (lambda x: x.exp() + 0.01, torch.exp, "always too large in magnitude"),
        (lambda x: x * 1e38 * 100 / 1e38, lambda x: x * 100, "overflow: it is infinite where the reference is finite"),
        (lambda x: x.exp() + (x.shape[-1] > 100), torch.exp, "fails only where D >= 130"),
        (lambda x: x.exp() + (x.stride(-1) == 2), torch.exp, "fails only with layout strided"),
    ],
)
def test_the_message_names_the_pattern(op, reference, pattern):
    result = run_one(
        op=op, reference=reference, inputs={"x": [3, "D"]}, depth="standard", values="normal", backward=False
    )
    assert pattern in result.failures[0].pattern


def test_noise_has_no_pattern():
    def noisy(x):
        return x.exp() * (1 + 1e-3 * (x * 1000).sin())

    assert run_one(op=noisy, reference=torch.exp, inputs={"x": ["B", "D"]}, backward=False).failures[0].pattern == ""
