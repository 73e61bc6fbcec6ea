"""A short depthwise causal convolution with a bias, followed by SiLU."""

import torch
import torch.nn.functional as F
from kernel_parts import blocks, with_autograd, with_backward

TAPS = 4


def reference(x, w, bias):
    """The library's convolution, padded and cut back to the input's length."""
    out = F.conv1d(x, w.unsqueeze(1), bias, padding=TAPS - 1, groups=x.shape[1])
    return F.silu(out[..., : x.shape[-1]])


def _windows(x):
    return F.pad(x, (TAPS - 1, 0)).unfold(-1, TAPS, 1)


def _narrow_sum(store, terms):
    total = 0
    for term in terms:
        total = store(total + store(term))
    return total


def _recomputing(store, x, w, bias, backward_bias=True, narrow_dw=False):
    def convolve():
        return (_windows(x) * w[:, None]).sum(-1)

    def backward(g):
        z = convolve() + bias[:, None] if backward_bias else convolve()
        sigmoid = z.sigmoid()
        dz = g * (sigmoid + z * sigmoid * (1 - sigmoid))
        ahead = F.pad(dz, (0, TAPS - 1)).unfold(-1, TAPS, 1)
        dx = (ahead * w.flip(-1)[:, None]).sum(-1)
        terms = (dz[..., None] * _windows(x)).transpose(1, 2).flatten(0, 1)
        dw = _narrow_sum(store, terms) if narrow_dw else terms.sum(0)
        return dx, dw, dz.sum((0, 2))

    return F.silu(convolve() + bias[:, None]), backward


def _chunked(store, x, w, bias, kept=TAPS - 1, halo_gradient=True):
    halo = x.new_zeros(*x.shape[:2], TAPS - 1)
    outputs = []
    for span in blocks(x.shape[-1], 32):
        loaded = torch.cat([halo, x[..., span]], -1)
        size = span.stop - span.start
        z = bias[:, None] + sum(w[:, tap, None] * loaded[..., tap : tap + size] for tap in range(TAPS))
        outputs.append(z * z.sigmoid())
        halo = F.pad(loaded[..., -kept:], (TAPS - 1 - kept, 0))
        if not halo_gradient:
            halo = halo.detach()
    return torch.cat(outputs, -1)


def _by_fft(store, x, w, bias):
    length = x.shape[-1]
    spectrum = torch.fft.rfft(x, 2 * length) * torch.fft.rfft(w.flip(-1), 2 * length)
    z = store(torch.fft.irfft(spectrum, 2 * length)[..., :length] + bias[:, None])
    return F.silu(z)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_recomputed(*inputs):
    """Sliding windows, and a backward that recomputes the convolution."""
    return with_backward(_recomputing, inputs)


def ok_chunked(*inputs):
    """Chunks of time, each handing its last inputs to the next."""
    return with_autograd(_chunked, inputs)


def ok_fft(*inputs):
    """An fp32 FFT convolution, stored in 16 bits before the activation."""
    return with_autograd(_by_fft, inputs)


def bad_short_halo(*inputs):
    """Each chunk is handed one input too few."""
    return with_autograd(_chunked, inputs, kept=TAPS - 2)


def bad_backward_halo(*inputs):
    """No gradient flows back across the edge of a chunk."""
    return with_autograd(_chunked, inputs, halo_gradient=False)


def bad_backward_without_bias(*inputs):
    """The backward recomputes the activation's input without the bias."""
    return with_backward(_recomputing, inputs, backward_bias=False)


def bad_backward_narrow_atomics(*inputs):
    """The gradient of w is summed by 16-bit atomic additions."""
    return with_backward(_recomputing, inputs, narrow_dw=True)
