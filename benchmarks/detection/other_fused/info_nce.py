"""CLIP's symmetric InfoNCE loss on normalised embeddings, with a learned temperature."""

import torch
import torch.nn.functional as F
from tile_parts import iota, merge_stats, padded, softmax_stats, tiles, with_autograd, with_backward

EPS = 1e-4


def reference(images, texts, log_scale):
    """Unit embeddings in the model's dtype, and their similarities and the loss in fp32."""
    a = F.normalize(images.float(), dim=-1, eps=EPS).to(images.dtype)
    b = F.normalize(texts.float(), dim=-1, eps=EPS).to(texts.dtype)
    logits = log_scale.float().exp() * (a.float() @ b.float().T)
    labels = torch.arange(len(logits), device=logits.device)
    return ((F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2).to(images.dtype)


def _unit(x, eps=EPS):
    return x / x.norm(dim=-1, keepdim=True).clamp(min=eps)


def _unit_backward(d, x):
    norm, unit = x.norm(dim=-1, keepdim=True), _unit(x)
    return (d - unit * (d * unit).sum(-1, keepdim=True) * (norm >= EPS)) / norm.clamp(min=EPS)


def _loss(stats, positives):
    return (stats[0] - positives + stats[1].log()).sum()


def _square_tiles(store, images, texts, log_scale, rescale_columns=True, d_scale_gain=1.0):
    a, b, scale = store(_unit(images)), store(_unit(texts)), log_scale.exp()
    spans, index = tiles(len(a)), iota(len(a), a)
    rows, columns, positives = [None] * len(spans), [None] * len(spans), []
    for i, down in enumerate(spans):
        for j, across in enumerate(spans):
            logits = a[down] @ b[across].T * scale
            rows[i] = merge_stats(rows[i], softmax_stats(logits, 1))
            columns[j] = merge_stats(columns[j], softmax_stats(logits, 0), rescale_columns)
            if i == j:
                positives.append(logits.diagonal())

    def backward(g):
        da, db, d_scale = torch.zeros_like(a), torch.zeros_like(b), 0
        for down, (row_peak, row_mass) in zip(spans, rows, strict=True):
            for across, (column_peak, column_mass) in zip(spans, columns, strict=True):
                logits = a[down] @ b[across].T * scale
                p = (logits - row_peak[:, None]).exp() / row_mass[:, None] + (logits - column_peak).exp() / column_mass
                d_logits = p - 2 * (index[down, None] == index[across])
                d_scale = d_scale + (d_logits * logits).sum()
                da[down] += store(d_logits) @ b[across]
                db[across] += store(d_logits).T @ a[down]
        factor = g / (2 * len(a))
        d_images, d_texts = _unit_backward(da * factor * scale, images), _unit_backward(db * factor * scale, texts)
        return d_images, d_texts, d_scale * factor * d_scale_gain

    return sum(map(_loss, rows + columns, positives + positives)) / (2 * len(a)), backward


def _ring(store, images, texts, log_scale, eps=EPS):
    a, b, scale = store(_unit(images, eps)).chunk(3), store(_unit(texts, eps)).chunk(3), log_scale.exp()
    total = 0
    for queries, keys in (a, b), (b, a):
        for rank, local in enumerate(queries):
            own = local @ keys[rank].T * scale
            stats = softmax_stats(own)
            for hop in range(1, len(keys)):
                stats = merge_stats(stats, softmax_stats(local @ keys[(rank + hop) % len(keys)].T * scale))
            total = total + _loss(stats, own.diagonal())
    return total / (2 * len(images))


def _fixed_shift(store, images, texts, log_scale, mask_padding=True):
    a, b, scale = store(_unit(images)), store(_unit(texts)), log_scale.exp()
    count, shift = len(a), scale.detach()
    if not mask_padding:
        b = F.pad(b, (0, 0, 0, padded(count) - count))
    row_terms, column_mass, positives = 0, 0, 0
    for span in tiles(count):
        shifted = a[span] @ b.T * scale - shift
        weights = shifted.exp()
        row_terms = row_terms + weights.sum(1).log().sum()
        column_mass = column_mass + weights[:, :count].sum(0)
        positives = positives + shifted[:, span].diagonal().sum()
    return (row_terms + column_mass.log().sum() - 2 * positives) / (2 * count)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_square_tiles(*inputs):
    """Each tile of similarities updates the online softmaxes of its rows and columns; the backward recomputes it."""
    return with_backward(_square_tiles, inputs)


def ok_ring(*inputs):
    """Three ranks pass their embeddings around a ring, once for each direction of the loss."""
    return with_autograd(_ring, inputs)


def ok_fixed_shift(*inputs):
    """Cosines are bounded, so strips of rows share one exponential, shifted by the scale (at most 15)."""
    return with_autograd(_fixed_shift, inputs)


def bad_column_rescale(*inputs):
    """The columns' running sums are not rescaled when their maxima rise."""
    return with_backward(_square_tiles, inputs, rescale_columns=False)


def bad_padding_negatives(*inputs):
    """The zero rows that pad the texts' last tile count as negatives."""
    return with_autograd(_fixed_shift, inputs, mask_padding=False)


def bad_no_epsilon(*inputs):
    """The norm has no floor, so an all-zero row gives NaN."""
    return with_autograd(_ring, inputs, eps=0.0)


def bad_backward_scale_gain(*inputs):
    """The gradient of log_scale is 2% too large."""
    return with_backward(_square_tiles, inputs, d_scale_gain=1.02)
