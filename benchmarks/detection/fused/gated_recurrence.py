"""h[t] = forget[t] h[t - 1] + (1 - forget[t]) x[t], with the output gate silu(z). Time comes first."""

import torch
import torch.nn.functional as F
from fused_tools import (
    chunked_scan,
    delayed,
    doubling_scan,
    in_fp32,
    kernel,
    reverse_scan,
    serial_scan,
    silu_slope,
    staged,
)


def reference(x, forget, z):
    """The plain recurrence."""
    return serial_scan(forget, (1 - forget) * x) * F.silu(z)


def _chunked(*inputs, carry=lambda h: h, last_token=True, previous=delayed, dx_gain=1.0):
    def body(low, x, forget, z):
        h = chunked_scan(forget, (1 - forget) * x, carry)
        if not last_token:
            h = torch.cat([h[:-1], h[-2:-1]])

        def backward(g):
            dh = reverse_scan(forget, g * F.silu(z))
            return dh * (1 - forget) * dx_gain, dh * (previous(low(h)) - x), g * low(h) * silu_slope(z)

        return h * F.silu(z), backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_chunked(*inputs):
    """A chunked scan; the backward is a reverse scan that reads 16-bit states."""
    return _chunked(*inputs)


def ok_parallel_scan(*inputs):
    """Input gate, parallel scan and output gate, with 16-bit tensors between them."""
    return staged(lambda low, x, a, z: low(doubling_scan(a, low((1 - a) * x))) * F.silu(z), *inputs)


def bad_state_not_carried(*inputs):
    """Each chunk of the forward starts from zero."""
    return _chunked(*inputs, carry=torch.zeros_like)


def bad_last_token(*inputs):
    """The state is not updated at the last token."""
    return _chunked(*inputs, last_token=False)


def bad_backward_current_state(*inputs):
    """The forget gate's gradient reads h[t] for h[t - 1]."""
    return _chunked(*inputs, previous=lambda h: h)


def bad_backward_dx_gain(*inputs):
    """The gradient of x is 2.2% too small."""
    return _chunked(*inputs, dx_gain=0.978)
