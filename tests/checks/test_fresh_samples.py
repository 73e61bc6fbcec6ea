"""A marginal statistical failure is reported only if fresh samples show it too."""

import pytest
import torch
from support import faults, output, randn, with_gradient

import harness
from harness.checks.op import fresh
from harness.checks.op.reference import OpExpectation
from harness.inputs import derived
from harness.inputs.derived import nearby
from harness.inputs.sample import Sample, Signature, Where
from harness.oracle.tape import Tape
from harness.oracle.tracing import Tracer
from harness.verdict import statistics


def block(x, a, b, c):
    return ((x @ a / 4).tanh() @ b / 4).tanh() @ c


INPUTS = [randn(rows, 16, dtype=torch.bfloat16, seed=seed) for seed, rows in enumerate((40, 16, 16, 16))]
SIGNS = torch.ones(16).masked_fill(torch.arange(16) % 2 == 0, -1)
FAULTS = {
    "gain": lambda out: out + 0.013 * (out - out.detach()),
    "rms": lambda out: out + 0.016 * SIGNS,
    "slice": lambda out: out + 0.04 * SIGNS * (torch.arange(40) == 39)[:, None],
}


def check(fault, applies):
    def kernel(*inputs):
        out = block(*(tensor.float() for tensor in inputs))
        return (fault(out) if applies(inputs[0].bfloat16()) else out).to(inputs[0].dtype)

    return harness.check(kernel, *INPUTS, reference=block)


@pytest.mark.parametrize("name", FAULTS)
def test_an_error_that_recurs_fails_and_one_that_does_not_passes(name):
    assert {failure.pooled for failure in check(FAULTS[name], lambda x: True).failures} == {name}
    assert check(FAULTS[name], lambda x: torch.equal(x, INPUTS[0])).status == "passed"


def test_a_clear_failure_needs_no_second_look():
    assert faults(check(lambda out: out * 1.03, lambda x: torch.equal(x, INPUTS[0]))) >= {("out", "accuracy")}


def test_a_kernel_that_refuses_other_values_is_judged_on_the_given_ones():
    def applies(x):
        assert torch.equal(x, INPUTS[0])
        return True

    assert faults(check(FAULTS["rms"], applies)) == {("out", "accuracy")}
    assert check(lambda out: out, applies).status == "passed"


def test_fresh_values_keep_masks_ties_and_the_range():
    values = randn(50, 50, dtype=torch.float16).clamp(-1.3, 1.3)
    tensors = {"x": values + values.T, "mask": torch.tensor([0, 1, -torch.inf, 3]).half(), "at": torch.arange(3)}
    moved = nearby(Sample(Where(), {}, tensors, Signature({})), 0).tensors
    assert torch.equal(moved["mask"], tensors["mask"])
    assert torch.equal(moved["at"], tensors["at"])
    assert torch.equal(moved["x"], moved["x"].T)
    assert moved["x"].abs().max() <= tensors["x"].abs().max()
    assert (moved["x"] != tensors["x"]).double().mean() > 0.9
    torch.testing.assert_close(moved["x"], tensors["x"], rtol=2**-9, atol=2**-23)


def test_a_large_tensor_moves_as_a_small_one_does(monkeypatch):
    values = randn(300, 300, dtype=torch.bfloat16)
    values[0, :3] = torch.tensor([0, -torch.inf, 2])
    sample = Sample(Where(), {}, {"x": values.mT}, Signature({}))
    looked_up = nearby(sample, 1).tensors["x"]
    monkeypatch.setattr(derived, "_ALL_VALUES", 2**20)
    assert torch.equal(looked_up, nearby(sample, 1).tensors["x"])


@pytest.mark.parametrize("name", FAULTS)
def test_fresh_samples_show_the_same_from_the_tape_as_from_the_code(name, monkeypatch):
    def evidence(*args, original=fresh.FreshSamples.evidence):
        shown.append([one.subject for one in original(*args)])
        return original(*args)

    shown = []
    monkeypatch.setattr(fresh.FreshSamples, "evidence", evidence)
    check(FAULTS[name], lambda x: True)
    from_tape, shown = shown, []
    monkeypatch.setattr(fresh, "OpExpectation", lambda *args, steps_of, **keys: OpExpectation(*args, **keys))
    check(FAULTS[name], lambda x: True)
    assert from_tape[0]
    torch.testing.assert_close(from_tape, shown)


def test_a_forward_in_doubt_gets_the_same_evidence_without_its_backward_emulated(monkeypatch):
    def evidence(self, *args, original=fresh.FreshSamples.evidence):
        found = original(self, *args)
        shown.append([(one.subject, one.correct) for one in found])
        emulated.update(key for run in self._runs for key in run.found)
        return found

    shown, emulated = [], set()
    monkeypatch.setattr(fresh.FreshSamples, "evidence", evidence)
    assert faults(check(FAULTS["rms"], lambda x: True)) == {("out", "accuracy")}
    assert list(map(str, emulated)) == ["out"]
    forward_only, shown = shown, []
    monkeypatch.setattr(Tape, "forward_only", lambda tape: tape)
    monkeypatch.setattr(Tracer, "with_upstream", lambda self, program, upstream: self.with_program(program))
    check(FAULTS["rms"], lambda x: True)
    assert len(emulated) > 1
    torch.testing.assert_close(forward_only[0], shown[0])


def attention(q, k, v, log_scale):
    return (q @ k.T * log_scale.exp() / 4).softmax(-1) @ v


def check_scale(reference, factor, seed):
    def kernel(q, k, v, log_scale):
        wrong = with_gradient(log_scale.float(), lambda grad: grad * factor)
        return reference(q.float(), k.float(), v.float(), wrong).to(q.dtype)

    inputs = *randn(3, 32, 16, dtype=torch.bfloat16, seed=seed), torch.tensor(0.25).bfloat16()
    return harness.check(kernel, *inputs, reference=reference)


@pytest.mark.parametrize("seed", [5, 10])
def test_the_gradient_of_a_scalar_fails_at_twice_its_stated_resolution(seed):
    correct = check_scale(attention, 1.0, seed)
    assert correct.status == "passed", correct
    factor = 1 + 2 * output(correct, "grad.log_scale").resolution
    assert faults(check_scale(attention, factor, seed)) == {("grad.log_scale", "accuracy")}


def test_the_fresh_samples_of_a_loss_weigh_alike_whatever_their_upstream_gradient(monkeypatch):
    def loss(*inputs):
        return attention(*inputs).square().mean()

    def noticing(samples, original=statistics._weights):
        if len(samples) > 1:
            weights.extend(original(samples))
        return original(samples)

    weights = []
    monkeypatch.setattr(statistics, "_weights", noticing)
    factor = 1 + 2 * output(check_scale(loss, 1.0, seed=0), "grad.log_scale").resolution
    assert faults(check_scale(loss, factor, seed=0)) == {("grad.log_scale", "accuracy")}
    assert len(weights) >= 4
    assert weights == pytest.approx([1.0] * len(weights), rel=0.2)
