"""The two terms of a clipped objective tie wherever nothing is clipped. That excuses no error in its gradient."""

import pytest
import torch
from support import randn, with_gradient

import harness
from harness.oracle import expectation

LABELS = torch.arange(120).view(4, 30, 1) * 7 % 300
ADVANTAGES, NOISE = randn(4, 1, seed=1), randn(4, 30, seed=2)


def by_minimum(ratio):
    return torch.min(ratio * ADVANTAGES, ratio.clamp(0.8, 1.2) * ADVANTAGES)


def by_comparison(ratio):
    plain, clipped = ratio * ADVANTAGES, ratio.clamp(0.8, 1.2) * ADVANTAGES
    return torch.where(plain < clipped, plain, clipped)


def as_fused(ratio):
    is_free = torch.where(ADVANTAGES > 0, ratio <= 1.2, ratio >= 0.8)
    return ADVANTAGES * torch.where(is_free, ratio, ratio.detach().clamp(0.8, 1.2))


def of_logits(logits):
    return logits.log_softmax(-1).gather(-1, LABELS)[..., 0]


def check(objective, log_probabilities, x, drift, gain):
    def loss(objective, x):
        now = log_probabilities(x)
        old = now.detach() + drift * NOISE
        return -objective((now - old).exp()).mean()

    def kernel(x):
        return loss(as_fused, with_gradient(x.float(), lambda grad: grad * gain))

    return harness.check(kernel, x, reference=lambda x: loss(objective, x))


@pytest.mark.parametrize("objective", [by_minimum, by_comparison])
@pytest.mark.parametrize("drift", [0.0, 0.03, 0.3])
@pytest.mark.parametrize(
    ("dtype", "gain", "status"),
    [
        (torch.float32, 1.0, "passed"),
        (torch.float32, 1.002, "failed"),
        (torch.bfloat16, 1.0, "passed"),
        (torch.bfloat16, 1.04, "failed"),
        (torch.bfloat16, 0.0, "failed"),
    ],
    ids=str,
)
def test_the_gradient_of_logits_is_judged_closely(objective, drift, dtype, gain, status):
    assert check(objective, of_logits, randn(4, 30, 300, dtype=dtype), drift, gain).status == status


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.002, "failed")])
def test_so_is_that_of_given_log_probabilities(gain, status):
    assert check(by_minimum, lambda x: x, -randn(4, 30).abs(), 0.0, gain).status == status


def test_a_bound_that_is_small_only_beside_the_rms_gives_no_pass(monkeypatch):
    monkeypatch.setattr(expectation, "is_wide_where_large", lambda *_: False)
    assert check(by_minimum, of_logits, randn(4, 30, 300), 0.0, 0.0).status == "inconclusive"


@pytest.mark.parametrize(("width", "status"), [(2, "passed"), (8, "inconclusive"), (300, "inconclusive")])
def test_a_kernel_may_still_break_real_ties_its_own_way(width, status):
    levels = torch.arange(64 * width).view(64, width) % 3 // 2 * 1.0
    result = harness.check(lambda x: x.exp().max(-1).values, levels, reference=lambda x: x.exp().amax(-1))
    assert (result.status, result.failures) == (status, [])
