"""A weight's gradient sums over all tokens. One wrong element of it must fail, however many those are."""

import pytest
import torch
from support import randn, with_gradient
from torch.nn import functional as F

import harness

BF16 = torch.bfloat16
REFERENCES = {
    "rms norm": lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w,
    "layer norm": lambda x, w: F.layer_norm(x, w.shape, w),
    "dynamic tanh": lambda x, w: x.tanh() * w,
}


def with_last_gradient_times(factor, reference):
    def op(x, w):
        factors = torch.ones(len(w)).index_fill(0, torch.tensor(len(w) - 1), factor)
        return reference(x.float(), with_gradient(w.float(), factors.mul)).to(x.dtype)

    return op


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("tokens", [2048, 16384])
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (0.0, "failed")])
def test_a_column_that_the_backward_leaves_out_fails(name, tokens, factor, status):
    inputs = randn(tokens, 130, dtype=BF16), randn(130, dtype=BF16, seed=1)
    result = harness.check(with_last_gradient_times(factor, REFERENCES[name]), *inputs, reference=REFERENCES[name])
    assert result.status == status, result
    assert [(failure.output, failure.index) for failure in result.failures] == [("grad.w", [129])] * (factor == 0)


@pytest.mark.parametrize("programs", [8, 132])
def test_partial_sums_that_are_stored_in_16_bits_pass(programs):
    def op(x, w):
        normed = REFERENCES["rms norm"](x.float(), 1.0).to(x.dtype)
        copies = w.float().expand(programs, -1).to(w.dtype)
        return torch.cat([rows * own for rows, own in zip(normed.tensor_split(programs), copies, strict=True)])

    inputs = randn(4096, 130, dtype=BF16), randn(130, dtype=BF16, seed=1)
    result = harness.check(op, *inputs, reference=REFERENCES["rms norm"], intermediates="low")
    assert result.status == "passed", result


def test_a_marked_rounding_before_the_weight_leaves_its_gradient_conclusive():
    def reference(x, w):
        return harness.low(REFERENCES["rms norm"](x, 1.0)) * w

    def op(x, w):
        return REFERENCES["rms norm"](x.float(), 1.0).to(x.dtype) * w

    result = harness.check(op, randn(4096, 64, dtype=BF16), randn(64, dtype=BF16, seed=1), reference=reference)
    assert result.status == "passed", result


@pytest.mark.parametrize(("tile", "status"), [(0, "passed"), (4, "failed")])
def test_a_missing_tile_of_a_long_product_in_fp8_fails(tile, status):
    def op(x, w):
        out = (x.to(torch.float8_e4m3fn).float() @ w.float().T).to(x.dtype)
        out[:tile, :tile] = 0
        return out

    def reference(x, w):
        return harness.low(x, torch.float8_e4m3fn) @ w.T

    inputs = (randn(128, 4096, dtype=BF16, seed=seed) for seed in (0, 1))
    assert harness.check(op, *inputs, reference=reference, backward=False).status == status


@pytest.mark.parametrize("marked", [lambda values: values, harness.low], ids=["plain", "marked"])
def test_a_kernel_that_rounds_may_still_take_any_subgradient(marked):
    def reference(x, w):
        return marked(x.tanh()) * w.relu()

    def op(x, w):
        return (x.tanh() * w.where(w >= 0, 0.0)).to(x.dtype)

    w = randn(130, dtype=BF16, seed=1).abs().index_fill(0, torch.tensor(5), 0.0)
    result = harness.check(op, randn(1024, 130, dtype=BF16), w, reference=reference, intermediates="low")
    assert result.status == "passed", result


def test_a_scan_in_log_space_gets_a_verdict():
    def scan(gates, terms):
        decays = F.logsigmoid(gates).cumsum(-1)
        return (decays + (terms - decays).logcumsumexp(-1)).exp()

    assert harness.check(scan, randn(8, 512), randn(8, 512, seed=1)).status == "passed"


def test_a_short_sum_that_cancels_may_round_each_addition_beside_ties():
    def pool(x):
        return F.max_pool2d(x, 3, 1, 1)

    result = harness.check(pool, randn(1, 3, 1024, 4, dtype=torch.float16))
    assert result.status == "passed", result
