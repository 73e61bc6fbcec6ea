"""A fused SwiGLU MLP (Shazeer 2020, "GLU Variants Improve Transformer").

Each tile of hidden units goes straight into the down projection, so the hidden activations are never stored. The
backward computes them again. Weights are [outputs, inputs], as in `torch.nn.Linear`.
"""

from typing import Any

import torch
from tiling import accumulator, dot, tiles
from torch import Tensor
from torch.nn.functional import silu


def mlp_forward(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """The output, still in fp32."""
    dtype = x.dtype
    out = accumulator(x, len(x), len(w_down))
    for rows in tiles(len(x)):
        for units in tiles(len(w_gate)):
            gate, up = dot(x[rows], w_gate[units].T, dtype), dot(x[rows], w_up[units].T, dtype)
            out[rows] += dot(silu(gate) * up, w_down[:, units].T, dtype)
    return out


def mlp_backward(grad_out: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `x` and of the three weights, still in fp32."""
    dtype = x.dtype
    grad_x, grad_w_gate, grad_w_up, grad_w_down = (accumulator(tensor) for tensor in (x, w_gate, w_up, w_down))
    for rows in tiles(len(x)):
        for units in tiles(len(w_gate)):
            gate, up = dot(x[rows], w_gate[units].T, dtype), dot(x[rows], w_up[units].T, dtype)
            sigmoid = gate.sigmoid()
            activation = gate * sigmoid
            grad_hidden = dot(grad_out[rows], w_down[:, units], dtype)
            grad_gate = grad_hidden * up * (sigmoid + activation * (1 - sigmoid))
            grad_up = grad_hidden * activation
            grad_x[rows] += dot(grad_gate, w_gate[units], dtype) + dot(grad_up, w_up[units], dtype)
            grad_w_gate[units] += dot(grad_gate.T, x[rows], dtype)
            grad_w_up[units] += dot(grad_up.T, x[rows], dtype)
            grad_w_down[:, units] += dot(grad_out[rows].T, activation * up, dtype)
    return grad_x, grad_w_gate, grad_w_up, grad_w_down


class SwigluMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        ctx.save_for_backward(x, w_gate, w_up, w_down)
        return mlp_forward(x, w_gate, w_up, w_down).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.to(grad_out.dtype) for grad in mlp_backward(grad_out, *ctx.saved_tensors))


def swiglu_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """`x` is [tokens, width], `w_gate` and `w_up` are [hidden units, width], and `w_down` is [width, hidden units]."""
    out: Tensor = SwigluMlp.apply(x, w_gate, w_up, w_down)  # type: ignore[no-untyped-call]
    return out


def swiglu_mlp_reference(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return (silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T
