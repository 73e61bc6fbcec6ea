"""A large and shallow reference is emulated one output at a time, and gives what all its outputs together would."""

import gc

import pytest
import torch
from support import faults, randn
from torch.nn import functional as F

import harness
from harness.checks.op import fresh
from harness.oracle import expectation, pruning
from harness.oracle.gradients import attach
from harness.oracle.rounding import Roundings

ROWS, WIDTH = 256, 512


def bf16(*shape, seed=0):
    return randn(*shape, dtype=torch.bfloat16, seed=seed)


def expected_of(op, *inputs):
    def program(wide):
        leaves = {name: attach(tensor) for name, tensor in wide.items()}
        out = op(*wide.values())
        grads = torch.autograd.grad(out, list(leaves.values()), upstream)
        return {"out": out, **dict(zip(leaves, grads, strict=True))}

    upstream = bf16(*op(*inputs).shape, seed=9).double()
    return expectation.Expectation(program, dict(zip("xwb", inputs, strict=False)), torch.bfloat16, typical=True)


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def norm_inputs():
    return bf16(ROWS, WIDTH), bf16(WIDTH, seed=1), bf16(WIDTH, seed=2)


def written_in_place(x, w, b):
    out = x * w
    out[1::2].mul_(b)
    return out


@pytest.mark.parametrize("op", [layer_norm, written_in_place])
def test_an_output_alone_has_the_spread_that_it_has_among_all(op, monkeypatch):
    monkeypatch.setattr(pruning, "_MOST_WORK", 4)
    alone = expected_of(op, *norm_inputs())
    assert [alone.emulated_with(key) for key in alone.outputs] == [["out"], ["x"], ["w"], ["b"]]
    monkeypatch.setattr(pruning, "_MOST_WORK", 0)
    together = expected_of(op, *norm_inputs())
    assert together.emulated_with("w") == ["out", "x", "w", "b"]
    for key in alone.outputs:
        ratios = alone.spreads[key].sigma / together.spreads[key].sigma
        assert ratios.isfinite().all()
        assert ratios.median() == pytest.approx(1, abs=0.06)


def test_the_gradient_of_a_norms_weight_takes_under_a_third_of_the_roundings(monkeypatch):
    sizes, apply = [], Roundings.apply

    def counted(self, values, *args):
        sizes.append(values.numel())
        apply(self, values, *args)

    def roundings():
        sizes.clear()
        assert "w" in expected_of(layer_norm, *norm_inputs()).spreads
        return sum(sizes)

    monkeypatch.setattr(Roundings, "apply", counted)
    alone = roundings()
    monkeypatch.setattr(pruning, "_MOST_WORK", 0)
    assert alone < roundings() / 3


def test_emulated_runs_leave_no_tensors_for_the_collector():
    expected = expected_of(layer_norm, *norm_inputs())
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert "w" in expected.spreads
        gc.collect()
        assert not any(type(item) is torch.Tensor for item in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_step_that_reads_a_partial_sum_is_never_left_out(monkeypatch):
    def program(wide):
        total, read = wide["x"][0], []
        for term in wide["x"][1:]:
            total = total + term
            read.append(total * 3)
        return {"total": total + 0.5 * term, "read": torch.stack(read)}

    monkeypatch.setattr(pruning, "_MOST_WORK", 4)
    expected = expectation.Expectation(program, {"x": bf16(12, 2**14)}, torch.bfloat16, typical=True)
    assert expected.replays
    assert expected.emulated_with("total") == ["total", "read"]


@pytest.mark.parametrize(("gain", "failing"), [(1.0, []), (1.012, ["grad.x", "grad.w"])])
@pytest.mark.parametrize("is_too_large_to_keep", [False, True])
def test_one_round_of_fresh_samples_serves_outputs_that_are_emulated_apart(
    is_too_large_to_keep, gain, failing, monkeypatch
):
    def reference(x, w):
        """So many steps that its bound hides the gain."""
        return x * w * 1.1 * 0.7 * 1.3 * 0.9

    def kernel(x, w):
        wide = [tensor.float() * gain - tensor.float().detach() * (gain - 1) for tensor in (x, w)]
        return reference(*wide).bfloat16()

    drawn, judged, one, evidence_of = [], [], fresh.FreshSamples._one, fresh.evidence_of
    monkeypatch.setattr(fresh.FreshSamples, "_one", lambda *args: drawn.append(args[2]) or one(*args))
    monkeypatch.setattr(fresh, "evidence_of", lambda *args: judged.append(str(args[2])) or evidence_of(*args))
    monkeypatch.setattr(pruning, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(pruning, "_MOST_WORK", 4)
    if is_too_large_to_keep:
        monkeypatch.setattr(fresh, "_MOST_KEPT_ELEMENTS", 0)
    result = harness.check(kernel, bf16(40, 48), bf16(40, 48, seed=1), reference=reference, intermediates="low")
    assert faults(result) == {(name, "accuracy") for name in failing}
    assert drawn == ([0, 1, 2, 3] if failing else []) * (1 + is_too_large_to_keep)
    assert judged == [name for name in failing for _ in range(4)]
