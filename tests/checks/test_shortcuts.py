"""What makes a check quick changes nothing in its result."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import randn, run_all
from torch.nn import functional as F

import harness
from harness.checks.common import compare
from harness.checks.op.costs import Costs
from harness.checks.op.judge import OpJudge
from harness.checks.op.probes import leaks
from harness.inputs.draw import stream
from harness.numerics import pieces
from harness.numerics.formats import Format
from harness.oracle import blocks, narrow_steps, tiling
from harness.oracle.expectation import Expectation
from harness.oracle.marker import ACTIVE
from harness.oracle.shadow import Shadow
from harness.oracle.tracing import Tracer


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(0, 3), st.integers(1, 40))
def test_tiles_cover_each_element_once(shape, whole, elements):
    whole, counts = min(whole, len(shape) - 1), np.zeros(shape)
    for index in pieces.tiles(shape, whole, elements):
        assert len(index) <= len(shape) - whole
        counts[index] += 1
    assert (counts == 1).all()


OPS = {
    "gelu": lambda x, w: F.gelu(x * w),
    "broadcast": lambda x, w: x[:1].exp() / (x[..., :1] + w),
    "transposed": lambda x, w: (x.transpose(0, 1) * 3).addcmul(w, x[0, :, None]).tanh(),
    "softmax": lambda x, w: (x * w).softmax(-1) + x.log_softmax(1),
    "softmax over the first": lambda x, w: (x * w).softmax(0),
    "layer norm": lambda x, w: F.layer_norm(x + 1, w.shape, w, w),
    "weight norm": lambda x, w: torch._weight_norm(x * w, x[:, :1, :1] + 2, 0),
    "layer norm without weights": lambda x, w: F.layer_norm(x * w, x.shape[1:]),
}


def traced(op):
    """The findings, and each output's bound at each level."""
    inputs = {"x": randn(5, 6, 7, dtype=torch.bfloat16), "w": randn(7, dtype=torch.bfloat16, seed=1)}

    def program(wide):
        leaves = [tensor.requires_grad_() for tensor in wide.values()]
        out = op(*leaves)
        return dict(zip(["out", "x", "w"], [out, *torch.autograd.grad(out, leaves, out.detach())], strict=True))

    expected, levels = Expectation(program, inputs, torch.bfloat16), ("fp32", "operands", "low")
    return expected.findings, [expected.bound(key, level) for key in expected.outputs for level in levels]


@pytest.mark.parametrize("name", OPS)
def test_tiles_give_the_bound_of_the_whole(name, monkeypatch):
    findings, bounds = traced(OPS[name])
    monkeypatch.setattr(tiling, "_TILE", 14)
    tiled_findings, tiled_bounds = traced(OPS[name])
    assert (tiled_findings.depth, tiled_findings.notes) == (findings.depth, findings.notes)
    assert tiled_findings.fewest_roundings == pytest.approx(findings.fewest_roundings, rel=0.5)
    for whole, tiled in zip(bounds, tiled_bounds, strict=True):
        np.testing.assert_allclose(tiled, whole, rtol=1e-6)


def test_variants_share_one_run_of_the_reference_and_keep_their_own_results(monkeypatch):
    calls = []

    def reference(x):
        # The ensemble and the wider bounds are only for the variants that need them.
        if (active := ACTIVE.get()) and not (active[0].roundoff.us or active[0].roundoff.operands):
            calls.append(x.device.type)
        return x.softmax(-1)

    variants = {
        "right": {"op": lambda x: x.softmax(-1)},
        "low": {"op": lambda x: x.exp() / x.exp().sum(-1, keepdim=True), "intermediates": "low"},
        # By far, since a marginal failure is confirmed on fresh samples, which no other variant needs.
        "wrong": {"op": lambda x: x.softmax(-1) * 1.2},
    }

    def results():
        calls.clear()
        found = run_all(["bf16", "fp32"], reference=reference, inputs={"x": ["B", "D"]}, variants=variants)
        return [result.model_dump(exclude={"seconds"}) for result in found], calls.count("cpu")

    shared, few = results()
    monkeypatch.setattr("harness.checks.op.cache._BYTES", 0)
    monkeypatch.setattr(OpJudge, "_recall", lambda self, key, got: None)
    apart, many = results()
    assert [result["status"] for result in shared] == ["passed"] * 4 + ["failed"] * 2
    assert (shared, many) == (apart, 3 * few)


