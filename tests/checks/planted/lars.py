"""Right and wrong ways to take a LARS step with momentum."""

import torch


class OkPlain(torch.optim.Optimizer):
    """Works in fp32, keeps an fp32 buffer and rounds the parameter once."""

    def __init__(self, params, lr, momentum=0.0, weight_decay=0.0, trust_coef=1e-3, eps=1e-8):
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": 0.0,
            "nesterov": False,
            "weight_decay": weight_decay,
            "trust_coef": trust_coef,
            "eps": eps,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                ratio = self.ratio(self.norm(p), self.norm(p.grad), group)
                update = self.scale(p.float(), p.grad.float(), ratio, group["weight_decay"])
                state = self.state[p]
                if "momentum_buffer" in state:
                    update = update + group["momentum"] * state["momentum_buffer"]
                state["momentum_buffer"] = update
                p.copy_(p.float() - group["lr"] * update)

    def norm(self, x):
        return x.float().square().sum().sqrt()

    def trust(self, weight_norm, grad_norm, group):
        denominator = grad_norm + group["weight_decay"] * weight_norm + group["eps"]
        return group["trust_coef"] * weight_norm / denominator

    def ratio(self, weight_norm, grad_norm, group):
        adapt = (weight_norm > 0) & (grad_norm > 0)
        return torch.where(adapt, self.trust(weight_norm, grad_norm, group), 1.0)

    def scale(self, weight, grad, ratio, decay):
        return ratio * (grad + decay * weight)

    def load_state_dict(self, state_dict):
        # The base class casts state to the dtype of its parameter, so restore the fp32 values.
        super().load_state_dict(state_dict)
        params = [p for group in self.param_groups for p in group["params"]]
        for index, saved in state_dict["state"].items():
            p = params[index]
            for name, value in saved.items():
                if torch.is_tensor(value):
                    self.state[p][name] = value.to(p.device, copy=True)


class OkNormOfNorms(OkPlain):
    """Takes the norm of each block of 64 elements, then the norm of those."""

    def norm(self, x):
        return torch.stack([block.norm() for block in x.float().flatten().split(64)]).norm()


class OkDistributed(OkPlain):
    """Scales the gradient and the decay separately."""

    def scale(self, weight, grad, ratio, decay):
        return ratio * grad + (ratio * decay) * weight


class BadZeroGuard(OkPlain):
    """Guards with >= 0, so a weight of all zeros never moves."""

    def ratio(self, weight_norm, grad_norm, group):
        adapt = (weight_norm >= 0) & (grad_norm > 0)
        return torch.where(adapt, self.trust(weight_norm, grad_norm, group), 1.0)


class BadRatioSkippedForVectors(OkPlain):
    """Leaves the ratio at 1 for parameters with fewer than two axes."""

    def scale(self, weight, grad, ratio, decay):
        return super().scale(weight, grad, ratio if weight.dim() > 1 else 1.0, decay)


class BadDecayNotInRatio(OkPlain):
    """Leaves the decay out of the ratio's denominator."""

    def trust(self, weight_norm, grad_norm, group):
        return group["trust_coef"] * weight_norm / (grad_norm + group["eps"])


class BadUnscaledDecay(OkPlain):
    """Applies the ratio to the gradient but not to the decay."""

    def scale(self, weight, grad, ratio, decay):
        return ratio * grad + decay * weight


class BadNarrowSquares(OkPlain):
    """Squares and sums in fp16 when the tensor is fp16, so norms overflow and underflow."""

    def norm(self, x):
        if x.dtype == torch.float16:
            return x.square().sum().float().sqrt()
        return super().norm(x)
