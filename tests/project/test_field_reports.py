"""Wrong numbers from the field. Each is found from the op and its shapes alone, and its right value is tested.

A row's `shown` is the fault in plain torch. Where this torch or CPU lacks the fault, only the right value is checked.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, randn

import harness
from harness.checks.cases import execute_case
from harness.checks.op.case import OpCaseCheck
from harness.checks.result.faults import Stop
from harness.plan.execution import Execution
from harness.plan.planning import plan
from harness.spec.options import Options
from harness.tools.hunt import hunt


@dataclass
class Row:
    dtype: str
    op: Callable
    inputs: dict
    shown: Callable  # from a function and a dtype to the number in question
    right: float
    output: str = "out"
    keys: dict = field(default_factory=dict)
    by_hunt: bool = False


def gradient(op, *tensors, at=0, upstream=1.0):
    tensors[at].requires_grad_()
    out = op(*tensors)
    return torch.autograd.grad(out, tensors[at], torch.zeros_like(out) + upstream)[0]


def full(shape, value, dtype):
    return torch.full(shape, value, dtype=torch.float64).to(dtype)


def zeros(count):
    return torch.zeros(count, dtype=torch.int64)


def clipped(grad):
    param = torch.zeros_like(grad)
    param.grad = grad.clone()
    torch.nn.utils.clip_grad_norm_([param], 1.0)
    return param.grad


def weight_norm(v, g):
    return g * v / v.square().sum([dim for dim in range(v.dim()) if g.shape[dim] == 1], keepdim=True).sqrt()


def bag_reference(ids, weight):
    """Each row's gradient is divided by how often it occurs."""
    share = 1 / (ids.reshape(-1, 1) == torch.arange(len(weight))).sum(0).clamp(min=1).unsqueeze(1)
    return (weight * share + (weight * (1 - share)).detach())[ids].sum(1)


def rms_norm(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def one_pass_layer_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / ((x.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0) + 1e-5).sqrt()


def rotary(x, narrow=False):
    phases = torch.arange(len(x), dtype=torch.promote_types(x.dtype, torch.float32))[:, None] * 0.37
    phases = phases.to(x.dtype).to(phases.dtype) if narrow else phases
    return (x * phases.cos() + x.flip(-1) * phases.sin()).to(x.dtype)


class SavesANarrowNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, g):
        wide = torch.promote_types(v.dtype, torch.float32)
        norms = v.to(wide).norm(dim=1, keepdim=True)
        ctx.saved = v.to(wide), g.to(wide), norms.to(v.dtype).to(wide)
        return (g.to(wide) * v / norms).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        v, g, norms = ctx.saved
        along = (grad * v).sum(1, keepdim=True) / norms
        return (g / norms * (grad - v * along / norms)).to(grad.dtype), along.to(grad.dtype)


