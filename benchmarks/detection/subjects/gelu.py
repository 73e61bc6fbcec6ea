"""GELU in its erf form."""

import math

import torch
import torch.nn.functional as F
from layer_tools import LOG2E, kernel, rounded, truncated, whole_tiles

RSQRT2 = math.sqrt(0.5)
RSQRT2PI = 1 / math.sqrt(2 * math.pi)


def reference(x):
    """x times the normal CDF, as GELU is defined. A form with erfc would ask more of the negative tail."""
    return 0.5 * x * (1 + torch.erf(x * RSQRT2))


def _forward(x):
    """The result, rounded once."""
    return reference(x.float()).to(x.dtype)


def ok_torch(x):
    """Torch's own op."""
    return F.gelu(x)


def ok_erf(x):
    """The textbook 1 + erf form in fp32, dividing by the root of two."""
    xf = x.float()
    return (xf * 0.5 * (1 + torch.erf(xf / math.sqrt(2)))).to(x.dtype)


def ok_reflected(x):
    """Evaluates the small tail of the CDF only, and reflects it for positive x."""
    xf = x.float()
    tail = 0.5 * torch.erfc(torch.where(xf < 0, -xf, xf) * RSQRT2)
    return (xf * torch.where(xf < 0, tail, 1 - tail)).to(x.dtype)


def ok_exp2_backward(x):
    """A hand-written backward that recomputes the CDF, and takes the density from exp2."""

    def backward(g, out, x):
        return g * (0.5 * torch.erfc(-x * RSQRT2) + x * RSQRT2PI * torch.exp2(x * x * (-0.5 * LOG2E)))

    return kernel(_forward, backward, x)


def bad_tanh_form(x):
    """The tanh approximation stands in for erf."""
    return F.gelu(x.float(), approximate="tanh").to(x.dtype)


def bad_short_constant_fp32(x):
    """The root of one half is typed as 0.7071."""
    xf = x.float()
    return (0.5 * xf * torch.erfc(-xf * 0.7071)).to(x.dtype)


def bad_rounded_erf_16bit(x):
    """erf is rounded to the input's dtype before 1 is added, so negative inputs lose their digits."""
    xf = x.float()
    return (0.5 * xf * (1 + rounded(torch.erf(xf * RSQRT2), x.dtype))).to(x.dtype)


def bad_truncation_16bit(x):
    """The final cast rounds towards zero."""
    return truncated(reference(x.float()), x.dtype)


def bad_tanh_backward(x):
    """The forward is exact, but the backward is that of the tanh approximation."""
    return kernel(_forward, lambda g, out, x: torch.ops.aten.gelu_backward(g, x, approximate="tanh"), x)


def bad_backward_tail(x):
    """The backward's grid is rounded down, so beyond one block the last N % 1024 gradients stay zero."""

    def backward(g, out, x):
        dx = g * (0.5 * torch.erfc(-x * RSQRT2) + x * RSQRT2PI * torch.exp(-0.5 * x * x))
        dx[whole_tiles(len(x), 1024) :] = 0
        return dx

    return kernel(_forward, backward, x)