def test_variants_draw_their_inputs_and_measure_their_memory_once(monkeypatch):
    made, measured, measure = [], [], Costs._run
    monkeypatch.setattr(Costs, "_run", lambda *args: measured.append(None) or measure(*args))

    def make(shape, rng):
        made.append(shape)
        return rng.standard_normal(shape)

    inputs = {"x": {"shape": [300, 300], "make": make}}
    results = run_all(op=F.gelu, inputs=inputs, values="normal", variants={name: {} for name in "abc"})
    assert ([result.status for result in results], len(made), len(measured)) == (["passed"] * 3, 1, 1)


def test_a_variant_with_other_buffers_gets_its_own_reference():
    class Shift(torch.nn.Module):
        def __init__(self, by):
            super().__init__()
            self.register_buffer("by", torch.tensor(by))

        def forward(self, x):
            return x + self.by

    variants = {"one": {"module": lambda: Shift(1.0)}, "two": {"module": lambda: Shift(2.0)}}
    results = run_all(reference=lambda x, by: x + by, inputs={"x": ["N"]}, variants=variants)
    assert [result.status for result in results] == ["passed"] * 2


def test_a_forward_that_differs_in_its_second_run_is_judged_again():
    calls = []

    def flaky(x):
        calls.append(x.dtype)
        return x * (2 if len(calls) < 3 else 2.5)

    assert harness.check(flaky, randn(8), reference=lambda x: x * 2).outputs[0].grade == "outside"


def test_the_weight_norm_kernels_backward_has_a_derived_bound():
    result = harness.check(lambda v, g: torch._weight_norm(v, g, 0), randn(9, 40), randn(9, 1, seed=1))
    assert (result.status, [note for note in result.notes if "emulated kernels" in note or "sampled" in note]) == (
        "passed",
        [],
    )


def test_a_stream_is_that_of_random_state():
    seed = [1, 2, 2**32 - 1, 4]
    assert stream(seed).standard_normal(700).tolist() == np.random.RandomState(seed).standard_normal(700).tolist()


def test_a_reference_whose_backward_reuses_its_output_is_judged_by_what_it_returned():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.out = x.exp()
            return ctx.out.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return ctx.out.mul_(grad)

    assert harness.check(torch.exp, randn(40), reference=Exp.apply).status == "passed"


def test_a_samples_reference_is_freed_before_the_next_one_runs(monkeypatch):
    alive, counts, original = weakref.WeakSet(), [], Expectation.__init__

    def counted(self, *args, **keys):
        counts.append(len(alive))
        alive.add(self)
        original(self, *args, **keys)

    monkeypatch.setattr(Expectation, "__init__", counted)
    # A small check keeps its references until it is explained.
    monkeypatch.setattr("harness.checks.result.deferral._MOST_BYTES", 0)
    gc.disable()
    try:
        harness.check(torch.tanh, randn(8, dtype=torch.bfloat16))
    finally:
        gc.enable()
    assert counts == [0, 0]


MATMULS = {
    "attention": lambda x, w: F.scaled_dot_product_attention(x * w, x, x, is_causal=True),
    "a bias": lambda x, w: F.linear(x[0] * w, x.flatten(0, 1), w[0].expand(30)),
    "a bias for each row": lambda x, w: torch.addmm(x.flatten(0, 1)[:, :1], x.flatten(0, 1) * w, x[0].mT),
    "a mask": lambda x, w: torch.baddbmm(torch.full((6, 6), -torch.inf).triu(1), x * w, x.mT).softmax(-1),
}


@pytest.mark.parametrize("tile", [4, 60])
@pytest.mark.parametrize("name", MATMULS)
def test_tiles_of_a_matmul_give_the_bound_of_the_whole(name, tile, monkeypatch):
    findings, bounds = traced(MATMULS[name])
    cuts, cut = [], tiling._tiles_of_product
    monkeypatch.setattr(tiling, "_MATMUL_TILE", tile)
    monkeypatch.setattr(tiling, "_LEAST_LINES", 2)
    monkeypatch.setattr(tiling, "_tiles_of_product", lambda *args: cuts.append(list(cut(*args))) or cuts[-1])
    tiled_findings, tiled_bounds = traced(MATMULS[name])
    assert max(map(len, cuts)) > 1
    assert tiled_findings == findings
    torch.testing.assert_close(tiled_bounds, bounds, rtol=1e-5, atol=0)


