"""A deep kernel that clearly misses the sampled bound of fp32 is spared the run which gives that bound."""

import pytest
import torch
from support import faults, randn
from torch.nn import functional as F

import harness
from harness.oracle import emulators
from harness.oracle.expectation import Expectation

BF16 = torch.bfloat16


def block(x, up, middle, down):
    return F.gelu(F.gelu(x @ up) @ middle) @ down


def in_fp32(*tensors):
    return block(*(tensor.float() for tensor in tensors)).to(BF16)


class Truncated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return (values.view(torch.int32) & -(2**16)).view(torch.float32).to(BF16)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.float()


def truncating(x, up, middle, down):
    return Truncated.apply(F.gelu(F.gelu(x @ up) @ middle).float() @ down.float())


def check(op, **keys):
    weights = [randn(128, 128, dtype=BF16, seed=seed) / 8 for seed in range(1, 4)]
    return harness.check(op, randn(64, 128, dtype=BF16), *weights, reference=lambda *tensors: block(*tensors), **keys)


@pytest.fixture
def shaken(monkeypatch):
    runs, original = [], emulators.Shaker.__init__

    def counted(self, *args, **keys):
        runs.append(self)
        original(self, *args, **keys)

    monkeypatch.setattr(emulators.Shaker, "__init__", counted)
    return runs


def test_a_block_that_rounds_its_steps_passes_without_that_run(shaken):
    assert (check(block).status, shaken) == ("passed", [])


def test_a_block_in_fp32_still_earns_that_grade():
    result = check(in_fp32)
    assert result.status == "passed"
    assert {output.grade for output in result.outputs} <= {"exact", "fp32"}


def test_a_truncating_cast_at_its_end_still_fails():
    assert ("out", "bias") in faults(check(truncating))


@pytest.mark.parametrize(("op", "keys"), [(block, {}), (in_fp32, {}), (block, {"intermediates": "fp32"})])
def test_the_long_way_gives_the_same_result(op, keys, monkeypatch):
    def facts(result):
        outputs = [(output.name, output.grade, output.held_to, output.ratio) for output in result.outputs]
        return result.status, result.reason, result.notes, outputs

    short = facts(check(op, **keys))
    monkeypatch.setattr(Expectation, "can_spare_fp32", lambda self, key: False)
    assert short == facts(check(op, **keys))
