"""Blocks of a few ops, as people write them: each gets a firm verdict, and a small gain in it is caught."""

import pytest
import torch
import torch.nn.functional as F
from support import faults, run_one, scaled, truncated, with_gradient

import harness
from harness.checks.op.probes.between_calls import BetweenCalls
from harness.oracle import emulators, expectation, tracing
from harness.oracle.ensemble import PAIRS, ROUGH_PAIRS


def drawn(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) * scale).to(dtype) for shape, scale in shapes]


def images():
    return drawn(((4, 3, 14, 14), 1), ((8, 3, 3, 3), 0.2), ((8,), 0.25))


def rows(dtype=torch.bfloat16):
    return drawn(((64, 64), 1), ((48, 64), 0.125), ((48,), 1), dtype=dtype)


def in_fp32(block):
    return lambda x, w, b: block(x.float(), w.float(), b.float()).to(x.dtype)


def normed(x, w, b):
    return F.batch_norm(F.conv2d(x, w, b), None, None, training=True)


def pooled(x, w, b):
    return F.max_pool2d(F.hardtanh(F.conv2d(x, w, b)), 2)


@pytest.mark.parametrize("block", [normed, pooled])
def test_a_block_passes_in_eager_and_fused(block):
    assert harness.check(block, *images()).status == "passed"
    assert harness.check(in_fp32(block), *images(), reference=block).status == "passed"


def test_a_bias_before_a_norm_must_have_no_gradient():
    def leaks(x, w, b):
        return normed(x, w, with_gradient(b, lambda grad: grad + 3))

    assert faults(harness.check(leaks, *images(), reference=normed)) == {("grad.b", "accuracy")}


def test_a_gain_shows_behind_a_max_pool_with_ties():
    def steep(x, w, b):
        return pooled(with_gradient(x, lambda grad: grad * 1.03), w, b)

    assert faults(harness.check(in_fp32(steep), *images(), reference=pooled)) == {("grad.x", "accuracy")}


