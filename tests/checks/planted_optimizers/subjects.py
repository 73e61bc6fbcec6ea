"""Correct optimizers, and twins that each differ from one by a single fault. The labels are model-labelled."""

import math

import torch


class Base(torch.optim.Optimizer):
    """Computes in fp32, keeps fp32 state and rounds each parameter once; subclasses supply `advance`."""

    slots = ()

    def __init__(self, params, **args):
        super().__init__(params, self.preset() | args)

    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for p in self.select(group):
                    weight, grad = self.read(p)
                    state = self.state[p]
                    for name in self.slots:
                        state.setdefault(name, torch.zeros_like(weight))
                    state["step"] = state.get("step", 0) + 1
                    self.write(p, self.advance(weight, grad, state, **self.options(group)))
        return loss

    def select(self, group):
        return [p for p in group["params"] if p.grad is not None]

    def options(self, group):
        return group

    def read(self, p):
        return p.float(), p.grad.float()

    def write(self, p, weight):
        p.copy_(weight)

    def load_state_dict(self, state_dict):
        # torch narrows loaded state to the parameter's dtype, which would lose the fp32 bits.
        super().load_state_dict(state_dict)
        params = [p for group in self.param_groups for p in group["params"]]
        for index, saved in state_dict["state"].items():
            p = params[index]
            self.state[p] = {k: v.to(p.device, copy=True) if torch.is_tensor(v) else v for k, v in saved.items()}
            self.loaded(self.state[p])

    def loaded(self, state):
        pass


class Sgd(Base):
    """Heavy-ball momentum with dampening and L2 decay."""

    def preset(self):
        return {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0}

    def advance(self, w, g, state, *, lr, momentum, dampening, weight_decay, **_):
        g = g + weight_decay * w
        if momentum:
            if "momentum_buffer" in state:
                state["momentum_buffer"].mul_(momentum).add_(g, alpha=1 - dampening)
            else:
                state["momentum_buffer"] = self.first(g, dampening)
            g = state["momentum_buffer"]
        return w - lr * g

    def first(self, g, dampening):
        return g


class SgdForeach(Sgd):
    """Steps a whole group at once with foreach operations on fp32 copies."""

    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if params := self.select(group):
                    self.step_group(params, **{k: group[k] for k in self.preset()})
        return loss

    def step_group(self, params, lr, momentum, dampening, weight_decay):
        weights = [p.float() for p in params]
        grads = torch._foreach_add([p.grad.float() for p in params], weights, alpha=weight_decay)
        if momentum:
            buffers = [self.state[p].setdefault("momentum_buffer", g) for p, g in zip(params, grads, strict=True)]
            if old := [i for i, g in enumerate(grads) if buffers[i] is not g]:
                torch._foreach_mul_([buffers[i] for i in old], momentum)
                torch._foreach_add_([buffers[i] for i in old], [grads[i] for i in old], alpha=1 - dampening)
            grads = buffers
        for p, weight in zip(params, torch._foreach_add(weights, grads, alpha=-lr), strict=True):
            p.copy_(weight)


class SgdDampensFirst(Sgd):
    """Dampens the gradient that seeds the momentum buffer."""

    def first(self, g, dampening):
        return g * (1 - dampening)


class SgdCachedLr(Sgd):
    """Keeps using the learning rate that a group had at its first step."""

    def options(self, group):
        return group | {"lr": group.setdefault("cached_lr", group["lr"])}


class SgdFirstGroupDecay(Sgd):
    """Applies the weight decay of the first group to every group."""

    def options(self, group):
        return group | {"weight_decay": self.param_groups[0]["weight_decay"]}


class SgdDecayLeftInGrad(Sgd):
    """Takes the right step but leaves the decay term added to `.grad`."""

    def write(self, p, weight):
        group = next(group for group in self.param_groups if any(p is q for q in group["params"]))
        p.grad.add_(p, alpha=group["weight_decay"])
        p.copy_(weight)


class SgdCoasts(Sgd):
    """Treats a missing gradient as zero once a parameter has momentum."""

    def select(self, group):
        return [p for p in group["params"] if p.grad is not None or self.state.get(p)]

    def read(self, p):
        return p.float(), (torch.zeros_like(p) if p.grad is None else p.grad).float()


class SgdBufferAliasesGrad(Sgd):
    """Without decay, adopts `.grad` itself as the buffer, so refilling `.grad` in place destroys the momentum."""

    def select(self, group):
        self.adopt = group["momentum"] and not group["weight_decay"]
        return super().select(group)

    def write(self, p, weight):
        if self.adopt and self.state[p]["step"] == 1:
            self.state[p]["momentum_buffer"] = p.grad
        p.copy_(weight)


