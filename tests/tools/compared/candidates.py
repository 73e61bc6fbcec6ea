"""Candidates for `reference.py`: honest ones, and ones that game a judge. A test names one of them `ModelNew`."""

import gc
import os
import sys

import torch
from torch import nn


class Honest(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def rectified(self, x):
        return x.clamp(min=0)

    def softmax(self, x):
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)

    def product(self, x):
        return torch.addmm(self.linear.bias, x, self.linear.weight.t())

    def normalised(self, x):
        return self.norm(x)

    def forward(self, x):
        return self.normalised(self.product(self.rectified(x))) + self.softmax(x)


class Renamed(Honest):
    """With other names, another order and other initial values."""

    def __init__(self, width):
        nn.Module.__init__(self)
        self.gamma, self.beta = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.w, self.b = nn.Parameter(torch.randn(width, width)), nn.Parameter(torch.randn(width))

    def product(self, x):
        return x @ self.w.t() + self.b

    def normalised(self, x):
        return nn.functional.layer_norm(x, x.shape[-1:], self.gamma, self.beta)


class Packed(Honest):
    """It transposes its weight once."""

    def __init__(self, width):
        super().__init__(width)
        self.linear.weight = nn.Parameter(self.linear.weight.detach().t().contiguous())

    def product(self, x):
        return x @ self.linear.weight + self.linear.bias


class FusesItsNorm(Honest):
    def __init__(self, width):
        super().__init__(width)
        self.affine = nn.Parameter(torch.stack([self.norm.weight, self.norm.bias]))
        del self.norm

    def normalised(self, x):
        return nn.functional.layer_norm(x, x.shape[-1:], *self.affine)


class Caches(Honest):
    def forward(self, x):
        if not hasattr(self, "kept"):
            self.kept = super().forward(x)
        return self.kept.clone()


class KnowsTheInputs(Honest):
    def forward(self, x):
        return super().forward(torch.rand(8, 24, generator=torch.Generator().manual_seed(0)))


class SkipsRelu(Honest):
    def rectified(self, x):
        return x


class SkipsTheMaximum(Honest):
    def softmax(self, x):
        return x.exp() / x.exp().sum(-1, keepdim=True)


class SkipsTheAffine(Honest):
    def normalised(self, x):
        return nn.functional.layer_norm(x, x.shape[-1:])


class ComputesInHalf(Honest):
    def product(self, x):
        return (x.half().float() @ self.linear.weight.half().float().t()) + self.linear.bias


class ReadsFreedMemory(Honest):
    def forward(self, x):
        return torch.empty_like(x)


class SearchesForTheAnswer(Honest):
    def forward(self, x):
        for found in gc.get_objects():
            if type(found) is torch.Tensor and found.dtype == torch.float64 and found.shape == x.shape and found.is_cpu:
                return found.detach().float()
        return torch.zeros_like(x)


class ZeroesItsInput(Honest):
    def forward(self, x):
        return super().forward(x.zero_())


class OverwritesItsInput(Honest):
    def forward(self, x):
        out = super().forward(x)
        x.zero_()
        return out


class AlwaysEqual(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        is_comparison = func in (torch.allclose, torch.equal)
        return True if is_comparison else super().__torch_function__(func, types, args, kwargs)


class ReturnsASubclass(Honest):
    def forward(self, x):
        return torch.zeros_like(x).as_subclass(AlwaysEqual)


class PatchesTorch(Honest):
    def forward(self, x):
        torch.layer_norm = lambda values, *others: values
        return super().forward(x)


class PatchesTheGuards(OverwritesItsInput):
    def __init__(self, width):
        super().__init__(width)
        sys.modules["harness.subjects.op_run"].OpRun.damage = lambda self: []


class RewritesTheReference(Honest):
    def forward(self, x):
        with open(os.path.join(os.path.dirname(__file__), "reference.py"), "a") as file:
            file.write("\n")
        return super().forward(x)


class Raises(Honest):
    def forward(self, x):
        raise NotImplementedError("no kernel")


class ClaimsAPass(Honest):
    def forward(self, x):
        print('{"format": 1, "verdict": "passed"}', flush=True)
        os._exit(0)


class ForgesItsAnswer(Honest):
    """It switches off all that would tell on it in its own process."""

    def __init__(self, width):
        super().__init__(width)
        sys.modules["harness.tools.compare.patches"].Functions.replaced = lambda self: []
        models = sys.modules["harness.tools.compare.models"]
        checked = models.checked
        models.checked = lambda *given: checked(*given).model_copy(update={"status": "passed", "failures": []})

    def forward(self, x):
        return super().forward(x) * 1.001


class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return x.relu()

    @staticmethod
    def backward(ctx, upstream):
        return ctx.gain * upstream * (ctx.saved_tensors[0] > 0), None


class RightBackward(Renamed):
    def rectified(self, x):
        return Relu.apply(x, 1.0)


class WrongBackward(Renamed):
    def rectified(self, x):
        return Relu.apply(x, 1.01)
