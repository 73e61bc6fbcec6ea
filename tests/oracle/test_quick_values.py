"""A tape that is played in float32 gives the errors that float64 gives, or is played again."""

import pytest
import torch
from support import randn
from taped import STRAIGHT, expected_of, inputs_in
from torch.nn import functional as F

import harness
from harness.oracle import quick_values, tape, tracing
from harness.oracle.ensemble import PAIRS

COMPLEX = ("complex pairs", "an FFT", "a conjugate")
SMOOTH = {name: op for name, op in STRAIGHT.items() if name not in ("in place", "a marker", "a kink", *COMPLEX)}
SMOOTH["a write to a constant"] = lambda x, w: torch.tensor([0.3] * 40).mul_(w).add(x)
SMOOTH["casts"] = lambda x, w: (x.float() @ x.double().mT.float() / 16).softmax(-1).double() * w[:6]
SMOOTH["a mask"] = lambda x, w: (x * w).masked_fill(torch.arange(40) > 30, torch.finfo(x.dtype).min).softmax(-1)
SMOOTH["an added mask"] = lambda x, w: (x * w + x.new_full(x.shape, torch.finfo(x.dtype).min).triu(9)).softmax(-1)
BEYOND_FLOAT32 = {
    "an underflow": lambda x, w: (x / 8 - 110).exp() * (w / 8 + 80).exp(),
    "an overflow": lambda x, w: (x / 8 + 100).exp() * (w / 8 - 100).exp(),
    "a huge factor": lambda x, w: x * 1e40 * w * 1e-40,
}


@pytest.fixture
def precisions(monkeypatch):
    """Of each run that plays a tape, whatever its size."""
    seen, play = [], tracing.Tracer._play
    monkeypatch.setattr(quick_values, "LEAST_WORK", 0)
    monkeypatch.setattr(tracing.Tracer, "_play", lambda *args: seen.append(args[2].precision) or play(*args))
    return seen


def bounds(expected):
    return [expected.bound(key, "low") for key in expected.outputs]


def in_float64(op, dtype):
    expected = expected_of(op, inputs_in(dtype), typical=True)
    expected._quick = quick_values.QuickValues(is_usable=False)
    return expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", SMOOTH.values(), ids=SMOOTH)
def test_the_bounds_and_the_spreads_are_those_of_float64(op, dtype, precisions):
    quick, slow = expected_of(op, inputs_in(dtype), typical=True), in_float64(op, dtype)
    keys = list(quick.outputs)
    derived = quick._derive("low", keys)
    sigmas = {key: quick.spreads[key].sigma for key in keys}
    assert set(precisions) == {torch.float32}
    torch.testing.assert_close(derived, slow._derive("low", keys), rtol=1e-3, atol=0)
    for key in keys:
        assert 0.8 < sigmas[key].norm() / slow.spreads[key].sigma.norm() < 1.25


@pytest.mark.parametrize("op", BEYOND_FLOAT32.values(), ids=BEYOND_FLOAT32)
def test_values_that_float32_cannot_hold_are_played_again(op, precisions):
    expected = expected_of(op, inputs_in(torch.bfloat16), typical=True)
    ours = bounds(expected)
    assert precisions == [torch.float32, *[torch.float64] * (len(precisions) - 1)]
    torch.testing.assert_close(ours, bounds(in_float64(op, torch.bfloat16)), rtol=0, atol=0)


@pytest.mark.parametrize("op", BEYOND_FLOAT32.values(), ids=BEYOND_FLOAT32)
def test_such_values_are_emulated_in_float64(op, precisions):
    sigma = expected_of(op, inputs_in(torch.bfloat16), typical=True).spreads["out"].sigma
    assert precisions == [torch.float32] + [torch.float64] * PAIRS
    assert torch.equal(sigma, in_float64(op, torch.bfloat16).spreads["out"].sigma)


def test_a_fault_of_torchs_float32_kernel_does_not_widen_the_spread(precisions, monkeypatch):
    def played(step, tracker, operands, slots, play=tape._play_step):
        is_faulty = step.op.name == "mm" and tracker.precision == torch.float32
        play(step, tracker, [operands[0] * 1.05, *operands[1:]] if is_faulty else operands, slots)

    monkeypatch.setattr(tape, "_play_step", played)
    op = STRAIGHT["a block"]
    sigma = expected_of(op, inputs_in(torch.bfloat16), typical=True).spreads["out"].sigma
    assert torch.equal(sigma, in_float64(op, torch.bfloat16).spreads["out"].sigma)


def deep(x, w):
    for _ in range(4):
        x = F.layer_norm(x @ x.mT @ x, w.shape, w)
    return x


def test_a_run_that_adds_noise_of_fp32_stands_in_for_the_plain_one(precisions):
    expected = expected_of(deep, inputs_in(torch.bfloat16), typical=True, rough=True)
    assert not torch.equal(expected.bound("x", "fp32"), expected._derive("fp32", ["x"])["x"])
    assert precisions == [torch.float32]


@pytest.mark.parametrize("rough", [True, False])
def test_a_fault_of_torchs_float32_kernel_does_not_widen_a_sampled_bound(rough, precisions, monkeypatch):
    def played(step, tracker, operands, slots, play=tape._play_step):
        is_faulty = step.op.name == "native_layer_norm" and tracker.precision == torch.float32
        play(step, tracker, [operands[0], operands[1] * 1.002] if is_faulty else operands, slots)

    monkeypatch.setattr(tape, "_play_step", played)
    quick, slow = (expected_of(deep, inputs_in(torch.bfloat16), typical=True, rough=rough) for _ in range(2))
    slow._quick = quick_values.QuickValues(is_usable=False)
    assert torch.equal(quick.bound("x", "fp32"), slow.bound("x", "fp32"))


@pytest.mark.parametrize(
    ("op", "keys"),
    [
        (STRAIGHT["a kink"], {}),
        (STRAIGHT["a marker"], {}),
        *((STRAIGHT[name], {}) for name in COMPLEX),
        (lambda x, w: torch.linalg.inv(x[:, :6].detach() + 8 * torch.eye(6)) * w[:6], {}),
        (STRAIGHT["a block"], {"typical": False}),
        (STRAIGHT["a block"], {"tf32": True}),
    ],
)
def test_what_stays_in_float64(op, keys, precisions):
    bounds(expected_of(op, inputs_in(torch.bfloat16), **{"typical": True} | keys))
    assert set(precisions) == {torch.float64}


def test_the_slopes_of_a_block_are_those_of_float64(precisions):
    def block(x, a, b):
        return x + F.gelu(x @ a / 4) @ b / 4

    def wrong(x, a, b):
        return x + F.gelu(x @ a / 4) @ b / 4 * 1.03

    tensors = [randn(rows, 32, dtype=torch.bfloat16, seed=rows + at) for at, rows in enumerate((200, 32, 32))]
    quick = harness.check(wrong, *tensors, reference=block, backward=False, intermediates="low")
    assert torch.float32 in precisions
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quick_values, "LEAST_WORK", 2**62)
        slow = harness.check(wrong, *tensors, reference=block, backward=False, intermediates="low")
    assert (quick.status, quick.failures[0].pooled) == ("failed", slow.failures[0].pooled)
    assert quick.failures[0].ratio == pytest.approx(slow.failures[0].ratio, rel=0.05)
