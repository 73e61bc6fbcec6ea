"""What only a whole run can tell: its exit code, its stale `known` entries, and whether its parts fit."""

import pytest
from support import result

from harness.errors import CaseError
from harness.results import outcome
from harness.results.records import STATUSES, KnownUse
from harness.results.run import Environment, Run, Shard


def test_only_a_passed_or_a_known_result_is_true():
    assert {status for status in STATUSES if result(status=status)} == {"passed", "known"}


@pytest.mark.parametrize(
    ("status", "kind", "alone", "beside_a_pass"),
    [
        ("passed", None, 0, 0),
        ("known", "accuracy", 0, 0),
        ("failed", "accuracy", 1, 1),
        ("error", "crash", 1, 1),
        ("error", "case", 2, 2),
        ("error", "recording", 2, 2),
        ("skipped", "recording", 3, 0),
        ("inconclusive", None, 3, 0),
    ],
)
def test_the_exit_code(status, kind, alone, beside_a_pass):
    one = result(status=status, kind=kind)
    assert outcome.exit_code([one], []) == alone
    assert outcome.exit_code([result(), one], []) == beside_a_pass


@pytest.mark.parametrize("status", STATUSES)
def test_a_required_device_needs_a_verdict(status):
    results = [result(), result(device="cuda:1", status=status)]
    assert outcome.unmet(results, ["cpu", "cuda"]) == ([] if status in ("passed", "failed", "known") else ["cuda"])


def with_entry(id="c[fp32-cpu]", *, matched=False, entry=0, **fields):
    return result(id, known=[KnownUse(entry=entry, reason="why", matched=matched)], **fields)


@pytest.mark.parametrize(
    ("other", "is_stale"),
    [
        (with_entry(), True),
        (with_entry(matched=True), False),
        (with_entry(matched=True, entry=1), True),
        (with_entry(matched=True, case="another"), True),
        (result(status="error"), False),
        (result(status="error", case="another"), True),
    ],
)
def test_an_entry_is_stale_unless_a_check_of_its_case_matched_it_or_stopped(other, is_stale):
    marked, _ = outcome.mark_stale([with_entry(), other], strict=True, depth="standard")
    assert (marked.known[0].stale, len(marked.notes)) == (is_stale, int(is_stale))
    assert (marked.status, marked.kind) == (("failed", "stale") if is_stale else ("passed", None))


def test_a_stale_entry_fails_only_a_strict_run_that_is_not_quick():
    (lenient,) = outcome.mark_stale([with_entry()], strict=False, depth="standard")
    assert (lenient.status, lenient.known[0].stale) == ("passed", True)
    assert outcome.mark_stale([with_entry()], strict=True, depth="quick") == [with_entry()]


def test_a_stale_entry_does_not_hide_another_failure():
    (marked,) = outcome.mark_stale([with_entry(status="failed", kind="shape")], strict=True, depth="standard")
    assert marked.kind == "shape"


def shard(index, *results, count=2, plan="plan", complete=True, **fields):
    label = Shard(index=index, count=count, plan=plan, strict=True, positions=[count - index])
    return Run(shard=label, complete=complete, results=list(results), **fields)


def merged(*runs):
    return outcome.merged({f"part {position}": run for position, run in enumerate(runs)})


@pytest.mark.parametrize(
    ("others", "missing", "complete", "status"),
    [
        ([shard(2)], [], True, "failed"),
        ([shard(2, complete=False)], [], False, "passed"),
        ([], ["2/2"], False, "passed"),
    ],
)
def test_only_all_shards_together_show_that_an_entry_is_stale(others, missing, complete, status):
    run = merged(shard(1, with_entry()), *others)
    assert (run.missing_shards, run.complete, run.results[0].status) == (missing, complete, status)


def test_shards_merge_in_the_order_of_the_whole_run():
    run = merged(shard(1, result("second")), shard(2, result("first")))
    assert [one.id for one in run.results] == ["first", "second"]


def test_a_missing_shard_stays_missing_in_a_further_merge():
    run = merged(Run(), merged(shard(2)))
    assert (run.missing_shards, run.complete) == (["1/2"], False)


@pytest.mark.parametrize(
    "other",
    [
        shard(1),
        shard(2, count=3),
        shard(2, plan="another"),
        shard(2, environment=Environment(seed=1)),
        shard(2, environment=Environment(depth="quick")),
        shard(2, result()),
        Run(),
    ],
)
def test_parts_that_do_not_fit_are_refused(other):
    with pytest.raises(CaseError):
        merged(shard(1, result()), other)


@pytest.mark.parametrize("statuses", [("skipped", "failed"), ("failed", "skipped")])
def test_a_verdict_takes_the_place_of_a_skip(statuses):
    run = merged(*(Run(results=[result(status=status)]) for status in statuses))
    assert (run.complete, [one.status for one in run.results]) == (True, ["failed"])


def test_merged_runs_remember_a_recording_and_the_cases_that_none_has():
    there = Environment(torch="2.13.0")
    verified = Run(recorded=there, unrecorded=["c", "d"])
    local = Run(results=[result()])
    for run in (merged(verified, local), merged(local, verified)):
        assert (run.recorded, run.unrecorded) == (there, ["d"])
    later = Run(recorded=Environment(torch="2.14.0"))
    assert merged(verified, later).recorded.torch == "2.13.0; 2.14.0"


def test_a_merged_run_started_with_its_first_part():
    assert merged(Run(started="2026-02-01"), Run(), Run(started="2026-01-01")).started == "2026-01-01"
