"""Which rows of a large sample are judged: groups of heads, as many as can be, and those that have a label."""

import math

import pytest
import torch
from support import faults, randn
from torch.nn import functional as F

import harness
from harness.checks.op import miniature
from harness.checks.op.costs import Costs
from harness.oracle.plain import PlainRun
from harness.verdict import statistics

BF16 = torch.bfloat16


def grouped(q, k, v, sinks):
    k, v = (one.repeat_interleave(len(q) // len(k), 0) for one in (k, v))
    is_later = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1)
    scores = (q @ k.mT / 4).masked_fill(is_later, -torch.inf)
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return with_sinks.softmax(-1)[..., :-1] @ v


def check_grouped(op, max_memory="40MiB", **keys):
    inputs = [randn(heads, 128, 16, dtype=BF16, seed=seed) for seed, heads in enumerate((16, 4, 4))]
    return harness.check(op, *inputs, randn(16, dtype=BF16), reference=grouped, max_memory=max_memory, **keys)


def in_fp32(q, k, v, sinks):
    return grouped(q.float(), k.float(), v.float(), sinks.float()).to(BF16)


@pytest.mark.parametrize("keys", [{}, {"upstream": randn(16, 128, 16, dtype=BF16, seed=5)}], ids=["drawn", "given"])
def test_grouped_query_attention_is_judged_by_groups_of_heads(keys):
    result = check_grouped(in_fp32, **keys)
    assert result.status == "passed", result
    assert any("2 of its 4 rows (dimension 0 of k) were judged" in note for note in result.notes)


@pytest.mark.parametrize("factor", [-1.0, torch.nan])
def test_a_fault_in_one_query_head_is_found_where_it_is(factor):
    def op(q, k, v, sinks):
        factors = torch.ones(q.shape[0], q.shape[1], 1, dtype=q.dtype)
        factors[9:10, 100:] = factor
        if q.requires_grad:
            q = q.view_as(q)
            q.register_hook(lambda grad: grad * factors)
        return in_fp32(q, k, v, sinks)

    result = check_grouped(op)
    assert {name for name, _ in faults(result)} == {"grad.q"}
    head, token, _ = result.failures[0].index
    assert (head, token >= 100) == (9, True)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def test_the_search_never_gives_fused_attention_more_keys_than_values():
    q, k, v = randn(1, 2, 8, 16), randn(1, 2, 8, 16), randn(1, 2, 4, 16)
    with pytest.raises(ValueError, match="as many values as keys"), PlainRun(2**20):
        attention(q, k, v)


def off_in(place, factor, *, in_backward):
    def op(q, k, v):
        out = attention(q.float(), k.float(), v.float())
        factors = torch.ones(out.shape)
        if out.shape[:2] == (6, 8):
            factors[place] = factor
        if not in_backward:
            return (out + out.detach() * (factors - 1)).to(q.dtype)
        if out.requires_grad:
            out.register_hook(lambda grad: grad * factors)
        return out.to(q.dtype)

    return op


def check_batch(op, **keys):
    inputs = [randn(6, heads, 192, 16, dtype=BF16, seed=seed) for seed, heads in enumerate((8, 4, 4))]
    return harness.check(op, *inputs, reference=attention, max_memory="36MiB", **keys)


@pytest.mark.parametrize("keys", [{}, {"upstream": randn(6, 8, 192, 16, dtype=BF16, seed=5)}], ids=["drawn", "given"])
def test_a_batch_of_sequences_is_judged_by_the_heads_of_single_ones(keys):
    result = check_batch(off_in(0, 1.0, in_backward=False), **keys)
    assert result.status == "passed", result
    assert any("2 of its 24 rows (dimensions 0 and 1 of k) were judged" in note for note in result.notes)


@pytest.mark.parametrize(("gain", "wanted"), [(1.0, set()), (-1.0, {("grad.bias", "accuracy")})])
def test_a_bias_of_each_head_is_compared_over_all_sequences(gain, wanted):
    def biased(q, k, v, bias):
        return attention(q, k + bias[:, None].sin() * k, v)

    def op(q, k, v, bias):
        if bias.requires_grad and len(bias) == 6:
            bias = bias.view_as(bias)
            bias.register_hook(lambda grad: torch.cat([grad[:2], gain * grad[2:3], grad[3:]]))
        return biased(q.float(), k.float(), v.float(), bias.float()).to(q.dtype)

    inputs = [*(randn(6, 6, 192, 16, dtype=BF16, seed=seed) for seed in range(3)), randn(6, 16, dtype=BF16) / 2]
    result = harness.check(op, *inputs, reference=biased, max_memory="32MiB")
    assert any("(dimensions 0 and 1 of q)" in note for note in result.notes), result
    assert (result.status, faults(result)) == ("failed" if wanted else "passed", wanted), result


@pytest.mark.parametrize("factor", [1.05, torch.nan])
@pytest.mark.parametrize("place", [(0, 0), (3, 5), (5, 7)], ids=str)
@pytest.mark.parametrize(("in_backward", "name"), [(False, "out"), (True, "grad.v")])
def test_a_fault_in_any_head_of_any_sequence_is_found_where_it_is(in_backward, name, place, factor):
    result = check_batch(off_in((*place, slice(64, 128)), factor, in_backward=in_backward))
    assert (name, "nonfinite" if factor != factor else "accuracy") in faults(result), result
    indices = [failure.index for failure in result.failures if failure.output == name and failure.index]
    entry, head = place
    assert all(tuple(index[:2]) == (entry, head // 2 if in_backward else head) for index in indices)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("row", [700, 1501, 2222])
def test_one_wrong_element_in_a_row_that_was_not_chosen_is_found(row, dtype):
    def op(x):
        out = x.float().tanh()
        if len(x) == 3000:
            out = out + F.one_hot(torch.tensor(row * 130 + 7), out.numel()).view(out.shape) / 32
        return out.to(dtype)

    result = harness.check(op, randn(3000, 130, dtype=dtype), reference=torch.tanh, max_memory="20MiB")
    assert [(failure.output, failure.index) for failure in result.failures] == [("out", [row, 7])], result


@pytest.mark.parametrize(("batch", "limit"), [(16, "16MiB"), (2, "16MiB")])
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.1, "failed")])
def test_tokens_may_be_flattened_with_their_batch(factor, status, batch, limit):
    def routed(x, gate, factor=1.0):
        logits = x.flatten(0, 1).float() @ gate.float().T
        return (x * logits.sigmoid().mean(1).view(*x.shape[:2], 1)).to(x.dtype), (logits * factor).to(x.dtype)

    inputs = randn(batch, 4096 // batch, 64, dtype=BF16), randn(8, 64, dtype=BF16, seed=1) / 8
    result = harness.check(lambda x, gate: routed(x, gate, factor), *inputs, reference=routed, max_memory=limit)
    assert (result.status, " rows (dimension" in " ".join(result.notes)) == (status, True), result


def test_labels_may_be_flattened_with_their_batch():
    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1).float(), labels)

    result = harness.check(loss, randn(32, 64, 200, dtype=BF16), torch.arange(2048) % 200, max_memory="16MiB")
    assert (result.status, "32 rows (dimension 0 of logits)" in " ".join(result.notes)) == ("passed", True), result


