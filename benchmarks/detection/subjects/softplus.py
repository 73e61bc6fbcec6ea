"""log(1 + exp(x))."""

import torch
import torch.nn.functional as F
from layer_tools import LN2, LOG2E, kernel, rounded, truncated


def reference(x):
    """The plain formula, without overflow."""
    return torch.logaddexp(x, torch.zeros_like(x))


def _forward(x):
    """max(x, 0) + log1p(exp(-|x|)), rounded once."""
    xf = x.float()
    return (torch.relu(xf) + torch.log1p(torch.exp(-xf.abs()))).to(x.dtype)


def _backward(g, out, x):
    """The gradient, from the input."""
    return g * torch.sigmoid(x)


def _in_base_2(x, ln2):
    """The result from exp2 and a base-2 log1p, scaled back by ln2."""
    xf = x.float()
    return (torch.relu(xf) + torch.log1p(torch.exp2(xf.abs() * -LOG2E)) * LOG2E * ln2).to(x.dtype)


def ok_torch(x):
    """Torch's own op."""
    return F.softplus(x)


def ok_logsigmoid(x):
    """-logsigmoid(-x) in fp32."""
    return (-F.logsigmoid(-x.float())).to(x.dtype)


def ok_base_2(x):
    """Works in base 2 with full-precision constants, and has a hand-written backward."""
    return kernel(lambda x: _in_base_2(x, LN2), _backward, x)


def ok_backward_from_output(x):
    """The backward gets the sigmoid from the saved output, as -expm1(-y)."""
    return kernel(_forward, lambda g, out, x: g * -torch.expm1(-out), x)


def bad_no_threshold(x):
    """log1p(exp(x)) has no linear branch, and is infinite above 88.7."""
    return kernel(lambda x: torch.log1p(torch.exp(x.float())).to(x.dtype), _backward, x)


def bad_low_threshold_fp32(x):
    """The linear branch starts at 10, which suits only 16-bit outputs."""
    return F.softplus(x.float(), threshold=10).to(x.dtype)


def bad_exp_overflow_fp16(x):
    """exp(x) is kept in the input's dtype, and in fp16 overflows between 11.1 and the threshold of 20."""

    def forward(x):
        xf = x.float()
        return torch.where(xf > 20, xf, torch.log1p(rounded(torch.exp(xf), x.dtype))).to(x.dtype)

    return kernel(forward, _backward, x)


def bad_gradient_at_zero(x):
    """Differentiates through relu and abs, which gives 0 in place of 0.5 at x = 0."""
    return _forward(x)


def bad_short_ln2_fp32(x):
    """ln(2) is typed as 0.69315."""
    return kernel(lambda x: _in_base_2(x, 0.69315), _backward, x)


def bad_truncation_16bit(x):
    """The final cast rounds towards zero."""
    return truncated(F.softplus(x.float()), x.dtype)
