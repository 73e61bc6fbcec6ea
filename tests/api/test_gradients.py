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


def doubling(backward):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

    Double.backward = staticmethod(lambda ctx, grad: backward(grad))
    return Double.apply


def test_the_callers_upstream_gradient_is_the_one_that_is_judged():
    x, upstream = randn(4, 33), 100 * randn(4, 33, seed=1)

    def check(backward, **keys):
        return harness.check(doubling(backward), x, reference=lambda x: 2 * x, **keys)

    def clipping(grad):
        return 2 * grad.clamp(-50, 50)

    assert (check(clipping).status, check(lambda grad: 2 * grad, upstream=upstream).status) == ("passed", "passed")
    assert faults(check(clipping, upstream=upstream)) == {("grad.input", "accuracy")}
    assert check(clipping, upstream=0 * upstream).status == "inconclusive"
    assert "its gradient [33]" in check(clipping, upstream=upstream[0]).reason


@pytest.mark.parametrize("upstream", [randn(33, 4).t(), randn(33).expand(4, 33)])
def test_an_upstream_gradient_keeps_its_strides(upstream):
    def check(backward):
        return harness.check(doubling(backward), randn(4, 33), reference=lambda x: 2 * x, upstream=upstream)

    assert check(lambda grad: 2 * grad).status == "passed"
    assert faults(check(lambda grad: 2 * grad.as_strided(grad.shape, (33, 1)))) == {("grad.input", "accuracy")}


def test_each_output_may_have_its_own_upstream_gradient_or_none():
    def check(upstream, **keys):
        op, reference = lambda x: (x.sin(), scaled(2)(x)), lambda x: (x.sin(), x.clone())
        return harness.check(op, randn(33), reference=reference, upstream=upstream, **keys)

    grad = randn(33, seed=1)
    assert [check([grad, None]).status, check((None, grad)).status] == ["passed", "failed"]
    assert [check({name: grad}, outputs=["a", "b"]).status for name in "abc"] == ["passed", "failed", "error"]
    assert check(grad).status == "passed"
    with_extra = harness.check(lambda x: (x.sin(), x.sum()), randn(33), reference=torch.sin, upstream=grad)
    assert with_extra.status == "passed"


def test_a_sample_that_is_judged_by_rows_takes_those_rows_of_the_upstream_gradient():
    def check(factor):
        keys = {"reference": torch.tanh, "upstream": randn(1024, 64, seed=1), "max_memory": "16MiB"}
        return harness.check(lambda x: scaled(factor)(x).tanh(), randn(1024, 64), **keys)

    assert (check(1).status, faults(check(1.001))) == ("passed", {("grad.x", "accuracy")})
    assert "rows" in str(check(1))


def test_an_input_that_also_reaches_the_result_in_another_way_is_not_left_out():
    def focal(x, y, factor=1, hold=torch.clone):
        return F.binary_cross_entropy_with_logits(scaled(factor)(x), y, weight=hold(x.sigmoid()))

    def by_hand(x, y):
        return (F.binary_cross_entropy_with_logits(scaled(2)(x), y, reduction="none") * x.sigmoid()).mean()

    inputs = randn(4, 33), randn(4, 33, seed=1).sigmoid()
    for side, op, reference in (("subject", focal, by_hand), ("reference", by_hand, focal)):
        result = harness.check(op, *inputs, reference=reference)
        assert result.status == "error"
        assert f"x also reaches the {side}'s result" in str(result)
    assert harness.check(focal, *inputs, args={"hold": torch.detach}).status == "passed"


@pytest.mark.parametrize(
    ("op", "upstream", "hidden"),
    [
        (lambda x, w: x.softmax(-1) + w, torch.ones(4, 33), "grad.x"),
        (lambda x, w: (x.sin(), w.sin()), randn(4, 33), "grad.w"),
        (lambda x, w: (x * w).half(), torch.full((4, 33), 1e-9), "grad.x, grad.w"),
    ],
)
def test_an_upstream_gradient_that_hides_a_backward_is_no_pass(op, upstream, hidden):
    result = harness.check(op, randn(4, 33, seed=1), randn(33, seed=2), upstream=upstream)
    assert result.status == "inconclusive"
    assert f"makes {hidden} zero" in result.reason


def test_a_gradient_that_is_zero_under_any_upstream_gradient_still_passes():
    def shifted(x, shift):
        return (x + shift).softmax(-1)

    assert harness.check(shifted, randn(4, 33), randn(4, 1), upstream=randn(4, 33, seed=1)).status == "passed"
