"""Logits that were once in 16 bits tie often, and so do those of padded tokens. A kernel may pick any of them."""

import pytest
import torch
from support import faults, output, randn, with_gradient
from torch.nn import functional as F

import harness
from harness.oracle import ties

EXPERTS = 8
ORDERS = {
    "first": torch.arange(EXPERTS),
    "last": torch.arange(EXPERTS).flip(0),
    "its own": torch.tensor([5, 2, 7, 0, 3, 6, 1, 4]),
}


def best_two(logits, order):
    if order is None:
        return logits.topk(2).indices
    return ORDERS[order][logits[:, ORDERS[order]].sort(descending=True, stable=True).indices[:, :2]]


def moe(x, logits, w, order=None):
    chosen = best_two(logits, order)
    gates = logits.gather(1, chosen).softmax(-1)
    return (F.silu(torch.einsum("td,tkhd->tkh", x, w[chosen])) * gates[..., None]).sum(1)


def routed(x, router, w, order=None):
    return moe(x, x @ router, w, order)


def moe_inputs(padded=0):
    x, logits = randn(128, 16), randn(128, EXPERTS, seed=1)
    logits[:3, :3] = torch.tensor([5.0, 4.0, 4.0])
    x[len(x) - padded :], logits[len(x) - padded :] = 0, 0
    return x, logits, randn(EXPERTS, 24, 16, seed=2) / 4


def without_largest(grad):
    return grad * (grad.abs() < grad.abs().max())


@pytest.mark.parametrize(("order", "padded"), [("first", 0), ("last", 0), ("its own", 0), ("first", 32), ("last", 32)])
def test_a_moe_with_ties_passes_in_fp32(order, padded):
    result = harness.check(lambda x, logits, w: moe(x, logits, w, order), *moe_inputs(padded), reference=moe)
    assert result.status == "passed", result


def test_one_wrong_element_of_a_sum_behind_ties_fails():
    def op(x, logits, w):
        return moe(x, logits, with_gradient(w, without_largest), "last")

    assert faults(harness.check(op, *moe_inputs(), reference=moe)) == {("grad.w", "accuracy")}


@pytest.mark.parametrize(("change", "status"), [(torch.clone, "passed"), (without_largest, "failed")])
def test_the_zeros_of_a_relu_hide_no_fault_behind_a_pool(change, status):
    def pooled(x, w):
        return F.max_pool2d(F.relu(F.batch_norm(x, None, None, w, training=True)), 2)

    inputs = randn(4, 8, 16, 16), randn(8, seed=1)
    result = harness.check(lambda x, w: pooled(with_gradient(x, change), w), *inputs, reference=pooled)
    assert result.status == status, result


@pytest.mark.parametrize("order", ["first", "last"])
def test_padded_tokens_that_all_go_to_the_same_experts_are_no_fault(order):
    def balance(logits, order=None):
        loads = F.one_hot(best_two(logits, order), EXPERTS).sum(1).to(logits.dtype).mean(0)
        return (logits.softmax(-1).mean(0) * loads).sum()

    logits = moe_inputs(padded=32)[1].bfloat16()
    result = harness.check(lambda logits: balance(logits.float(), order).to(logits.dtype), logits, reference=balance)
    assert result.status == "inconclusive", result
    assert "a tie may change the result of topk" in str(result)


@pytest.mark.parametrize(
    ("row", "is_small"), [([1, 2, 2, 2, 0], True), ([2, 2, 2.000001, 2, 0], False), ([3, 0, 0, 0, 0], True)]
)
def test_only_the_ties_of_picked_values_count(row, is_small):
    source = torch.tensor([row], dtype=torch.float64)
    assert ties.crowded_rows(source, source.argmax(-1), -1).tolist() == [[not is_small]]
    assert ties.crowded_rows(source, source.argmax(), None) != is_small


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_middle_one_of_three_equal_logits_is_no_fault(dtype):
    def op(x, logits, w):
        return moe(x.float(), logits.float(), w.float(), "its own").to(x.dtype)

    x, logits, w = randn(128, 16), randn(128, EXPERTS, seed=1), randn(EXPERTS, 24, 16, seed=2) / 4
    logits[4, [1, 2, 5, 7]] = torch.tensor([5.0, 4.0, 4.0, 4.0])
    result = harness.check(op, x.to(dtype), logits.to(dtype), w.to(dtype), reference=moe)
    assert result.status == "passed", result


