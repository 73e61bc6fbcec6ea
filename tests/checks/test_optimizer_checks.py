"""What an optimizer's check finds unaided, and what it lets pass."""

import functools

import pytest
import torch
from support import faults, output, truncated

import harness
from harness.reports import markdown
from harness.results.run import Run


def check(factory, reference="adam", **keys):
    return harness.check_optimizer(factory, reference=reference, **{"steps": 2, **keys})


def scenarios(result):
    return {failure.sample.get("scenario") for failure in result.failures}


class Adam(torch.optim.Optimizer):
    """A correct Adam with fp32 state, and hooks for planting faults."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def count(self, group, state):
        return state["step"]

    def reciprocal(self, v, eps):
        return 1 / (v.sqrt() + eps)

    def store(self, param, value):
        param.copy_(value)

    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for param in group["params"]:
                if param.grad is not None:
                    self.update(param.detach(), param.grad.float(), self.state[param], group)
        return loss

    def update(self, param, grad, state, group):
        (beta1, beta2), state["step"] = group["betas"], state.get("step", 0) + 1
        m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * grad
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * grad * grad
        t = self.count(group, state)
        self.store(
            param, param.float() - group["lr"] * m / (1 - beta1**t) * self.reciprocal(v / (1 - beta2**t), group["eps"])
        )

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        params = [param for group in self.param_groups for param in group["params"]]
        for index, state in saved["state"].items():
            self.state[params[index]] = dict(state)


class SharedCount(Adam):
    def count(self, group, state):
        return group["calls"]


class EpsAfterRsqrt(Adam):
    def reciprocal(self, v, eps):
        return v.rsqrt() + eps


class StateThroughTheParametersDtype(Adam):
    load_state_dict = torch.optim.Optimizer.load_state_dict


class Idle(Adam):
    def store(self, param, value):
        pass


class Truncating(Adam):
    def store(self, param, value):
        param.copy_(truncated(value, param.dtype))


class Stochastic(Adam):
    def store(self, param, value):
        if param.dtype == torch.bfloat16:
            noisy = value.contiguous().view(torch.int32) + torch.randint(2**16, value.shape, dtype=torch.int32)
            value = (noisy & -(2**16)).view(torch.float32)
        param.copy_(value)


class DeafToClosures(Adam):
    def step(self, closure=None):
        return super().step()


class FirstGroupRules(Adam):
    def update(self, param, grad, state, group):
        super().update(param, grad, state, {**group, "eps": self.param_groups[0]["eps"]})


class RemembersItsLr(Adam):
    def update(self, param, grad, state, group):
        super().update(param, grad, state, {**group, "lr": state.setdefault("lr", group["lr"])})


class FirstDtypeRules(Adam):
    def store(self, param, value):
        param.copy_(value.to(self.param_groups[0]["params"][0].dtype))


class SkipsScalars(Adam):
    def store(self, param, value):
        param.copy_(value if param.dim() else param)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_a_correct_optimizer_passes(dtype):
    result = check(Adam, dtype=dtype)
    assert result.status == "passed", result
    assert [summary.name for summary in result.outputs] == ["param", "state.exp_avg", "state.exp_avg_sq"]


@pytest.mark.parametrize(
    ("subject", "scenario", "kind"),
    [
        (SharedCount, "missing_gradients", "accuracy"),
        (StateThroughTheParametersDtype, "resume", "resume"),
        (DeafToClosures, "closure", "shape"),
        (FirstGroupRules, "groups", "accuracy"),
        (RemembersItsLr, "lr_change", "accuracy"),
        (FirstDtypeRules, "mixed_dtypes", "accuracy"),
        (SkipsScalars, "ranks", "accuracy"),
    ],
)
def test_each_scenario_finds_its_fault(subject, scenario, kind):
    result = check(subject, dtype="bf16")
    assert result.status == "failed"
    assert scenarios(result) == {scenario}
    assert kind in {failure.kind for failure in result.failures}


def test_eps_after_rsqrt_is_found_by_a_zero_gradient():
    result = check(EpsAfterRsqrt, values="normal")
    assert [f.sample["scenario"] for f in result.failures if f.kind == "nonfinite"] == ["zeros"]


def test_a_step_that_does_nothing_fails_or_is_inconclusive_and_never_passes():
    assert faults(check(Idle, dtype="bf16", intermediates="low")) >= {("param", "accuracy")}
    pinned = check(
        Idle, {"rule": "adam", "lr": 1e-30}, dtype="bf16", args={"lr": 1e-30}, params=[[67]], intermediates="low"
    )
    assert pinned.status != "passed"


def test_truncation_shows_under_low_as_bias():
    assert ("param", "bias") in faults(check(Truncating, dtype="bf16", intermediates="low"))


@pytest.mark.parametrize(
    ("subject", "rounding", "status"),
    [
        (Stochastic, "stochastic", "passed"),
        (Stochastic, "nearest", "failed"),
        (Truncating, "stochastic", "failed"),
        (Adam, "stochastic", "failed"),
    ],
)
def test_stochastic_rounding_may_pick_either_neighbour_with_the_right_odds(subject, rounding, status):
    assert check(subject, dtype="bf16", rounding=rounding).status == status


def test_amsgrad_needs_its_maximum():
    class Forgetful(torch.optim.Adam):
        def step(self, closure=None):
            for state in self.state.values():
                state["max_exp_avg_sq"].zero_()
            return super().step(closure)

    assert check(torch.optim.Adam, args={"amsgrad": True}).status == "passed"
    assert ("state.max_exp_avg_sq", "accuracy") in faults(check(Forgetful, args={"amsgrad": True}))


def test_a_master_must_carry_what_the_parameter_cannot():
    class Forgetful(harness.optim.Adam):
        def step(self, closure=None):
            for param, state in self.state.items():
                if "master" in state:
                    state["master"].copy_(param.detach())
            return super().step(closure)

    rule = {"rule": "adam", "eps_on": "uncorrected", "decay": "step_size"}
    assert output(check(harness.optim.Adam, rule, dtype="bf16"), "state.master").grade == "fp32"
    assert ("state.master", "accuracy") in faults(check(Forgetful, rule, dtype="bf16"))


@pytest.mark.parametrize(
    "factory",
    [
        lambda params: torch.optim.SGD(params, lr=1e-4, momentum=0.9, nesterov=True, foreach=False),
        functools.partial(torch.optim.SGD, lr=1e-4, momentum=0.9, nesterov=True, foreach=False),
    ],
)
def test_a_function_may_build_the_optimizer(factory):
    assert check(factory, "sgd", dtype="bf16", intermediates="low").status == "passed"


def test_a_users_rule_is_one_function_with_its_own_names():
    def heavy_ball(param, grad, state, *, rate, momentum):
        velocity = momentum * state["velocity"] + grad if state else grad
        return param - rate * velocity, {"velocity": velocity}

    keys = {"args": {"lr": 0.1, "momentum": 0.9}, "rename": {"rate": "lr"}, "state": {"velocity": "momentum_buffer"}}
    assert check(torch.optim.SGD, heavy_ball, **keys).status == "passed"
    assert check(torch.optim.SGD, heavy_ball, **{**keys, "args": {**keys["args"], "dampening": 0.1}}).status == "failed"


def test_without_a_rule_lost_precision_shows_and_the_result_says_what_cannot():
    result = check(torch.optim.Adadelta, None)
    assert result.status == "passed"
    assert "cannot see a wrong formula" in markdown.render(Run(results=[result]))
    assert check(torch.optim.Adam, None, args={"fused": True}, layouts="contiguous").status == "passed"
    assert check(torch.optim.Adadelta, None, dtype="bf16").status == "failed"


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({"params": [{"params": [[3]], "weight_decya": 0.1}]}, "weight_decay"),
        ({"outputs": {"parm": {"tolerance": "exact"}}}, "param"),
        ({"state": {"exp_avgg": "m"}}, "exp_avg"),
    ],
)
def test_a_misspelled_name_is_an_error_of_the_case(keys, meant):
    result = check(torch.optim.Adam, **keys)
    assert result.kind == "case"
    assert f"did you mean '{meant}'" in result.reason


def test_a_rules_options_are_validated_up_front():
    with pytest.raises(harness.CaseError, match="did you mean 'decoupled'"):
        check(Adam, {"rule": "adam", "decay": "decoupeld"})


@pytest.mark.parametrize(("expect", "status"), [(0.9 * 2 + 0.5, "passed"), (0.5, "failed")])
def test_an_example_sets_and_expects_state(expect, status):
    example = {"inputs": {"param": [1], "grad": [0.5]}, "state": {"momentum_buffer": [2]}}
    example["expect"] = {"momentum_buffer": [expect], "param": [1 - 0.1 * expect]}
    assert check(torch.optim.SGD, "sgd", args={"lr": 0.1, "momentum": 0.9}, examples=[example]).status == status


def test_drift_tells_the_dtypes_limit_from_a_fault():
    def adamw(dtype):
        keys = {"params": [[130]], "values": "normal", "layouts": "contiguous", "intermediates": "low"}
        return check(torch.optim.AdamW, "adamw", dtype=dtype, depth="full", **keys)

    low, high = adamw("bf16"), adamw("fp32")
    assert (low.status, high.status, low.drift.steps) == ("passed", "passed", 1000)
    assert low.drift.update_error > 0.5 > 1e-3 > high.drift.update_error
    assert low.drift.lost_updates > 0.5 > 1e-3 > high.drift.lost_updates
    # In bf16, 0.999 v rounds back to v: it stays at its peak while the true one falls to 0.37 of that.
    assert low.drift.state_error["exp_avg_sq"] == pytest.approx(1 / 0.999**1000 - 1, rel=0.02)
    assert high.drift.state_error["exp_avg_sq"] < 1e-3
    assert markdown.render(Run(results=[low, high])).count("the dtype's limit") == 1
    assert check(torch.optim.Adam, dtype="fp16", params=[[4099]]).drift.first_nonfinite_step == 1


@pytest.mark.parametrize("lr_twice", [False, True])
def test_a_group_may_be_exempt_from_lars(lr_twice):
    keys = {"wraps": {"optimizer": torch.optim.SGD, "args": {"lr": 0.5, "weight_decay": 0.1}}}
    keys["params"] = [{"params": [[5, 17]]}, {"params": [[33]], "lars_adaptation": False}]
    assert check(harness.optim.LARS, "lars", args={"lr_twice": lr_twice}, **keys).status == "passed"
    other = {"rule": "lars", "lr_twice": not lr_twice}
    assert check(harness.optim.LARS, other, args={"lr_twice": lr_twice}, **keys).status == "failed"


def test_a_trust_ratio_that_needs_weight_decay_is_found():
    class OnlyWithDecay(harness.optim.LARS):
        def step(self, closure=None):
            has_decay = self.param_groups[0]["weight_decay"] > 0
            return super().step(closure) if has_decay else self.optimizer.step(closure)

    wraps = {"optimizer": torch.optim.SGD, "args": {"lr": 0.1, "weight_decay": 1e-4}}
    assert scenarios(check(OnlyWithDecay, "lars", wraps=wraps)) == {"no_decay"}


def test_an_optimizer_that_ignores_its_closure_is_told_so():
    class Deaf(torch.optim.SGD):
        def step(self, closure=None):
            super().step()

    result = harness.check_optimizer(Deaf, reference="sgd", steps=2)
    assert (("grad", "mutation") in faults(result), "step must call it" in str(result)) == (False, True)


@pytest.mark.parametrize(
    ("message", "status"), [("params, grads must have same dtype, device, and layout", "passed"), ("oops", "error")]
)
def test_a_kernels_refusal_of_strides_is_a_note_and_another_exception_is_not(message, status):
    class Picky(torch.optim.SGD):
        def step(self):
            pairs = [(p, p.grad) for group in self.param_groups for p in group["params"] if p.grad is not None]
            if any(p.stride() != grad.stride() for p, grad in pairs):
                raise RuntimeError(message)
            super().step()

    result = harness.check_optimizer(Picky, reference="sgd", steps=2)
    assert (result.status, any("refuses the scenario layouts" in note for note in result.notes)) == (
        status,
        status == "passed",
    )