def test_a_max_pool_may_break_its_ties_the_other_way():
    def reference(x):
        return F.max_pool2d(x, 2)

    (x,) = drawn(((4, 3, 16, 16), 2))
    result = harness.check(lambda x: reference(x.flip(2, 3)).flip(2, 3), x.round(), reference=reference)
    assert result.failures == []
    assert [output.name for output in result.outputs if output.conclusive] == ["out", "grad.x"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_relu_may_flip_where_the_bias_is_added_later(dtype):
    def reference(x, w, b):
        return F.linear(x, w, b).relu()

    def later(x, w, b):
        return ((x.float() @ w.float().T).to(dtype) + b).relu()

    assert harness.check(later, *rows(dtype), reference=reference, intermediates="low").status == "passed"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_matmul_may_store_its_result_and_the_activation_must_still_be_right(dtype):
    def reference(x, w, b):
        return F.gelu(F.linear(x, w, b)) * torch.sigmoid(b)

    def two_kernels(approximate):
        def block(x, w, b):
            stored = F.linear(x.float(), w.float(), b.float()).to(dtype)
            return (F.gelu(stored.float(), approximate=approximate) * torch.sigmoid(b.float())).to(dtype)

        return block

    keys = {"reference": reference, "backward": False}
    result = harness.check(two_kernels("none"), *rows(dtype), **keys)
    assert result.status == "passed", result
    assert any("a matmul's result" in note for note in result.notes)
    assert faults(harness.check(two_kernels("tanh"), *rows(dtype), **keys)) == {("out", "accuracy")}
    assert harness.check(two_kernels("none"), *rows(dtype), intermediates="fp32", **keys).status == "failed"


def stored_then_bias(x, w, b):
    return (x.float() @ w.float().T).to(x.dtype).float() + b.float()


def bias_then_stored(x, w, b):
    return F.linear(x.float(), w.float(), b.float()).to(x.dtype).float()


def stored_twice(x, w, b):
    return stored_then_bias(x, w, b).to(x.dtype).float()


SPELLINGS_OF_A_BIAS = {
    "linear": F.linear,
    "added": lambda x, w, b: x @ w.T + b,
    "in place": lambda x, w, b: (x @ w.T).add_(b),
    "batched": lambda x, w, b: (x.unflatten(0, (4, -1)) @ w.T + b).flatten(0, 1),
    "scaled": lambda x, w, b: x @ (w / 4).T * 4 + b,
    "beta": lambda x, w, b: torch.addmm(b / 2, x, w.T, beta=2),
    "convolution": lambda x, w, b: F.conv1d(x.T, w[..., None], b).T,
}


@pytest.mark.parametrize("spelling", SPELLINGS_OF_A_BIAS)
@pytest.mark.parametrize("matmul", [stored_then_bias, bias_then_stored, stored_twice])
def test_a_matmul_may_store_its_result_on_either_side_of_the_bias(matmul, spelling):
    def block(approximate):
        return lambda x, w, b: F.gelu(matmul(x, w, b), approximate=approximate).to(x.dtype)

    def reference(x, w, b):
        return F.gelu(SPELLINGS_OF_A_BIAS[spelling](x, w, b))

    keys = {"reference": reference, "backward": False}
    assert harness.check(block("none"), *rows(), **keys).status == "passed"
    assert faults(harness.check(block("tanh"), *rows(), **keys)) == {("out", "accuracy")}


def test_a_result_that_no_activation_follows_may_not_be_stored_before_its_bias():
    result = harness.check(lambda *inputs: stored_then_bias(*inputs).bfloat16(), *rows(), reference=F.linear)
    assert faults(result) == {("out", "accuracy")}


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_attention_whose_matmul_adds_an_infinite_mask_gets_a_verdict(gain, status):
    mask = torch.full((64, 64), -torch.inf).triu(1)

    def reference(q, k, v):
        return torch.baddbmm(mask.to(q.dtype), q, k.mT, alpha=32**-0.5).softmax(-1) @ v

    def kernel(q, k, v):
        weights = (q.float() @ k.float().mT * 32**-0.5 + mask).softmax(-1).to(v.dtype)
        return (weights.float() @ with_gradient(v, lambda grad: grad * gain).float()).to(v.dtype)

    assert harness.check(kernel, *drawn(*[((4, 64, 32), 1)] * 3), reference=reference).status == status


@pytest.mark.parametrize(
    "build",
    [lambda: torch.nn.Sequential(torch.nn.RMSNorm(64, 1e-6), torch.nn.GELU()), lambda: torch.nn.LSTMCell(64, 8)],
)
def test_a_module_of_several_kernels_may_round_between_them(build):
    torch.manual_seed(0)
    module, x = build().bfloat16(), rows()[0]
    assert harness.check(module, x).status == "passed"
    assert harness.check(module, x, intermediates="fp32", backward=False).status == "failed"


def test_an_output_may_be_fp32_if_the_reference_says_so():
    def loss(x, w, b):
        return F.linear(x, w, b).float().logsumexp(-1).mean()

    def widened(x):
        return x.float().exp()

    assert harness.check(loss, *rows()).status == "passed"
    assert harness.check(widened, rows()[0], reference=lambda x: x.float().exp()).status == "passed"
    assert faults(harness.check(widened, rows()[0], reference=torch.exp)) == {("out", "dtype")}
    alone = harness.check(widened, rows()[0])
    assert (alone.status, "out is fp32, which was taken to be the op's own choice" in alone.notes) == ("passed", True)


def test_a_loss_that_cancels_does_not_claim_a_resolution_that_it_lacks():
    def cosine(x, y, w):
        return F.cosine_similarity(x @ w, y @ w).mean()

    inputs = drawn(((24, 32), 1), ((24, 32), 1), ((32, 40), 0.2))
    resolution = harness.check(cosine, *inputs, backward=False).outputs[0].resolution

    def off(*inputs):
        return (cosine(*(tensor.float() for tensor in inputs)) * (1 + 2 * resolution)).bfloat16()

    assert faults(harness.check(off, *inputs, reference=cosine, backward=False, intermediates="low")) == {
        ("out", "accuracy")
    }


@pytest.mark.usefixtures("two_calls_a_sample")
def test_only_the_whole_ensemble_fails_a_kernel(monkeypatch):
    sizes = []
    emulate = expectation.emulate

    def counted(*args, **keys):
        sizes.append(args[-2])
        return emulate(*args, **keys)

    monkeypatch.setattr(expectation, "emulate", counted)
    keys = {"reference": normed, "intermediates": "low", "backward": False}
    result = harness.check(normed, *images(), **keys)
    assert (result.status, result.outputs[0].resolution < 0.02) == ("passed", True)
    assert set(sizes) == {ROUGH_PAIRS}
    assert harness.check(lambda *inputs: normed(*inputs) * 1.02, *images(), **keys).status == "failed"
    assert sizes[-1] == PAIRS


def recurrence(gate, x, store=lambda states: states, carry=lambda state: state):
    state, states = torch.zeros_like(x[0]), []
    for step in x:
        state = carry(0.9 * state + 0.7 * step)
        states.append(state)
    return gate.sigmoid() * store(torch.stack(states))


def rounded(tensor):
    return tensor.bfloat16().float()


@pytest.mark.parametrize(
    ("steps", "roundings", "intermediates", "status", "has_note"),
    [
        (1, {"store": rounded}, None, "passed", True),
        (6, {"store": rounded}, None, "passed", True),
        (40, {"store": rounded}, None, "passed", True),
        (40, {"store": rounded}, "fp32", "failed", False),
        # Each element is within the allowance, and their bias fails.
        (40, {"store": lambda states: truncated(states, torch.bfloat16).float()}, None, "failed", True),
        (6, {"carry": rounded}, None, "failed", False),
    ],
)
def test_a_recurrence_may_store_its_results_before_a_gate_but_not_its_state(
    steps, roundings, intermediates, status, has_note
):
    def kernel(gate, x):
        return recurrence(gate.float(), x.float(), **roundings).bfloat16()

    inputs = drawn(((steps, 300), 1), ((steps, 300), 1))
    result = harness.check(kernel, *inputs, reference=recurrence, intermediates=intermediates, backward=False)
    assert result.status == status
    assert any("stacks or concatenates" in note for note in result.notes) is has_note


@pytest.mark.parametrize(("name", "status"), [("store", "passed"), ("carry", "failed")])
def test_a_16_bit_state_that_soon_forgets_fails_on_the_default_values(name, status):
    """On normal values it errs hardly more than a chunked kernel does."""

    def kernel(gate, x):
        return recurrence(gate.float(), x.float(), **{name: rounded}).bfloat16()

    keys = {"inputs": {"gate": [40, 300], "x": [40, 300]}, "layouts": "contiguous", "backward": False}
    assert run_one("bf16", depth="standard", op=kernel, reference=recurrence, **keys).status == status


@pytest.mark.parametrize(("taps", "status"), [(4, "passed"), (3, "failed")])
def test_a_convolution_by_fft_may_leave_noise_where_the_result_is_zero(taps, status):
    def convolve(x, w):
        return F.conv1d(x, w[:, None], padding=3, groups=len(w))

    def by_fft(x, w):
        spectrum = torch.fft.rfft(x.float(), 128) * torch.fft.rfft(w.float().flip(-1)[:, :taps], 128)
        return torch.fft.irfft(spectrum)[..., : x.shape[-1] + 3].to(x.dtype)

    x, w = drawn(((2, 8, 60), 1), ((8, 4), 1))
    x[..., 20:40] = 0
    assert harness.check(by_fft, x, w, reference=convolve).status == status


def test_a_few_wrong_elements_fail_behind_one_matmul_and_a_norm():
    def block(x, w):
        return F.layer_norm(x.exp() @ w, [12])

    def off_in_one_row(grad):
        return torch.cat([grad[:1] * 0.5, grad[1:]])

    x, w = drawn(((9, 277), 1), ((277, 12), 0.06))
    assert harness.check(block, x, w).status == "passed"
    result = harness.check(lambda x, w: block(x, with_gradient(w, off_in_one_row)), x, w, reference=block)
    assert faults(result) == {("grad.w", "accuracy")}


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.03, "failed")])
def test_linear_attention_may_be_regrouped_even_where_an_input_repeats_one_row(gain, status):
    def op(q, k, v):
        return q @ (k.mT @ v) * gain

    inputs = {name: [40, 16] for name in "qkv"}
    keys = {"reference": lambda q, k, v: q @ k.mT @ v, "values": ["normal", "wide", "spiked"]}
    result = run_one("bf16", depth="standard", op=op, inputs=inputs, **keys)
    assert result.status == status, str(result)


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.1, "failed")])
def test_a_saturated_gate_may_get_the_noise_of_a_sum_that_cancels(gain, status):
    def reference(q, k, v, gate):
        steps = torch.arange(len(gate))
        is_past = steps[:, None] > steps
        fade = (F.logsigmoid(gate)[:, None] * is_past).cumsum(0).exp().tril()
        return (q @ k.mT * fade) @ v

    def by_running_sums(q, k, v, gate):
        total = F.logsigmoid(with_gradient(gate, lambda grad: grad * gain).float()).cumsum(0)
        fade = (total[:, None] - total).clamp(max=0).exp().tril()
        return ((q.float() @ k.float().mT * fade) @ v.float()).to(q.dtype)

    inputs = {"q": [40, 16], "k": [40, 16], "v": [40, 16], "gate": [40]}
    keys = {"reference": reference, "values": ["normal", "large"], "layouts": "contiguous"}
    assert run_one("bf16", depth="standard", op=by_running_sums, inputs=inputs, **keys).status == status