def test_a_bound_that_is_sampled_everywhere_is_not_derived(monkeypatch):
    inputs = {"x": randn(40, 64, dtype=torch.bfloat16), "w": randn(64, 64, dtype=torch.bfloat16, seed=1)}

    def program(wide):
        x = wide["x"]
        for _ in range(6):
            x = F.layer_norm(x @ wide["w"], [64])
        return {"out": x}

    quick, slow = (Expectation(program, inputs, torch.bfloat16, typical=True) for _ in range(2))
    bound = quick.bound("out", "low")
    monkeypatch.setattr(Expectation, "_low_without_run", lambda *args: None)
    assert torch.equal(bound, slow.bound("out", "low"))
    assert quick.findings == slow.findings
    assert ("low" in quick._derived, "low" in slow._derived) == (False, True)


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def linear_attention_by_steps(q, k, v):
    state, rows = 0, []
    for t in range(q.shape[1]):
        state = 0.95 * state + k[:, t, :, None] * v[:, t, None]
        rows.append((q[:, t, :, None] * state).sum(1))
    return torch.stack(rows, 1)


def rough_expectation(op):
    inputs = {name: randn(2, 96, 64, dtype=torch.bfloat16, seed=seed) for seed, name in enumerate("qkv")}
    upstream = randn(2, 96, 64, seed=3).double()

    def program(wide):
        leaves = [tensor.requires_grad_() for tensor in wide.values()]
        out = op(*leaves)
        return dict(zip(["out", *wide], [out, *torch.autograd.grad(out, leaves, upstream)], strict=True))

    return Expectation(program, inputs, torch.bfloat16, typical=True, rough=True)


@pytest.mark.parametrize("op", [causal_attention, linear_attention_by_steps])
def test_a_first_look_has_the_derived_bound_in_nearly_all_elements_without_its_run(op, monkeypatch):
    quick, slow = rough_expectation(op), rough_expectation(op)
    bounds = {key: quick.bound(key, "low") for key in quick.outputs}
    monkeypatch.setattr(Expectation, "_low_without_run", lambda *args: None)
    for key, bound in bounds.items():
        ratios = (bound / slow.bound(key, "low")).nan_to_num(1.0)
        assert (ratios == 1).double().mean() >= 0.95
        assert 0.5 <= ratios.min() <= ratios.max() <= 4
    assert ("low" in quick._derived, "low" in slow._derived) == (False, True)


@pytest.mark.parametrize("op", [causal_attention, linear_attention_by_steps])
def test_the_bound_that_may_fail_a_kernel_is_derived(op, monkeypatch):
    expected = rough_expectation(op)
    expected.bound("q", "low")
    bound = expected.thorough_for("low").bound("q", "low")
    monkeypatch.setattr(Expectation, "_low_without_run", lambda *args: None)
    assert torch.equal(bound, rough_expectation(op).thorough.bound("q", "low"))


