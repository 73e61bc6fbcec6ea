"""A kernel may not round an exponent or an angle to 16 bits, even where it may round every other step."""

import pytest
import torch
from support import randn
from torch.nn import functional as F

import harness

BF16 = torch.bfloat16


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rounded(values, dtype):
    return values.to(dtype).to(values.dtype)


def retention(change=lambda decays, dtype: decays):
    def op(q, k, v):
        positions = torch.arange(q.shape[1])
        distances = (positions[:, None] - positions).clamp(min=0)
        decays = change(1 - 2.0 ** (-7.5 - torch.arange(len(q))), q.dtype)
        table = torch.exp2(distances * decays.log2()[:, None, None]).tril()
        scores = rounded(wide(q) @ wide(k).mT * rounded(table, q.dtype), q.dtype)
        return (scores @ wide(v)).to(q.dtype)

    return op


def block_with_rope(change=lambda angles, dtype: angles):
    def op(x, weight, frequencies):
        angles = change(torch.arange(len(x))[:, None] * frequencies, x.dtype)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = F.linear(x, weight).chunk(2, -1)
        turned = wide(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
        return ((turned @ turned.roll(3, 0).T / 4).softmax(-1) @ wide(x)).to(x.dtype)

    return op


QKV = [randn(2, 192, 16, dtype=BF16, seed=seed) for seed in range(3)]


@pytest.mark.parametrize(("change", "status"), [(lambda decays, dtype: decays.float(), "passed"), (rounded, "failed")])
def test_a_decay_in_16_bits_fails(change, status):
    assert harness.check(retention(change), *QKV, reference=retention()).status == status


def test_a_stated_promise_still_allows_it():
    assert harness.check(retention(rounded), *QKV, reference=retention(), intermediates="low").status == "passed"


@pytest.mark.parametrize(("change", "status"), [(lambda angles, dtype: angles.float(), "passed"), (rounded, "failed")])
def test_an_angle_in_16_bits_fails_inside_a_block(change, status):
    inputs = randn(384, 32, dtype=BF16), (randn(32, 32, seed=1) / 6).to(BF16), 100.0 ** (-torch.arange(16) / 16)
    result = harness.check(block_with_rope(change), *inputs, reference=block_with_rope(), grad=["x", "weight"])
    assert result.status == status


def sequence_log_probs(x, weight, labels):
    return F.linear(x, weight).float().log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2))


def dpo_reference(x, weight, frozen_x, frozen_weight, labels):
    gains = sequence_log_probs(x, weight, labels) - sequence_log_probs(frozen_x, frozen_weight, labels)
    chosen, rejected = gains.chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean(), 0.1 * gains.detach()


def dpo(factor=1.0, sums_in_16_bits=False):
    """It stores the logits of both models in 16 bits, as a library's matmul does."""

    def log_probs(x, weight, labels):
        logits = rounded(wide(x) @ wide(weight).T, x.dtype)
        sums = (logits.gather(-1, labels[..., None])[..., 0] - logits.logsumexp(-1)).sum(-1)
        return rounded(sums, x.dtype) if sums_in_16_bits else sums

    def op(x, weight, frozen_x, frozen_weight, labels):
        rewards = 0.1 * (log_probs(x, weight, labels) - log_probs(frozen_x, frozen_weight, labels))
        return factor * F.softplus(rewards[4:] - rewards[:4]).mean(), rewards.detach()

    return op


@pytest.mark.parametrize(
    ("op", "status"), [(dpo(), "passed"), (dpo(factor=1.05), "failed"), (dpo(sums_in_16_bits=True), "failed")]
)
def test_a_preference_loss_over_two_models_gets_a_firm_verdict(op, status):
    hidden = [randn(8, 48, 32, dtype=BF16, seed=seed) for seed in (0, 1)]
    weights = [(randn(200, 32, seed=seed) / 6).to(BF16) for seed in (2, 3)]
    labels = torch.randint(200, (8, 48), generator=torch.Generator().manual_seed(0))
    inputs = hidden[0], weights[0], hidden[1], weights[1], labels
    result = harness.check(op, *inputs, reference=dpo_reference, grad=["x", "weight"])
    assert result.status == status, result


