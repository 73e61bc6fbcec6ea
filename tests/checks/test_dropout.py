"""Dropout is judged under the masks that the subject drew, and those masks are tested."""

import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from dropouts import FORMULAS, SOURCES, drop, hashed, kernel, reference
from support import randn, run_one, write
from torch import nn

import harness
from harness.checks.cases import run_case
from harness.checks.op.masks import statistics
from harness.plan.execution import Execution, Recorded
from harness.plan.planning import plan
from harness.results.recording import LATEST_PROTOCOL
from harness.spec.load import load
from harness.spec.options import Options
from harness.subjects.settings import environment
from harness.tools.repro.capture import try_capture
from harness.tools.repro.stored import rerun

SIZES = {"B": 12, "C": 9, "D": 40, "T": 24}
SENTENCES = {
    "scale": "out lacks dropout's scale",
    "over p": "the kept elements are multiplied by 5, not 1/(1-p) = 1.25",
    "rate": "the mask has the wrong rate",
    "swapped": "p is taken for the chance to keep",
    "calls": "the mask is the same in every call",
    "rows": "the mask is the same in every row",
    "heads": "the mask is the same in every head",
    "blocks": "the mask repeats every 64 elements",
    "backward mask": "the backward uses another mask than the forward did",
    "backward scale": "the backward lacks dropout's scale",
    "backward unmasked": "the backward applies no mask",
    "one slot": "the backward uses the mask of a later forward",
}


def check(formula, source, fault=None, dtype=torch.bfloat16, **keys):
    shapes = [[SIZES.get(size, size) for size in shape] for shape in FORMULAS[formula][1].values()]
    tensors = [randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    return harness.check(kernel(formula, source, fault), *tensors, reference=reference(formula), **keys)


RIGHT = [(formula, source) for formula in FORMULAS for source in ("torch", "seed argument", "counter")]
RIGHT += [("attention", source) for source in ("own generator", "seed from torch", "numpy")]


@pytest.mark.parametrize(("formula", "source"), RIGHT)
def test_a_right_kernel_passes_with_any_generator(formula, source):
    result = check(formula, source)
    assert result.status == "passed", result
    assert all(summary.resolution < 0.1 for summary in result.outputs)
    assert not any("nondeterministic" in note or "not judged" in note for note in result.notes)


WRONG = [("plain", "torch", fault) for fault in SENTENCES if fault != "heads"]
WRONG += [("norm", "seed argument", fault) for fault in ("scale", "calls", "backward mask", "backward unmasked")]
WRONG += [("attention", "seed argument", fault) for fault in ("scale", "heads", "backward mask")]
WRONG += [("attention", "counter", "backward mask"), ("residual", "counter", "rate"), ("channel", "numpy", "scale")]


@pytest.mark.parametrize(("formula", "source", "fault"), WRONG)
def test_each_fault_is_named(formula, source, fault):
    result = check(formula, source, fault)
    assert (result.status, result.kind) == ("failed", "mask")
    assert SENTENCES[fault] in result.reason


@pytest.mark.parametrize("source", ["seed argument", "counter"])
def test_values_that_hide_the_mask_raise_no_alarm(source):
    keys = {"values": ["normal", "zeros", "tiny", "offset"], "layouts": ["contiguous", "transposed", "expanded"]}
    inputs = {"x": [3, 7], "b": [7], "r": [3, 7]}
    result = run_one("fp16", op=kernel("residual", source), reference=reference("residual"), inputs=inputs, **keys)
    assert result.status == "passed", result


def test_a_wrong_formula_fails_under_the_mask_and_is_not_blamed_on_it():
    result = harness.check(
        lambda x: F.dropout(F.gelu(x, approximate="tanh")), randn(9, 40), reference=lambda x: F.dropout(F.gelu(x))
    )
    assert (result.status, {failure.kind for failure in result.failures}) == ("failed", {"accuracy"})


def test_torch_may_round_its_scale_unless_the_case_forbids_it():
    x = randn(30, 130, dtype=torch.bfloat16)
    assert harness.check(F.dropout, x, 0.1).status == "passed"
    assert harness.check(F.dropout, x, 0.1, intermediates="fp32").kind == "accuracy"


def test_a_module_with_several_dropouts_in_training_mode():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).train()
    result = harness.check(layer, randn(3, 20, 16))
    assert result.status == "passed", result
    assert any(note.startswith("mask 4 dropped") for note in result.notes)


def test_a_module_may_count_its_calls_in_a_buffer():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

        def forward(self, x):
            self.calls += 1
            return x * (hashed(x.shape, self.calls) >= 0.5) * 2

    assert harness.check(Counting(), randn(9, 40), reference=nn.Dropout()).status == "passed"


def test_a_reference_may_draw_what_it_drops():
    result = harness.check(
        lambda x: F.dropout(x, 0.1), randn(9, 40), reference=lambda x: x.masked_fill(torch.rand_like(x) < 0.1, 0) / 0.9
    )
    assert result.status == "passed"


