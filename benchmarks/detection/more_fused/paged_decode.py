"""One decoding step of multi-query attention over a paged key-value cache. There is no backward."""

import torch
from kernel_parts import blocks, streamed_attention, with_autograd

PAGE = 8
SCALE = 32**-0.5


def reference(q, k_cache, v_cache, page_table, lengths):
    """Gather each sequence's pages and attend to them, with the softmax in fp32."""
    outputs = []
    for i in range(q.shape[0]):
        length = int(lengths[i])
        keys = k_cache[page_table[i]].flatten(0, 1)[:length]
        values = v_cache[page_table[i]].flatten(0, 1)[:length]
        scores = SCALE * torch.einsum("hd,td->ht", q[i], keys).float()
        weights = torch.softmax(scores, dim=-1).to(values.dtype)
        outputs.append(torch.einsum("ht,td->hd", weights, values))
    return torch.stack(outputs)


def _decode(attend, inputs, unread=0, **options):
    def program(store, q, k_cache, v_cache, page_table, lengths):
        outputs = []
        for heads, pages, length in zip(q, page_table, lengths.tolist(), strict=True):
            token = torch.arange(length - unread, device=q.device)
            slots = pages[token // PAGE], token % PAGE
            scores = heads @ k_cache[slots].T * SCALE
            outputs.append(attend(store, scores, v_cache[slots], **options))
        return torch.stack(outputs)

    return with_autograd(program, inputs)


def _by_page(store, scores, values, rescale_last=True):
    return streamed_attention(store, scores, values, PAGE, rescale_last)[0]


def _by_split(store, scores, values, power=torch.exp):
    parts = [streamed_attention(store, scores[:, span], values[span]) for span in blocks(len(values))]
    partial = torch.stack([store(output) for output, _ in parts])
    lse = torch.stack([lse for _, lse in parts])
    shares = power(lse - lse.amax(0))
    return (shares * partial).sum(0) / shares.sum(0)


def _in_two_passes(store, scores, values, gain=1.0):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return store(weights / weights.sum(-1, keepdim=True)) @ values * gain


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_online(*inputs):
    """An online softmax, one page at a time."""
    return _decode(_by_page, inputs)


def ok_split_kv(*inputs):
    """Each split writes a 16-bit output and an fp32 log-sum-exp, which a second kernel merges."""
    return _decode(_by_split, inputs)


def ok_two_passes(*inputs):
    """All scores are kept in fp32 and normalized before they meet the values."""
    return _decode(_in_two_passes, inputs)


def bad_newest_token(*inputs):
    """The token just appended to the cache is not read."""
    return _decode(_by_split, inputs, unread=1)


def bad_last_page_rescale(*inputs):
    """The peeled last page does not rescale the accumulator."""
    return _decode(_by_page, inputs, rescale_last=False)


def bad_merge_base(*inputs):
    """The merge reads natural logarithms as base 2."""
    return _decode(_by_split, inputs, power=torch.exp2)


def bad_output_gain(*inputs):
    """The output is 2.5% too small."""
    return _decode(_in_two_passes, inputs, gain=0.975)