def balance_of_tokens(x, router, order=None):
    scores = (x @ router).softmax(-1)
    loads = F.one_hot(best_two(scores, order), EXPERTS).sum(1).to(x.dtype).mean(0)
    return (scores.mean(0) * loads).sum()


def check_balance(order, padded, factor=1.0):
    def op(x, router):
        return balance_of_tokens(with_gradient(x.float(), lambda grad: grad * factor), router.float(), order).to(
            x.dtype
        )

    x, router = randn(128, 32, dtype=torch.bfloat16), randn(32, EXPERTS, dtype=torch.bfloat16, seed=1) / 6
    x[:padded] = 0
    return harness.check(op, x, router, reference=balance_of_tokens)


def test_a_gain_that_another_order_of_padded_tokens_explains_is_no_failure():
    results = [check_balance(order, padded=32) for order in ORDERS]
    assert {result.status for result in results} == {"inconclusive"}
    assert any("many values tie" in result.reason for result in results)


def test_without_padded_tokens_a_wrong_gain_of_that_loss_fails():
    assert faults(check_balance("first", padded=0, factor=2.0)) == {("grad.x", "accuracy")}


def test_a_wrong_gain_fails_where_the_padded_tokens_have_no_part_in_it():
    def op(x, logits, w):
        return (1.03 * moe(x.float(), logits.float(), w.float(), "first")).to(x.dtype)

    inputs = [one.bfloat16() for one in moe_inputs(padded=32)]
    assert ("out", "accuracy") in faults(harness.check(op, *inputs, reference=moe))


def test_an_expert_that_a_router_of_zeros_may_pick_is_no_padding():
    def op(x, router, w):
        return routed(x.float(), router.float(), w.float(), "first").to(x.dtype)

    x, _, w = (one.bfloat16() for one in moe_inputs())
    result = harness.check(op, x, x.new_zeros(16, EXPERTS), w, reference=routed, backward=False)
    assert result.status == "inconclusive", result


@pytest.mark.parametrize("padded", [1, 24])
def test_padded_tokens_hide_no_wrong_scale_in_fp32(padded):
    x, _, w = moe_inputs(padded)
    router = randn(16, EXPERTS, seed=5) / 4
    result = harness.check(lambda x, router, w: 1.05 * routed(x, router, w, "first"), x, router, w, reference=routed)
    assert ("out", "accuracy") in faults(result)


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_masked_scores_that_a_top_k_picks_hide_no_fault(factor, status):
    def sparse_attention(q, k, v):
        is_future = torch.ones(len(q), len(k), dtype=torch.bool).triu(1)
        scores, chosen = (q @ k.T / 4).masked_fill(is_future, -torch.inf).topk(8)
        return (scores.softmax(-1)[..., None] * v[chosen]).sum(1)

    def op(q, k, v):
        return sparse_attention(q, k, with_gradient(v, lambda grad: grad * factor))

    result = harness.check(op, *randn(3, 48, 16), reference=sparse_attention)
    assert result.status == status, result


def test_a_routers_gradient_fails_at_twice_the_stated_resolution_where_equal_tokens_are_near_a_tie():
    def gates(x, router):
        scores, chosen = (x @ router).topk(2)
        return x.new_zeros(len(x), EXPERTS).scatter(1, chosen, scores.softmax(-1))

    def check(factor):
        def op(x, router):
            return gates(x.float(), with_gradient(router.float(), lambda grad: grad * factor)).to(x.dtype)

        return harness.check(op, x.bfloat16(), router.bfloat16(), reference=gates)

    x, router = randn(64, 32, seed=28), randn(32, EXPERTS, seed=1) / 6
    third, second, _ = (x @ router).sort().values[:, -3:].T
    x[-20:] = x[(second - third).argsort()[1]].clone()
    correct = check(1.0)
    assert correct.status == "passed", correct
    assert faults(check(1 + 2 * output(correct, "grad.router").resolution)) == {("grad.router", "accuracy")}