def test_a_block_that_takes_an_expanded_input_for_a_contiguous_one_fails():
    def reference(q, k, v):
        return q @ k.mT @ v

    def op(q, k, v):
        return reference(q, k, v if v.stride(0) else v * (torch.arange(len(v)) < 32)[:, None])

    result = run_one("bf16", op=op, reference=reference, inputs={name: [40, 16] for name in "qkv"}, layouts="expanded")
    assert ("out", "accuracy") in faults(result)


def test_the_whole_ensemble_goes_on_from_the_first_emulated_kernel():
    inputs = dict(zip("xw", images(), strict=False))

    def program(wide):
        return {"out": wide["x"].softmax(-1).topk(2).values * wide["w"].sum()}

    rough = expectation.Expectation(program, inputs, torch.bfloat16, typical=True, rough=True)
    first = rough.spreads["out"].errors[0]
    continued = rough.thorough.spreads["out"]
    at_once = expectation.Expectation(program, inputs, torch.bfloat16, typical=True).spreads["out"]
    assert (continued.errors[0] is first, len(continued.errors)) == (True, PAIRS)
    torch.testing.assert_close(continued.sigma, at_once.sigma, rtol=1e-12, atol=0)


def emulated_runs(monkeypatch):
    runs = []
    run = tracing.Tracer.run

    def counted(self, tracker, *args, **keys):
        if isinstance(tracker, emulators.Rounder):
            runs.append(tracker)
        return run(self, tracker, *args, **keys)

    monkeypatch.setattr(tracing.Tracer, "run", counted)
    return runs


