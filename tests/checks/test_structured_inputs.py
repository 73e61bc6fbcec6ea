"""The probes that change inputs leave alone what a kernel may count on: a table's repeats, and a first gate."""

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
