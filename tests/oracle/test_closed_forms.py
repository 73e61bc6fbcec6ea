"""A closed form gives the bound and the findings of its slow twin, which follows the op's decomposition."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import randn
from torch.nn import functional as F

from harness.oracle import closed_forms, decompositions, tracker
from harness.oracle.expectation import Expectation


def masked(x, value):
    return x + torch.zeros(x.shape[-2:]).masked_fill(torch.ones(x.shape[-2:]).triu(1) > 0, value)


OPS = {
    "softmax": lambda x, w: x.softmax(-1),
    "softmax over the first": lambda x, w: x.softmax(0),
    "softmax with a mask of -inf": lambda x, w: masked(x, -torch.inf).softmax(-1),
    "softmax with a finite mask": lambda x, w: masked(x, torch.finfo(torch.float32).min).softmax(-1),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "log_softmax": lambda x, w: x.log_softmax(1),
    "gelu": lambda x, w: F.gelu(x),
    "gelu by tanh": lambda x, w: F.gelu(x, approximate="tanh"),
    "silu": lambda x, w: F.silu(x),
    "weight norm": lambda x, w: torch._weight_norm(x, x[:, :1, :1] + 2, 0),
    "weight norm by columns": lambda x, w: torch._weight_norm(x, w.view(1, 1, -1), 2),
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "layer norm with no bias": lambda x, w: F.layer_norm(x, w.shape, w),
    "layer norm over two dimensions": lambda x, w: F.layer_norm(x.transpose(0, 1), x.transpose(0, 1).shape[1:]),
}
# Some of their steps are beyond any closed form.
ODD_OPS = {
    "log_softmax with a mask": lambda x, w: masked(x, -torch.inf).log_softmax(-1),
    "softmax of a row that is all masked": lambda x, w: (masked(x, -torch.inf).mT.flip(-1)[..., :1]).softmax(-1),
    "layer norm with no epsilon": lambda x, w: F.layer_norm(x * 0, w.shape, eps=0),
    "layer norm of one row": lambda x, w: F.layer_norm(x[0, 0], w.shape, w, w),
    "layer norm with a gate": lambda x, w: F.layer_norm(x, w.shape, (w - 30).sigmoid()),
    "gelu of a number": lambda x, w: F.gelu(x.sum()),
    "silu beyond fp32": lambda x, w: F.silu(x * 1e38),
    "softmax of nothing": lambda x, w: x[:0].softmax(-1),
}


def traced(op, inputs, *, is_computed, **keys):
    """`is_computed` gives the op operands that have errors of their own, forward and backward."""

    def program(wide):
        x, w, upstream = wide["x"].requires_grad_(), wide["w"].requires_grad_(), wide["upstream"]
        out = op(x * w, w * 3) * 3 if is_computed else op(x, w)
        upstream = upstream.flatten()[: out.numel()].view(out.shape)
        grads = torch.autograd.grad(out, [x, w], upstream, materialize_grads=True)
        return dict(zip(["out", "x", "w"], [out, *grads], strict=True))

    expected = Expectation(program, inputs, inputs["x"].dtype, **keys)
    bounds = [expected.bound(key, level) for key in expected.outputs for level in ("fp32", "low")]
    return expected.findings, bounds


def drawn(dtype, scale, width):
    x, upstream = (randn(3, 5, width, seed=seed) for seed in (0, 1))
    return {"x": (x * scale).to(dtype), "w": randn(width, seed=2).to(dtype), "upstream": upstream.to(dtype)}


@given(
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    scale=st.sampled_from([0.0, 1e-6, 1.0, 8.0, 1e3]),
    width=st.sampled_from([1, 3, 40]),
    is_computed=st.booleans(),
    textbook=st.booleans(),
)
@pytest.mark.parametrize("op", [*OPS.values(), *ODD_OPS.values()], ids=[*OPS, *ODD_OPS])
def test_a_closed_form_agrees_with_its_twin(op, dtype, scale, width, is_computed, textbook):
    inputs = drawn(dtype, scale, width)
    findings, bounds = traced(op, inputs, is_computed=is_computed, textbook=textbook)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracker, "FORMULAS", {})
        twin_findings, twin_bounds = traced(op, inputs, is_computed=is_computed, textbook=textbook)
    # A closed form holds its values in float32, so their roundings lean a little differently.
    assert dataclasses.replace(findings, fewest_with_backward=twin_findings.fewest_with_backward) == twin_findings
    assert findings.fewest_with_backward == pytest.approx(twin_findings.fewest_with_backward, rel=0.1)
    for bound, twin_bound in zip(bounds, twin_bounds, strict=True):
        # A gate below float32's range is zero in a closed form, and so gets no slack there.
        torch.testing.assert_close(bound, twin_bound, rtol=0.03, atol=1e-24)


def test_ordinary_values_take_every_closed_form(monkeypatch):
    taken = {}

    def noted(call, observer):
        errors = closed_forms.closed_errors(call, observer)
        taken[call.op.name] = taken.get(call.op.name, True) and errors is not None
        return errors

    monkeypatch.setattr(tracker, "closed_errors", noted)
    for op in OPS.values():
        traced(op, drawn(torch.float16, 1.0, 40), is_computed=False)
    assert taken == dict.fromkeys(closed_forms.FORMULAS, True)


TARGETS = torch.tensor([3, 0, 39, 7, 3])
LOSSES = {
    "rows": lambda x, keys: F.cross_entropy(x[0], TARGETS, **keys),
    "ignored rows": lambda x, keys: F.cross_entropy(x[0], TARGETS, ignore_index=3, **keys),
    "one row": lambda x, keys: F.cross_entropy(x[0, 0], TARGETS[0], **keys),
    "one ignored row": lambda x, keys: F.nll_loss(x[0, 0], TARGETS[0], ignore_index=3, **keys),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_that_follows_only_its_targets_has_the_bound_of_torchs_formula(loss, has_weights, reduction):
    def op(x, w):
        return loss(x, {"reduction": reduction, "weight": w.detach().abs() if has_weights else None})

    inputs = drawn(torch.bfloat16, 1.0, 40)
    findings, bounds = traced(op, inputs, is_computed=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(decompositions._OWN, "nll_loss_backward")
        twin_findings, twin_bounds = traced(op, inputs, is_computed=True)
    assert findings.notes == twin_findings.notes == ()
    torch.testing.assert_close(bounds, twin_bounds, rtol=1e-5, atol=0)