@pytest.mark.parametrize(
    ("step", "first_runs"),
    [
        (torch.tanh, 1),
        (lambda x: x.softmax(-1), 1),
        (lambda x: x.masked_fill(~torch.ones(16, 16, dtype=torch.bool).tril(), 0), 1),
        (lambda x: (x > 0) * x, 2),
        (lambda x: x.topk(3).values, 2),
        (torch.floor, 2),
        (torch.frac, 2),
        (lambda x: x.div(0.5, rounding_mode="trunc"), 2),
        (lambda x: x.long().double(), 2),
        (lambda x: harness.low(x, torch.float8_e4m3fn), 2),
    ],
)
def test_a_first_look_mirrors_its_kernel_only_if_a_step_may_jump(monkeypatch, step, first_runs):
    inputs = dict(zip("xw", drawn(((16, 64), 1), ((64, 16), 1 / 8)), strict=True))

    def program(wide):
        return {"out": step(wide["x"] @ wide["w"])}

    at_once = expectation.Expectation(program, inputs, torch.bfloat16, typical=True).spreads["out"]
    rough = expectation.Expectation(program, inputs, torch.bfloat16, typical=True, rough=True)
    runs = emulated_runs(monkeypatch)
    assert (len(rough.spreads["out"].errors), len(runs)) == (1, first_runs)
    assert (len(rough.closer.spreads["out"].errors), len(runs)) == (3, 3 * first_runs)
    torch.testing.assert_close(rough.thorough.spreads["out"].sigma, at_once.sigma, rtol=1e-12, atol=0)


