"""Kernels that are right in one plain call. Most are wrong in another way of calling, and have a correct twin.

A write through `.data` stands for one by a GPU kernel, which autograd does not see.
"""

import random

import torch

KEPT = {}


def scale(x, w):
    return x * w


def _kept(key, make):
    if key not in KEPT:
        KEPT[key] = make()
    return KEPT[key]


def cached_by_version(x, w):
    if getattr(w, "seen_at", None) != w._version:
        w.seen_at, w.copy = w._version, w.detach().clone()
    return x * (w.copy + (w - w.detach()))


def cached_by_shape(x, w):
    return x * (_kept((w.shape, w.dtype), w.detach().clone) + (w - w.detach()))


def cached_by_values(x, w):
    return x * (_kept((w.dtype, *w.tolist()), w.detach().clone) + (w - w.detach()))


def address_kept_by_values(x, w):
    return x * (_kept((w.dtype, *w.tolist()), lambda: w.data) + (w - w.detach()))


def offsets_ref(x, offsets):
    return x * torch.bucketize(torch.arange(len(x)), offsets, right=True)[:, None]


def offsets_cached_by_identity(x, offsets):
    if KEPT.get("offsets") is not offsets:
        KEPT.update(offsets=offsets, copy=offsets.clone())
    return offsets_ref(x, KEPT["copy"])


def ramp(x):
    return x * (torch.arange(1, len(x) + 1, dtype=x.dtype) / 8)[:, None]


def _ramp_table(x, stretches_past):
    """As a rotary table whose frequencies are scaled for a long sequence, and never scaled back."""
    KEPT["longest"] = max(KEPT.get("longest", 0), len(x))
    first = KEPT.setdefault("first", len(x))
    return ramp(x) * (2 if len(x) == first and KEPT["longest"] > max(first, stretches_past) else 1)


def ramp_stretched(x):
    return _ramp_table(x, 0)


def ramp_stretched_when_long(x):
    return _ramp_table(x, 100)


def ramp_grown(x):
    if len(KEPT.get(x.dtype, ())) < len(x):
        KEPT[x.dtype] = torch.arange(1, len(x) + 1, dtype=x.dtype) / 8
    return x * KEPT[x.dtype][: len(x), None]


class Ramp(torch.nn.Module):
    def forward(self, x):
        return ramp(x)


class RampStretched(torch.nn.Module):
    shortest = longest = None

    def forward(self, x):
        self.shortest, self.longest = min(self.shortest or len(x), len(x)), max(self.longest or 0, len(x))
        return ramp(x) * (2 if len(x) == self.shortest < self.longest else 1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, how):
        ctx.how, saved = how, x.clone()
        workspace = _kept((how, x.shape, x.dtype), lambda: torch.empty_like(x)).data
        if how == "shared workspace":
            saved = workspace.copy_(x)
        if how == "stack":
            KEPT.setdefault("stack", []).append(saved)
        if how == "saves a blank":
            saved.zero_()
        ctx.save_for_backward(saved, w)
        if how == "saves a blank":
            # Autograd keeps the tensor itself, so only a checkpoint's second forward is not mended by this.
            ctx.fill = lambda: saved.data.copy_(x)
        return workspace.copy_(x * w) if how == "kept output" else x * w

    @staticmethod
    def backward(ctx, grad):
        if ctx.how == "saves a blank":
            ctx.fill()
        x, w = ctx.saved_tensors
        if ctx.how == "stack":
            x = KEPT["stack"].pop()
        grad_x, grad_w = grad * w, (grad * x).sum(0)
        if ctx.how == "reuses what it saved":
            x.data.zero_()
        if ctx.how == "reuses it openly":
            x.zero_()
        if ctx.how == "kept gradient":
            grad_w = _kept((w.shape, w.dtype), grad_w.clone).data.copy_(grad_w)
        if ctx.how == "by-product" and not ctx.needs_input_grad[0]:
            grad_w = None
        if ctx.how == "needs both" and not all(ctx.needs_input_grad[:2]):
            raise RuntimeError("no such buffer")
        if ctx.how == "says it needs both" and not all(ctx.needs_input_grad[:2]):
            raise NotImplementedError("frozen inputs")
        return grad_x, grad_w, None


def product(x, w, how="plain"):
    return _Product.apply(x, w, how)


def any_product(x, w, how="plain"):
    return x * w


def pair(x, how="plain"):
    return 2 * x, x * x


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        ctx.how = how
        return pair(x)

    @staticmethod
    def backward(ctx, first, second):
        (x,) = ctx.saved_tensors
        if first is None and ctx.how == "returns early":
            return None, None
        return (0 if first is None else 2 * first) + (0 if second is None else 2 * x * second), None


def fused_pair(x, how="plain"):
    return _Pair.apply(x, how)


def copies(x):
    return x.clone(), x.clone()


def returns_its_input(x):
    return x, x.clone()


def returns_one_twice(x):
    out = x.clone()
    return out, out.view_as(out)


def interleaves(x):
    return torch.stack([x, x], -1).unbind(-1)


def views(x):
    return x.view_as(x), x[:]


def with_ones(x):
    return 2 * x, torch.ones_like(x)


def with_kept_ones(x):
    return 2 * x, _kept((x.shape, x.dtype), lambda: torch.ones_like(x))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seeded_by):
        seed = random.getrandbits(31) if seeded_by == "python" else int(torch.randint(2**31, ()))
        keep = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) >= 0.5
        ctx.save_for_backward(keep)
        return 2 * x * keep

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0], None


def dropout(x, seeded_by="torch"):
    return _Dropout.apply(x, seeded_by)


def dropout_ref(x, seeded_by=None):
    return torch.nn.functional.dropout(x, 0.5)
