"""The default samples and probes can grow, and a recording is still verified by those that made it."""

import pytest
from support import write

from harness.checks.cases import run_case
from harness.checks.op.probes import PROBES
from harness.checks.op.probes.base import Probe
from harness.checks.result.faults import Fault
from harness.plan.execution import Execution, Recorded
from harness.plan.planning import plan
from harness.results.recording import LATEST_PROTOCOL
from harness.results.run import Environment
from harness.spec.layouts import LAYOUTS, Layout, LayoutKind
from harness.spec.load import load
from harness.spec.option_text import parse_options
from harness.spec.suites import SUITES


class Counting(Probe):
    def after(self, judged):
        self.subject.start(judged.found.sample, "counted")
        self.context.builder.note("the new probe ran")


class Accusing(Probe):
    def after(self, judged):
        self.context.builder.fail(Fault("accuracy", judged.sound[0], "the new probe objects"))


def padded(shape):
    return Layout((*shape[:-1], shape[-1] + 3), lambda buffer: buffer[..., :-3])


ADDITIONS = {
    "suite": (SUITES, SUITES["positive"]),
    "layout": (LAYOUTS, LayoutKind(padded, depth="quick")),
    "probe": (PROBES, Counting),
}


@pytest.fixture
def check(tmp_path):
    write(tmp_path, {"c.yaml": "c: {op: torch.tanh, inputs: {x: [B, D]}}"})
    (case,) = load([tmp_path / "c.yaml"], 2**30)
    return plan(case, parse_options(dtype="fp32", device="cpu", depth="quick"))[0]


def verified(check, log, result):
    return run_case(check, Execution(recorded=Recorded(log, LATEST_PROTOCOL, Environment(), result)))


def extent(result):
    return result.status, result.samples, result.notes


@pytest.mark.parametrize("kind", ADDITIONS)
def test_one_entry_adds_a_default_and_leaves_recordings_whole(check, tmp_path, monkeypatch, kind):
    table, entry = ADDITIONS[kind]
    before = run_case(check, Execution(record_to=tmp_path / "before"))
    monkeypatch.setitem(table, "new", entry)
    after = run_case(check, Execution(record_to=tmp_path / "after"))
    assert (before.status, after.status) == ("passed", "passed")
    assert extent(after) != extent(before)
    assert extent(verified(check, tmp_path / "before", before)) == extent(before)
    assert extent(verified(check, tmp_path / "after", after)) == extent(after)

    monkeypatch.delitem(table, "new")
    result = verified(check, tmp_path / "after", after)
    assert (result.status, result.kind) == ("error", "recording")
    assert result.reason == f"the recording uses the {kind} new, which this release does not have; upgrade the harness"


def test_a_new_probe_can_fail_a_check(check, monkeypatch):
    monkeypatch.setitem(PROBES, "new", Accusing)
    result = run_case(check, Execution())
    assert result.status == "failed"
    assert result.reason.startswith("the new probe objects")


@pytest.mark.parametrize(("recorded_with", "verified_with"), [(2**24, 2**32), (2**32, 2**24)])
def test_a_recording_is_verified_by_the_rows_that_it_holds(tmp_path, recorded_with, verified_with):
    write(tmp_path, {"c.yaml": "c: {op: torch.tanh, inputs: {x: [3000, 130]}, values: normal}"})
    (case,) = load([tmp_path / "c.yaml"], 2**30)
    check = plan(case, parse_options(dtype="bf16", device="cpu", depth="quick"))[0]
    result = run_case(check, Execution(record_to=tmp_path / "log", max_memory=recorded_with))
    recorded = Recorded(tmp_path / "log", LATEST_PROTOCOL, Environment(), result)
    again = run_case(check, Execution(recorded=recorded, max_memory=verified_with))
    assert result.status == "passed"
    assert any("3,000 rows" in note for note in result.notes) == (recorded_with < verified_with)
    assert extent(again) == extent(result)
