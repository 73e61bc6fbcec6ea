"""Right and wrong ways to take an Adam step with L2 decay."""

import math

import torch


class OkTextbook(torch.optim.Optimizer):
    """Corrects both moments explicitly, keeps them in fp32 and rounds the parameter once."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                if not state:
                    state["step"] = 0
                    state["exp_avg"] = torch.zeros_like(p, dtype=torch.float32)
                    state["exp_avg_sq"] = torch.zeros_like(p, dtype=torch.float32)
                state["step"] += 1
                m, v = state["exp_avg"], state["exp_avg_sq"]
                weight, grad = self.decay(p.float(), p.grad.float(), group)
                self.average(m, v, grad, *group["betas"])
                p.copy_(weight - self.update(m, v, state["step"], group))

    def decay(self, weight, grad, group):
        return weight, grad + group["weight_decay"] * weight

    def average(self, m, v, grad, beta1, beta2):
        m.copy_(beta1 * m + (1 - beta1) * grad)
        v.copy_(beta2 * v + (1 - beta2) * grad * grad)

    def corrections(self, step, group):
        return [1 - beta**step for beta in group["betas"]]

    def update(self, m, v, step, group):
        c1, c2 = self.corrections(step, group)
        return group["lr"] * (m / c1) / ((v / c2).sqrt() + group["eps"])

    def load_state_dict(self, state_dict):
        # The base class casts state to the dtype of its parameter, so restore the fp32 values.
        super().load_state_dict(state_dict)
        params = [p for group in self.param_groups for p in group["params"]]
        for index, saved in state_dict["state"].items():
            p = params[index]
            for name, value in saved.items():
                if torch.is_tensor(value):
                    self.state[p][name] = value.to(p.device, copy=True)


class OkFolded(OkTextbook):
    """Folds both corrections into the step size and eps."""

    def update(self, m, v, step, group):
        c1, c2 = self.corrections(step, group)
        root = math.sqrt(c2)
        return m / (v.sqrt() + group["eps"] * root) * (group["lr"] * root / c1)


class OkLerp(OkTextbook):
    """Moves each moment toward its target by interpolation."""

    def average(self, m, v, grad, beta1, beta2):
        m.lerp_(grad, 1 - beta1)
        v.lerp_(grad.square(), 1 - beta2)


class BadEpsInsideRoot(OkTextbook):
    """Adds eps before taking the root."""

    def update(self, m, v, step, group):
        c1, c2 = self.corrections(step, group)
        return group["lr"] * (m / c1) / (v / c2 + group["eps"]).sqrt()


class BadEpsBeforeCorrection(OkTextbook):
    """Folds the corrections into the step size but leaves eps unscaled."""

    def update(self, m, v, step, group):
        c1, c2 = self.corrections(step, group)
        return m / (v.sqrt() + group["eps"]) * (group["lr"] * math.sqrt(c2) / c1)


class BadNoBiasCorrection(OkTextbook):
    """Uses the raw moments."""

    def corrections(self, step, group):
        return 1.0, 1.0


class BadDecoupledDecay(OkTextbook):
    """Shrinks the weight as AdamW does instead of adding the decay to the gradient."""

    def decay(self, weight, grad, group):
        return weight * (1 - group["lr"] * group["weight_decay"]), grad


class BadSharedStep(OkTextbook):
    """Counts the steps of a group, including those in which a parameter had no gradient."""

    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
        super().step()

    def corrections(self, step, group):
        return super().corrections(group["calls"], group)
