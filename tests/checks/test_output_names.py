"""What an output or an input is called never changes how it is judged."""

import pytest
import torch
from support import faults, randn, run_one

import harness

NAMES = ["grad", "out", "state", "param", "upstream", "want", "returned"]


def doubled(x, *, wrong_backward=False):
    return x + (x.detach() if wrong_backward else x)


@pytest.mark.parametrize("name", NAMES)
def test_an_output_of_any_name_has_its_gradient_checked(name):
    def check(**keys):
        return harness.check(lambda x: {name: doubled(x, **keys)}, randn(33), reference=lambda x: {name: 2 * x})

    assert check().status == "passed"
    assert [output.name for output in check().outputs] == [name, "grad.x"]
    assert faults(check(wrong_backward=True)) == {("grad.x", "accuracy")}


@pytest.mark.parametrize("name", NAMES)
def test_a_declared_output_of_any_name_is_that_result(name):
    keys = {"reference": lambda x: (x.sum(), 2 * x), "outputs": ["loss", name], "inputs": {"x": [33]}}
    right = run_one(op=lambda x: (x.sum(), doubled(x)), **keys)
    assert (right.status, [output.name for output in right.outputs]) == ("passed", ["loss", name, "grad.x"])
    assert faults(run_one(op=lambda x: (x.sum(), doubled(x, wrong_backward=True)), **keys)) == {("grad.x", "accuracy")}


@pytest.mark.parametrize("name", NAMES)
def test_a_mutated_input_of_any_name_has_the_gradients_checked(name):
    keys = {"reference": lambda x, y: y + 2 * x, "inputs": {"x": [33], name: [33]}, "mutates": name}

    def adding(**keys):
        def op(x, y):
            y.add_(doubled(x, **keys))

        return op

    right = run_one(op=adding(), **keys)
    assert (right.status, [output.name for output in right.outputs]) == ("passed", [name, "grad.x", f"grad.{name}"])
    assert faults(run_one(op=adding(wrong_backward=True), **keys)) == {("grad.x", "accuracy")}


def test_an_output_that_is_named_like_a_gradient_is_judged_beside_it():
    def check(factor, **keys):
        def op(x):
            return {"grad": {"x": doubled(x, **keys) + factor}}

        return harness.check(op, randn(33), reference=lambda x: {"grad": {"x": 2 * x + 1}})

    assert check(1).status == "passed"
    assert faults(check(2)) == {("returned.grad.x", "accuracy")}
    assert faults(check(1, wrong_backward=True)) == {("grad.x", "accuracy")}


def test_a_result_that_is_named_like_a_mutated_input_is_judged_beside_it():
    def with_total(factor):
        return lambda x, out: out.copy_(2 * x).sum() * factor

    keys = {"reference": with_total(1), "inputs": {"x": [33], "out": [33]}, "mutates": "out", "backward": False}
    assert run_one(op=with_total(1), **keys).status == "passed"
    assert faults(run_one(op=with_total(2), **keys)) == {("returned.out", "accuracy")}


@pytest.mark.parametrize(
    "returns", [lambda out: out, lambda out: None, torch.clone], ids=["itself", "nothing", "a copy"]
)
def test_an_op_may_return_the_buffer_that_it_filled(returns):
    keys = {"inputs": {"x": [33], "out": [33]}, "mutates": "out"}
    for reference in (lambda x, out: 2 * x, lambda x, out: out.copy_(2 * x)):
        result = run_one(op=lambda x, out: returns(out.copy_(2 * x)), reference=reference, **keys)
        assert result.status == "passed", result


def test_settings_for_an_output_called_grad_leave_the_gradients_alone():
    def op(x):
        return {"grad": doubled(x, wrong_backward=True) * 1.01}

    keys = {"op": op, "reference": lambda x: {"grad": 2 * x}, "inputs": {"x": [33]}}
    known = run_one(known=[{"reason": "it is scaled", "output": "grad"}], **keys)
    assert known.status == "failed"
    assert {failure.output for failure in known.failures if not failure.known} == {"grad.x"}


def test_an_input_called_upstream_is_not_taken_for_the_upstream_gradient():
    class IgnoresStrides(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.as_strided(grad.shape, grad.contiguous().stride()) * 2

    result = run_one(op=IgnoresStrides.apply, reference=lambda x: 2 * x, inputs={"upstream": [5, 7]})
    assert faults(result) == {("grad.upstream", "accuracy")}