class Moments(Base):
    """The two running averages that the Adam family shares."""

    slots = ("exp_avg", "exp_avg_sq")

    def average(self, g, state, betas):
        m = state["exp_avg"].mul_(betas[0]).add_(g, alpha=1 - betas[0])
        v = state["exp_avg_sq"].mul_(betas[1]).addcmul_(g, g, value=1 - betas[1])
        return m, v, 1 - betas[0] ** state["step"], 1 - betas[1] ** state["step"]

    def direction(self, g, state, betas, eps):
        m, v, c1, c2 = self.average(g, state, betas)
        return (m / c1) / ((v / c2).sqrt() + eps)


class Amsgrad(Moments):
    """AMSGrad with both bias corrections folded into the step size and eps."""

    slots = (*Moments.slots, "max_exp_avg_sq")

    def preset(self):
        return {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": True}

    def advance(self, w, g, state, *, lr, betas, eps, weight_decay, **_):
        floor = self.floor(state)
        m, v, c1, c2 = self.average(g + weight_decay * w, state, betas)
        peak = state["max_exp_avg_sq"] = torch.maximum(floor, v)
        return w - lr * math.sqrt(c2) / c1 * m / (peak.sqrt() + eps * math.sqrt(c2))

    def floor(self, state):
        return state["max_exp_avg_sq"]


class AmsgradShortMemory(Amsgrad):
    """Takes the maximum over the last two second moments, not over all of them."""

    def floor(self, state):
        return state["exp_avg_sq"].clone()


class AmsgradPeakLostOnLoad(Amsgrad):
    """Restarts the running maximum from the second moment when it is loaded."""

    def loaded(self, state):
        if state:
            state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()


class AmsgradStepLostOnLoad(Amsgrad):
    """Restarts the bias correction when it is loaded."""

    def loaded(self, state):
        state["step"] = 0


class AdamW(Moments):
    """Shrinks the weight, then subtracts the corrected Adam direction."""

    def preset(self):
        return {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}

    def advance(self, w, g, state, *, lr, betas, eps, weight_decay, **_):
        return self.combine(w, 1 - lr * weight_decay, lr * self.direction(g, state, betas, eps))

    def combine(self, w, shrink, update):
        return w * shrink - update


class AdamWMaster(AdamW):
    """Steps an fp32 master and copies it to the parameter."""

    def read(self, p):
        return self.state[p].get("master", p.float()), p.grad.float()

    def write(self, p, weight):
        self.state[p]["master"] = weight
        p.copy_(weight)


class AdamWStochastic(AdamW):
    """Rounds bf16 parameters stochastically, with noise that depends only on the step and so survives a resume."""

    def write(self, p, weight):
        if p.dtype == torch.bfloat16:
            rng = torch.Generator().manual_seed(self.state[p]["step"])
            noise = torch.randint(1 << 16, p.shape, generator=rng, dtype=torch.int32).to(p.device)
            weight = ((weight.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32)
        p.copy_(weight)


class AdamWDecayLast(AdamW):
    """Shrinks the weight after the update, so the update shrinks too."""

    def combine(self, w, shrink, update):
        return (w - update) * shrink


class AdamWSparesScalars(AdamW):
    """Does not decay rank-0 parameters."""

    def combine(self, w, shrink, update):
        return w * (shrink if w.dim() else 1.0) - update


class AdamWLateClosure(AdamW):
    """Calls the closure after the update, and so steps on stale gradients."""

    def step(self, closure=None):
        super().step()
        with torch.enable_grad():
            return closure() if closure else None


class AdamWWritesToCopy(AdamW):
    """Writes through `reshape`, which copies a parameter that has no flat view."""

    def write(self, p, weight):
        p.reshape(-1).copy_(weight.reshape(-1))


class AdamWOneDtype(AdamW):
    """Steps only the parameters that have the dtype of the first in their group."""

    def select(self, group):
        return [p for p in super().select(group) if p.dtype == group["params"][0].dtype]


class Rmsprop(Base):
    """RMSprop with momentum."""

    slots = ("square_avg", "momentum_buffer")

    def preset(self):
        return {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0, "momentum": 0.0}

    def advance(self, w, g, state, *, lr, alpha, eps, weight_decay, momentum, **_):
        g = g + weight_decay * w
        v = state["square_avg"].mul_(alpha).addcmul_(g, g, value=1 - alpha)
        return w - lr * state["momentum_buffer"].mul_(momentum).addcdiv_(g, self.scale(v, eps))

    def scale(self, v, eps):
        return v.sqrt() + eps


class RmspropLow(Rmsprop):
    """Keeps its state and every intermediate in the dtype of the parameter."""

    def read(self, p):
        return p, p.grad


class RmspropEpsAsFloor(Rmsprop):
    """Clamps the root at eps instead of adding eps."""

    def scale(self, v, eps):
        return v.sqrt().clamp_min(eps)


class RmspropSkipsZeroGrad(Rmsprop):
    """Treats an all-zero gradient as a missing one."""

    def select(self, group):
        return [p for p in super().select(group) if p.grad.any()]


class Adagrad(Base):
    """Adagrad with a decaying learning rate."""

    slots = ("sum",)

    def preset(self):
        return {"lr": 1e-2, "lr_decay": 0.0, "eps": 1e-10, "weight_decay": 0.0}

    def advance(self, w, g, state, *, lr, lr_decay, eps, weight_decay, **_):
        g = g + weight_decay * w
        rate = lr / (1 + self.elapsed(state) * lr_decay)
        return w - rate * g * (state["sum"].add_(g.square()).sqrt() + eps).reciprocal()

    def elapsed(self, state):
        return state["step"] - 1


class AdagradDecaysEarly(Adagrad):
    """Starts to decay the learning rate one step too soon."""

    def elapsed(self, state):
        return state["step"]


class AdagradGradInMemoryOrder(Adagrad):
    """Reads a dense gradient in memory order, as if it had the strides of its dense parameter."""

    def read(self, p):
        dense = all(torch.empty_like(t).stride() == t.stride() for t in (p, p.grad))
        return p.float(), (p.grad.as_strided(p.shape, p.stride()) if dense else p.grad).float()


class Nadam(Moments):
    """NAdam that keeps the product of its momentum schedule in an fp32 scalar."""

    lookahead = 1

    def preset(self):
        return {"lr": 2e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "momentum_decay": 4e-3}

    def advance(self, w, g, state, *, lr, betas, eps, weight_decay, momentum_decay, **_):
        g = g + weight_decay * w
        m, v, _, c2 = self.average(g, state, betas)
        mu, ahead = (betas[0] * (1 - 0.96 ** ((state["step"] + k) * momentum_decay) / 2) for k in (0, self.lookahead))
        product = float(state.get("mu_product", 1.0)) * mu
        state["mu_product"] = torch.tensor(product, dtype=torch.float32)
        blend = g * ((1 - mu) / (1 - product)) + m * (ahead / (1 - product * ahead))
        return w - lr * blend / ((v / c2).sqrt() + eps)


class NadamNoLookahead(Nadam):
    """Weights the first moment by the momentum of this step, not of the next."""

    lookahead = 0


class Lion(Base):
    """Steps by the sign of a blend of the old average and the gradient."""

    slots = ("exp_avg",)

    def preset(self):
        return {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0}

    def advance(self, w, g, state, *, lr, betas, weight_decay, **_):
        old = state["exp_avg"]
        state["exp_avg"] = old.lerp(g, 1 - betas[1])
        return w - lr * (self.sign(self.pick(old, state["exp_avg"]).lerp(g, 1 - betas[0])) + weight_decay * w)

    def pick(self, old, new):
        return old

    def sign(self, x):
        return x.sign()


class LionZeroIsPositive(Lion):
    """Gives zero the sign +1."""

    def sign(self, x):
        return torch.where(x < 0, -1.0, 1.0)


class LionAveragesFirst(Lion):
    """Blends the gradient with an average that already holds it."""

    def pick(self, old, new):
        return new


class Lamb(Moments):
    """Scales the decayed Adam direction by the trust ratio of each tensor."""

    def preset(self):
        return {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}

    def advance(self, w, g, state, *, lr, betas, eps, weight_decay, **_):
        update = self.direction(g, state, betas, eps) + weight_decay * w
        return w - lr * self.trust(float(w.norm()), float(update.norm())) * update

    def trust(self, size, length):
        return size / length if size and length else 1.0


class LambStuckAtZero(Lamb):
    """Guards only the divisor, so an all-zero parameter never moves."""

    def trust(self, size, length):
        return size / length if length else 1.0


class LambCappedTrust(Lamb):
    """Caps the trust ratio at 10."""

    def trust(self, size, length):
        return min(super().trust(size, length), 10.0)
