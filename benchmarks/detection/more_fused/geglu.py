"""A GeGLU feed-forward layer with a bias on its joint input projection."""

import math

import torch
import torch.nn.functional as F
from kernel_parts import blocks, split_k, whole_blocks, with_autograd, with_backward

WIDTH, HIDDEN = 40, 44
IN_SCALE, OUT_SCALE = WIDTH**-0.5, HIDDEN**-0.5
ROOT, CUBIC = math.sqrt(2 / math.pi), 0.044715


def reference(x, w_in, bias, w_out):
    """Library calls, with the tanh form of GELU."""
    gate, up = F.linear(x, w_in * IN_SCALE, bias).chunk(2, dim=-1)
    return F.linear(F.gelu(gate, approximate="tanh") * up, w_out * OUT_SCALE)


def _gelu(z):
    return z * torch.sigmoid(2 * ROOT * (z + CUBIC * z**3))


def _recomputing(store, x, w_in, bias, w_out, cubic_slope=3.0, bias_tail=True):
    gate, up = store(x @ w_in.T * IN_SCALE + bias).chunk(2, -1)

    def backward(g):
        tanh = torch.tanh(ROOT * (gate + CUBIC * gate**3))
        inner_slope = ROOT * (1 + cubic_slope * CUBIC * gate**2)
        slope = 0.5 * (1 + tanh + gate * (1 - tanh**2) * inner_slope)
        active = store(_gelu(gate))
        d_hidden = store(g @ w_out * OUT_SCALE)
        d = store(torch.cat([d_hidden * up * slope, d_hidden * active], -1))
        d_bias = d[: len(x) if bias_tail else whole_blocks(len(x))].sum(0)
        return d @ w_in * IN_SCALE, d.T @ x * IN_SCALE, d_bias, g.T @ store(active * up) * OUT_SCALE

    return store(store(_gelu(gate)) * up) @ w_out.T * OUT_SCALE, backward


def _hidden_blocks(store, x, w_in, bias, w_out, gelu=_gelu):
    w_gate, w_up = w_in.chunk(2)
    gate_bias, up_bias = bias.chunk(2)
    out = 0
    for span in blocks(HIDDEN):
        gate = x @ w_gate[span].T * IN_SCALE + gate_bias[span]
        up = x @ w_up[span].T * IN_SCALE + up_bias[span]
        out = out + store(gelu(gate) * up) @ w_out[:, span].T
    return out * OUT_SCALE


def _bias_in_activation(store, x, w_in, bias, w_out, unread_biases=0):
    bias = bias * (torch.arange(len(bias), device=x.device) < len(bias) - unread_biases)
    gate, up = (store(split_k(x, w_in.T) * IN_SCALE) + bias).chunk(2, -1)
    return split_k(store(_gelu(gate) * up), w_out.T) * OUT_SCALE


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_recomputed(*inputs):
    """Only the 16-bit projections are saved, and the backward recomputes the activation."""
    return with_backward(_recomputing, inputs)


def ok_hidden_blocks(*inputs):
    """Both products in one kernel, a block of hidden units at a time."""
    return with_autograd(_hidden_blocks, inputs)


def ok_bias_in_activation(*inputs):
    """Split-K products, with the bias added by the activation's kernel."""
    return with_autograd(_bias_in_activation, inputs)


def bad_quick_gelu(*inputs):
    """The activation is the coarser sigmoid form of GELU."""
    return with_autograd(_hidden_blocks, inputs, gelu=lambda z: z * torch.sigmoid(1.702 * z))


def bad_last_biases(*inputs):
    """The last vector of four biases is not loaded."""
    return with_autograd(_bias_in_activation, inputs, unread_biases=4)


def bad_backward_cubic_term(*inputs):
    """GELU's derivative treats the argument of tanh as linear."""
    return with_backward(_recomputing, inputs, cubic_slope=0.0)


def bad_backward_bias_tail(*inputs):
    """The gradient of the bias misses the last, short block of tokens."""
    return with_backward(_recomputing, inputs, bias_tail=False)
