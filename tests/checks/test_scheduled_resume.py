"""A scheduler changes the learning rate through `param_groups`, after a resume too. Steps may be compiled."""

import runpy

import pytest
import torch
from support import faults, invoke, run_one, write

from harness.subjects import private

SHORT = {"reference": "sgd", "steps": 1, "values": "normal", "params": [[9]]}


class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def rate(self, group):
        return group["lr"]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.sub_(self.rate(group) * param.grad)


class KeepsTheLoadedRate(Descent):
    loaded = None

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = self.param_groups[0]["lr"]

    def rate(self, group):
        return self.loaded or group["lr"]


class ForgetsTheLoadedRate(Descent):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.param_groups[0]["lr"] *= 2


class HalvesWhenCompiled(Descent):
    def rate(self, group):
        return group["lr"] / 2 if torch.compiler.is_compiling() else group["lr"]


def test_a_rate_that_is_ignored_after_a_resume_fails_for_that():
    result = run_one(optimizer=KeepsTheLoadedRate, **SHORT)
    assert (result.status, faults(result)) == ("failed", {("param", "resume")})
    assert result.reason.startswith("after load_state_dict, a learning rate that is set through param_groups has no")
    assert run_one(optimizer=Descent, **SHORT).status == "passed"


def test_another_fault_of_a_resume_is_not_blamed_on_the_rate():
    known = [{"kind": "resume", "where": "scenario == 'resume'", "reason": "planted"}]
    assert run_one(optimizer=ForgetsTheLoadedRate, known=known, **SHORT).status == "known"


@pytest.fixture
def quickly_compiled(monkeypatch):
    """Dynamo traces the steps of the main scenario, and its graphs run as they are."""
    monkeypatch.setattr(private, "inductor", lambda graph, inputs: graph.forward)
    monkeypatch.setattr("harness.subjects.backends.compiled._first_compilation", lambda device: None)
    monkeypatch.setattr("harness.inputs.protocol.SCENARIOS", {})


@pytest.mark.usefixtures("quickly_compiled")
def test_compiled_steps_are_judged():
    assert run_one(optimizer=HalvesWhenCompiled, **SHORT).status == "passed"
    result = run_one(optimizer=HalvesWhenCompiled, backend="compile", **SHORT)
    assert (result.status, faults(result)) == ("failed", {("param", "accuracy")})
    assert run_one(optimizer=Descent, backend="compile", **SHORT).status == "passed"
    with torch.compiler.set_stance("force_eager"):
        assert "fell back to eager" in run_one(optimizer=Descent, backend="compile", **SHORT).reason


def test_its_repro_shows_a_wrapper_that_keeps_the_replaced_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrapper = """
        class Stale:
            def __init__(self, inner):
                self.inner, self.param_groups = inner, inner.param_groups

            def __getattr__(self, name):
                return getattr(self.inner, name)
    """
    keys = "wraps: torch.optim.SGD, reference: sgd, params: [[9]], steps: 1, dtypes: fp32, devices: cpu"
    write(tmp_path, {"stale.py": wrapper, "c.yaml": f"c: {{optimizer: 'stale.py:Stale', {keys}}}"})
    assert invoke("run", "c.yaml", "--no-isolate", "--depth", "quick").exit_code == 1
    (saved,) = (tmp_path / "reports/latest/failures").iterdir()
    assert "through param_groups has no effect" in invoke("replay", saved, "--no-isolate").output
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with pytest.raises(AssertionError, match="not equal"):
        runpy.run_path(str(saved / "repro.py"))
