"""A metric beside a loss may be too coarse to judge in 16 bits. Its fp32 control can vouch for it."""

import pytest
import torch
from support import randn

import harness

BF16 = torch.bfloat16


def with_gap(a, b):
    return (a - b).square().mean(), (a.exp().mean() - b.exp().mean()).detach()


@pytest.mark.parametrize(
    ("in_fp32", "in_bf16", "status"), [(1.0, 1.0, "passed"), (1.1, 1.1, "inconclusive"), (1.0, 0.0, "inconclusive")]
)
def test_a_metric_whose_terms_cancel_is_left_to_the_control(in_fp32, in_bf16, status):
    def op(a, b):
        loss, gap = with_gap(a.float(), b.float())
        return loss, gap * (in_bf16 * 1.01 if a.dtype == BF16 else in_fp32)

    a = randn(64, 64)
    result = harness.check(op, a.to(BF16), (a.T + 0.005).to(BF16), reference=with_gap, intermediates="low")
    assert result.status == status, result
    assert ("The tolerance is tight enough for out.0, grad.a" in str(result)) == (status == "inconclusive")
