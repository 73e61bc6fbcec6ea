"""A deep kernel that clearly misses the sampled bound of fp32 is spared the run which gives that bound."""

import pytest
import torch
from support import faults, randn
from torch.nn import functional as F

import harness
from harness.oracle import emulators
from harness.oracle.expectation import Expectation

BF16 = torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)


def block(x, up, middle, down):
    return F.gelu(F.gelu(x @ up) @ middle) @ down


def in_fp32(*tensors):
    return block(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)


class Truncated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return (values.view(torch.int32) & -(2**16)).view(torch.float32).to(BF16)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.float()


def truncating(x, up, middle, down):
    return Truncated.apply(F.gelu(F.gelu(x @ up) @ middle).float() @ down.float())


def check(op, dtype=BF16, **keys):
    weights = [randn(128, 128, dtype=dtype, seed=seed) / 8 for seed in range(1, 4)]
    return harness.check(op, randn(64, 128, dtype=dtype), *weights, reference=lambda *tensors: block(*tensors), **keys)


@pytest.fixture
def shaken(monkeypatch):
    runs, original = [], emulators.Shaker.__init__

    def counted(self, *args, **keys):
        runs.append(self)
        original(self, *args, **keys)

    monkeypatch.setattr(emulators.Shaker, "__init__", counted)
    return runs


@each_dtype
def test_a_block_that_rounds_its_steps_passes_without_that_run(dtype, shaken):
    assert (check(block, dtype).status, shaken) == ("passed", [])


def attention_and_logsumexp(q, k, v, operand=lambda weights: weights):
    scores = q.float() @ k.float().mT / 8
    return (operand(scores.softmax(-1)) @ v.float()).to(q.dtype), scores.logsumexp(-1)


@pytest.mark.parametrize(("shift", "status"), [(0.0, "passed"), (0.05, "failed")])
def test_so_does_attention_beside_a_logsumexp_in_fp32(shift, status, shaken):
    def op(q, k, v):
        out, logsumexp = attention_and_logsumexp(q, k, v, lambda weights: weights.to(q.dtype).float())
        return out, logsumexp + shift

    inputs = [randn(2, 128, 64, dtype=BF16, seed=seed) for seed in range(3)]
    result = harness.check(op, *inputs, reference=attention_and_logsumexp, backward=False)
    assert (result.status, bool(shaken) and not shift) == (status, False), result
    assert (result.outputs[1].grade == "fp32") == (not shift)


@each_dtype
def test_a_block_in_fp32_still_earns_that_grade(dtype):
    result = check(in_fp32, dtype)
    assert result.status == "passed"
    assert {output.grade for output in result.outputs} <= {"exact", "fp32"}


def test_a_truncating_cast_at_its_end_still_fails():
    assert ("out", "bias") in faults(check(truncating))


@pytest.mark.parametrize(
    ("op", "keys", "dtype"),
    [
        (block, {}, BF16),
        (in_fp32, {}, BF16),
        (block, {"intermediates": "fp32"}, BF16),
        (in_fp32, {}, torch.float16),
        (block, {"intermediates": "fp32"}, torch.float16),
    ],
)
def test_the_long_way_gives_the_same_result(op, keys, dtype, monkeypatch):
    def facts(result):
        outputs = [(output.name, output.grade, output.held_to, output.ratio) for output in result.outputs]
        return result.status, result.reason, result.notes, outputs

    short = facts(check(op, dtype, **keys))
    monkeypatch.setattr(Expectation, "can_spare_fp32", lambda self, key: False)
    assert short == facts(check(op, dtype, **keys))


def test_an_output_with_roundings_gets_their_grade_though_it_is_just_inside_that_bound():
    result = check(block, torch.float16)
    assert (result.status, {output.grade for output in result.outputs}) == ("passed", {"low"})