def test_a_loop_over_long_sums_of_inputs_keeps_its_derived_bound(monkeypatch):
    """Scaled from fp32, the bound of such a sum is several times too wide."""
    shapes = {"x": (400, 2048), "down": (2048, 8), "up": (8, 64)}
    inputs = {name: randn(*shapes[name], dtype=torch.bfloat16, seed=seed) for seed, name in enumerate(shapes)}

    def program(wide):
        return {"out": torch.cat([row @ wide["down"] @ wide["up"] * 2 for row in wide["x"].split(1)])}

    quick, slow = (Expectation(program, inputs, torch.bfloat16, typical=True, rough=True) for _ in range(2))
    assert quick.has_long_tape
    bound = quick.bound("out", "low")
    monkeypatch.setattr(Expectation, "_low_without_run", lambda *args: None)
    assert torch.equal(bound, slow.bound("out", "low"))


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_the_rows_of_a_long_loop_are_recorded_once_for_both_upstream_gradients(gain, status, monkeypatch):
    def kernel(q, k, v):
        v = v.float() + (gain - 1) * (v.float() - v.float().detach())
        return linear_attention_by_steps(q.float(), k.float(), v).to(q.dtype)

    def run():
        recorded.clear()
        result = harness.check(kernel, *tensors, reference=linear_attention_by_steps, max_memory="16MiB")
        assert result.status == status
        assert any("of its 16 rows" in note for note in result.notes)
        return len(recorded), [(output.name, output.grade, round(output.ratio, 2)) for output in result.outputs]

    tensors = [randn(16, 64, 16, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    recorded, record = [], Tracer.record
    monkeypatch.setattr(Tracer, "record", lambda *args: recorded.append(None) or record(*args))
    once, figures = run()
    monkeypatch.setattr(Expectation, "has_long_tape", False)
    twice, long_way = run()
    assert (once + 1, figures) == (twice, long_way)


def test_a_check_puts_off_searches_of_the_whole_heap_only_while_it_runs():
    def op(x):
        during.append(gc.get_threshold())
        return x.sin()

    before, during = gc.get_threshold(), []
    assert harness.check(op, randn(4, 8)).status == "passed"
    assert gc.get_threshold() == before
    assert all(seen[:2] == before[:2] and seen[2] > 10**6 for seen in during)


def test_a_leak_in_a_large_attention_is_found_without_its_scores():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def leaking(q, k, v):
        return attention(q, k, v) + 1e-3 * v[..., -1:, :]

    tensors = [randn(1, 4, 128, 64, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    keys = {"reference": attention, "backward": False, "tolerance": {"rtol": 0.02, "atol": 0.02}}
    assert [failure.probe for failure in harness.check(leaking, *tensors, **keys).failures] == ["leaks"]
    assert harness.check(attention, *tensors, **keys).status == "passed"


def causal_softmax(q, k, v):
    is_later = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 8).masked_fill(is_later, -torch.inf).softmax(-1) @ v


def beyond_float32(q, k, v):
    """The probe's large values overflow in float32, and not in float64."""
    return causal_softmax(q, k, v) + v.exp().log1p() / 8


def masked_too_late(q, k, v):
    """Only in float32 does the masked part overflow, which makes its gradients NaN."""
    is_later = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 64 + 100 * is_later).exp().masked_fill(is_later, 0) @ v / 8


@pytest.mark.parametrize(
    ("reference", "leak", "precisions", "probes"),
    [
        (causal_softmax, 0.0, [torch.float32], []),
        (causal_softmax, 1e-3, [torch.float32, torch.float64], ["leaks"]),
        (beyond_float32, 0.0, [torch.float32, torch.float64], []),
        (masked_too_late, 0.0, [torch.float32, torch.float64], []),
    ],
)
def test_float32_may_only_show_that_nothing_leaks(reference, leak, precisions, probes, monkeypatch):
    seen, separations = [], leaks.separations
    monkeypatch.setattr(leaks, "separations", lambda check, how: seen.append(how.precision) or separations(check, how))

    def op(q, k, v):
        return (reference(q.float(), k.float(), v.float()) + leak * v[..., -1:, :].float()).to(q.dtype)

    tensors = [randn(1, 4, 128, 64, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    result = harness.check(op, *tensors, reference=reference, backward=False, intermediates="low")
    assert (seen, [failure.probe for failure in result.failures]) == (precisions, probes), result
    assert result.status == ("failed" if probes else "passed")


def two_blocks(x, up, down):
    return F.gelu(F.gelu(x @ up) @ down @ up) @ down


def with_hidden_in(dtype, gain=1.0):
    def op(x, up, down):
        up, down = up.float(), down.float()
        hidden = F.gelu(F.gelu(x.float() @ up) @ down @ up).to(dtype).float()
        return (hidden @ down * gain).to(x.dtype)

    return op


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("op", "status"),
    [
        (with_hidden_in(torch.float32), "passed"),
        (with_hidden_in(torch.float16), "failed"),
        (with_hidden_in(torch.bfloat16), "failed"),
        (with_hidden_in(torch.float32, gain=1.002), "failed"),
    ],
)
def test_a_nearly_exact_output_gets_the_verdict_of_the_sampled_bound(op, status, dtype, monkeypatch):
    tensors = [randn(*shape, dtype=dtype, seed=at) / 8 for at, shape in enumerate([(64, 128), (128, 256), (256, 128)])]
    tried, nearly_exact = [], Expectation._nearly_exact
    monkeypatch.setattr(Expectation, "_nearly_exact", lambda *args: tried.append(args) or nearly_exact(*args))

    def verdict():
        result = harness.check(op, *tensors, reference=two_blocks, intermediates="fp32", backward=False)
        return result.status, [output.grade for output in result.outputs]

    quick = verdict()
    monkeypatch.setattr(Expectation, "may_be_nearly_exact", False)
    assert tried
    assert quick == verdict()
    assert quick[0] == status


def test_a_control_that_errs_as_much_as_a_failing_kernel_needs_no_ensemble_of_its_own(monkeypatch):
    def attention(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    def wrong(q, k, v):
        return (attention(q.float(), k.float(), v.float()) * 1.1).to(q.dtype)

    def control(seen, values, expected, missed_by, usual=compare._control):
        are_rough.append(expected.is_rough)
        return usual(seen, values, expected, missed_by)

    are_rough = []
    monkeypatch.setattr(compare, "_control", control)
    inputs = [randn(2, 64, 16, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    result = harness.check(wrong, *inputs, reference=attention)
    assert (result.status, {failure.control for failure in result.failures}) == ("failed", {"fails"}), result
    assert set(are_rough) == {True}


def routed(x, gate, weights):
    shares, experts = (x @ gate).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for expert, weight in enumerate(weights):
        tokens, places = torch.where(experts == expert)
        out.index_add_(0, tokens, F.silu(x[tokens] @ weight) @ weight.T * shares[tokens, places, None])
    return out


def rounds_its_sum(x, residual, w):
    summed = (x.float() + residual.float()).to(x.dtype).float()
    return (summed * summed.square().mean(-1, keepdim=True).rsqrt() * w.float()).to(x.dtype)


@pytest.mark.parametrize(
    ("reference", "shapes", "wanted"),
    [
        (routed, [(64, 32), (32, 4), (4, 32, 32)], {"Recorder", "Tracker", "Rounder"}),
        (rounds_its_sum, [(64, 256), (64, 256), (256,)], {"Recorder", "Tracker"}),
    ],
    ids=["routed", "casts"],
)
def test_a_pass_makes_only_those_runs_for_its_figures_that_need_the_code(reference, shapes, wanted, monkeypatch):
    def run(self, tracker, *args, usual=Tracer._run_code):
        runs.add(type(tracker).__name__)
        return usual(self, tracker, *args)

    def play(self, tape, tracker, *args, usual=Tracer._play):
        runs.add(type(tracker).__name__)
        return usual(self, tape, tracker, *args)

    def kernel(*inputs):
        return reference(*(tensor.float() for tensor in inputs)).to(inputs[0].dtype)

    runs = set()
    monkeypatch.setattr(Tracer, "_run_code", run)
    monkeypatch.setattr(Tracer, "_play", play)
    inputs = [randn(*shape, dtype=torch.bfloat16, seed=seed) / 4 for seed, shape in enumerate(shapes)]
    result = harness.check(kernel, *inputs, reference=reference)
    assert (result.status, runs) == ("passed", wanted)
    assert all(out.resolution < 0.05 and out.control.ratio <= 1 for out in result.outputs)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16], ids=str)
def test_blocks_give_the_rounding_and_the_error_of_the_whole(dtype, monkeypatch):
    values = (randn(40, 30, dtype=torch.float64) * 200).T
    values[0, :3] = torch.tensor([torch.nan, torch.inf, 1e6])
    # Some blocks are exact, and take a shorter way.
    errors = torch.zeros(30, 40)
    errors[20:], errors[29, 0] = 3.0, torch.inf

    def found():
        if dtype.itemsize == 2:
            return narrow_steps.kept_or_rounded(values, errors, Format.of(dtype))
        shadow = Shadow(torch.float32)
        shadow.put(values, errors.clone())
        result = narrow_steps.quantised(values, dtype, shadow)
        return result, shadow.get(result)

    whole = found()
    monkeypatch.setattr(blocks, "_ON_CPU", 100)
    torch.testing.assert_close(found(), whole, rtol=0, atol=0, equal_nan=True)
