"""Whether a row's bits depend on its batch is a fact, and a failure only where the case promises that they do not."""

import runpy

import pytest
import torch
from support import invoke, randn, run_one, write

import harness

LEAN = {"inputs": {"x": ["B", "D"]}, "values": "normal", "layouts": "contiguous", "backward": False}


def row_sum(x):
    return x.double().sum(-1).to(x.dtype)


def splits_small_batches(x):
    return x.sum(-1) if len(x) > 2 else x.flip(-1).cumsum(-1)[:, -1]


def splits_the_last_row(x):
    return torch.cat([row_sum(x[:-1]), x[-1:, ::2].sum(-1) + x[-1:, 1::2].sum(-1)])


def test_it_is_a_fact_until_it_is_promised():
    result = run_one(op=splits_small_batches, reference=row_sum, **LEAN)
    assert (result.status, result.batch.invariant) == ("passed", False)
    assert "a row of out has other bits in a batch of 1 than in one of" in str(result)
    result = run_one(op=splits_small_batches, reference=row_sum, batch_invariant=True, **LEAN)
    assert (result.status, result.kind) == ("failed", "batch")
    for promise in (False, True):
        result = run_one(op=row_sum, batch_invariant=promise, **LEAN)
        assert (result.status, result.batch.invariant) == ("passed", True)
        assert (
            result.batch.detail
            == "a row's result is the same, bit for bit, in batches of 1 to 130 rows (dimension 0 of x)"
        )


def test_a_place_in_the_batch_counts_and_the_batch_may_be_in_any_input():
    def scaled(op):
        return lambda w, x: op(x * w)

    w, x = randn(300), randn(16, 300, seed=1)
    result = harness.check(scaled(splits_the_last_row), w, x, batch_invariant="x")
    assert (result.status, result.kind) == ("failed", "batch")
    assert harness.check(scaled(row_sum), w, x.T.contiguous().T, batch_invariant="x").batch.invariant


def test_rows_that_meet_in_the_reference_have_no_such_fact():
    x = randn(5, 9)
    assert harness.check(lambda x: x.softmax(0), x).batch is None
    result = harness.check(lambda x: x.softmax(0), x, batch_invariant=True)
    assert result.status == "inconclusive"
    assert result.reason.startswith("batch_invariant was not checked")
    with pytest.raises(harness.CaseError, match="unknown input 'y'"):
        harness.check(row_sum, x, batch_invariant="y")


def test_a_subject_gets_no_batch_that_it_may_not_be_meant_for():
    seen = set()

    def whole_tiles(x):
        seen.add(len(x))
        return -x

    assert run_one(op=whole_tiles, reference=torch.neg, sweep={"B": {"multiple_of": 4}}, **LEAN).batch.invariant
    assert harness.check(whole_tiles, randn(48, 3), reference=torch.neg).batch.invariant
    assert not any(length % 4 for length in seen)
    result = harness.check(lambda x: -x.view(5, 3), randn(5, 3), reference=torch.neg)
    assert (result.status, result.batch) == ("passed", None)


def test_a_failure_is_reported_recorded_replayed_and_shown_in_plain_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = "def op(x):\n    return x.sum(-1) if len(x) > 2 else x.flip(-1).cumsum(-1)[:, -1]"
    keys = "values: normal, layouts: contiguous, dtypes: fp32, devices: cpu, batch_invariant: true"
    write(tmp_path, {"batched.py": kernel, "c.yaml": f"c: {{op: 'batched.py:op', inputs: {{x: [5, 300]}}, {keys}}}"})
    assert invoke("run", "c.yaml", "--no-isolate").exit_code == 1
    assert "## Batch invariance" in (tmp_path / "reports/latest/report.md").read_text()
    (saved,) = (tmp_path / "reports/latest/failures").iterdir()
    monkeypatch.syspath_prepend(tmp_path)
    threads = torch.get_num_threads()
    with pytest.raises(AssertionError, match="not equal"):
        runpy.run_path(str(saved / "repro.py"))
    torch.set_num_threads(threads)
    assert "other bits in a batch of" in invoke("replay", saved, "--no-isolate").output
    invoke("record", "c.yaml", "--no-isolate", "--out", "rec")
    assert "other bits in a batch of" in invoke("verify", "rec", "c.yaml", "--no-isolate").output
