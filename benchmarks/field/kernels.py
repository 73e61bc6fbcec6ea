"""Faults from public bug reports, each rebuilt as a plain reference, a faulty kernel and a correct control.

Each kernel takes `fault`, and is its own control without it. Kernels compute in float32 and round once, at the end.
`field.yaml` gives the address of each report.
"""

from functools import partial

import torch
import torch.nn.functional as F

EPS = 1e-6


def pair(kernel):
    """The faulty variant and the control."""
    return partial(kernel, fault=True), partial(kernel, fault=False)


def softcap_ref(q, k, v):
    scores = q @ k.T * q.shape[-1] ** -0.5
    return (50 * torch.tanh(scores / 50)).softmax(-1) @ v


def softcap(q, k, v, *, fault):
    """R01: tanh is a quotient of exponentials, which is inf / inf once a score passes about 88 times the cap."""
    z = q.float() @ k.float().T * q.shape[-1] ** -0.5 / 50
    if fault:
        up, down = z.exp(), (-z).exp()
        bounded = (up - down) / (up + down)
    else:
        bounded = z.tanh()
    return ((50 * bounded).softmax(-1) @ v.float()).to(q.dtype)


softcap_faulty, softcap_control = pair(softcap)


def merge_ref(out_a, lse_a, out_b, lse_b):
    lse = torch.stack([lse_a, lse_b])
    share = torch.where(lse.amax(0) == -torch.inf, 0, lse.softmax(0))
    return share[0, :, None] * out_a + share[1, :, None] * out_b, lse.logsumexp(0)


def merge(out_a, lse_a, out_b, lse_b, *, fault):
    """R02: two empty attention states both have a log-sum-exp of -inf, and subtracting their maximum gives NaN."""
    top = torch.maximum(lse_a, lse_b).float()
    if not fault:
        top = top.masked_fill(top == -torch.inf, 0)
    a, b = (lse_a.float() - top).exp(), (lse_b.float() - top).exp()
    total = a + b
    divisor = total.masked_fill(total == 0, 1)
    out = (a / divisor)[:, None] * out_a.float() + (b / divisor)[:, None] * out_b.float()
    return out.to(out_a.dtype), (top + total.log()).to(lse_a.dtype)


merge_faulty, merge_control = pair(merge)


def routing_ref(logits, bias, experts):
    gates = logits.gather(1, experts).sigmoid()
    return gates / (gates.sum(-1, keepdim=True) + 1e-20)


def routing(logits, bias, experts, *, fault):
    """R03: a chosen expert's gate is recovered as (sigmoid + bias) - bias, which loses a sigmoid far below the bias.

    This is the stage after top-k: the bias only serves to choose `experts`, and must not reach the weights.
    """
    gates = logits.float().gather(1, experts).sigmoid()
    if fault:
        chosen_bias = bias.float()[experts]
        gates = (gates + chosen_bias) - chosen_bias
    return (gates / (gates.sum(-1, keepdim=True) + 1e-20)).to(logits.dtype)


routing_faulty, routing_control = pair(routing)


def layer_norm_ref(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b, EPS)


def layer_norm(x, w, b, *, fault):
    """R04: a row is padded with zeros to a power of two, and each padded lane adds mean ** 2 to the variance."""
    n = x.shape[-1]
    lanes = 1 << (n - 1).bit_length()
    row = F.pad(x.float(), (0, lanes - n))
    centred = row - row.sum(-1, keepdim=True) / n
    if not fault:
        centred = torch.where(torch.arange(lanes, device=x.device) < n, centred, 0)
    rstd = (centred.square().sum(-1, keepdim=True) / n + EPS).rsqrt()
    return (centred[:, :n] * rstd * w.float() + b.float()).to(x.dtype)


layer_norm_faulty, layer_norm_control = pair(layer_norm)


def gemma_norm_ref(x, w):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * (1 + w)


def gemma_norm(x, w, *, fault):
    """R05: the offset of 1 is added to the weight in 16 bits, before the promotion, so small weights round away."""
    gain = (1 + w).float() if fault else 1 + w.float()
    row = x.float()
    return (row * (row.square().mean(-1, keepdim=True) + EPS).rsqrt() * gain).to(x.dtype)


gemma_norm_faulty, gemma_norm_control = pair(gemma_norm)


def conv_ref(x, w, state):
    seen, steps = torch.cat([state, x], 1), x.shape[1]
    return sum(seen[:, i : i + steps] * w[i] for i in range(len(w))), seen[:, steps:]


class NextState(torch.autograd.Function):
    """The last tokens of the old state followed by the chunk."""

    @staticmethod
    def forward(ctx, x, state, fault):
        ctx.steps, ctx.fault = x.shape[1], fault
        return torch.cat([state, x], 1)[:, ctx.steps :].clone()

    @staticmethod
    def backward(ctx, grad):
        steps, (batch, slots, width) = ctx.steps, grad.shape
        first = steps - slots  # the token in slot 0
        if ctx.fault:
            first = max(first, 0)
        start = max(first, 0)
        dx, dstate = grad.new_zeros(batch, steps, width), torch.zeros_like(grad)
        dx[:, start:] = grad[:, start - first : steps - first]
        dstate[:, steps:] = grad[:, : max(slots - steps, 0)]
        return dx, dstate, None