LOW = {"intermediates": "low"}
IDS = {"shape": ["N"], "integers": [0, 5]}
LIVE = {
    "weight norm ignores strides": Row(
        "fp32",
        lambda v, g: torch._weight_norm_interface(v, g, 0)[0],
        {"v": [5, "K"], "g": [5, 1]},
        lambda op, dtype: op(torch.tensor([[3.0, 0], [4, 1]], dtype=dtype).t(), full((2, 1), 1, dtype))[0, 1],
        0.8,
        keys={"reference": weight_norm, "layouts": ["contiguous", "transposed"]},
    ),
    "weight norm over a middle dim": Row(
        "fp16",
        lambda v, g: torch._weight_norm(v, g, 1),
        {"v": [2, 3, "K"], "g": [1, 3, 1]},
        lambda op, dtype: gradient(op, full((2, 3, 2), 2**-13, dtype), full((1, 3, 1), 1, dtype)).abs().max() + 1,
        1,
        "grad.v",
        {"reference": weight_norm, **LOW},
    ),
    "layer norm's bias gradient": Row(
        "bf16",
        lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
        {"x": ["B", 8], "w": [8], "b": [8]},
        lambda op, dtype: gradient(op, randn(4096, 8, dtype=dtype), *[full((8,), 1, dtype) for _ in "wb"], at=2)[0],
        4096,
        "grad.b",
    ),
    "embedding's gradient": Row(
        "bf16",
        F.embedding,
        {"ids": IDS, "weight": [5, 3]},
        lambda op, dtype: gradient(op, zeros(2000), full((5, 3), 1, dtype), at=1)[0, 0],
        2000,
        "grad.weight",
    ),
    "index_put": Row(
        "fp16",
        lambda x, ids, values: x.index_put([ids], values, accumulate=True),
        {"x": [5], "ids": IDS, "values": ["N"]},
        lambda op, dtype: op(full((5,), 0, dtype), zeros(8000), full((8000,), 0.5, dtype))[0],
        4000,
        keys=LOW,
    ),
    "adaptive_avg_pool3d": Row(
        "bf16",
        lambda x: F.adaptive_avg_pool3d(x, (1, 1, 2)),
        {"x": [1, 2, 2, "W"]},
        lambda op, dtype: op(full((1, 2, 2, 2048), 0.5, dtype)).max(),
        0.5,
        keys=LOW,
    ),
    "cross_entropy": Row(
        "fp16",
        F.cross_entropy,
        {"logits": ["N", 5], "target": IDS},
        lambda op, dtype: op(full((50000, 5), 0, dtype), zeros(50000)),
        1.6094,
        keys={**LOW, "backward": False},
    ),
    "logsumexp": Row(
        "fp16",
        lambda x: x.logsumexp(-1),
        {"x": ["N"]},
        lambda op, dtype: op(full((70000,), 0, dtype)),
        11.156,
        keys=LOW,
    ),
    "normalize": Row(
        "fp16", F.normalize, {"x": ["B", 7]}, lambda op, dtype: op(full((1, 7), 0, dtype))[0, 0], 0, keys=LOW
    ),
    "clip_grad_norm_": Row(
        "fp16",
        clipped,
        {"grad": ["N"]},
        lambda op, dtype: op(full((4,), 60000, dtype)).double().norm(),
        1,
        keys={**LOW, "backward": False},
        by_hunt=True,
    ),
    "a number over a tensor": Row(
        "fp16",
        lambda x: 1e-3 / x,
        {"x": ["N"]},
        lambda op, dtype: op(full((1,), 2**-17, dtype))[0],
        131.07,
        keys={**LOW, "backward": False},
    ),
    "fmod": Row(
        "fp32",
        torch.fmod,
        {"x": ["N"], "y": ["N"]},
        lambda op, dtype: op(full((64,), 2.0**100, dtype), full((64,), 3 * 2.0**-66, dtype))[0] * 2.0**66,
        1,
    ),
    "hardtanh's gradient": Row(
        "fp32",
        F.hardtanh,
        {"x": ["N"]},
        lambda op, dtype: gradient(op, full((67,), torch.nan, dtype)).unique().numel() if dtype.itemsize == 4 else 1,
        1,
        "grad.x",
    ),
    "expm1's gradient": Row(
        "fp32",
        torch.expm1,
        {"x": ["N"]},
        lambda op, dtype: gradient(op, full((1,), -20, dtype))[0] * 1e9,
        2.0612,
        "grad.x",
        {"reference": lambda x: x.exp() - x.exp().detach() + x.detach().expm1()},
    ),
    "embedding_bag's gradient": Row(
        "fp32",
        lambda ids, weight: F.embedding_bag(ids, weight, mode="sum", scale_grad_by_freq=True),
        {"ids": {"shape": [2, "N"], "integers": [0, 5]}, "weight": [5, 3]},
        lambda op, dtype: gradient(op, torch.tensor([[1, 1], [1, 2]]), full((5, 3), 1, dtype), at=1)[2, 0],
        1,
        "grad.weight",
        {"reference": bag_reference},
    ),
}
REBUILT = {
    "RMS norm squares in fp16": Row(
        "fp16",
        rms_norm,
        {"x": ["B", "D"]},
        lambda op, dtype: op(full((1, 4), 300, dtype))[0, 0],
        1,
        # As its own reference, it would only be told the range in which it is safe.
        keys={**LOW, "reference": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6)},
    ),
    "layer norm in one pass": Row(
        "fp32",
        one_pass_layer_norm,
        {"x": ["B", "D"]},
        lambda op, dtype: op(torch.tensor([[2000.125, 2000.375]], dtype=dtype))[0, 1],
        0.9997,
        keys={"reference": lambda x: F.layer_norm(x, x.shape[-1:])},
    ),
    "clamp drops NaN": Row(
        "fp32",
        lambda x: torch.fmin(torch.fmax(x, -x.new_ones(())), x.new_ones(())),
        {"x": ["N"]},
        lambda op, dtype: op(full((1,), torch.nan, dtype)).isnan().sum(),
        1,
        keys={"reference": lambda x: x.clamp(-1, 1), "backward": False},
    ),
    "rotary phases in bf16": Row(
        "bf16",
        lambda x: rotary(x, narrow=True),
        {"x": ["S", 2]},
        lambda op, dtype: op(full((2048, 2), 1, dtype))[-1, 0],
        -1.2279,
        keys={"reference": rotary},
    ),
    "weight norm saves its norm in fp16": Row(
        "fp16",
        SavesANarrowNorm.apply,
        {"v": ["N", "K"], "g": ["N", 1]},
        lambda op, dtype: gradient(op, full((1, 2), 2**-7, dtype), full((1, 1), 100, dtype)).abs().max() + 1,
        1,
        "grad.v",
        # By default a backward may read values that were saved in 16 bits.
        {"reference": weight_norm, "intermediates": "fp32"},
    ),
}


def first_failure(row):
    """By a hunt, or at full depth."""
    case = harness.Case(name="field", op=row.op, inputs=row.inputs, **row.keys)
    (check,) = plan(case, Options(dtype=(row.dtype,), device=("cpu",), depth="full"))
    if row.by_hunt:
        return hunt(check, Execution(threads=1), 300)[0]

    def stop_at_its_output(news):
        if isinstance(news, harness.Result) and any(failure.output == row.output for failure in news.failures):
            raise Stop

    def body(context):
        with contextlib.suppress(Stop):
            OpCaseCheck(context, check).run()

    return execute_case(check, body, Execution(listener=stop_at_its_output))


@pytest.mark.parametrize("name", [*LIVE, *REBUILT])
def test_the_fault_is_found_without_its_trigger(name):
    row = (LIVE | REBUILT)[name]
    right = pytest.approx(row.right, rel=0.01, abs=1e-6)
    assert float(row.shown(row.keys.get("reference", row.op), torch.float64)) == right
    is_there = float(row.shown(row.op, DTYPES[row.dtype])) != right
    assert is_there or name in LIVE
    if not is_there:
        pytest.skip("this torch does not have the fault on this CPU")
    result = first_failure(row)
    assert row.output in [failure.output for failure in result.failures], result
