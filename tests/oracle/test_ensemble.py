"""The ensemble's arithmetic, beside slow and obvious twins that work on whole arrays."""

import math
from functools import partial

import accelerator
import numpy as np
import pytest
import torch
from accelerator import DEVICE, simulated
from support import randn
from torch.nn import functional as F

from harness.numerics.formats import Format
from harness.oracle import blocks
from harness.oracle.emulators import Rounder, Shaker
from harness.oracle.ensemble import PAIRS, Mirroring, emulate
from harness.oracle.expectation import Expectation
from harness.oracle.findings import Observer
from harness.oracle.noise import Noise
from harness.oracle.roundoff import Roundoff
from harness.oracle.spread import Spread
from harness.oracle.stepwise import LAYER_NORM_STATISTICS, STEPWISE
from harness.oracle.tracker import Tracker
from harness.verdict.scores import CLIP, LEAST_SLICE, Scorer
from harness.verdict.statistics import evidence_of

BF16 = Format.of(torch.bfloat16)
CPU = torch.device("cpu")


def wide(*shape, seed=0):
    return randn(math.prod(shape), seed=seed).double().reshape(shape)


def spreads_of(program, inputs, dtype=torch.bfloat16, pairs=PAIRS):
    def run(emulator):
        emulator.device = inputs[0].device
        with emulator:
            return {"out": program(*inputs)}

    return emulate(run, {"out": program(*inputs)}, Rounder, Roundoff.at("low", dtype), 0.0, pairs, {})


def plain_sigma(spread, without=None):
    errors = np.array([error.double().numpy() for at, error in enumerate(spread.errors) if at != without])
    jumps = spread.jumps.double().numpy() ** 2 / len(spread.errors)
    is_known = np.isfinite(jumps)
    variance = np.where(is_known, (errors**2).mean(0), 0.0)
    pooled = np.full(variance.shape, variance.mean())
    for dim, length in enumerate(variance.shape):
        if variance.size // length >= 8:
            others = tuple(other for other in range(variance.ndim) if other != dim)
            pooled *= variance.mean(others, keepdims=True) / variance.mean()
    variance = np.maximum(variance, pooled / 2)
    variance = np.where(variance == 0, np.median(variance[is_known & (variance > 0)]), variance)
    if spread.is_vague:
        variance = 4 * np.maximum(variance, variance[is_known].mean())
    return np.sqrt(variance + jumps + BF16.ulp(spread.reference.numpy()) ** 2 / 12)


def plain_scores(error, sigma, reference):
    z, weights = (error / sigma).clip(-CLIP, CLIP), reference / sigma
    slices = [np.moveaxis(z**2, dim, 0).reshape(length, -1) for dim, length in enumerate(z.shape)]
    worst = max((one.mean(1).max() for one in slices if one.shape[1] >= LEAST_SLICE), default=0.0)
    power = (weights**2).sum()
    noise = (np.count_nonzero(weights) / power) ** 0.5
    return (z**2).mean() ** 0.5, worst**0.5, (z * weights).sum() / power, power**-0.5, noise


def made_up(shape, scale, is_vague):
    """With a slice that has no error, and an element that is unknown."""
    errors = [(wide(*shape, seed=seed) * scale / 100).float() for seed in range(1, PAIRS + 1)]
    jumps = (wide(*shape, seed=9).abs() * scale / 1000).float()
    if len(shape) > 1:
        jumps.view(-1)[-1] = math.inf
        for error in errors:
            error[..., 0] = 0
    return Spread(wide(*shape) * scale, errors, jumps, BF16, is_vague)


