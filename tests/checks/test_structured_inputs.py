"""What a kernel may count on in its inputs stays: repeats, sums, saved statistics, a first gate, shared memory."""

import pytest
import torch
from support import randn

import harness

HALF = 16
ANGLES = torch.arange(12.0)[:, None] * 100 ** (-torch.arange(HALF) / HALF)


def rotated(first, second, cos, sin):
    return first * cos - second * sin, second * cos + first * sin


def by_half_a_table(x, cos, sin):
    return torch.cat(rotated(*x.chunk(2, -1), cos[:, :HALF], sin[:, :HALF]), -1)


def by_a_whole_table(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def by_half_of_the_pairs(x, cos, sin):
    return torch.stack(rotated(x[:, ::2], x[:, 1::2], cos[:, ::2], sin[:, ::2]), -1).flatten(1)


def by_all_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1) * sin


@pytest.mark.parametrize(
    ("op", "reference", "angles"),
    [
        (by_half_a_table, by_a_whole_table, ANGLES.repeat(1, 2)),
        (by_a_whole_table, by_half_a_table, ANGLES.repeat(1, 2)),
        (by_half_of_the_pairs, by_all_pairs, ANGLES.repeat_interleave(2, 1)),
        (by_all_pairs, by_half_of_the_pairs, ANGLES.repeat_interleave(2, 1)),
    ],
)
def test_a_rotary_kernel_may_read_either_copy_of_an_angle(op, reference, angles):
    result = harness.check(op, randn(12, 2 * HALF), angles.cos(), angles.sin(), reference=reference, grad="x")
    assert result.status == "passed", result


def test_a_kernel_may_read_either_triangle_of_a_symmetric_matrix():
    def by_the_lower(x, matrix):
        return x @ (matrix.tril() + matrix.tril(-1).T)

    def by_both(x, matrix):
        return x @ matrix

    matrix = randn(24, 24) + randn(24, 24).T
    for op, reference in ((by_the_lower, by_both), (by_both, by_the_lower)):
        assert harness.check(op, randn(8, 24, seed=1), matrix, reference=reference, grad="x").status == "passed"


def test_a_leak_beside_such_a_table_is_still_found():
    def leaking(x, cos, sin):
        return by_half_a_table(x, cos, sin) + 1e-7 * x.detach().amax().square()

    angles = ANGLES.repeat(1, 2)
    x = randn(12, 2 * HALF, dtype=torch.bfloat16).float() / 8 + randn(12, 2 * HALF, seed=1).sign()
    result = harness.check(leaking, x, angles.cos(), angles.sin(), reference=by_a_whole_table, grad="x")
    assert (result.status, "changes with elements of x on which" in result.reason) == ("failed", True)


def test_a_kernel_may_count_on_probabilities_that_sum_to_one():
    def renormalised(p, order, is_kept):
        kept = p * torch.zeros_like(is_kept).scatter(1, order, is_kept)
        return kept / kept.sum(-1, keepdim=True)

    def from_the_top(p):
        falling, order = p.sort(-1, descending=True)
        return renormalised(p, order, falling.cumsum(-1) - falling < 0.9)

    def from_the_bottom(p):
        rising, order = p.sort(-1)
        kept = p.clone()
        kept[torch.zeros_like(p, dtype=torch.bool).scatter(1, order, rising.cumsum(-1) < 0.1)] = 0
        return kept / kept.sum(-1, keepdim=True)

    p = (2 * randn(16, 1000)).softmax(-1)
    assert harness.check(from_the_top, p, reference=from_the_bottom, backward=False).status == "passed"
    too_large = harness.check(lambda p: from_the_top(p) * 1.01, p, reference=from_the_bottom, backward=False)
    assert too_large.status == "failed"


@pytest.mark.parametrize("padding", ["any", "finite"])
def test_a_kernel_may_read_a_statistic_that_the_reference_computes_anew(padding):
    def from_saved(x, inverse_rms):
        return x * inverse_rms

    def anew(x, inverse_rms):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    x = randn(64, 128)
    saved = x.square().mean(-1, keepdim=True).rsqrt()
    assert harness.check(from_saved, x, saved, reference=anew, backward=False, padding=padding).status == "passed"


@pytest.mark.parametrize(
    "part", [lambda x: x[:, :32], lambda x: x[:32], lambda x: x[:, -1:], lambda x: x[5:9, 3:7]], ids=range(4)
)
@pytest.mark.parametrize("order", [1, -1], ids=["whole first", "part first"])
def test_an_input_that_is_a_part_of_another_reaches_the_kernel_as_it_is(part, order):
    x = randn(64, 48)
    inputs, seen = [x, part(x)][::order], []

    def op(first, second):
        seen.append((first.detach().clone(), second.detach().clone(), second.data_ptr() - first.data_ptr()))
        return 2 * first, 3 * second

    assert harness.check(op, *inputs, reference=lambda first, second: (2 * first, 3 * second)).status == "passed"
    first, second, distance = seen[0]
    assert first.equal(inputs[0])
    assert second.equal(inputs[1])
    assert distance == inputs[1].data_ptr() - inputs[0].data_ptr()


def sums_after(start):
    def reference(x, *lengths):
        return x[start:].cumsum(0)

    def by_a_difference(x, *lengths):
        return x.cumsum(0)[start:] - x[:start].sum(0)

    return by_a_difference, reference


@pytest.mark.parametrize(
    ("start", "lengths", "status"), [(1, [], "passed"), (4, [], "failed"), (1, [torch.tensor([1])], "failed")]
)
def test_one_unused_position_is_padding_only_beside_lengths(start, lengths, status):
    op, reference = sums_after(start)
    x = torch.randint(-8, 9, (20, 6), generator=torch.Generator().manual_seed(0)).float()
    result = harness.check(op, x, *lengths, reference=reference)
    assert (result.status, "reads unused elements" in result.reason) == (status, status == "failed")
