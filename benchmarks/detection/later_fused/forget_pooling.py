"""QRNN fo-pooling after a linear projection. Returns the output and the last cell."""

import torch
import torch.nn.functional as F
from sequence_parts import decay_matrix, doubling_scan, mma, product, rounded, shift, spans, wide


def reference(x, weight, bias, cell):
    z, f, o = F.linear(x, weight, bias).chunk(3, -1)
    z, f, o = z.tanh(), f.sigmoid(), o.sigmoid()
    cells = []
    for t in range(x.shape[1]):
        cell = f[:, t] * cell + (1 - f[:, t]) * z[:, t]
        cells.append(cell)
    return o * torch.stack(cells, 1), cell


def ok_torch(*inputs):
    return reference(*inputs)


def project(x, weight, bias):
    """The projection is its own kernel and stores 16 bits."""
    return (mma(x, weight.T, x.dtype) + wide(bias)).to(x.dtype).float().chunk(3, -1)


def blocked(x, weight, bias, cell, fault=None):
    z, f, o = project(x, weight, bias)
    keep = f.sigmoid()
    source = (-f).sigmoid() * z.tanh()
    carry = wide(cell)[:, None]
    rows = []
    for part in spans(x.shape[1], 32):
        kept, local = doubling_scan(keep[:, part], source[:, part])
        if fault == "exclusive_carry" and part.start:
            kept = shift(kept, fill=1.0)
        rows.append(local + kept * carry)
        carry = rows[-1][:, -1:]
    cells = torch.cat(rows, 1)
    last = cells[:, -1].detach() if fault == "last_cell_grad" else cells[:, -1]
    return (o.sigmoid() * cells).to(x.dtype), last.to(x.dtype)


def ok_block_scan(*inputs):
    return blocked(*inputs)


def log_space(x, weight, bias, cell, size, narrow):
    z, f, o = project(x, weight, bias)
    # The floor keeps the running sum small. A gate below it is zero at 16 bits.
    log_keep = F.logsigmoid(f).clamp(min=-40)
    source = (-f).sigmoid() * z.tanh()
    carry = wide(cell)[:, None]
    rows = []
    for part in spans(x.shape[1], size):
        total = log_keep[:, part].cumsum(1)
        if narrow:
            total = rounded(total, x.dtype)
        weights = rounded(decay_matrix(total, 1), x.dtype)
        local = (weights * rounded(source[:, None, part], x.dtype)).sum(2)
        rows.append(local + total.exp() * carry)
        carry = rows[-1][:, -1:]
    cells = torch.cat(rows, 1)
    return (o.sigmoid() * cells).to(x.dtype), cells[:, -1].to(x.dtype)


def ok_log_chunks(*inputs):
    return log_space(*inputs, 8, False)


def gates(x, weight, bias):
    z, f, o = (product(wide(x), wide(weight).T, x.dtype) + wide(bias)).chunk(3, -1)
    return z.tanh(), f.sigmoid(), (-f).sigmoid(), o.sigmoid()


class Fused(torch.autograd.Function):
    """One kernel projects and pools. The backward recomputes the gates."""

    @staticmethod
    def forward(ctx, x, weight, bias, cell, fault):
        z, keep, take, o = gates(x, weight, bias)
        cells = [wide(cell)]
        for t in range(x.shape[1]):
            cells.append(torch.addcmul(take[:, t] * z[:, t], keep[:, t], cells[-1]))
        cells = torch.stack(cells, 1)
        ctx.save_for_backward(x, weight, bias, cells.to(x.dtype))
        ctx.fault = fault
        return (o * cells[:, 1:]).to(x.dtype), cells[:, -1].to(x.dtype)

    @staticmethod
    def backward(ctx, dout, dlast):
        x, weight, bias, cells = ctx.saved_tensors
        z, keep, take, o = gates(x, weight, bias)
        cells, dout, carry = map(wide, (cells, dout, dlast))
        dcells = torch.empty_like(z)
        for t in reversed(range(x.shape[1])):
            dcells[:, t] = carry + dout[:, t] * o[:, t]
            carry = dcells[:, t] * keep[:, t]
        before = shift(cells[:, 1:]) if ctx.fault == "first_cell" else cells[:, :-1]
        dz = dcells * take * (1 - z * z)
        df = dcells * (before - z) * keep * take
        do = dout * cells[:, 1:] * o * (1 - o)
        dgates = torch.cat([dz, df, do], -1).flatten(0, 1)
        dx = product(dgates, wide(weight), x.dtype).view(x.shape)
        dweight = product(dgates.T, wide(x).flatten(0, 1), x.dtype)
        return *(g.to(x.dtype) for g in (dx, dweight, dgates.sum(0), carry)), None


def ok_fused(*inputs):
    return Fused.apply(*inputs, None)


def bad_exclusive_carry(*inputs):
    """The carry between blocks skips the current token's forget gate."""
    return blocked(*inputs, fault="exclusive_carry")


def bad_last_cell_grad(*inputs):
    """The backward ignores the gradient of the returned cell."""
    return blocked(*inputs, fault="last_cell_grad")


def bad_narrow_log_sum(*inputs):
    """The running sum of log gates is stored in 16 bits, in chunks of 64."""
    return log_space(*inputs, 64, True)


def bad_first_cell(*inputs):
    """The forget gradient of the first token takes the initial cell as zero."""
    return Fused.apply(*inputs, "first_cell")
