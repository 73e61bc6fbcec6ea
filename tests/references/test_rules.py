"""The built-in update rules, against published values and against torch's optimizers in float64."""

import pytest
import torch
from support import randn

from harness.references.rules import adaptive, descent, layerwise
from harness.spec.sources import built_in_rules


def trajectory(rule, param, grads, counts_steps=True, **hyper):
    param, state = torch.as_tensor(param, dtype=torch.float64), {}
    for step, grad in enumerate(grads, 1):
        count = {"step": step} if counts_steps else {}
        param, state = rule(param, torch.as_tensor(grad, dtype=torch.float64), state, **count, **hyper)
    return param, state


def test_the_rules_that_a_case_can_name():
    assert set(built_in_rules()) == {
        *("sgd", "asgd", "rprop", "lars", "lamb", "lion", "muon"),
        *("adam", "adamw", "adamax", "nadam", "radam", "rmsprop", "adagrad", "adadelta", "adafactor"),
    }


ADAMS = {
    "fairscale": {"eps_on": "uncorrected", "decay": "step_size"},
    "fairscale, eps inside": {"eps_on": "uncorrected", "decay": "step_size", "eps_inside_sqrt": True},
    "fairseq": {"eps_on": "uncorrected", "decay": "decoupled"},
    "torch AdamW": {"decay": "decoupled"},
}


@pytest.mark.parametrize(
    ("grad", "decay", "steps", "answers"),
    [
        (1e-6, 0, 1, (0.9240253073, 0.9999683772, 0.9240253073, 0.9009900990)),
        (1, 0.1, 1, (0.8968377540, 0.8968382223, 0.8900000316, 0.8900000010)),
        (1, 0.1, 3, (0.6931219519, 0.6931227941, 0.6732890714, 0.6732890030)),
    ],
)
def test_values_that_separate_the_adams(grad, decay, steps, answers):
    got = [trajectory(adaptive.adam, 1, [grad] * steps, lr=0.1, weight_decay=decay, **o)[0] for o in ADAMS.values()]
    assert got == pytest.approx(answers, abs=1e-10)


LARSES = {
    "torchlars": {},
    "timm": {"always_adapt": False},
    "lightly": {"always_adapt": False, "zero_grad": "no_decay"},
    "pytorch-optimizer": {"eps": 0, "adapt_vectors": False, "zero_grad": "ratio", "first_buffer": "dampened"},
}
A = (2.99700000002, 4.001333333324)


@pytest.mark.parametrize(
    ("change", "answers"),
    [
        ({}, (A, A, A, (2.997, 4.001333333333))),
        ({"weight_decay": 0}, ((2.99700000003, 4.00399999996), (2.4, 4.8), (2.4, 4.8), (2.997, 4.004))),
        ({"param": [3, 4], "grads": [[0.6, -0.8]]}, (A, A, A, (2.4, 4.8))),
        ({"grads": [[[0, 0]]]}, ((2.7, 3.6), (2.7, 3.6), (3, 4), (2.997, 3.996))),
        ({"param": [[0, 0]]}, ((-0.6, 0.8),) * 4),
        ({"momentum": 0.9, "dampening": 0.5}, (A, A, A, (2.9985, 4.000666666667))),
    ],
)
def test_values_that_separate_the_larses(change, answers):
    base = {"param": [[3, 4]], "grads": [[[0.6, -0.8]]], "lr": 1, "weight_decay": 0.1, "counts_steps": False}
    for options, answer in zip(LARSES.values(), answers, strict=True):
        got = trajectory(layerwise.lars, **{**base, **change}, **options)[0]
        assert got.flatten().tolist() == pytest.approx(answer, abs=2e-12)


@pytest.mark.parametrize(
    ("options", "ratio"),
    [
        ({"lars_adaptation": False}, 1),
        ({"lars_adaptation": False, "lr_twice": True}, 0.5),
        ({"trust_clip": True}, 1 / 150),
        ({"trust_clip": True, "trust_coef": 1}, 1),
    ],
)
def test_lars_exemption_and_clipping(options, ratio):
    got = trajectory(layerwise.lars, [3, 4], [[0.6, -0.8]], False, lr=0.5, weight_decay=0.1, eps=0, **options)[0]
    assert got.tolist() == pytest.approx([3 - 0.5 * ratio * 0.9, 4 + 0.5 * ratio * 0.4])


def test_lamb_and_lion_by_hand():
    # Adam's first update is the gradient's sign. With decay it is (1.3, -0.6), and is scaled to the norm 5.
    lamb = trajectory(layerwise.lamb, [3, 4], [[2, -7]], lr=0.1, weight_decay=0.1, eps=0)[0]
    assert lamb.tolist() == pytest.approx([3 - 0.5 * 1.3 / 2.05**0.5, 4 + 0.5 * 0.6 / 2.05**0.5])
    # The second gradient is too small to turn the interpolated momentum: 0.9 * 0.01 > 0.1 * 0.05.
    lion, state = trajectory(descent.lion, 1, [1, -0.05], False, lr=0.1, weight_decay=0.5)
    assert (lion, state["exp_avg"]) == pytest.approx(((0.95 - 0.1) * 0.95 - 0.1, 0.0099 - 0.0005))


@pytest.mark.parametrize(
    ("rule", "optimizer", "options"),
    [
        (descent.sgd, "SGD", {"momentum": 0.9, "dampening": 0.3}),
        (descent.sgd, "SGD", {"momentum": 0.9, "nesterov": True}),
        (adaptive.adam, "Adam", {"amsgrad": True, "betas": (0.5, 0.6)}),
        (adaptive.adam, "Adam", {"decoupled_weight_decay": True}),
        (adaptive.adamw, "AdamW", {}),
        (adaptive.nadam, "NAdam", {}),
        (adaptive.nadam, "NAdam", {"decoupled_weight_decay": True, "momentum_decay": 0.5}),
        (adaptive.rmsprop, "RMSprop", {}),
        (adaptive.rmsprop, "RMSprop", {"centered": True, "momentum": 0.5}),
        (adaptive.adagrad, "Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    ],
)
@pytest.mark.parametrize("shared", [{}, {"maximize": True, "weight_decay": 0.2, "lr": 0.05}])
def test_a_rule_follows_torch_in_float64(rule, optimizer, options, shared):
    start, grads = randn(9, dtype=torch.float64), randn(6, 9, dtype=torch.float64, seed=1)
    param = start.clone()
    theirs = getattr(torch.optim, optimizer)([param], **options, **shared)
    for param.grad in grads.clone():
        theirs.step()
    got, state = trajectory(rule, start, grads, optimizer not in ("SGD", "RMSprop"), **options, **shared)
    # torch keeps NAdam's mu_product in fp32.
    close = {"rtol": 1e-6 if optimizer == "NAdam" else 1e-12, "atol": 0, "check_dtype": False}
    torch.testing.assert_close(got, param, **close)
    torch.testing.assert_close(state, {k: v for k, v in theirs.state[param].items() if k != "step"}, **close)
