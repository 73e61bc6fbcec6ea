"""Which inputs get a gradient, and which upstream gradient they get it from."""

import pytest
import torch
import torch.nn.functional as F
from support import faults, randn, run_one, scaled

import harness


def gradients(result):
    return [output.name for output in result.outputs if output.name.startswith("grad.")]


def test_grad_chooses_inputs_by_name_or_position():
    def check(**keys):
        op, inputs = lambda x, ws: x * scaled(2)(ws[0]) * ws[1], (randn(33), [randn(33, seed=1), randn(33, seed=2)])
        return harness.check(op, *inputs, reference=lambda x, ws: x * ws[0] * ws[1], **keys)

    chosen = check(grad=[0, "ws.1"])
    assert (chosen.status, gradients(chosen)) == ("passed", ["grad.x", "grad.ws.1"])
    assert faults(check(grad="ws")) == {("grad.ws.0", "accuracy")}
    assert (check(grad="wz").status, "unknown float input 'wz'" in check(grad="wz").reason) == ("error", True)
    with pytest.raises(harness.CaseError, match="backward=False"):
        check(grad=False)


def test_grad_chooses_a_modules_parameters_too():
    layers = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 3))
    assert gradients(harness.check(layers, randn(4, 6), grad="1")) == ["grad.1.weight", "grad.1.bias"]


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_are_a_note_and_the_other_gradients_are_judged(training):
    def check(factor):
        def norm(x, mean, variance, w, factor=factor):
            return F.batch_norm(x, mean, variance, scaled(factor)(w), training=training)

        inputs = randn(8, 4, 5), randn(4), randn(4).abs() + 0.5, randn(4, seed=1)
        keys = {"mutates": ["mean", "variance"]} if training else {}
        return harness.check(norm, *inputs, reference=lambda *inputs: norm(*inputs, factor=1), **keys)

    right = check(1)
    assert (right.status, right.samples, gradients(right)) == ("passed", 2, ["grad.x", "grad.w"])
    assert "torch does not differentiate by mean, variance, so no such gradient was checked" in right.notes
    assert faults(check(1.001)) == {("grad.w", "accuracy")}


def test_class_weights_need_no_key_in_a_case():
    inputs = {"x": [8, 5], "target": {"shape": [8], "integers": [0, 5]}, "weight": {"shape": [5], "range": [1, 2]}}

    def check(factor):
        return run_one(
            op=lambda x, *rest: F.cross_entropy(scaled(factor)(x), *rest), reference=F.cross_entropy, inputs=inputs
        )

    assert (check(1).status, faults(check(1.001))) == ("passed", {("grad.x", "accuracy")})


def test_a_derivative_that_only_one_side_lacks_is_an_error():
    a, x = randn(33).abs() + 1, randn(33, seed=1).abs()
    both = harness.check(torch.igamma, a, x)
    assert (both.status, gradients(both)) == ("passed", ["grad.input1"])
    assert harness.check(torch.igamma, a, x, reference=lambda a, x: torch.igamma(a.detach(), x)).status == "error"