def test_a_kernel_with_no_mirror_shows_the_errors_that_its_pair_shows():
    inputs = dict(zip("xw", drawn(((64, 64), 1), ((64, 64), 1 / 8)), strict=True))

    def program(wide):
        return {"out": (wide["x"] @ wide["w"]).softmax(-1) @ wide["w"]}

    rough = expectation.Expectation(program, inputs, torch.bfloat16, typical=True, rough=True)
    alone, paired = (float(one.spreads["out"].errors[0].norm()) for one in (rough, rough.thorough))
    assert alone == pytest.approx(paired, rel=0.1)


def test_a_closer_look_at_a_kernel_that_rounds_does_not_sample_the_fp32_bound_again(monkeypatch):
    ensembles = []
    emulate = expectation.emulate

    def counted(*args, **keys):
        ensembles.append((args[2].__name__, args[-2]))
        return emulate(*args, **keys)

    def block(x, first, second, third):
        return ((x @ first).tanh() @ second).tanh() @ third

    def kernel(x, *weights):
        """In fp32 it errs far less, so only the thorough bound can say whether it fails there too."""
        return block(x, *weights) * (1.0005 if x.dtype == torch.float32 else 1.015)

    monkeypatch.setattr(expectation, "emulate", counted)
    x, *weights = drawn(((16, 256), 1), *[((256, 256), 1 / 16)] * 3)
    result = harness.check(kernel, x, *weights, reference=block, backward=False)
    assert result.status == "failed"
    assert ensembles[:3] == [("Rounder", ROUGH_PAIRS), ("Shaker", ROUGH_PAIRS), ("Rounder", PAIRS)]
    # The fresh samples need no fp32 bound. The fp32 control, which explains the failure, is held to the thorough one.
    assert set(ensembles[3:-1]) == {("Rounder", PAIRS)}
    assert ensembles[-1] == ("Shaker", PAIRS)


@pytest.mark.parametrize(("factor", "is_blamed"), [(1, True), (1.1, False)])
def test_a_failure_that_the_eager_reference_shares_points_to_torch(factor, is_blamed):
    def reference(table):
        """On the CPU, the backward of an index sums in the table's dtype."""
        return table[torch.zeros(2000, dtype=torch.long)]

    (table,) = drawn(((1, 8), 1))
    result = harness.check(lambda table: reference(scaled(factor)(table)), table, reference=reference)
    assert faults(result) == {("grad.table", "accuracy")}
    assert any("one of torch's own kernels" in note for note in result.notes) is is_blamed


def test_an_element_that_misses_only_the_bound_of_one_kernel_passes_on_three(monkeypatch):
    def block(x, first, second, third):
        return ((x @ first).tanh() @ second).tanh() @ third

    inputs = drawn(((64, 128), 1), *[((128, 128), 1 / 11)] * 3)
    named = dict(zip("abcd", inputs, strict=True))
    rough = expectation.Expectation(
        lambda wide: {"out": block(*wide.values())}, named, torch.bfloat16, typical=True, rough=True
    )
    of_one, of_three = (one.bound("out", "low") for one in (rough, rough.closer))
    at = int((of_three / of_one).argmax())
    assert of_three[at] > 1.5 * of_one[at]

    def with_error(size):
        got = block(*inputs).clone()
        got.view(-1)[at] = rough.values["out"][at] + size
        return harness.check(lambda *_: got.clone(), *inputs, reference=block, backward=False)

    monkeypatch.setattr(BetweenCalls, "probe", lambda self, judged: None)
    runs = emulated_runs(monkeypatch)
    assert (with_error(1.3 * of_one[at]).status, len(runs)) == ("passed", 3)
    assert with_error(2 * of_three[at]).status == "failed"