def test_an_own_reference_cannot_vouch_for_a_missing_scale():
    result = harness.check(lambda x: x * (torch.rand_like(x) > 0.1), randn(130))
    assert (result.status, "1/(1-p)" in result.reason) == ("inconclusive", True)


def test_a_mask_that_nothing_shows_must_be_given():
    def op(x):
        keep = SOURCES["counter"](x.shape, None) >= 0.5
        return (x * keep * 2).sum(-1), keep

    def formula(x):
        keep = torch.rand_like(x) >= 0.5
        return (x * keep * 2).sum(-1), keep

    hidden = harness.check(lambda x: op(x)[0], randn(9, 40), reference=lambda x: formula(x)[0], backward=False)
    assert (hidden.status, "return the mask" in hidden.reason) == ("inconclusive", True)
    assert harness.check(op, randn(9, 40), reference=formula, backward=False).status == "passed"


@pytest.mark.parametrize(
    "op",
    [lambda x: x + torch.randn_like(x), lambda x: x * torch.rand_like(x), lambda x: F.rrelu(x, training=True) + x * x],
)
def test_noise_is_no_mask_and_raises_no_alarm(op):
    result = harness.check(op, -randn(9, 40).abs())
    assert (result.status, result.failures) == ("inconclusive", [])


@pytest.mark.parametrize("source", ["numpy", "seed from torch"])
def test_a_reference_whose_mask_torch_cannot_see_raises_no_alarm(source):
    result = harness.check(lambda x, r: drop(x, source, None) + r, randn(9, 40), randn(9, 40, seed=1))
    assert (result.status, result.failures) == ("inconclusive", [])
    assert "not from torch" in result.reason


@pytest.mark.parametrize(("trials", "rate"), [(40, 0.5), (300, 0.1), (300, 0.01), (900, 0.9)])
def test_the_exact_chance_of_an_alarm_is_below_its_bound(trials, rate):
    alarms = [count for count in range(trials + 1) if statistics.is_wrong_rate(count, trials, rate)]
    chance = sum(math.comb(trials, count) * rate**count * (1 - rate) ** (trials - count) for count in alarms)
    assert alarms
    assert chance < 2e-9


KERNELS = """
import os, sys
sys.path.insert(0, {folder!r})
import dropouts

reference = dropouts.reference({formula!r})

def op(*tensors, seed=5):
    fault = None if os.environ.get("MENDED") else {fault!r}
    return dropouts.kernel({formula!r}, "seed argument", fault)(*tensors, seed=seed)
"""


def planned(folder, formula, fault):
    name = f"k_{formula}_{fault}".replace(" ", "_")
    inputs = {key: [SIZES.get(size, size) for size in shape] for key, shape in FORMULAS[formula][1].items()}
    keys = f"inputs: {inputs}, dtypes: bf16, devices: cpu, values: normal, layouts: contiguous"
    code = KERNELS.format(folder=str(Path(__file__).parent), formula=formula, fault=fault)
    write(folder, {f"{name}.py": code, "c.yaml": f"c: {{op: {name}.py:op, reference: {name}.py:reference, {keys}}}"})
    (case,) = load([folder / "c.yaml"], Options.max_memory)
    return plan(case, Options())[0]


SAVED = [("plain", "rate"), ("plain", "calls"), ("plain", "one slot"), ("plain", "backward mask"), ("norm", "scale")]
SAVED += [("residual", "scale"), ("attention", "heads"), ("attention", "backward mask")]


@pytest.mark.parametrize(("formula", "fault"), SAVED)
def test_a_failure_replays_and_its_script_passes_once_it_is_mended(formula, fault, tmp_path, monkeypatch):
    check = planned(tmp_path, formula, fault)
    result = run_case(check, Execution())
    for name, data in try_capture(check, result, tmp_path, Options(threads=torch.get_num_threads())).items():
        (tmp_path / name).write_bytes(data)
    assert SENTENCES[fault] in result.reason
    assert SENTENCES[fault] in rerun(check, Execution(), tmp_path).reason
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(AssertionError):
        runpy.run_path(str(tmp_path / "repro.py"))
    monkeypatch.setenv("MENDED", "1")
    runpy.run_path(str(tmp_path / "repro.py"))


@pytest.mark.parametrize(("fault", "status"), [(None, "passed"), ("calls", "failed")])
def test_a_recording_is_verified_without_the_subject(fault, status, tmp_path, monkeypatch):
    check, log = planned(tmp_path, "attention", fault), tmp_path / "log.safetensors"
    recorded = run_case(check, Execution(record_to=log))
    monkeypatch.setenv("MENDED", "1")
    verified = run_case(check, Execution(recorded=Recorded(log, LATEST_PROTOCOL, environment("cpu"), recorded)))
    assert (verified.status, verified.reason) == (status, recorded.reason)
