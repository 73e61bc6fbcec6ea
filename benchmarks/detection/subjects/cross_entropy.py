"""Mean cross entropy of logits [B, C] against class indices [B]."""

import torch
import torch.nn.functional as F
from layer_tools import LN2, LOG2E, kernel, rounded, tiles


def _pick(x, target):
    """Each row's entry at its target."""
    return x.gather(1, target[:, None])[:, 0]


def _losses(x, target):
    """Each row's loss."""
    return -_pick(torch.log_softmax(x, -1), target)


def reference(x, target):
    """The plain formula."""
    return _losses(x, target).mean()


def _forward(x, target):
    """The result, rounded once."""
    return reference(x.float(), target).to(x.dtype)


def _backward(g, out, x, target):
    """Softmax minus one-hot, over the number of rows."""
    return (torch.softmax(x, -1) - torch.zeros_like(x).scatter_(1, target[:, None], 1)) * (g / len(x)), None


def ok_torch(x, target):
    """Torch's own op in fp32, as autocast runs it; on 16-bit CPU tensors it would sum the rows in 16 bits."""
    return F.cross_entropy(x.float(), target).to(x.dtype)


def ok_online(x, target):
    """Online softmax over class tiles, with a recomputing backward."""

    def forward(x, target):
        xf = x.float()
        top, total = xf[:, 0], 0
        for t in tiles(x.shape[1]):
            new = torch.maximum(top, xf[:, t].amax(-1))
            total = total * torch.exp(top - new) + torch.exp(xf[:, t] - new[:, None]).sum(-1)
            top = new
        return (top - _pick(xf, target) + torch.log(total)).mean().to(x.dtype)

    return kernel(forward, _backward, x, target)


def ok_base_2(x, target):
    """exp2 and log2 with full-precision constants, and a mean by reciprocal-multiply."""
    xf = x.float()
    z = xf - xf.detach().amax(-1, keepdim=True)
    losses = torch.log2(torch.exp2(z * LOG2E).sum(-1)) * LN2 - _pick(z, target)
    return (losses.sum() * (1 / len(x))).to(x.dtype)


def ok_row_chunks(x, target):
    """Each chunk of rows adds its share of the mean to an fp32 total, with a recomputing backward."""

    def forward(x, target):
        return sum((_losses(x[t].float(), target[t]) / len(x)).sum() for t in tiles(len(x))).to(x.dtype)

    return kernel(forward, _backward, x, target)


def bad_no_max(x, target):
    """The row maximum is not subtracted before exp."""
    xf = x.float()
    return (torch.log(torch.exp(xf).sum(-1)) - _pick(xf, target)).mean().to(x.dtype)


def bad_zero_padding(x, target):
    """The classes are padded to a multiple of 4 with logits of 0 in place of -inf."""
    return _forward(F.pad(x, (0, -x.shape[1] % 4)), target)


def bad_accumulator_16bit(x, target):
    """Each chunk of rows adds its share of the mean to a total of the input's dtype."""
    losses, total = _losses(x.float(), target), 0
    for t in tiles(len(x), 4):
        total = rounded(total + losses[t].sum() / len(x), x.dtype)
    return total.to(x.dtype)


def bad_mean_of_means(x, target):
    """Averages the chunks' means, which gives a short last chunk too much weight."""
    losses = _losses(x.float(), target)
    return torch.stack([losses[t].mean() for t in tiles(len(x), 64)]).mean().to(x.dtype)


def bad_log_eps(x, target):
    """Takes log(softmax + 1e-12), which caps a row's loss at 27.6."""
    return (-torch.log(_pick(torch.softmax(x.float(), -1), target) + 1e-12)).mean().to(x.dtype)


def bad_filtered_gradient(x, target):
    """The backward skips probabilities below 2^-12 as negligible."""

    def backward(g, out, x, target):
        p = torch.softmax(x, -1)
        p = torch.where(p < 2**-12, 0, p)
        return (p - torch.zeros_like(x).scatter_(1, target[:, None], 1)) * (g / len(x)), None

    return kernel(_forward, backward, x, target)