def test_a_kernel_may_round_an_exponent_as_its_reference_does():
    def in_16_bits(x, weight, labels):
        sums = F.linear(x, weight).log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2))
        return (sums[:4] - sums[4:]).float().mul(0.1).sigmoid()

    labels = torch.randint(200, (8, 48), generator=torch.Generator().manual_seed(0))
    inputs = randn(8, 48, 32, dtype=BF16), (randn(200, 32, seed=1) / 6).to(BF16), labels
    result = harness.check(lambda *inputs: in_16_bits(*inputs), *inputs, reference=in_16_bits)
    assert result.status == "passed", result


def test_it_may_do_so_in_another_order_if_the_references_loss_has_16_bits():
    def loss(sums):
        return F.softplus(2 * (sums[:4] - sums[4:])).mean()

    def reference(x, weight, labels):
        return loss(F.linear(x, weight).log_softmax(-1).gather(-1, labels[..., None]).mean((1, 2)))

    def op(x, weight, labels):
        log_probs = F.linear(x, weight).float().log_softmax(-1).gather(-1, labels[..., None]).to(x.dtype)
        return loss(log_probs.sum((1, 2)) / labels.shape[1])

    labels = torch.randint(200, (8, 48), generator=torch.Generator().manual_seed(0))
    inputs = randn(8, 48, 32, dtype=BF16), (randn(200, 32, seed=1) / 6).to(BF16), labels
    assert not torch.equal(op(*inputs), reference(*inputs))
    result = harness.check(op, *inputs, reference=reference)
    assert result.status == "passed", result


def decayed_attention(q, k, v, log_gate, stored=lambda sums: sums, operand=lambda weights: weights):
    sums = stored(log_gate.float().cumsum(-1))
    is_later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1)
    decays = (sums[:, :, None] - sums[:, None]).masked_fill(is_later, -torch.inf).exp()
    return (operand(q.float() @ k.float().mT / 8 * decays) @ v.float()).to(q.dtype)


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize(("sums_in", "status"), [(torch.float32, "passed"), (torch.bfloat16, "failed")], ids=str)
def test_the_running_sums_of_log_gates_must_stay_in_fp32(sums_in, status, heads):
    def op(*inputs):
        return decayed_attention(*inputs, lambda sums: sums.to(sums_in).float(), lambda one: one.bfloat16().float())

    inputs = [randn(heads, 256, 32, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    log_gate = F.logsigmoid(randn(heads, 256, seed=3) + 2)
    result = harness.check(op, *inputs, log_gate, reference=decayed_attention)
    assert result.status == status, result


def forgetting_attention(q, k, v, log_gate, stored=lambda sums: sums, operand=lambda one: one):
    sums = stored(log_gate.cumsum(-1))
    scores = q.float() @ k.float().mT / 6 + sums[..., None] - sums[..., None, :]
    is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return (operand(scores.masked_fill(is_later, -torch.inf).softmax(-1)) @ v.float()).to(q.dtype)


@pytest.mark.parametrize(("sums_in", "status"), [(torch.float32, "passed"), (torch.float16, "failed")], ids=str)
def test_so_must_those_that_are_added_to_the_scores_of_a_softmax(sums_in, status):
    def stored(sums):
        return sums + (sums.to(sums_in).float() - sums).detach()

    def op(*inputs):
        return forgetting_attention(*inputs, stored, lambda one: one.bfloat16().float())

    inputs = [randn(2, 512, 32, dtype=BF16, seed=seed) for seed in range(3)]
    result = harness.check(op, *inputs, F.logsigmoid(randn(2, 512, seed=3) + 1), reference=forgetting_attention)
    assert result.status == status, result