@pytest.mark.parametrize("kept", [slice(1500, 1700), slice(3, None, 200)], ids=["an_answer", "one_in_200"])
@pytest.mark.parametrize("eps", [0, 1e-8])
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_a_mean_may_ignore_tokens_by_a_mask(factor, status, eps, kept):
    def loss(logits, labels, mask, factor=1.0):
        return factor * (F.cross_entropy(logits.float(), labels, reduction="none") * mask).sum() / (mask.sum() + eps)

    mask = torch.zeros(2048, dtype=torch.bool)
    mask[kept] = True
    inputs = randn(2048, 200, dtype=BF16), torch.arange(2048) % 200, mask
    result = harness.check(lambda *inputs: loss(*inputs, factor), *inputs, reference=loss, max_memory="16MiB")
    assert result.status == status, result


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scale", [1e-4, 1.0])
def test_two_means_with_different_divisors_are_not_taken_for_one(scale, dtype):
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels) + scale * logits.float().logsumexp(1).square().mean()

    labels = (torch.arange(2048) % 200).masked_fill(randn(2048) > 0.5, -100)
    result = harness.check(loss, randn(2048, 200, dtype=dtype), labels, max_memory="24MiB")
    assert (result.status, "no rows were found" in result.reason) == ("error", True), result
    assert "return each as an output" in result.reason


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_two_such_means_get_a_verdict_as_two_outputs(factor, status):
    def losses(logits, labels, factor=1.0):
        return F.cross_entropy(logits.float(), labels), factor * logits.float().logsumexp(1).square().mean()

    labels = (torch.arange(2048) % 200).masked_fill(randn(2048) > 0.5, -100)
    inputs = randn(2048, 200, dtype=BF16), labels
    result = harness.check(lambda *inputs: losses(*inputs, factor), *inputs, reference=losses, max_memory="24MiB")
    assert result.status == status, result


