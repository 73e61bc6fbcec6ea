"""Large samples without rows that fit: judged closely in a smaller call, and coarsely at full size."""

import pytest
import torch
from support import faults, randn
from torch.nn import functional as F

import harness

BF16 = torch.bfloat16
TOKENS = 1024


def notes(result):
    return " ".join(result.notes)


def spelled_attention(q, k, v):
    is_later = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(is_later, -torch.inf).softmax(-1) @ v


def attention(q, k, v):
    return spelled_attention(q.float(), k.float(), v.float()).to(q.dtype)


def check_attention(op, reference=spelled_attention, heads=2, dtype=BF16, max_memory="80MiB", **keys):
    inputs = [randn(1, heads, TOKENS, 16, seed=seed, dtype=dtype) for seed in range(3)]
    return harness.check(op, *inputs, reference=reference, max_memory=max_memory, **keys)


def at_full_size(spoil, op=attention):
    def spoilt(*inputs):
        out = op(*inputs)
        return spoil(out.clone()) if out.shape[-2] == TOKENS else out

    return spoilt


def scaled_at(index, factor):
    def spoil(out):
        out[index] *= factor
        return out

    return spoil


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_attention_whose_heads_are_too_long_passes_and_says_how_it_was_judged(dtype):
    result = check_attention(attention, dtype=dtype)
    assert result.status == "passed", result
    assert "judged in a smaller call, with q, k, v of shape [1, 2, 256, 16]" in notes(result)
    assert "at full size, out, grad.q, grad.k, grad.v got only a coarse tolerance" in notes(result)


def test_a_fault_that_is_too_small_for_the_coarse_tolerance_fails_in_the_smaller_call():
    result = check_attention(lambda q, k, v: attention(q, k, v) * 1.02)
    assert (result.status, "at full size" in result.reason) == ("failed", False)


@pytest.mark.parametrize(
    "spoil",
    [
        scaled_at((..., slice(-32, None), slice(None)), 1.4),
        scaled_at((0, 1, 900), 0.0),
        scaled_at((0, 1, 900, 3), torch.nan),
        lambda out: out * 1.1,
    ],
    ids=["the last tile", "one late row", "one NaN", "all"],
)
def test_a_fault_that_needs_the_full_size_fails(spoil):
    result = check_attention(at_full_size(spoil), backward=False)
    assert (result.status, "out is wrong at full size" in result.reason) == ("failed", True), result


def test_a_gradient_that_is_wrong_only_at_full_size_fails():
    def op(q, k, v):
        return attention(q, torch.cat([k[:, :, :512], k[:, :, 512:].detach()], 2), v)

    assert {name for name, _ in faults(check_attention(op))} == {"grad.k"}


def test_a_shape_that_is_wrong_only_at_full_size_fails():
    result = check_attention(at_full_size(lambda out: out[:, :, :-1]), backward=False)
    assert (result.status, result.kind) == ("failed", "shape")


def test_an_error_that_cannot_be_emulated_is_inconclusive_and_says_where_it_is():
    def fused(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    keys = {"reference": fused, "max_memory": "16MiB", "backward": False}
    assert check_attention(attention, **keys).status == "passed"
    result = check_attention(at_full_size(scaled_at((0, 1, 900), 0.0)), **keys)
    assert (result.status, "at [0, 1, 900, " in result.reason) == ("inconclusive", True), result


def test_a_logsumexp_that_is_infinite_on_both_sides_passes():
    def with_logsumexp(q, k, v):
        scores = q.float() @ k.float().mT / 4
        is_seen = torch.ones_like(scores[0, 0], dtype=torch.bool).tril(-1)
        return attention(q, k, v), scores.masked_fill(~is_seen, -torch.inf).logsumexp(-1)

    result = check_attention(with_logsumexp, with_logsumexp, heads=1, backward=False, max_memory="96MiB")
    assert result.status == "passed", result
    assert "at full size, out.0, out.1 got only" in notes(result)


def test_a_dropout_cannot_be_compared_at_full_size():
    def op(x):
        return F.dropout(x.float() / x.float().norm(), 0.25).to(x.dtype)

    result = harness.check(op, randn(3000, 130, dtype=BF16), reference=op, max_memory="48MiB")
    assert (result.status, "cannot be compared at full size" in result.reason) == ("inconclusive", True), result


def normalised(x):
    return (x.float() / x.float().norm()).to(x.dtype)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: normalised(x) * (3000 / len(x)),
        lambda x: (x.float() / x.float().norm() * (0.98 + 0.02 * len(x) / 3000) ** 4).to(x.dtype),
        lambda x: normalised(x).view(3000, 130),
    ],
    ids=["far off", "a little off", "raises"],
)
def test_a_kernel_that_is_meant_for_one_size_is_inconclusive(op):
    result = harness.check(op, randn(3000, 130, dtype=BF16), reference=normalised, max_memory="32MiB")
    assert (result.status, "only in a smaller call" in result.reason) == ("inconclusive", True), result