def conv(x, w, state, *, fault):
    """R06: the backward clamps the final state's first token at 0, so a chunk shorter than the state gets the
    gradients of the wrong slots. The report's second fault, a term dropped from the old state's gradient, is left out.
    """
    chunk, taps, old = x.float(), w.float(), state.float()
    seen = torch.cat([old, chunk], 1)
    out = sum(seen[:, i : i + x.shape[1]] * taps[i] for i in range(len(w)))
    return out.to(x.dtype), NextState.apply(chunk, old, fault).to(x.dtype)


conv_faulty, conv_control = pair(conv)


def gate_ref(o, r, k, r_k, v, g):
    return (o + (r * k * r_k).sum(-1, keepdim=True) * v) * g


def gate(o, r, k, r_k, v, g, *, fault):
    """R07: the sequence is processed in launches of 65536 tokens, and the mask skips the chunk past that boundary."""
    span, steps = 65536, o.shape[1]
    out = o.new_empty(o.shape)
    limit = min(steps, span) if fault else steps
    for start in range(0, steps, span):
        live = slice(start, min(start + span, limit))
        oc, rc, kc, vc, gc = (t[:, live].float() for t in (o, r, k, v, g))
        out[:, live] = (oc + (rc * kc * r_k.float()).sum(-1, keepdim=True) * vc) * gc
    return out


gate_faulty, gate_control = pair(gate)


def rms_norm_ref(x, w):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * w


def load_rows(x, column_stride):
    """Reads a matrix by address. An address past the end of the storage reads its last element."""
    size = x.untyped_storage().nbytes() // x.element_size()
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape)
    address = x.storage_offset() + rows[:, None] * x.stride(0) + columns * column_stride
    return x.as_strided((size,), (1,), 0)[address.clamp(max=size - 1)].float()


def rms_norm(x, w, *, fault):
    """R08: the pass that sums the squares honours the column stride, and the pass that scales assumes it is 1."""
    rstd = (load_rows(x, x.stride(1)).square().mean(-1, keepdim=True) + EPS).rsqrt()
    return (load_rows(x, 1 if fault else x.stride(1)) * rstd * w.float()).to(x.dtype)


rms_norm_faulty, rms_norm_control = pair(rms_norm)


def linear_loss_ref(x, w, target):
    return F.cross_entropy(x @ w.T, target)


class LinearLoss(torch.autograd.Function):
    """Cross entropy of a projection, 32 tokens at a time."""

    @staticmethod
    def forward(ctx, x, w, target, fault):
        ctx.save_for_backward(x, w, target)
        ctx.fault = fault
        chunks = zip(x.float().split(32), target.split(32), strict=True)
        losses = [F.cross_entropy(rows @ w.float().T, labels, reduction="none") for rows, labels in chunks]
        return torch.cat(losses).mean().to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, w, target = ctx.saved_tensors
        dx, dw = [], w.new_zeros(w.shape, dtype=w.dtype if ctx.fault else torch.float32)
        for rows, labels in zip(x.float().split(32), target.split(32), strict=True):
            dlogits = ((rows @ w.float().T).softmax(-1) - F.one_hot(labels, len(w))) * (grad.float() / len(x))
            dx.append(dlogits @ w.float())
            dw += dlogits.T @ rows
        return torch.cat(dx).to(x.dtype), dw.to(w.dtype), None, None


def linear_loss(x, w, target, *, fault):
    """R09: the weight's gradient is accumulated chunk by chunk in a buffer of the weight's 16-bit dtype."""
    return LinearLoss.apply(x, w, target, fault)


linear_loss_faulty, linear_loss_control = pair(linear_loss)


class AdamWControl(torch.optim.Optimizer):
    """AdamW, which shrinks the parameter and then adds the update."""

    fault = False

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.update(param, group)
        return loss

    def update(self, param, group):
        state, (beta1, beta2) = self.state[param], group["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
        state["step"] += 1
        mean = state["exp_avg"].lerp_(param.grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(param.grad, param.grad, value=1 - beta2)
        divisor = square.sqrt() / (1 - beta2 ** state["step"]) ** 0.5 + group["eps"]
        change = mean / divisor * (group["lr"] / (1 - beta1 ** state["step"]))
        shrink = 1 - group["lr"] * group["weight_decay"]
        if self.fault:
            param.sub_(change).mul_(shrink)
        else:
            param.mul_(shrink).sub_(change)


class AdamWFaulty(AdamWControl):
    """R10: the weight decay comes after the update, so the update shrinks by 1 - lr * weight_decay too."""

    fault = True
