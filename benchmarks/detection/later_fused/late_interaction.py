"""MaxSim scores with an in-batch cross entropy. Returns the loss and the scores.

Query i matches document i. A tied maximum goes to the first document token.
"""

import torch
from layer_parts import cast_all, online_statistics, rounded, tiles, wide


def lengths(docs):
    return docs.shape[1] - torch.arange(len(docs)) * 11 % (docs.shape[1] - 4)


def score_scale(queries):
    return (queries.shape[1] * queries.shape[2]) ** -0.5


def similarities(queries, docs, limit, start=0):
    """Masked similarities, indexed by query, document, query token and document token."""
    sims = torch.einsum("aid,bjd->abij", wide(queries), wide(docs))
    padding = start + torch.arange(docs.shape[1]) >= limit[:, None]
    return sims.masked_fill(padding[:, None], -torch.inf)


def entropy(scores):
    return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))


def reference(queries, docs):
    scores = similarities(queries, docs, lengths(docs)).max(-1).values.sum(-1) * score_scale(queries)
    return cast_all(queries.dtype, entropy(scores), scores)


def ok_torch(*inputs):
    return reference(*inputs)


def running_max(queries, docs, limit, floor=-torch.inf):
    """The best similarity and its position, over tiles of document tokens."""
    best = torch.full((len(queries), len(docs), queries.shape[1]), floor)
    where = torch.zeros(best.shape, dtype=torch.long)
    for span in tiles(docs.shape[1], 16):
        value, index = similarities(queries, docs[:, span], limit, span.start).max(-1)
        better = value > best
        where = torch.where(better, index + span.start, where)
        best = torch.where(better, value, best)
    return best, where


def tiled(queries, docs, floor=-torch.inf):
    scores = running_max(queries.float(), docs, lengths(docs), floor)[0].sum(-1) * score_scale(queries)
    peak, total = online_statistics(scores.split(4, -1))
    loss = (peak - scores.diagonal() + total.log()).mean()
    return cast_all(queries.dtype, loss, scores)


def ok_tiled(*inputs):
    return tiled(*inputs)


def packed(queries, docs, extra=0, narrow_sims=False):
    """Finds the winners of each unpadded document, then scores the gathered tokens."""
    tokens = queries.float()
    columns = []
    for doc, length in zip(docs.float(), lengths(docs).tolist(), strict=False):
        sims = tokens.detach() @ doc[: length + extra].detach().T
        if narrow_sims:
            sims = rounded(sims, queries.dtype)
        columns.append((tokens * doc[sims.argmax(-1)]).sum((1, 2)))
    scores = torch.stack(columns, 1) * score_scale(queries)
    return cast_all(queries.dtype, entropy(scores), scores)


def ok_packed(*inputs):
    return packed(*inputs)


class SavedWinners(torch.autograd.Function):
    """Saves the winning positions. The backward is two matmuls with a sparse 16-bit operand."""

    @staticmethod
    def forward(ctx, fault, queries, docs):
        best, where = running_max(queries, docs, lengths(docs))
        scores = best.sum(-1) * score_scale(queries)
        ctx.fault = fault
        ctx.save_for_backward(queries, docs, where, scores)
        return cast_all(queries.dtype, entropy(scores), scores)

    @staticmethod
    def backward(ctx, dloss, dscores):
        queries, docs, where, scores = ctx.saved_tensors
        dscores = dscores.float() + dloss.float() * (scores.softmax(-1) - torch.eye(*scores.shape)) / len(scores)
        # A power of two keeps the 16-bit operand in range.
        unit = torch.exp2(dscores.abs().max().clamp(min=1e-30).log2().ceil())
        dsims = torch.nn.functional.one_hot(where, docs.shape[1]) * (dscores / unit)[..., None, None]
        dsims = rounded(dsims, queries.dtype)
        scale = unit * score_scale(queries)
        dqueries = torch.einsum("abij,bjd->aid", dsims, docs.float()) * scale
        ddocs = torch.einsum("abij,aid->bjd", dsims, queries.float()) * scale
        if ctx.fault == "doc_gain":
            ddocs = ddocs * 1.022
        return None, *cast_all(queries.dtype, dqueries, ddocs)


def ok_saved_winners(*inputs):
    return SavedWinners.apply(None, *inputs)


def bad_zero_floor(*inputs):
    """The running maximum starts at zero. This matters for short documents."""
    return tiled(*inputs, floor=0.0)


def bad_padding_edge(*inputs):
    """The first padding token of each document can win."""
    return packed(*inputs, extra=1)


def bad_narrow_similarities(*inputs):
    """The winners are chosen from similarities rounded to 16 bits."""
    return packed(*inputs, narrow_sims=True)


def bad_doc_gain(*inputs):
    """The document gradient is 2.2% too large."""
    return SavedWinners.apply("doc_gain", *inputs)