def test_a_kernel_that_raises_at_any_size_is_an_error():
    result = harness.check(lambda x: x.view(7), randn(3000, 130, dtype=BF16), reference=normalised, max_memory="32MiB")
    assert (result.status, result.kind) == ("error", "exception")


def preference_loss(x, weight, labels, counts_ignored=False):
    """The first half of the sequences is preferred to the second."""
    logits = (x.float() @ weight.float().T).transpose(1, 2)
    lengths = labels.shape[1] if counts_ignored else (labels >= 0).sum(1)
    chosen, rejected = (-F.cross_entropy(logits, labels, reduction="none").sum(1) / lengths).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean() - chosen.mean()


@pytest.mark.parametrize(("counts_ignored", "status"), [(False, "passed"), (True, "failed")])
def test_a_preference_loss_keeps_a_label_in_each_sequence(counts_ignored, status):
    labels = torch.full((4, 256), -100)
    for sequence, start in enumerate((20, 70, 140, 200)):
        labels[sequence, start : start + 3] = torch.tensor([5, 700, 1999]) - sequence
    inputs = [randn(4, 256, 32, dtype=BF16), randn(2000, 32, seed=1, dtype=BF16) / 4, labels]

    def op(x, weight, labels):
        return preference_loss(x, weight, labels, counts_ignored)

    result = harness.check(op, *inputs, reference=preference_loss, max_memory="192MiB")
    assert (result.status, "judged in a smaller call" in notes(result)) == (status, True), result


def test_a_callers_own_upstream_gradient_serves_at_full_size():
    seen = []

    def op(x):
        out = normalised(x)
        if len(x) == 3000:
            out.register_hook(seen.append)
        return out

    x, upstream = (randn(3000, 130, seed=seed, dtype=BF16) for seed in range(2))
    result = harness.check(op, x, reference=normalised, upstream=upstream, max_memory="32MiB")
    assert result.status == "passed", result
    assert [torch.equal(one, upstream) for one in seen] == [True]


def test_labels_that_are_fewer_than_the_tokens_are_not_taken_to_point_at_those():
    def with_z_loss(x, weight, labels):
        logits = x.float() @ weight.float().T
        return F.cross_entropy(logits, labels) + logits.logsumexp(-1).square().mean() / 100

    labels = torch.arange(2048) % 600 - 100 * (torch.arange(2048) % 600 == 0)
    inputs = [randn(2048, 32, dtype=BF16), randn(600, 32, seed=1, dtype=BF16) / 4, labels]
    result = harness.check(with_z_loss, *inputs, reference=with_z_loss, max_memory="96MiB")
    assert (result.status, "judged in a smaller call" in notes(result)) == ("passed", True), result


def packed_attention(q, k, v, cu_seqlens):
    sequence = torch.bucketize(torch.arange(len(q)), cu_seqlens[1:], right=True)
    return (q @ k.T / 4).masked_fill(sequence[:, None] != sequence, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.02, "failed")])
def test_offsets_follow_the_tokens_and_no_sequence_becomes_empty(gain, status):
    lengths = set()

    def op(q, k, v, cu_seqlens):
        assert cu_seqlens[-1] == len(q)
        sizes = cu_seqlens.diff().tolist()
        lengths.update(sizes)
        sequences = zip(*(one.float().split(sizes) for one in (q, k, v)), strict=True)
        return (torch.cat([(q @ k.T / 4).softmax(-1) @ v for q, k, v in sequences]) * gain).to(q.dtype)

    inputs = [randn(TOKENS, 16, seed=seed, dtype=BF16) for seed in range(3)]
    cu_seqlens = torch.tensor([0, 37, 420, 421, 422, 900, TOKENS], dtype=torch.int32)
    result = harness.check(op, *inputs, cu_seqlens, reference=packed_attention, max_memory="80MiB")
    assert (result.status, "judged in a smaller call" in notes(result), min(lengths)) == (status, True, 1), result


