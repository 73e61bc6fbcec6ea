"""Device against CPU, on torch's lazy device. It equals the CPU almost bit for bit, so the faults are planted."""

import pytest
import torch
from support import DTYPES, faults, output, randn, run_all, truncated

import harness
from harness.subjects import devices

X = {"x": [7, 16]}


def on_lazy(dtype="fp32", **keys):
    precision, comparison = run_all(dtype, "lazy", **keys)
    assert (precision.id, comparison.id) == (f"case[{dtype}-lazy]", f"case[{dtype}-lazy-vs-cpu]")
    return precision, comparison


def by_device(lazy, cpu):
    return lambda x: (lazy if x.device.type == "lazy" else cpu)(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_op_agrees(dtype):
    results = on_lazy(dtype, op=lambda x: x.softmax(-1), inputs=X, depth="standard", values="normal")
    assert [result.status for result in results] == ["passed", "passed"]


def test_another_order_of_summation_agrees():
    precision, comparison = on_lazy(op=by_device(lambda x: x.flip(0).cumsum(0)[-1], torch.sum), inputs={"x": [4099]})
    assert (precision.status, comparison.status) == ("passed", "passed")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fault_on_the_device_fails_both_checks(dtype):
    precision, comparison = on_lazy(dtype, op=by_device(lambda x: x.exp() * 1.05, torch.exp), inputs=X)
    assert (precision.status, comparison.status) == ("failed", "failed")
    assert output(comparison, "out").sides.nearer == "cpu"
    assert "cpu is nearer the reference" in str(comparison)


def test_a_fault_on_the_cpu_is_laid_at_its_door():
    keys = {"reference": torch.exp, "inputs": X}
    precision, comparison = on_lazy(op=by_device(torch.exp, lambda x: x.exp() * 1.001), **keys)
    assert (precision.status, comparison.status) == ("passed", "failed")
    assert output(comparison, "out").sides.nearer == "device"


def test_a_fault_that_both_share_is_no_difference():
    precision, comparison = on_lazy(op=lambda x: x * 1.5, reference=torch.clone, inputs=X)
    assert (precision.status, comparison.status) == ("failed", "passed")


def test_one_ulp_is_a_difference_where_the_bound_allows_none():
    def truncating(x):
        return truncated(x.cpu().float() * 1.1, x.dtype).to(x.device)

    _, comparison = on_lazy("bf16", op=by_device(truncating, lambda x: x * 1.1), inputs=X, backward=False)
    assert faults(comparison) == {("out", "accuracy")}


def test_a_cpu_tensor_inside_the_op_is_an_error_on_the_device():
    precision, _ = on_lazy(op=lambda x: x + torch.ones(16), inputs=X)
    assert precision.status == "error"


def test_optimizers_are_compared_step_by_step():
    class Drifting(torch.optim.SGD):
        def __init__(self, params, lr, **keys):
            super().__init__(params, lr * (1.01 if params[0].device.type == "lazy" else 1), **keys)

    keys = {"reference": "sgd", "args": {"lr": 0.1, "momentum": 0.9}, "steps": 2, "params": [[67]]}
    assert [r.status for r in on_lazy(optimizer=torch.optim.SGD, **keys)] == ["passed", "passed"]
    assert [r.status for r in on_lazy(optimizer=Drifting, **keys)] == ["failed", "failed"]


def test_check_runs_where_the_tensors_are_and_lazy_is_never_called_a_gpu():
    assert devices.problem("lazy") is None
    label = devices.describe("lazy")
    assert "CPU" in label
    assert "gpu" not in label.lower()
    assert harness.assert_accurate(torch.tanh, randn(16).to("lazy")).id == "tanh[fp32-lazy]"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_runs_without_tf32_and_restores_it():
    before = torch.backends.cudnn.conv.fp32_precision
    results = run_all(device="cuda", op=torch.conv2d, inputs={"x": [8, 64, 16, 16], "w": [64, 64, 3, 3]})
    assert [result.status for result in results] == ["passed", "passed"]
    assert torch.backends.cudnn.conv.fp32_precision == before
