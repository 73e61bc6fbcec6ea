"""What the shipped registry promises, and that the error rules which it needs can tell right from wrong."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from support import run_one

from harness.plan.check import output_key
from harness.plan.planning import plan
from harness.spec.case import source_file
from harness.spec.load import load, shipped_registry
from harness.spec.options import Options

CASES = load([shipped_registry()], Options.max_memory)
CHECKS = [check for case in CASES for check in plan(case, Options(device=("cpu",), depth="full"))]


def test_it_has_120_ops_and_30_independent_references():
    ops = [case for case in CASES if source_file(case).parent.name == "ops"]
    assert len({case.op for case in ops}) >= 120
    assert len({case.op for case in ops if case.reference}) >= 30


def test_no_tolerance_is_set_by_hand():
    for check in CHECKS:
        for name in ("out", "param", *check.case.outputs):
            tolerance = check.tolerance(output_key(name))
            assert tolerance.derived or tolerance.exact, check.id


DENSE = [kind.__name__ for kind in torch.optim.Optimizer.__subclasses__() if kind.__name__ in dir(torch.optim)]


@pytest.mark.parametrize("name", sorted({*DENSE, "AdamW"} - {"SparseAdam"}))
def test_every_dense_optimizer_is_there_in_every_form(name):
    offered = inspect.signature(getattr(torch.optim, name)).parameters.keys() & {"foreach", "fused"}
    own = [check for check in CHECKS if check.subject == f"torch.optim.{name}" or check.case.name == name.lower()]
    arguments = [check.case.args | check.overrides.args for check in own]
    assert {next((form for form in offered if args.get(form)), "loop") for args in arguments} == {"loop", *offered}


def resized(mode, **more):
    return lambda x: F.interpolate(x, scale_factor=0.6 if more else 1.5, mode=mode, **more)


def sampled(mode):
    return lambda x, grid: F.grid_sample(x, grid, mode, align_corners=False)


IMAGE = {"x": [1, 2, "H", 5]}
GRID = {"x": [1, 2, 5, 4], "grid": [1, "H", 2, 2]}
RULES = {
    "bicubic": (resized("bicubic"), IMAGE),
    "antialiased bilinear": (resized("bilinear", antialias=True), IMAGE),
    "antialiased bicubic": (resized("bicubic", antialias=True), IMAGE),
    "bilinear grid": (sampled("bilinear"), GRID),
    "bicubic grid": (sampled("bicubic"), GRID),
    "3-d grid": (sampled("bilinear"), {"x": [1, 2, 3, 5, 4], "grid": [1, "H", 2, 1, 3]}),
    "logcumsumexp": (lambda x: x.logcumsumexp(-1), {"x": [3, "D"]}),
    "cumprod": (lambda x: x.cumprod(-1), {"x": [3, "D"]}),
}


@pytest.mark.parametrize(("op", "inputs"), RULES.values(), ids=RULES)
def test_a_rule_passes_torch_and_catches_a_fault_of_one_percent(op, inputs):
    right = run_one(op=op, inputs=inputs)
    assert (right.status, [note for note in right.notes if "no error rule" in note]) == ("passed", [])
    wrong = run_one(op=lambda *tensors: op(*tensors) * 1.01, reference=op, inputs=inputs)
    assert {failure.output for failure in wrong.failures} == {summary.name for summary in right.outputs}


def test_a_grid_that_needs_no_gradient_or_an_image_that_needs_none():
    for name, shape in GRID.items():
        inputs = {**GRID, name: {"shape": shape, "grad": False}}
        assert run_one(op=sampled("bilinear"), inputs=inputs).status == "passed"
