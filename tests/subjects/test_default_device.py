"""A default device other than the CPU changes no verdict. torch's lazy device stands in for a GPU."""

import contextlib

import pytest
import torch
from support import faults, randn, run_one, write

import harness
from harness.subjects import devices


@contextlib.contextmanager
def set_globally(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.fixture(params=[torch.device, set_globally])
def lazy_by_default(request):
    assert devices.problem("lazy") is None
    return lambda: request.param("lazy")


def ramp(x):
    """It relies on the default device."""
    return x * torch.arange(x.shape[-1], dtype=x.dtype)


@pytest.mark.parametrize("device", ["cpu", "lazy"])
def test_a_check_on_the_callers_tensors(lazy_by_default, device):
    x = randn(5, 14).to(device)
    with lazy_by_default():
        right = harness.check(ramp, x, reference=ramp)
        wrong = harness.check(lambda x: ramp(x) * 1.01, x, reference=ramp)
        assert torch.zeros(1).device.type == "lazy"
    assert right.status == "passed", right
    assert faults(wrong) == {("out", "accuracy"), ("grad.x", "accuracy")}
    assert torch.zeros(1).device.type == "cpu"


@pytest.mark.parametrize(
    "keys",
    [
        {"op": ramp, "inputs": {"x": ["B", "D"]}},
        {"module": torch.nn.BatchNorm1d, "init": ["$D"], "inputs": {"x": ["B", "D"]}},
        {"optimizer": torch.optim.Adam, "reference": "adam", "steps": 2},
    ],
    ids=["op", "module", "optimizer"],
)
def test_a_case(lazy_by_default, keys):
    with lazy_by_default():
        result = run_one(**keys)
    assert result.status == "passed", result
    assert result.outputs == run_one(**keys).outputs


def test_a_scan(lazy_by_default):
    model, x = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh()), randn(4, 16)
    with lazy_by_default():
        scan = harness.scan(model, x)
    assert scan.layers == harness.scan(model, x).layers


def test_a_file_that_sets_the_default_when_it_is_imported(tmp_path):
    kernel = """
        import torch, torch._lazy.ts_backend
        torch.set_default_device("lazy")
        def op(x): return x * torch.arange(x.shape[-1], dtype=x.dtype)
    """
    write(tmp_path, {"k.py": kernel, "c.yaml": "c: {op: k.py:op, inputs: {x: [B, D]}}"})
    results = harness.run(tmp_path, device="lazy", dtype="fp32", depth="quick")
    assert [result.status for result in results] == ["passed", "passed"], results[0]