def test_a_refusal_names_the_gradient_that_joins_the_rows():
    def loss(x, weights):
        return (x.float().logsumexp(1) * weights).sum() / weights.float().sum()

    result = harness.check(loss, randn(3000, 200, dtype=BF16), randn(3000, dtype=BF16).abs(), max_memory="16MiB")
    assert (result.status, "because of grad.weights; leave that out with grad" in result.reason) == ("error", True)


def test_a_refusal_names_the_output_that_joins_the_rows():
    def loss(logits, labels):
        mean = F.cross_entropy(logits.float(), labels)
        return {"loss": mean, "perplexity": mean.exp()}

    result = harness.check(loss, randn(3000, 200, dtype=BF16), torch.arange(3000) % 200, max_memory="16MiB")
    assert (result.status, "because of perplexity;" in result.reason) == ("error", True), result


def test_the_dimension_of_which_most_can_be_judged_is_taken():
    def attention(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    def right_only_at_the_ends(q, k, v, mask):
        signs = -torch.ones(q.shape[2], 1)
        signs[[0, -1]] = 1
        return (attention(q.float(), k.float(), v.float(), mask) * signs).to(q.dtype)

    inputs = [randn(2, 8, 192, 32, dtype=BF16, seed=seed) for seed in range(3)]
    mask = randn(2, 1, 192, 192) > -0.5
    result = harness.check(right_only_at_the_ends, *inputs, mask, reference=attention, max_memory="64MiB")
    assert ("out", "accuracy") in faults(result)


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (-1.0, "failed")])
def test_a_loss_whose_labels_are_mostly_ignored_is_judged_by_the_others(gain, status):
    def op(logits, labels):
        wide = logits.float()
        return F.cross_entropy(gain * wide + (1 - gain) * wide.detach(), labels).to(logits.dtype)

    labels = torch.full((1024,), -100)
    labels[700:740] = torch.arange(40) * 7
    result = harness.check(op, randn(1024, 2000, dtype=BF16), labels, reference=F.cross_entropy, max_memory="24MiB")
    assert result.status == status, result


def check_doubled(reference):
    """The sample fits only as long as it clearly passes."""
    inputs = [randn(1, 1, 192, 32, dtype=BF16, seed=seed) for seed in range(3)]
    return harness.check(
        lambda *qkv: 2 * attention(*qkv), *inputs, reference=reference, max_memory="9MiB", backward=False
    )


def test_a_doubtful_sample_without_room_for_a_closer_look_fails_in_a_smaller_call():
    assert check_doubled(attention).status == "failed"


@pytest.mark.parametrize(("limit", "status"), [("_CLEAR_SLICE", "passed"), ("_CLEAR_RMS", "inconclusive")])
def test_only_a_slight_doubt_is_left_to_the_smaller_call_and_the_full_size(limit, status, monkeypatch):
    monkeypatch.setattr(statistics, limit, 0.0)
    inputs = [randn(1, 1, 192, 32, dtype=BF16, seed=seed) for seed in range(3)]
    result = harness.check(attention, *inputs, max_memory="9MiB", backward=False)
    assert (result.status, "in a smaller call" in " ".join(result.notes)) == (status, True), result


def test_a_refusal_after_a_doubtful_sample_says_that_the_kernel_may_be_wrong():
    result = check_doubled(lambda *qkv: attention(*qkv).view(1, 1, 192, 32))
    assert (result.status, "did not clearly pass, so the subject may be wrong" in result.reason) == ("error", True)


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (torch.nan, "failed"), (0.0, "failed")])
def test_a_weights_gradient_must_be_right_beyond_the_smaller_call(factor, status):
    def reference(x, w, labels):
        return F.cross_entropy(x @ w.T, labels)

    def op(x, w, labels):
        if w.requires_grad:
            w = w.view_as(w)
            w.register_hook(lambda grad: torch.cat([grad[:, :128], grad[:, 128:] * factor], 1))
        return reference(x.float(), w.float(), labels).to(x.dtype)

    inputs = randn(512, 256, dtype=BF16), randn(1000, 256, dtype=BF16, seed=1) / 16, torch.arange(512)
    result = harness.check(op, *inputs, reference=reference, max_memory="64MiB")
    assert any("grad.w came from a smaller call" in note for note in result.notes)
    assert (result.status, "grad.w is wrong over all rows" in result.reason) == (status, status == "failed")


def gated_by_steps(q, k, v, log_gate):
    state, rows = 0, []
    for t in range(len(q)):
        state = state * log_gate[t, :, None].exp() + k[t, :, None] * v[t, None]
        rows.append((q[t, :, None] * state).sum(0))
    return torch.stack(rows)


