"""A rule gets the subject's hyper-parameters, in whatever form the subject keeps them."""

import functools
import inspect

import numpy as np
import pytest
import torch
from support import faults, run_one
from torch.optim import SGD, Adafactor, Adam, AdamW, Muon

from harness.references.rules import adaptive, descent, matrix, unitless

SMALL = {"steps": 2, "params": [[3, 5]], "layouts": "contiguous"}


class TensorRate(SGD):
    def __init__(self, params, speed=1):
        super().__init__(params, lr=torch.tensor(0.03))
        self.param_groups[0]["lr"] = torch.tensor(0.03 * speed)


def muon(params):
    return Muon(params, ns_steps=1, adjust_lr_fn="match_rms_adamw")


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": lambda params: SGD(params, lr=torch.tensor(0.03)), "reference": "sgd"},
        {"optimizer": lambda params: SGD(params, lr=np.float32(0.03)), "reference": "sgd"},
        {"optimizer": lambda params: Adafactor(params, eps=(None, 5.0)), "reference": "adafactor"},
        {"optimizer": Adam, "reference": "adamw", "args": {"decoupled_weight_decay": False, "weight_decay": 0.1}},
    ],
    ids=["tensor", "numpy", "None in a pair", "coupled decay"],
)
def test_a_correct_optimizer_passes(keys):
    result = run_one(**keys, **SMALL)
    assert result.status == "passed", str(result)


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": functools.partial(TensorRate, speed=2), "reference": "sgd"},
        {"optimizer": lambda params: Adam(params, weight_decay=0.1), "reference": "adamw"},
        {"optimizer": lambda params: AdamW(params), "reference": {"rule": "adamw", "decoupled_weight_decay": False}},
    ],
    ids=["another rate than it says", "Adam for AdamW", "AdamW for Adam"],
)
def test_a_wrong_optimizer_fails(keys):
    assert ("param", "accuracy") in faults(run_one(**keys, **SMALL))


@pytest.mark.parametrize(("options", "status"), [({}, "passed"), ({"adjust_lr_fn": "original"}, "failed")])
def test_muon_adjusts_its_rate_as_asked(options, status):
    result = run_one(optimizer=muon, reference={"rule": "muon", **options}, intermediates="low", **SMALL)
    assert result.status == status, str(result)


def test_a_failure_says_when_the_rule_had_to_use_its_own_default():
    class Automatic(Adam):
        def __init__(self, params, eps=None):
            super().__init__(params, eps=0.1)
            self.defaults["eps"] = eps

    result = run_one(optimizer=Automatic, reference="adam", **SMALL)
    assert result.status == "failed"
    assert "the subject's eps is not a number, so the rule used its own 1e-08" in str(result)


def test_each_rule_knows_every_hyper_parameter_of_its_namesake_in_torch():
    rules = {name: rule for module in (adaptive, descent, matrix, unitless) for name, rule in vars(module).items()}
    ways_to_run = {"params", "foreach", "fused", "capturable", "differentiable"}
    lacking = {}
    for name, optimizer in vars(torch.optim).items():
        if isinstance(optimizer, type) and name.lower() in rules:
            ours = inspect.signature(rules[name.lower()]).parameters
            lacking[name] = set(inspect.signature(optimizer).parameters) - set(ours) - ways_to_run
    assert len(lacking) == 13
    assert {name: names for name, names in lacking.items() if names} == {}