@pytest.mark.parametrize("shape", [(), (700,), (40, 33), (3, 1, 20, 17), (9, 400)])
@pytest.mark.parametrize(("scale", "is_vague"), [(1.0, False), (1.0, True), (1e-28, False), (1e28, False)])
@pytest.mark.parametrize("block", [300, 2**16])
def test_sigmas_and_scores_in_blocks_are_those_of_whole_arrays(shape, scale, is_vague, block, monkeypatch):
    monkeypatch.setattr(blocks, "_ON_CPU", block)
    spread = made_up(shape, scale, is_vague)
    sigma = torch.empty_like(spread.reference)
    for one in spread.blocks(leave_out=False):
        sigma[one.place] = one.sigmas
    np.testing.assert_allclose(sigma.numpy(), plain_sigma(spread), rtol=1e-9)
    assert torch.equal(spread.sigma, sigma.to(spread.sigma.dtype))
    scorer = Scorer(spread.reference)
    for part in spread.blocks(leave_out=True):
        scorer.add(*part)
    for at, found in enumerate(scorer.scores()):
        want = plain_scores(spread.errors[at].numpy(), plain_sigma(spread, at), spread.reference.numpy())
        np.testing.assert_allclose(found, want, rtol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_step_errs_as_a_rounding_does(dtype):
    x = wide(300, 300).exp()
    spread = spreads_of(lambda x: x * 1.1, [x], dtype)["out"]
    shares = torch.stack(spread.errors) / (x * 1.1) / Format.of(dtype).eps
    assert shares.abs().max() < 0.51
    assert shares.square().mean().sqrt() == pytest.approx(0.21, abs=0.01)
    assert abs(shares.mean()) < 0.002


def test_neither_blocks_nor_layouts_change_the_errors(monkeypatch):
    def program(x):
        return (x.exp() + x).tanh() * x

    x = wide(50, 70)
    whole = spreads_of(program, [x])["out"]
    monkeypatch.setattr(blocks, "_ON_CPU", 300)
    cut = spreads_of(program, [x.T.contiguous().T])["out"]
    torch.testing.assert_close(cut.errors, whole.errors, rtol=1e-6, atol=1e-12)


def masked_attention(x):
    """Its first row is all masked."""
    return torch.ops.aten._safe_softmax(x.masked_fill(torch.ones(x.shape[-2:]).triu().bool(), -math.inf), -1)


FUSED = {
    "softmax": lambda x, w, b: x.softmax(-1),
    "softmax down": lambda x, w, b: x.softmax(0),
    "safe softmax": lambda x, w, b: masked_attention(x),
    "log softmax": lambda x, w, b: x.log_softmax(1),
    "gelu": lambda x, w, b: F.gelu(x),
    "gelu by tanh": lambda x, w, b: F.gelu(x, approximate="tanh"),
    "layer norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "layer norm of one row": lambda x, w, b: F.layer_norm(x[0, 0], w.shape, w, b),
    "bare layer norm": lambda x, w, b: F.layer_norm(x, x.shape[1:]),
    "silu in a sum": lambda x, w, b: F.silu(x + w + b + x) + w + b + x + x,
    "softplus": lambda x, w, b: F.softplus(x).tanh(),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_steps_alone_err_as_the_decomposition_does_and_keep_the_strides(name, is_transposed, monkeypatch):
    def results():
        x = wide(3, 20, 20).mT if is_transposed else wide(3, 20, 20)
        inputs = [tensor.requires_grad_() for tensor in (x, wide(20, seed=1), wide(20, seed=2))]
        with Rounder(Roundoff.at("low", torch.bfloat16), 0.0, 0, None):
            out = FUSED[name](*inputs)
            grads = torch.autograd.grad(out, inputs, out.detach().flip(-1), allow_unused=True)
        return [out, *(grad for grad in grads if grad is not None)]

    alone = results()
    monkeypatch.setattr(Rounder, "_by_steps_alone", lambda *args: None)
    torch.testing.assert_close(alone, results(), rtol=1e-7, atol=1e-12, check_stride=True)


def test_each_stepwise_formula_is_in_use(monkeypatch):
    used = set()
    for name, formula in STEPWISE.items():
        monkeypatch.setitem(STEPWISE, name, partial(noting, used, name, formula))
    for op in FUSED.values():
        x = wide(3, 20, 20).requires_grad_()
        with Rounder(Roundoff.at("low", torch.bfloat16), 0.0, 0, None):
            op(x, wide(20), wide(20)).exp().sum().backward()
    assert used == STEPWISE.keys() - {LAYER_NORM_STATISTICS}


def noting(used, name, formula, *args, **kwargs):
    used.add(name)
    return formula(*args, **kwargs)


def test_a_mask_beyond_the_range_is_not_rounded():
    spread = spreads_of(lambda x: x - 1e9, [wide(100)], torch.float16)["out"]
    assert not torch.stack(spread.errors).any()


def test_an_element_that_a_run_gives_no_number_for_is_unknown():
    x = torch.tensor([1.001, 2.0, 3.0], dtype=torch.float64)
    sigma = spreads_of(lambda x: (x * 1.1 - 1.1).sqrt(), [x])["out"].sigma
    assert sigma.isinf().tolist() == [True, False, False]


@pytest.mark.parametrize("block", [300, 2**16])
def test_a_shaken_step_errs_uniformly_within_its_bound(block, monkeypatch):
    monkeypatch.setattr(blocks, "_ON_CPU", block)
    x, roundoff = wide(100, 300).exp(), Roundoff.at("fp32", torch.float32)
    first = Shaker(roundoff, 0.0, 0, None)
    with first:
        up = x * 1.1
    with Shaker(roundoff, 0.0, 0, first):
        down = x * 1.1
    with Tracker(roundoff, Observer()) as tracker:
        exact = x * 1.1
    shares = (up - exact) / tracker.shadow.dense(exact)
    assert 0.99 < shares.abs().max() < 1
    assert shares.square().mean() == pytest.approx(1 / 3, abs=0.01)
    torch.testing.assert_close((up + down) / 2, exact, rtol=1e-14, atol=0)


def test_noise_is_uniform_and_independent_however_it_is_drawn():
    state = torch.get_rng_state()
    values = Noise(0).draw((2**18,), CPU)
    noise = Noise(0)
    assert torch.equal(torch.cat([noise.draw((count,), CPU) for count in (3, 40000, 0, 5, 2**18 - 40008)]), values)
    assert torch.equal(torch.get_rng_state(), state)
    assert values.abs().max() < 1
    assert values.square().mean() == pytest.approx(1 / 3, abs=0.003)
    assert values.view(-1, 8).mean(0).abs().max() < 0.013
    for other in (Noise(1).draw((2**18,), CPU), values.roll(1), values.roll(8)):
        assert abs((values * other).mean()) < 0.003


@simulated
def test_an_accelerator_gives_the_same_spread_and_keeps_it():
    def program(x, w):
        return (x @ w).softmax(-1).topk(20).values + 1

    inputs = [wide(40, 30), wide(30, 50, seed=1)]
    on_cpu = spreads_of(program, inputs)["out"]
    with accelerator.traffic() as moved:
        spread = spreads_of(program, [tensor.to(DEVICE) for tensor in inputs])["out"]
        assert moved.to_cpu == []
        scorer = Scorer(spread.reference)
        for part in spread.blocks(leave_out=True):
            scorer.add(*part)
        scorer.scores()
    assert sum(moved.to_cpu) < 40
    torch.testing.assert_close(spread.sigma.cpu(), on_cpu.sigma)
    assert torch.equal(Noise(3).draw((5, 7), torch.device(DEVICE)).cpu(), Noise(3).draw((5, 7), CPU))


@simulated
def test_an_accelerator_gives_the_same_evidence_and_sampled_bound():
    def program(wide):
        return {"out": (F.layer_norm(wide["x"], [30]) @ wide["w"]).softmax(-1) @ wide["w"].T}

    def found(device):
        expected = Expectation(program, inputs, torch.bfloat16, typical=True, device=device)
        with accelerator.traffic() as moved:
            evidence = evidence_of(got.to(device), None, "out", expected)
        assert sum(moved.to_cpu) <= 51
        return torch.tensor([evidence.subject, *evidence.correct]), expected.bound("out", "fp32").cpu()

    inputs = {"x": wide(40, 30).bfloat16(), "w": wide(30, 50, seed=1).bfloat16()}
    got = program(inputs)["out"]
    torch.testing.assert_close(found(DEVICE), found("cpu"), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("sharpness", "runs"), [(0.2, PAIRS + 1), (30.0, 2 * PAIRS)])
def test_one_pair_shows_whether_the_other_kernels_need_a_second_run(sharpness, runs):
    def program(q, k):
        return (q @ k.T * sharpness).softmax(-1) @ k

    def spread(mirroring):
        def run(emulator):
            emulators.append(emulator)
            with emulator:
                return {"out": program(*inputs)}

        roundoff = Roundoff.at("low", torch.bfloat16)
        return emulate(run, {"out": program(*inputs)}, Rounder, roundoff, 0.0, PAIRS, {}, mirroring=mirroring)["out"]

    inputs, emulators = (wide(200, 16), wide(100, 16, seed=1)), []
    quick = spread(Mirroring.IF_CURVED)
    assert len(emulators) == runs
    ratios = quick.sigma / spread(Mirroring.ALWAYS).sigma
    assert float(ratios.median()) == pytest.approx(1, abs=0.03 if runs < 2 * PAIRS else 0)