def gated_in_one_chunk(q, k, v, log_gate):
    summed = log_gate.float().cumsum(0)
    query, key = ((one * factor).to(q.dtype).float() for one, factor in ((q, summed.exp()), (k, (-summed).exp())))
    return ((query @ key.T).tril() @ v.float()).to(q.dtype)


def test_no_part_has_a_single_feature_of_an_outer_product(monkeypatch):
    # An eighth of these is three rows.
    length = 20
    monkeypatch.setattr(Costs, "fits", lambda self, sample, **how: sample.tensors["v"].shape[1] < length)
    monkeypatch.setattr(Costs, "of_rows", lambda self, sample, cut, count, **how: rows_cost(cut, count))
    q, k, v = (randn(32, width, dtype=BF16, seed=seed) for seed, width in enumerate((12, 12, length)))
    log_gate = (F.logsigmoid(randn(32, 12, seed=3)) / 8).to(BF16)
    result = harness.check(gated_in_one_chunk, q, k, v, log_gate, reference=gated_by_steps)
    assert result.status == "passed", result
    assert any(f"of its {length} rows (dimension 1 of v)" in note for note in result.notes)


def rows_cost(cut, count):
    """Only two of the values' features fit at a time."""
    return 0 if "v" in cut.inputs and count <= 2 else math.inf


def paged_decode(q, k_cache, v_cache, table):
    k, v = (cache[table].flatten(1, 2) for cache in (k_cache, v_cache))
    weights = (torch.einsum("bhd,bthd->bht", q, k) / 8).softmax(-1)
    return torch.einsum("bht,bthd->bhd", weights, v)


def test_a_miniature_that_is_still_large_gets_tiny_lengths_and_shows_the_same_rows(monkeypatch):
    def checked():
        seen = set()

        def reference(q, *others):
            seen.add(q.shape[-1])
            return paged_decode(q, *others)

        def op(q, k_cache, v_cache, table):
            return paged_decode(q.float(), k_cache.float(), v_cache.float(), table).to(q.dtype)

        caches = [randn(40, 8, 2, 64, dtype=BF16, seed=seed) for seed in (1, 2)]
        inputs = randn(24, 2, 64, dtype=BF16), *caches, torch.arange(24 * 70).view(24, 70) % 40
        result = harness.check(op, *inputs, reference=reference, backward=False, max_memory="64MiB")
        return result.status, [note for note in result.notes if "were judged" in note], 16 in seen

    status, usual_notes, has_tiny = checked()
    assert (status, bool(usual_notes), has_tiny) == ("passed", True, False)
    monkeypatch.setattr(miniature, "_QUICK", 2**22)
    assert checked() == ("passed", usual_notes, True)


def unpermuted(rows, order, shares):
    tokens = torch.zeros_like(rows).index_copy(0, order, rows).view(*shares.shape, -1)
    return (tokens.float() * shares[..., None]).sum(1).to(rows.dtype)


def test_a_miniature_keeps_a_row_for_each_token_and_expert():
    order = torch.randperm(4 * 600, generator=torch.Generator().manual_seed(0))
    inputs = randn(4 * 600, 128, dtype=BF16), order, randn(600, 4, seed=1).softmax(-1)
    result = harness.check(unpermuted, *inputs, max_memory="40MiB")
    assert (result.status, "rows (dimension 1 of rows)" in " ".join(result.notes)) == ("passed", True), result


def test_a_mask_of_blocks_follows_the_tokens_of_a_miniature():
    shapes = []

    def block_sparse(q, k, v, blocks):
        mask = blocks.repeat_interleave(32, 0).repeat_interleave(32, 1)
        out = (q @ k.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        shapes.append(list(blocks.shape))
        return out

    inputs = [randn(8, 512, 16, seed=seed) for seed in range(3)]
    result = harness.check(block_sparse, *inputs, torch.ones(16, 16).bool().tril(), backward=False, max_memory="96MiB")
    assert result.status == "passed", result
    assert [8, 8] in shapes


def test_the_counts_of_experts_follow_the_tokens_of_a_miniature():
    tokens = []

    def experts(x, weights, counts):
        groups = zip(x.split(counts.tolist()), weights, strict=True)
        tokens.append(len(x))
        return torch.cat([rows @ weight for rows, weight in groups])

    inputs = randn(3000, 16, dtype=BF16), randn(3, 16, 96, dtype=BF16, seed=1), torch.tensor([1700, 0, 1300])
    assert harness.check(experts, *inputs, backward=False, max_memory="40MiB").status == "passed"
    assert 256 in tokens
