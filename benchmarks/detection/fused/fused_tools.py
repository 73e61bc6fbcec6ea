"""Parts shared by the fused kernel families. The `ok_` and `bad_` labels of this folder are model-labelled.

A kernel's body works on fp32 copies of its inputs (float64 stays float64). Its first argument, `low`, rounds a value
to the tested dtype, and stands wherever a GPU kernel would store 16 bits or feed a tensor core.
"""

import torch

TILE = 16


def tiles(n, size=TILE):
    """Slices that cover range(n); the last may be short."""
    return [slice(i, min(i + size, n)) for i in range(0, n, size)]


def _widened(inputs):
    """The rounding function for the first input's dtype, and the inputs in the accumulator's dtype."""
    dtype = inputs[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    return lambda t: t.to(dtype).to(wide), [t.to(wide) if t.is_floating_point() else t for t in inputs]


def staged(body, *inputs):
    """Run body(low, *inputs) under autograd, where `low` rounds a value's gradient as well."""
    low, wide = _widened(inputs)
    return body(low, *wide).to(inputs[0].dtype)


def in_fp32(function, *inputs):
    """Run the function in fp32, with one final cast."""
    return staged(lambda low, *wide: function(*wide), *inputs)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, body, *inputs):
        low, wide = _widened(inputs)
        out, ctx.gradients = body(low, *wide)
        ctx.wide = out.dtype
        return out.to(inputs[0].dtype, copy=True)

    @staticmethod
    def backward(ctx, g):
        return None, *(None if d is None else d.to(g.dtype) for d in ctx.gradients(g.to(ctx.wide)))


def kernel(body, *inputs):
    """Run body(low, *inputs), which returns the output and a function from its gradient to those of the inputs."""
    return _Kernel.apply(body, *inputs)


def distance(x):
    """Query position minus key position, for the sequence along x's last dimension but one."""
    position = torch.arange(x.shape[-2], device=x.device)
    return position[:, None] - position


def causal(s, ahead=0):
    """The scores without the keys that lie more than `ahead` after their query."""
    return s.masked_fill(distance(s) < -ahead, -torch.inf)


def online_softmax(low, s, v, rescale=True):
    """softmax(s) @ v over key tiles, with 16-bit probabilities; also the log of each row's sum."""
    top, total, acc = torch.full_like(s[..., :1], -1e30), 0, 0
    for t in tiles(s.shape[-1]):
        new = torch.maximum(top, s[..., t].detach().amax(-1, keepdim=True))
        p, shrink = torch.exp(s[..., t] - new), torch.exp(top - new)
        total = total * shrink + p.sum(-1, keepdim=True)
        acc = (acc * shrink if rescale else acc) + low(p) @ v[..., t, :]
        top = new
    return acc / total, top + total.log()


def softmax_gradients(low, g, out, s, lse, v):
    """The gradients of the scores and of v, from recomputed probabilities and the saved 16-bit output."""
    p = torch.exp(s - lse)
    return p * (g @ v.mT - (g * low(out)).sum(-1, keepdim=True)), low(p).mT @ g


def flash_attention(q, k, v, scale, last_query_tile=True):
    """Causal flash attention. The backward sums the gradient of k over query tiles."""

    def body(low, q, k, v):
        s = causal(q @ k.mT * scale)
        out, lse = online_softmax(low, s, v)

        def backward(g):
            ds, dv = softmax_gradients(low, g, out, s, lse, v)
            ds, blocks = low(ds * scale), tiles(q.shape[-2])
            dk = sum(ds[..., t, :].mT @ q[..., t, :] for t in (blocks if last_query_tile else blocks[:-1]))
            return ds @ k, dk, dv

        return out, backward

    return kernel(body, q, k, v)


def rms_normalized(x):
    """x over the root of its mean square."""
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def rms_norm(x, w, projection=True, dw_gain=1.0):
    """RMS norm that saves the reciprocal root for its backward."""

    def body(low, x, w):
        rstd = torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)
        unit = x * rstd

        def backward(g):
            d = g * w
            if projection:
                d = d - unit * (d * unit).mean(-1, keepdim=True)
            return d * rstd, (g * low(unit)).flatten(0, -2).sum(0) * dw_gain

        return low(unit) * w, backward

    return kernel(body, x, w)


def silu_slope(z):
    """The derivative of SiLU."""
    s = torch.sigmoid(z)
    return s * (1 + z * (1 - s))


def delayed(x):
    """x one step later along dimension 0, from zero."""
    return torch.cat([torch.zeros_like(x[:1]), x[:-1]])


def serial_scan(a, b):
    """h[t] = a[t] * h[t - 1] + b[t] along dimension 0, step by step."""
    h, states = 0, []
    for decay, drive in zip(a, b, strict=True):
        h = decay * h + drive
        states.append(h)
    return torch.stack(states)


def doubling_scan(a, b):
    """The same scan in log2(length) parallel steps."""
    step = 1
    while step < len(a):
        b = torch.cat([b[:step], b[step:] + a[step:] * b[:-step]])
        a = torch.cat([a[:step], a[step:] * a[:-step]])
        step *= 2
    return b


def chunked_scan(a, b, carry=lambda h: h):
    """The same scan by chunks; `carry` passes the state from one to the next."""
    h, parts = 0, []
    for t in tiles(len(a)):
        parts.append(doubling_scan(a[t], b[t]) + a[t].cumprod(0) * h)
        h = carry(parts[-1][-1])
    return torch.cat(parts)


def reverse_scan(a, g, carry=lambda h: h):
    """The gradient of a scan's `b`, given that of its states."""
    return chunked_scan(delayed(a.flip(0)), g.flip(0), carry).flip(0)
