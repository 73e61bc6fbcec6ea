"""A loss that predicts the next token is judged by rows too, though each row takes its label from the next position."""

import pytest
import torch
from support import faults, randn
from torch.nn import functional as F

import harness

BF16 = torch.bfloat16
LIMIT = "32MiB"


def labels_of(*shape):
    labels = torch.randint(300, shape, generator=torch.Generator().manual_seed(0))
    labels[..., :100] = -100
    return labels


def sliced(logits, labels):
    return F.cross_entropy(logits[..., :-1, :].float().flatten(0, -2), labels[..., 1:].flatten())


def padded(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, -2), F.pad(labels, (0, 1), value=-100)[..., 1:].flatten())


def of_each_token(logits, labels):
    return logits[:, :-1].float().log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0)).squeeze(-1).to(logits)


def spoilt_at(logits, token):
    """The gradient of that token is a tenth too large."""
    factors = torch.ones(logits.shape[-2], 1, dtype=logits.dtype)
    if token < len(factors):
        factors[token] = 1.1
    return logits.detach() + (logits - logits.detach()) * factors


def assert_by_rows(result, rows, status="passed"):
    assert (result.status, f"of its {rows:,} rows" in " ".join(result.notes)) == (status, True), result


@pytest.mark.parametrize("shape", [(2048,), (1, 2048), (2, 2048)], ids=str)
@pytest.mark.parametrize(("op", "reference"), [(sliced, padded), (padded, sliced), (of_each_token, of_each_token)])
def test_a_right_loss_passes(op, reference, shape):
    shape = (3, 2048) if op is of_each_token and len(shape) == 1 else shape
    logits = randn(*shape, 300, dtype=BF16)
    assert_by_rows(harness.check(op, logits, labels_of(*shape), reference=reference, max_memory="48MiB"), 2047)


def test_a_loss_that_does_not_shift_fails():
    def op(logits, labels):
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

    result = harness.check(op, randn(2, 2048, 300, dtype=BF16), labels_of(2, 2048), reference=sliced, max_memory=LIMIT)
    assert_by_rows(result, 2047, "failed")


@pytest.mark.parametrize("token", [777, 2046])
def test_a_fault_is_given_at_its_own_token(token):
    def op(logits, labels):
        return sliced(spoilt_at(logits, token), labels)

    result = harness.check(op, randn(2, 2048, 300, dtype=BF16), labels_of(2, 2048), reference=sliced, max_memory=LIMIT)
    assert faults(result) == {("grad.logits", "accuracy")}, result
    assert {failure.index[1] for failure in result.failures} == {token}


def test_the_last_token_must_get_no_gradient():
    def op(logits, labels):
        last = logits[:, -1].float()
        return sliced(logits, labels) + (last - last.detach()).sum() * 1e-4

    result = harness.check(op, randn(2, 2048, 300, dtype=BF16), labels_of(2, 2048), reference=sliced, max_memory=LIMIT)
    assert (result.status, {failure.index[1] for failure in result.failures}) == ("failed", {2047}), result


@pytest.mark.parametrize("part", [slice(1, None), slice(None, -1)], ids=["with the labels", "with the logits"])
def test_a_mask_may_be_shifted_either_way(part):
    def op(logits, labels, mask):
        return (of_each_token(logits.float(), labels) * mask[:, part]).sum() / mask[:, part].sum()

    mask = randn(2, 2048) > -1
    result = harness.check(op, randn(2, 2048, 300, dtype=BF16), labels_of(2, 2048), mask, max_memory=LIMIT)
    assert_by_rows(result, 2047)


def test_the_logits_may_have_one_token_more_than_the_labels():
    def op(logits, labels):
        return F.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels.flatten())

    assert_by_rows(harness.check(op, randn(2, 2049, 300, dtype=BF16), labels_of(2, 2048), max_memory=LIMIT), 2048)


@pytest.mark.parametrize(("factor", "wanted"), [(1.0, set()), (0.0, {("grad.w", "accuracy")})], ids=["right", "lost"])
def test_a_fused_linear_loss_gets_its_weights_gradient_over_all_rows(factor, wanted):
    def reference(x, w, labels):
        return sliced(x.float() @ w.float().T, labels)

    def op(x, w, labels):
        wide = w.float()
        late = wide.detach() + (wide - wide.detach()) * factor
        return sliced(torch.cat([x[:, :1500].float() @ wide.T, x[:, 1500:].float() @ late.T], 1), labels)

    inputs = randn(2, 2048, 32, dtype=BF16), randn(300, 32, dtype=BF16, seed=1) / 5, labels_of(2, 2048)
    result = harness.check(op, *inputs, reference=reference, max_memory=LIMIT)
    assert_by_rows(result, 2047, "failed" if wanted else "passed")
    assert faults(result) == wanted
