"""A correct kernel takes some close decisions the other way. That may not fail it, and may not hide a fault."""

import kernels_with_decisions as kernels
import pytest
import torch
from kernels_with_decisions import as_kernel, inputs_of
from support import faults, randn

import harness
from harness.oracle.first_run import FirstRun


def checked(name, seed=0, tokens=512, max_memory=None, **planted):
    function = getattr(kernels, name)
    op, inputs = as_kernel(function, **planted), inputs_of(function, seed, tokens)
    return harness.check(op, *inputs, reference=function, seed=seed, max_memory=max_memory)


@pytest.mark.parametrize(
    ("name", "seed", "tokens"),
    [
        ("router", 7, 4096),
        ("router", 8, 4096),
        ("sorting_router", 5, 4096),
        ("router_by_threshold", 9, 512),
        ("router_by_threshold", 17, 512),
        ("max_sim", 2, 512),
        ("max_sim", 8, 512),
        ("sparse_autoencoder", 2, 512),
        ("sparse_autoencoder", 25, 512),
        ("sparse_autoencoder", 122, 32),
        ("product_keys", 2, 512),
        ("product_keys", 3, 512),
    ],
)
def test_a_decision_that_random_errors_miss_is_no_fault(name, seed, tokens):
    result = checked(name, seed, tokens)
    assert result.status == "passed", result


@pytest.mark.parametrize("name", ["jump_relu", "looped_experts", "experts_with_capacity", "expert_choice"])
def test_a_block_may_choose_by_a_stored_product(name):
    result = checked(name)
    assert result.status == "passed", result


def margin(x, w, stored=kernels.exact):
    best = stored(x @ w.T).topk(2).values
    return best[:, 0] - best[:, 1]


def test_the_note_says_that_a_product_was_stored_before_a_maximum():
    result = harness.check(as_kernel(margin), *inputs_of(margin, 0), reference=margin)
    assert result.status == "passed", result
    assert "in a matmul's result before a maximum or a top-k" in " ".join(result.notes)


def test_a_stated_promise_forbids_that():
    result = harness.check(as_kernel(margin), *inputs_of(margin, 0), reference=margin, intermediates="fp32")
    assert (result.status, ("out", "accuracy") in faults(result)) == ("failed", True), result


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("router", {"gain": 1.03}),
        ("router", {"k": 3}),
        ("sorting_router", {"k": 3}),
        ("router_by_threshold", {"k": 1}),
        ("max_sim", {"skipped": 1}),
        ("jump_relu", {"shift": 0.05}),
        ("sparse_autoencoder", {"k": 15}),
        ("product_keys", {"k": 3}),
        ("experts_with_capacity", {"spare": 8}),
        ("expert_choice", {"spare": 8}),
    ],
    ids=str,
)
def test_another_choice_than_rounding_explains_fails(name, planted):
    result = checked(name, **planted)
    assert (result.status, result.failures[0].kind) == ("failed", "accuracy"), result


@pytest.mark.parametrize("seed", [2, 3])
def test_one_expert_of_a_loop_may_not_be_two_percent_off(seed):
    assert checked("looped_experts", seed, gain=1.02).status == "failed"


def test_one_more_token_for_each_expert_is_no_pass_though_each_could_be_a_close_decision():
    result = checked("expert_choice", spare=1)
    assert (result.status, "look for a wrong threshold" in result.reason) == ("inconclusive", True), result


@pytest.mark.parametrize("name", ["router", "router_by_threshold", "max_sim"])
def test_rows_that_stand_out_for_their_decisions_pass(name):
    result = checked(name, 1, 16384, max_memory="60MiB")
    assert (result.status, "were judged" in " ".join(result.notes)) == ("passed", True), result


@pytest.mark.parametrize(("name", "seed", "tokens"), [("expert_choice", 12, 512), ("router", 2, 1)])
def test_what_a_selection_leaves_unchanged_by_luck_shows_no_leak(name, seed, tokens):
    result = checked(name, seed, tokens)
    assert result.status == "passed", result


def test_a_true_leak_behind_a_selection_is_found():
    def op(x, *weights):
        largest = x.float().amax().detach()
        return (as_kernel(kernels.looped_experts)(x, *weights).float() + 1e-5 * largest**2).to(x.dtype)

    result = harness.check(op, *inputs_of(kernels.looped_experts, 0, 128), reference=kernels.looped_experts)
    assert (result.status, [failure.probe for failure in result.failures]) == ("failed", ["leaks"]), result


def test_the_second_run_finds_the_rows_that_follow_a_token_which_has_left():
    values, first_run = randn(600, 16), FirstRun()
    first_run.rows_may_move = True
    first_run.keep(torch.arange(600)[:, None].expand(600, 16), values)
    rows = [*range(5), *range(6, 600)]
    found = first_run.recall(values[rows] + 0.01 * randn(599, 16, seed=1))
    assert found[:, 0].tolist() == rows


@pytest.mark.parametrize(
    "mask",
    [lambda z, labels: (z > 0).to(z.dtype) != labels, lambda z, labels: (z > 0).to(z.dtype) > 0],
    ids=["with bools", "with zero"],
)
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.02, "failed")])
def test_a_mask_in_floats_may_be_compared_again(mask, factor, status):
    def block(x, first, second, labels, stored=kernels.exact, gain=1.0):
        z = stored(stored(x @ first).relu() @ second)
        return gain * z * mask(z, labels)

    op = as_kernel(block, gain=factor)
    inputs = [randn(512, 32), randn(32, 64, seed=11) / 5, randn(64, 64, seed=12) / 5]
    result = harness.check(op, *(one.bfloat16() for one in inputs), randn(512, 64, seed=9) > 0, reference=block)
    assert result.status == status, result


@pytest.mark.parametrize(
    "weigh",
    [lambda z, v: torch.stack([head.softmax(-1) for head in z]) @ v, lambda z, v: z[..., :63].softmax(-1) @ v[:, :63]],
    ids=["head by head", "some keys"],
)
def test_attention_may_not_store_its_scores_however_it_takes_their_softmax(weigh):
    def attention(q, k, v, stored=kernels.exact):
        return weigh(stored(q @ k.mT / 8), v)

    inputs = [(scale * randn(2, 64, 64, seed=seed)).bfloat16() for seed, scale in enumerate((3, 3, 1))]
    assert harness.check(as_kernel(attention), *inputs, reference=attention).status == "failed"


def test_a_router_before_a_second_matmul_may_store_its_logits():
    def block(x, w, values, stored=kernels.exact):
        return kernels.router(x, w, stored=stored) @ values

    result = harness.check(as_kernel(block), *inputs_of(kernels.router, 0), randn(64, 32).bfloat16(), reference=block)
    assert result.status == "passed", result
