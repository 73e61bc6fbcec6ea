"""A mixture of SwiGLU experts with renormalised top-k routing (Jiang et al. 2024, "Mixtral").

As in a grouped matmul, each expert gathers its own tokens and runs on tiles of them. No token is dropped. The router's
logits stay in fp32, since rounding them to 16 bits would make ties and change which experts are chosen.
"""

from typing import Any

import torch
from swiglu_mlp import mlp_backward, mlp_forward, swiglu_mlp_reference
from tiling import accumulator, tiled_matmul
from torch import Tensor


class MixtureOfExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, top_k: int
    ) -> Tensor:
        top_logits, chosen = tiled_matmul(x, w_router.T, x.dtype).topk(top_k)
        # This equals a softmax over all the experts, renormalised over the chosen ones.
        shares = top_logits.softmax(-1)
        expert_outputs = x.new_empty(len(x), top_k, x.shape[1])
        for expert in range(len(w_router)):
            tokens, slots = torch.where(chosen == expert)
            output = mlp_forward(x[tokens], w_gate[expert], w_up[expert], w_down[expert])
            expert_outputs[tokens, slots] = output.to(x.dtype)
        ctx.save_for_backward(x, w_router, w_gate, w_up, w_down, chosen, shares, expert_outputs)
        return (shares[..., None] * expert_outputs.float()).sum(1).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, w_router, w_gate, w_up, w_down, chosen, shares, expert_outputs = ctx.saved_tensors
        dtype, upstream = x.dtype, grad_out.float()

        grad_shares = (upstream[:, None] * expert_outputs.float()).sum(-1)
        grad_top_logits = shares * (grad_shares - (shares * grad_shares).sum(-1, keepdim=True))
        grad_logits = accumulator(x, len(x), len(w_router)).scatter(1, chosen, grad_top_logits)
        grad_x = tiled_matmul(grad_logits, w_router, dtype)
        grad_w_router = tiled_matmul(grad_logits.T, x, dtype)

        grad_w_gate, grad_w_up, grad_w_down = (torch.empty_like(weight) for weight in (w_gate, w_up, w_down))
        for expert in range(len(w_router)):
            tokens, slots = torch.where(chosen == expert)
            grad_expert = shares[tokens, slots, None] * upstream[tokens]
            grad_tokens, grad_w_gate[expert], grad_w_up[expert], grad_w_down[expert] = mlp_backward(
                grad_expert, x[tokens], w_gate[expert], w_up[expert], w_down[expert]
            )
            grad_x.index_add_(0, tokens, grad_tokens)
        return grad_x.to(dtype), grad_w_router.to(dtype), grad_w_gate, grad_w_up, grad_w_down, None


def mixture_of_experts(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, top_k: int
) -> Tensor:
    """`x` is [tokens, width] and `w_router` is [experts, width]. The other weights stack those of `swiglu_mlp`."""
    out: Tensor = MixtureOfExperts.apply(x, w_router, w_gate, w_up, w_down, top_k)  # type: ignore[no-untyped-call]
    return out


def mixture_of_experts_reference(
    x: Tensor, w_router: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, top_k: int
) -> Tensor:
    """Runs every expert on every token, and gives a share of zero to those that were not chosen."""
    probabilities = (x @ w_router.T).softmax(-1)
    top, chosen = probabilities.topk(top_k)
    shares = torch.zeros_like(probabilities).scatter(1, chosen, top / top.sum(-1, keepdim=True))
    outputs = [swiglu_mlp_reference(x, *weights) for weights in zip(w_gate, w_up, w_down, strict=True)]
    return (shares[..., None] * torch.stack(outputs, 1)).sum(1)
