"""Top-2 mixture of experts with expert biases and a clamped SwiGLU."""

import torch
from layer_parts import cast_all, dot, narrow_sum, rounded, softmax_backward, tiles, top_indices

LIMIT = 4.0
ALPHA = 1.702
TILE = 32


def swiglu(pre):
    gate, up = pre.chunk(2, -1)
    gate = gate.clamp(max=LIMIT)
    return gate * torch.sigmoid(ALPHA * gate) * (up.clamp(-LIMIT, LIMIT) + 1)


def route(router):
    chosen = top_indices(router, 2)
    return chosen, router.gather(1, chosen).softmax(-1)


def groups(chosen, experts):
    """For each expert, its positions in the flat list of (token, slot) pairs."""
    flat = chosen.flatten()
    return flat.argsort(stable=True).split(flat.bincount(minlength=experts).tolist())


def reference(x, router, w_in, b_in, w_out, b_out):
    chosen, share = route(router)
    out = torch.zeros_like(x)
    for expert in range(router.shape[1]):
        token, slot = torch.where(chosen == expert)
        pre = x[token] @ (w_in[expert] * w_in.shape[1] ** -0.5) + b_in[expert]
        y = swiglu(pre) @ (w_out[expert] * w_out.shape[1] ** -0.5) + b_out[expert]
        out = out.index_add(0, token, y * share[token, slot, None])
    return out


def ok_torch(*inputs):
    return reference(*inputs)


def grouped(*inputs, stale_bias=False):
    """Two grouped matmuls and a combine kernel, with 16-bit buffers between them."""
    dtype = inputs[0].dtype
    x, router, w_in, b_in, w_out, b_out = cast_all(torch.float32, *inputs)
    chosen, share = route(router)
    members = groups(chosen, router.shape[1])
    results = []
    for expert, pairs in enumerate(members):
        for rows in tiles(len(pairs), TILE):
            bias = b_in[expert].expand(rows.stop - rows.start, -1)
            if stale_bias and expert > 0 and rows.start == 0:
                bias = torch.cat([b_in[expert - 1][None], bias[1:]])
            pre = rounded(x[pairs[rows] // 2] @ w_in[expert] * w_in.shape[1] ** -0.5 + bias, dtype)
            y = rounded(swiglu(pre), dtype) @ w_out[expert] * w_out.shape[1] ** -0.5 + b_out[expert]
            results.append(y.to(dtype))
    unsorted = torch.cat(results)[torch.cat(members).argsort()].view(len(x), 2, -1)
    return (unsorted.float() * share[..., None]).sum(1).to(dtype)


def ok_grouped(*inputs):
    return grouped(*inputs)


def ok_gathered(*inputs):
    """One fused kernel for each tile of tokens. It gathers the weights of each token."""
    dtype = inputs[0].dtype
    x, router, w_in, b_in, w_out, b_out = cast_all(torch.float32, *inputs)
    results = []
    for rows in tiles(len(x), 64):
        chosen, share = route(router[rows])
        pre = torch.einsum("td,tsdf->tsf", x[rows], w_in[chosen]) * w_in.shape[1] ** -0.5 + b_in[chosen]
        y = torch.einsum("tsf,tsfd->tsd", rounded(swiglu(pre), dtype), w_out[chosen])
        y = y * w_out.shape[1] ** -0.5 + b_out[chosen]
        results.append((y * share[..., None]).sum(1))
    return torch.cat(results).to(dtype)


class Recomputed(torch.autograd.Function):
    """Saves only the inputs. The backward repeats the matmuls of each expert."""

    @staticmethod
    def forward(ctx, fault, *inputs):
        ctx.fault = fault
        ctx.save_for_backward(*inputs)
        dtype = inputs[0].dtype
        x, router, w_in, b_in, w_out, b_out = cast_all(torch.float32, *inputs)
        chosen, share = route(router)
        out = torch.zeros_like(x)
        for expert, pairs in enumerate(groups(chosen, router.shape[1])):
            pre = x[pairs // 2] @ w_in[expert] * w_in.shape[1] ** -0.5 + b_in[expert]
            y = dot(swiglu(pre), w_out[expert], dtype) * w_out.shape[1] ** -0.5 + b_out[expert]
            out.index_add_(0, pairs // 2, y * share.flatten()[pairs, None])
        return out.to(dtype)

    @staticmethod
    def backward(ctx, grad):
        dtype = grad.dtype
        inputs = cast_all(torch.float32, *ctx.saved_tensors)
        x, router, w_in, b_in, w_out, b_out = inputs
        grads = [torch.zeros_like(tensor) for tensor in inputs]
        dx, drouter, dw_in, db_in, dw_out, db_out = grads
        in_scale = w_in.shape[1] ** -0.5
        out_scale = w_out.shape[1] ** -0.5
        chosen, share = route(router)
        dshare = torch.zeros(share.numel())
        for expert, pairs in enumerate(groups(chosen, router.shape[1])):
            if len(pairs) == 0:
                continue
            token = pairs // 2
            pre = x[token] @ w_in[expert] * in_scale + b_in[expert]
            hidden = rounded(swiglu(pre), dtype)
            y = hidden @ w_out[expert] * out_scale + b_out[expert]
            dshare[pairs] = (grad[token].float() * y).sum(-1)
            dy = grad[token].float() * share.flatten()[pairs, None]
            db_out[expert] = narrow_sum(dy, dtype) if ctx.fault == "narrow_bias" else dy.sum(0)
            dw_out[expert] = dot(hidden.T, dy, dtype) * out_scale
            dhidden = dot(dy, w_out[expert].T, dtype) * out_scale
            gate, up = pre.chunk(2, -1)
            capped = gate.clamp(max=LIMIT)
            sigmoid = torch.sigmoid(ALPHA * capped)
            alpha = 1 if ctx.fault == "slope" else ALPHA
            slope = sigmoid * (1 + alpha * capped * (1 - sigmoid))
            dgate = dhidden * (up.clamp(-LIMIT, LIMIT) + 1) * slope * (gate <= LIMIT)
            inside = up.abs() <= LIMIT
            dpre = torch.cat([dgate, dhidden * capped * sigmoid * inside], -1)
            db_in[expert] = dpre.sum(0)
            dw_in[expert] = dot(x[token].T, dpre, dtype) * in_scale
            dx.index_add_(0, token, dot(dpre, w_in[expert].T, dtype) * in_scale)
        drouter.scatter_(1, chosen, softmax_backward(dshare.view_as(share), share))
        if ctx.fault == "router_gain":
            drouter *= 1.025
        return None, *cast_all(dtype, *grads)


def ok_recomputed(*inputs):
    return Recomputed.apply(None, *inputs)


def bad_stale_bias(*inputs):
    """The first row of each group reads the input bias of the previous expert."""
    return grouped(*inputs, stale_bias=True)


def bad_gate_slope(*inputs):
    """The derivative of the sigmoid lacks the factor ALPHA."""
    return Recomputed.apply("slope", *inputs)


def bad_narrow_bias_sum(*inputs):
    """The gradient of the output bias is summed in 16 bits."""
    return Recomputed.apply("narrow_bias", *inputs)


def bad_router_gain(*inputs):
    """The router gradient is 2.5% too large."""
    return Recomputed.apply("router_gain", *inputs)
