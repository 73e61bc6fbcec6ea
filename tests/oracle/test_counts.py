"""Positions, lengths and ids are exact, though a reference may hold them in floats or sort equal ones."""

import pytest
import torch
from support import randn

import harness

TOKENS = 300
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
right_and_wrong = pytest.mark.parametrize(("shift", "status"), [(0, "passed"), (1, "failed")])


def in_fp32(function):
    def op(x, *others):
        return function(x.float(), *(one.float() if one.is_floating_point() else one for one in others)).to(x.dtype)

    return op


def by_distance(positions):
    distance = positions[:, None] - positions
    return (distance < 0) | (distance > 16)


def by_block(positions):
    blocks = (positions / 16).floor()
    return blocks[:, None] - blocks != 0


@each_dtype
@right_and_wrong
@pytest.mark.parametrize("is_hidden", [by_distance, by_block])
def test_a_mask_may_come_from_positions_in_floats(is_hidden, dtype, shift, status):
    def reference(scores):
        return scores.masked_fill(is_hidden(torch.ones(TOKENS).cumsum(0) - 1), -1e4).softmax(-1)

    def op(scores):
        return scores.masked_fill(is_hidden(torch.arange(TOKENS)).roll(shift, 1), -1e4).softmax(-1)

    assert harness.check(in_fp32(op), randn(TOKENS, TOKENS, dtype=dtype), reference=reference).status == status


@each_dtype
@right_and_wrong
def test_an_index_may_come_from_the_sum_of_a_mask(dtype, shift, status):
    def reference(x, mask):
        return x[torch.arange(4), (mask.to(x.dtype).sum(1) - 1).long()].softmax(-1)

    def op(x, mask):
        return x[torch.arange(4), mask.sum(1) - 1 - shift].softmax(-1)

    mask = torch.arange(20) < torch.tensor([20, 7, 3, 12])[:, None]
    assert harness.check(in_fp32(op), randn(4, 20, 32, dtype=dtype), mask, reference=reference).status == status


@pytest.mark.parametrize("through_a_buffer", [False, True])
def test_whole_numbers_in_a_float_input_are_no_counts(through_a_buffer):
    def reference(x):
        buffer = torch.zeros(x.shape)
        buffer[:] = x
        return (buffer if through_a_buffer else x).sum(-1)

    x = (4 * randn(16, 24)).round()
    assert harness.check(lambda x: (x / 7).sum(-1) * 7, x, reference=reference, backward=False).status == "passed"


def routed(x, experts, weights):
    order = experts.argsort()
    groups = x[order].split(experts.bincount(minlength=len(weights)).tolist())
    return torch.cat([tokens @ weight for tokens, weight in zip(groups, weights, strict=True)])[order.argsort()]


@each_dtype
@right_and_wrong
def test_the_order_of_an_experts_tokens_does_not_matter_once_it_is_undone(dtype, shift, status):
    def op(x, experts, weights):
        return torch.einsum("td,tde->te", x, weights[experts.roll(shift)])

    inputs = randn(40, 16, dtype=dtype), torch.arange(40) * 7 % 4, randn(4, 16, 16, dtype=dtype, seed=1)
    assert harness.check(in_fp32(op), *inputs, reference=routed).status == status


def test_another_order_of_equal_ids_is_no_failure_where_it_shows():
    def backwards(ids):
        return (len(ids) - 1 - ids.flip(0).argsort(stable=True)) // 2

    result = harness.check(backwards, torch.arange(40) % 4, reference=lambda ids: ids.argsort() // 2)
    assert result.status == "inconclusive"