def test_a_wrong_dtype_is_not_put_down_to_the_size():
    def op(x):
        return normalised(x).float()

    result = harness.check(op, randn(3000, 130, dtype=BF16), reference=normalised, max_memory="32MiB")
    assert (result.status, result.kind) == ("failed", "dtype"), result


def margin_loss(logits, labels, extra_tokens=0):
    scores = -F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)
    chosen, rejected = (scores / ((labels >= 0).sum(1) + extra_tokens)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def test_a_loss_whose_error_shrinks_with_its_size_fails_since_its_gradient_stays_far_off():
    def op(logits, labels):
        return margin_loss(logits.float(), labels, extra_tokens=6).to(logits.dtype)

    labels = torch.arange(4 * 128).view(4, 128)
    result = harness.check(op, randn(4, 128, 1000, dtype=BF16), labels, reference=margin_loss, max_memory="48MiB")
    assert result.status == "failed", result


def check_normed(reference, spoil, **keys):
    """The kernel is the reference in fp32, with outputs that `spoil` changes only at full size."""

    def op(x):
        outputs = [out.to(x.dtype) if out.is_floating_point() else out for out in reference(x.float())]
        return tuple(spoil(*outputs) if len(x) == 3000 else outputs)

    result = harness.check(op, randn(3000, 130, dtype=BF16), reference=reference, max_memory="48MiB", **keys)
    assert "at full size" in f"{result.reason} {notes(result)}"
    return result


@pytest.mark.parametrize(
    "reference",
    [lambda x: (x / x.norm(),), lambda x: (x.relu() / x.square().mean(),), lambda x: (x / x.norm().clamp(min=1e-6),)],
    ids=["norm", "relu", "clamp"],
)
@pytest.mark.parametrize(("kept", "status"), [(3000, "passed"), (2999, "failed")])
def test_a_decision_that_cannot_change_an_output_excuses_no_wrong_row(reference, kept, status):
    result = check_normed(reference, lambda out: [out * (torch.arange(3000) < kept)[:, None]])
    assert (result.status, ("out.0", "accuracy") in faults(result)) == (status, status == "failed"), result


@pytest.mark.parametrize(
    ("spoil", "wanted"),
    [
        (lambda out, counts: (out, counts), set()),
        (lambda out, counts: (out,), {("out.1", "shape")}),
        (lambda out, counts: (out, counts[:2048]), {("out.1", "shape")}),
        (lambda out, counts: (out.half(), counts), {("out.0", "dtype")}),
    ],
    ids=["right", "missing", "short", "fp16"],
)
def test_an_output_must_keep_its_form_at_full_size(spoil, wanted):
    result = check_normed(lambda x: (x / x.norm(), (x > 0).sum(-1)), spoil)
    assert (result.status, faults(result)) == ("failed" if wanted else "passed", wanted), result


def test_an_infinity_of_the_reference_must_be_there_at_full_size():
    def reference(x):
        return x / x.norm(), x.masked_fill(torch.arange(len(x))[:, None] == 0, -torch.inf).logsumexp(-1)

    result = check_normed(reference, lambda out, lse: (out, lse.clamp(min=0)), backward=False)
    assert (result.status, faults(result)) == ("failed", {("out.1", "nonfinite")}), result
    assert "out.1[0] is 0, not -inf" in result.reason


def attention_to_blocks(q, k, v, blocks):
    """Each token selects blocks of 16, among those that it may see."""
    tokens = torch.arange(q.shape[-2])
    is_seen = (blocks[..., None] == tokens // 16).any(-2) & (tokens <= tokens[:, None])
    return (q @ k.mT / 4).masked_fill(~is_seen, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_indices_that_grow_with_the_position_keep_their_places(gain, status):
    def op(q, k, v, blocks):
        assert (blocks * 16 <= torch.arange(q.shape[-2])[:, None]).all()
        return (attention_to_blocks(q.float(), k.float(), v.float(), blocks) * gain).to(q.dtype)

    own = torch.arange(1024) // 16
    inputs = [randn(1024, 64, dtype=BF16, seed=seed) / 2 for seed in range(3)]
    blocks = torch.stack([own, own // 2], -1)
    result = harness.check(op, *inputs, blocks, reference=attention_to_blocks, max_memory="80MiB")
    assert (result.status, "judged in a smaller call" in notes(result)) == (status, True), result


def test_the_ids_of_documents_grow_too_and_each_document_is_in_the_call():
    def reference(q, k, v, documents):
        return (q @ k.T / 4).masked_fill(documents[:, None] != documents, -torch.inf).softmax(-1) @ v

    def op(q, k, v, documents):
        gains = torch.where(documents == 2, 1.02, 1.0)[:, None]
        return (reference(q.float(), k.float(), v.float(), documents) * gains).to(q.dtype)

    inputs = [randn(1024, 16, dtype=BF16, seed=seed) for seed in range(3)]
    documents = torch.arange(3).repeat_interleave(torch.tensor([500, 300, 224]))
    result = harness.check(op, *inputs, documents, reference=reference, max_memory="80MiB")
    assert (result.status, "judged in a smaller call" in notes(result)) == ("failed", True), result


def test_a_loss_that_is_no_number_for_fewer_tokens_is_refused():
    def loss(x):
        return (x.float() @ x.float().T).logsumexp(-1).mean() * torch.tensor(len(x) - 1000.0).log()

    result = harness.check(loss, randn(1024, 64, dtype=BF16) / 4, max_memory="80MiB")
    assert (result.status, "no call with fewer tokens" in result.reason) == ("error", True), result


def with_bias(q, k, v, bias):
    assert bias.shape[-2:] == (q.shape[-2], k.shape[-2]) == (len(q[0, 0]),) * 2
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def with_mask(q, k, v, mask):
    return with_bias(q, k, v, torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf))


def with_block_mask(q, k, v, blocks):
    return with_mask(q, k, v, blocks.repeat_interleave(32, -1).repeat_interleave(32, -2))


def window(length, width):
    return (torch.arange(length)[:, None] - torch.arange(length)).abs() < width


@pytest.mark.parametrize(
    ("reference", "pairs", "shape"),
    [
        (with_bias, randn(1, 2, TOKENS, TOKENS, dtype=BF16), [1, 2, 256, 256]),
        (with_mask, window(TOKENS, 100), [512, 512]),
        (with_block_mask, window(TOKENS // 32, 3), [8, 8]),
    ],
    ids=["bias", "mask", "blocks"],
)
@pytest.mark.parametrize(
    ("gain", "spoil", "status"), [(1.0, 1.0, "passed"), (1.02, 1.0, "failed"), (1.0, 0.5, "failed")]
)
def test_both_dimensions_of_a_bias_or_a_mask_follow_the_tokens(reference, pairs, shape, gain, spoil, status):
    def kernel(q, k, v, pairs):
        return (gain * reference(q.float(), k.float(), v.float(), pairs)).to(q.dtype)

    inputs = [randn(1, 2, TOKENS, 16, seed=seed, dtype=BF16) for seed in range(3)]
    spoilt = at_full_size(scaled_at((0, 1, -1), spoil), kernel)
    result = harness.check(spoilt, *inputs, pairs, reference=reference, max_memory="120MiB")
    assert result.status == status, result
    assert f"of shape {shape}" in notes(result)


@pytest.mark.parametrize(("terms", "status"), [(None, "passed"), (128, "failed")])
def test_an_input_with_a_row_for_each_pair_of_tokens_stays_square(terms, status):
    def triangle(pairs, terms=None):
        assert pairs.shape[1] == pairs.shape[2]
        left, right = pairs[:, :, :terms].chunk(2, -1)
        return torch.einsum("bikd,bjkd->bijd", left, right).softmax(-1)

    def kernel(pairs):
        return triangle(pairs.float(), terms).to(pairs.dtype)

    result = harness.check(kernel, randn(1, 160, 160, 16, dtype=BF16) / 4, reference=triangle, max_memory="48MiB")
    assert result.status == status, result
    assert "with pairs of shape [1, 64, 64, 16]" in notes(result)
