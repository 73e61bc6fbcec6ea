"""A decision counts as idle only if no result can change with it."""

import pytest
import torch
from support import randn, with_accuracy
from taped import expected_of
from torch.nn import functional as F

import harness
from harness.checks.op.all_rows import AllRows
from harness.checks.op.reference import Ties
from harness.oracle.recorder import Recorder


def shifted_by(largest):
    def softmax(x, w):
        powers = (x * w - largest(x * w)).exp()
        return powers / powers.sum(-1, keepdim=True)

    return softmax


def online_sum(x, w):
    most, total = x.new_full((len(x), 1), -torch.inf), 0
    for scores in (x * w).split(10, -1):
        new = torch.maximum(most, scores.amax(-1, keepdim=True))
        most, total = new, total * (most - new).exp() + (scores - new).exp().sum(-1, keepdim=True)
    return total.log() + most


by_amax = shifted_by(lambda scores: scores.amax(-1, keepdim=True))
IDLE = {
    "amax": by_amax,
    "max": shifted_by(lambda scores: scores.max(-1, keepdim=True).values),
    "a detached max": shifted_by(lambda scores: scores.max(-1, keepdim=True).values.detach()),
    "online": online_sum,
    "a softplus": lambda x, w: F.softplus(x * w * 8),
    "a log-sigmoid": lambda x, w: F.logsigmoid(x * w),
    "the epsilon of a norm": lambda x, w: F.normalize(x * 1.1, dim=-1) * w,
}
LIVE = {
    "a maximum that counts": lambda x, w: x * w - (x * w).amax(-1, keepdim=True),
    "the same by max": lambda x, w: x * w - (x * w).max(-1, keepdim=True).values,
    "its index": lambda x, w: x.gather(-1, (x * w).max(-1, keepdim=True).indices) * w,
    "a sum that is not normalised": lambda x, w: (x * w - (x * w).amax(-1, keepdim=True)).exp().sum(-1),
    "a ReLU before": lambda x, w: by_amax((x * 1.1).relu(), w),
    "a ReLU after": lambda x, w: (by_amax(x, w) - 0.02).relu(),
    "a threshold": lambda x, w: by_amax(x, w) * (x * w > 0),
    "an epsilon within reach": lambda x, w: (x.square() + 0.1).clamp(min=0.0999) * w,
    "a sum that cancels beside its epsilon": lambda x, w: (x * w - x * w * 0.999).abs().add(1e-5).clamp(min=1e-6),
    "a floor": lambda x, w: by_amax(x, w) + (x * w).floor(),
    "a top-k": lambda x, w: by_amax(x, w).topk(3).values,
}


def first_look(op):
    inputs = {"x": randn(2000, 40, dtype=torch.bfloat16), "w": randn(2000, 1, dtype=torch.bfloat16, seed=1)}
    return expected_of(op, inputs, typical=True, rough=True)


@pytest.mark.parametrize("name", [*IDLE, *LIVE])
def test_a_first_look_takes_one_run_only_if_all_decisions_are_idle(name):
    expected = first_look((IDLE | LIVE)[name])
    assert expected.findings.has_decisions
    assert (expected.spreads["x"].jumps is None) == (name in IDLE)
    assert expected.thorough.spreads["x"].jumps is not None


@pytest.mark.parametrize("op", IDLE.values(), ids=IDLE)
def test_that_run_errs_as_a_pair_does(op, monkeypatch):
    alone = [float(spread.errors[0].norm()) for spread in first_look(op).spreads.values()]
    monkeypatch.setattr(Recorder, "decided_keys", lambda self, outputs: None)
    assert first_look(op).may_jump
    assert alone == pytest.approx([float(one.errors[0].norm()) for one in first_look(op).spreads.values()], rel=0.15)


def best_two(x, w, labels):
    return (x @ w.T).topk(2).values.square().mean()


def best_of_inputs(x, w, labels):
    return (x @ w.T).gather(1, x.argmax(-1, keepdim=True)).square().mean()


@pytest.mark.parametrize(
    ("loss", "backward", "wanted"),
    [
        (lambda x, w, labels: F.nll_loss(by_amax(x @ w.T, 1).log(), labels), True, Ties()),
        (lambda x, w, labels: F.cross_entropy((x @ w.T).relu(), labels), True, Ties(in_backward=True)),
        (with_accuracy, True, Ties(in_forward=True)),
        (best_two, True, Ties(in_forward=True, in_backward=True)),
        (best_two, False, Ties(in_forward=True, in_backward=True)),
        (best_of_inputs, True, Ties(in_forward=True, in_backward=True)),
    ],
)
def test_the_rows_of_a_large_loss_show_which_results_a_tie_can_change(loss, backward, wanted, monkeypatch):
    seen, saw = [], AllRows.saw
    monkeypatch.setattr(AllRows, "saw", lambda *args: seen.append(args[2].found) or saw(*args))
    inputs = randn(2048, 32), randn(500, 32, seed=1) / 5, torch.arange(2048) % 500
    assert harness.check(loss, *inputs, backward=backward, max_memory="32MiB").status == "passed"
    assert (seen[0].sample.rows is not None, seen[0].expected.ties) == (True, wanted)
