"""The status that the builder gives to stated verdicts and faults, on each side of each limit."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import result

import harness
from harness.checks.result.builder import ResultBuilder
from harness.checks.result.faults import EDGE_HINT, Fault, Judgement, StageError, Stop
from harness.errors import CaseError
from harness.inputs.sample import GIVEN, ParameterPlace, Where
from harness.plan.check import CaseCheck, Check, OutputKey, Role, gradient_key, output_key
from harness.plan.execution import Actor, Execution, Recorded, Stage
from harness.results.records import Batch
from harness.results.run import Environment
from harness.spec.case import Settings
from harness.spec.resolve import UnknownName
from harness.spec.vocabulary import Comparison
from harness.verdict.means import Bias, Shares
from harness.verdict.records import Verdict

OUT, GRADIENT = output_key("out"), gradient_key("x")
ORDINARY = Where(sizes={"N": 100}, values="normal", focus="N", ordinary=True)
WRONG = Fault("accuracy", OUT, ratio=2.0)
RECORDED = Execution(recorded=Recorded(Path(), 1, Environment(torch="1.0", cpu_capability="SVE256"), result()))
PLAIN = Execution()
NO_TRITON = "Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)"


@dataclass
class Stated(Verdict):
    shares: Shares | None = None
    bias: Bias | None = None


def judgement(output=OUT, *, level="fp32", elements=100, verified=None, dtype="fp32", resolution=None, **fields):
    verified = elements if verified is None else verified
    verdict = Stated(dtype, level, fields.pop("ratio", 0.5), level, elements, verified, **fields)
    return Judgement(output, verdict, [], [], resolution=resolution)


def builder(dtype="fp32", device="cpu", how=PLAIN, **keys):
    """Any device but the CPU is compared with the CPU."""
    case = harness.Case(name="c", op=torch.abs, inputs={"x": ["N"]}, **keys)
    comparison = Comparison.PRECISION if device == "cpu" else Comparison.DEVICE
    return ResultBuilder(CaseCheck(case, dtype, device, "eager", comparison), how)


def built(*samples, **keys):
    """Each sample is a judgement or a fault, with its place if that is not `ORDINARY`."""
    found = builder(**keys)
    for sample in samples:
        what, where = sample if isinstance(sample, tuple) else (sample, ORDINARY)
        found.begin(where)
        if isinstance(what, Fault):
            found.fail(what)
        else:
            found.add(what)
    found.judge_biases()
    found.judge_pools()
    return found


def status(*samples, **keys):
    return built(*samples, **keys).result().status


def raised(actor, cause):
    return StageError(Stage(actor, sample={"values": "normal"}), cause)


@pytest.mark.parametrize(("verified", "want"), [(4, "inconclusive"), (5, "passed")])
def test_a_twentieth_of_an_output_must_be_verified(verified, want):
    found = built(judgement(verified=verified)).result()
    assert (found.status, found.outputs[0].unverified) == (want, (100 - verified) / 100)


def test_any_ordinary_sample_is_enough_and_an_odd_one_counts_only_alone():
    telling, vague, odd = judgement(), judgement(verified=0), Where(values="large")
    assert status(telling, vague) == status(vague, telling) == status((telling, odd)) == "passed"
    assert status((telling, odd), vague) == status((vague, odd)) == "inconclusive"


@pytest.mark.parametrize(("resolution", "want"), [(0.1, "passed"), (0.11, "inconclusive"), (None, "inconclusive")])
def test_the_ensemble_makes_an_output_conclusive_if_it_resolves_a_tenth(resolution, want):
    assert (
        status(judgement(verified=0, evidence=SimpleNamespace(is_shaky=False), resolution=lambda: resolution)) == want
    )
    assert status(judgement(verified=0, resolution=lambda: resolution)) == "inconclusive"


def test_only_elements_that_would_expose_a_wrong_answer_count():
    assert status(replace(judgement(), telling=4)) == "inconclusive"
    assert status(replace(judgement(verified=0), is_surely_zero=True)) == "passed"


def explicit(sample):
    return replace(sample, verdict=replace(sample.verdict, level="explicit"))


@pytest.mark.parametrize(
    ("sample", "ending"),
    [
        (judgement(verified=0, resolution=lambda: 0.1), "its tolerance is too wide"),
        (judgement(verified=0, resolution=lambda: 0.5), "is too wide (an error of up to 50% would pass)"),
        (judgement(verified=0, level="low"), "so rely on the fp32 check"),
        (explicit(judgement(verified=0)), "zeros would pass for out"),
        (replace(judgement(verified=0), output=OutputKey(Role.PARAMETER, "p")), "did nothing would pass"),
    ],
)
def test_an_inconclusive_check_names_its_cause(sample, ending):
    assert built(sample).result().reason.endswith(ending)


def test_a_blind_spot_is_no_pass_even_after_its_faults_are_withdrawn():
    found = built(judgement(), WRONG)
    found.withdraw_faults("the reference is random")
    found.add(judgement())
    assert (found.result().status, found.result().reason) == ("inconclusive", "the reference is random")


def test_a_wanted_exception_is_enough_to_pass():
    found = built()
    found.answered()
    assert found.result().status == "passed"


ODD = Where(values="large")
SURE, SHAKY = {"evidence": SimpleNamespace(is_shaky=False)}, {"evidence": SimpleNamespace(is_shaky=True)}


def resolving(resolution, where=ORDINARY, **fields):
    return judgement(resolution=lambda: resolution, **fields), where


@pytest.mark.parametrize(
    ("samples", "finest"),
    [
        ([resolving(0.05), resolving(0.03), resolving(0.04)], 0.03),
        ([resolving(0.02), resolving(0.01)], 0.02),
        ([resolving(0.02), resolving(0.01, **SURE)], 0.01),
        ([resolving(0.02), resolving(0.01, **SHAKY)], 0.02),
        ([resolving(0.01, ODD), resolving(0.05)], 0.05),
        ([resolving(0.05, ODD), resolving(0.01, ODD)], 0.05),
        ([resolving(0.05, ODD), resolving(0.01, ODD, **SURE)], 0.01),
        ([resolving(None, ODD)] * 15 + [resolving(0.05, ODD)], 0.05),
        ([resolving(None, ODD)] * 16 + [resolving(0.05, ODD)], None),
    ],
)
def test_the_resolution_is_the_finest_that_was_worth_measuring(samples, finest):
    assert built(*samples).result().outputs[0].resolution == finest


def test_an_empty_output_passes_only_beside_another_or_if_it_must_be_exact():
    empty = judgement(elements=0)
    assert status(empty) == "inconclusive"
    assert status(empty, judgement(GRADIENT)) == "passed"
    assert status(empty, judgement(GRADIENT, elements=0), outputs={"out": {"tolerance": "exact"}}) == "passed"


def test_an_output_keeps_its_worst_ratio():
    assert built(judgement(ratio=0.7), judgement(ratio=0.2)).result().outputs[0].ratio == 0.7
    (summary,) = built(judgement(ratio=0.7), judgement(ratio=0.2, level="low")).result().outputs
    assert (summary.held_to, summary.ratio, summary.dtype) == ("low", 0.2, "fp32")


def test_like_faults_are_one_failure_at_their_worst_sample():
    faults = [(Fault("accuracy", OUT, ratio=ratio), Where(part=part)) for part, ratio in enumerate([2, 5, 5, 3])]
    (failure,) = built(*faults).result().failures
    assert (failure.output, failure.ratio, failure.sample, failure.samples) == ("out", 5, {"part": 1}, 4)


def test_the_later_outputs_of_a_long_list_share_one_failure():
    faults = [replace(WRONG, output=output_key(f"out.{index}")) for index in (15, 16, 17)]
    assert [failure.output for failure in built(*faults).result().failures] == ["out.15", "out.16"]


def test_an_exception_is_an_error_unless_an_entry_names_its_kind():
    raising = Fault("exception", detail="it raised")
    assert status(raising) == status(raising, known=entry()) == "error"
    assert status(raising, known=entry(kind="exception")) == "known"


def test_an_output_with_a_flaw_is_outside():
    found = built(judgement(verified=0))
    assert found.admit(OUT, None)
    assert not found.admit(OUT, Fault("shape", OUT, "too short"))
    (summary,) = found.result().outputs
    assert (found.result().status, summary.grade, summary.conclusive) == ("failed", "outside", True)


def test_the_other_parameter_of_a_mixed_group_stays_out_of_the_figures():
    other = Where(parameter=ParameterPlace(1, (3,), "fp16"))
    assert built(judgement(), (judgement(ratio=0.9), other)).result().outputs[0].ratio == 0.5


def test_batch_invariance_must_have_been_tried_unless_devices_are_compared():
    assert status(judgement(), batch_invariant=True) == "inconclusive"
    assert status(judgement(), batch_invariant=True, device="cuda") == "passed"
    found = built(judgement(), batch_invariant=True)
    found.add_batch(Batch(invariant=True, detail="tried"))
    assert found.result().status == "passed"


def test_the_worst_failure_names_the_check():
    faults = [WRONG, Fault("bias", OUT, ratio=3.0), Fault("shape", OUT, "too short"), Fault("mask", OUT, ratio=1.5)]
    assert [failure.kind for failure in built(*faults).result().failures] == ["mask", "shape", "bias", "accuracy"]


def leaning(signed, elements=24, **fields):
    return judgement(elements=elements, shares=Shares(elements, 0.5, signed), **fields)


@pytest.mark.parametrize(
    ("samples", "keys", "want"),
    [
        ([leaning(0.12)], {}, "passed"),
        ([leaning(0.13)], {}, "failed"),
        ([leaning(-0.13)], {}, "failed"),
        ([leaning(None)], {}, "passed"),
        ([leaning(0.5, 23)], {}, "passed"),
        ([leaning(0.5, 15)] * 2, {}, "passed"),
        ([leaning(0.5, 16)] * 2, {}, "failed"),
        ([leaning(0.5, level="low")], {}, "passed"),
        ([leaning(0.5)], {"summation": "textbook"}, "passed"),
        ([leaning(0.5)], {"intermediates": "tf32"}, "passed"),
        ([leaning(0.5)], {"rounding": "stochastic"}, "passed"),
        ([leaning(0.5, dtype="bf16")], {"dtype": "bf16"}, "passed"),
    ],
)
def test_the_signed_mean_of_an_fp32_check(samples, keys, want):
    assert status(*samples, **keys) == want


@pytest.mark.parametrize(
    "change", [{"values": "constant"}, {"values": GIVEN}, {"values": None}, {"layout": "expanded"}, {"edge": "empty"}]
)
def test_values_that_may_be_equal_stay_out_of_a_mean(change):
    assert status((leaning(0.5), replace(ORDINARY, **change))) == "passed"


def test_a_mean_fails_at_the_sample_that_shows_it_best():
    positive = [(leaning(mean), Where(values="positive", part=part)) for part, mean in enumerate([-0.3, -0.18])]
    found = built(leaning(0.2), *positive).result()
    (failure,) = found.failures
    assert (failure.pooled, failure.ratio, found.outputs[0].grade) == ("lean", pytest.approx(2), "outside")
    assert failure.sample == {"values": "positive", "part": 0}
    assert "on average 0.24 of its tolerance too small" in failure.detail


def test_an_optimizer_is_judged_by_no_mean():
    case = harness.Case(name="c", optimizer=torch.optim.SGD, reference="sgd")
    found = ResultBuilder(CaseCheck(case, "fp32", "cpu", "eager"), PLAIN)
    found.begin(ORDINARY)
    found.add(leaning(0.5))
    found.judge_pools()
    assert found.result().status == "passed"


def test_an_output_that_has_failed_is_not_judged_by_its_mean_too():
    missed = replace(judgement(misses=["one"]), faults=[Fault("nonfinite", OUT, "infinite")])
    assert [failure.kind for failure in built(missed, leaning(0.5)).result().failures] == ["nonfinite"]


@pytest.mark.parametrize(
    ("count", "length", "fields", "want"),
    [
        (3, 64, {}, "failed"),
        (3, 64, {"dtype": "fp16"}, "failed"),
        (3, 64, {"elements": 63}, "failed"),
        (3, 64, {"elements": 64}, "passed"),
        (3, 63, {}, "passed"),
        (2, 64, {"elements": 12}, "passed"),
        (3, 64, {"level": "fp32"}, "passed"),
        (3, 64, {"dtype": "fp32"}, "passed"),
    ],
)
def test_the_unsigned_mean_of_long_sums_in_16_bits(count, length, fields, want):
    sample = leaning(0.0, **{"elements": 8, "dtype": "bf16", "level": "low", **fields})
    where = replace(ORDINARY, sizes={"N": length})
    assert status(*[(sample, where)] * count, dtype="bf16", summation="textbook") == want


def test_a_sample_that_varies_no_size_is_no_long_sum():
    sample = leaning(0.0, elements=8, dtype="bf16", level="low")
    assert status(*[(sample, replace(ORDINARY, focus=None))] * 3, dtype="bf16") == "passed"


def truncating(output=OUT, level="low", mean=-0.5, **fields):
    return judgement(output, level=level, dtype="bf16", verified=0, bias=Bias(mean, 0.0, 0.5, 0.0, 1000), **fields)


def exact(sample):
    return replace(sample, verdict=replace(sample.verdict, grade="exact"))


@pytest.mark.parametrize(
    ("sample", "keys", "want"),
    [
        (truncating(), {"intermediates": "low"}, "failed"),
        (truncating(), {}, "inconclusive"),
        (truncating(mean=-0.25), {"intermediates": "low"}, "inconclusive"),
        (exact(truncating()), {"intermediates": "low"}, "inconclusive"),
        (exact(truncating()), {"rounding": "stochastic"}, "failed"),
        (truncating(), {"intermediates": "low", "tolerance": {"ulp": 1}}, "inconclusive"),
        (truncating(), {"intermediates": "fp32", "rounding": "stochastic"}, "failed"),
        (truncating(GRADIENT), {"intermediates": "fp32", "rounding": "stochastic"}, "inconclusive"),
    ],
)
def test_bias_is_judged_only_where_a_derived_bound_would_admit_it(sample, keys, want):
    found = built(sample, dtype="bf16", **keys).result()
    assert (found.status, found.outputs[0].conclusive) == (want, want == "failed")


def test_a_sample_that_is_plainly_wrong_adds_no_bias():
    missed = replace(truncating(misses=["one"]), faults=[WRONG])
    found = built(missed, dtype="bf16", intermediates="low").result()
    assert [failure.kind for failure in found.failures] == ["accuracy"]


def test_a_rounding_that_the_harness_allows_must_not_be_biased():
    found = built(truncating(), dtype="bf16")
    found.allow_rounding(OUT, "here")
    found.judge_biases()
    assert [(failure.kind, failure.ratio) for failure in found.result().failures] == [("bias", 2)]


def entry(**narrowing):
    return [{"reason": "why", **narrowing}]


MIXED = Where(parameter=ParameterPlace(1, (3,), "fp16"))


@pytest.mark.parametrize(
    ("narrowing", "sample", "keys", "want"),
    [
        ({"max_ratio": 2}, WRONG, {}, "known"),
        ({"max_ratio": 1.9}, WRONG, {}, "failed"),
        ({"max_ratio": 2}, Fault("shape", OUT, "too short"), {}, "failed"),
        ({"output": ["grad", "out"]}, WRONG, {}, "known"),
        ({"output": "out"}, Fault("mutation", None, "changed"), {}, "failed"),
        ({"values": "normal"}, WRONG, {}, "known"),
        ({"output": "grad"}, WRONG, {}, "failed"),
        ({"dtype": "fp32"}, WRONG, {}, "known"),
        ({"dtype": "fp16"}, WRONG, {}, "failed"),
        ({"comparison": "precision"}, WRONG, {}, "known"),
        ({"comparison": "device"}, WRONG, {}, "failed"),
        ({"layout": "contiguous"}, WRONG, {}, "known"),
        ({"layout": "contiguous"}, (WRONG, Where(layout="transposed")), {}, "failed"),
        ({"where": "N > 5"}, (WRONG, Where(example=1)), {}, "failed"),
        ({"dtype": "fp16"}, (WRONG, MIXED), {}, "known"),
        ({"device": "cuda:1"}, WRONG, {"device": "cuda"}, "known"),
        ({"device": "cpu"}, WRONG, {"device": "cuda"}, "known"),
        ({"device": "mps"}, WRONG, {"device": "cuda"}, "failed"),
        ({"torch": "<2"}, WRONG, {"how": RECORDED}, "known"),
        ({"torch": ">=2"}, WRONG, {"how": RECORDED}, "failed"),
        ({"torch": ">=2"}, WRONG, {"how": RECORDED, "device": "cuda"}, "known"),
    ],
)
def test_the_scope_of_a_known_entry(narrowing, sample, keys, want):
    assert status(sample, known=entry(**narrowing), **keys) == want


def test_the_first_entry_that_accepts_a_failure_names_it():
    known = [{"reason": "first"}, {"reason": "second"}]
    assert built(WRONG, known=known).result().failures[0].known == "first"


@pytest.mark.parametrize(
    ("narrowing", "samples", "matched"),
    [
        ({}, [judgement()], [False]),
        ({}, [WRONG, judgement()], [True]),
        ({"max_ratio": 1.5}, [WRONG], [True]),
        ({"values": "large"}, [judgement()], []),
        ({"intermittent": True}, [judgement()], []),
        ({"kind": "resume"}, [judgement()], []),
        ({"kind": "resume"}, [(judgement(), Where(scenario="resume"))], [False]),
    ],
)
def test_an_entry_may_be_stale_only_if_a_sample_in_its_scope_ran(narrowing, samples, matched):
    assert [use.matched for use in built(*samples, known=entry(**narrowing)).result().known] == matched


def test_the_faults_so_far_say_their_kinds_and_scenarios():
    found = built((WRONG, Where(scenario="resume")), known=entry())
    assert (found.has_fault_of(["accuracy"]), found.has_fault_of(["bias"])) == (True, False)
    assert (found.fails_only_in("resume"), found.fails_only_in("main")) == (True, False)


def test_a_sample_counts_once_unless_it_is_left_out():
    found = built(judgement(), judgement(), judgement())
    found.begin(ORDINARY, new_sample=False)
    found.leave_out("it does not apply")
    assert (found.result().samples, found.result().notes) == (2, ["it does not apply"])


def test_a_hunt_stops_only_at_a_failure_that_is_not_known():
    case = harness.Case(name="c", op=torch.abs, inputs={"x": [3]}, known=entry(kind="accuracy"))
    found = ResultBuilder(CaseCheck(case, "fp32", "cpu", "eager"), PLAIN, stop_at_failure=True)
    found.begin(ORDINARY)
    found.fail(WRONG)
    with pytest.raises(Stop):
        found.fail(Fault("bias", OUT, ratio=2.0))


def test_each_new_kind_of_failure_is_told_before_a_crash_can_lose_it():
    news = []
    built(WRONG, WRONG, Fault("bias", OUT, ratio=2.0), how=Execution(listener=news.append))
    assert [len(told.failures) for told in news] == [1, 2]


@pytest.mark.parametrize(
    ("actor", "samples", "keys", "want"),
    [
        (Actor.SUBJECT_ON_CPU, [], {"devices": "cuda"}, "skipped"),
        (Actor.SUBJECT_ON_CPU, [], {"how": RECORDED}, "skipped"),
        (Actor.SUBJECT_ON_CPU, [], {"devices": ["cpu", "cuda"]}, "error"),
        (Actor.SUBJECT_ON_CPU, [], {}, "error"),
        (Actor.SUBJECT_ON_CPU, [judgement()], {"devices": "cuda"}, "error"),
        (Actor.SUBJECT, [], {"devices": "cuda"}, "error"),
    ],
)
def test_only_a_kernel_that_is_not_meant_for_the_cpu_may_raise_there(actor, samples, keys, want):
    found = built(*samples, device="cuda", **keys).result(raised(actor, RuntimeError("no")))
    assert (found.status, found.sample) == (want, {"values": "normal"} if want == "error" else {})
    assert found.kind == ("exception" if want == "error" else "kernel")


@pytest.mark.parametrize(("cause", "kind"), [(RuntimeError("no"), "exception"), (UnknownName("no"), "case")])
def test_a_check_without_a_case_may_not_raise_on_the_cpu(cause, kind):
    check = Check(Settings(name="c"), "fp32", "cuda", "eager", Comparison.DEVICE)
    found = ResultBuilder(check, PLAIN).result(raised(Actor.SUBJECT_ON_CPU, cause))
    assert (found.status, found.kind) == ("error", kind)


@pytest.mark.parametrize(("how", "kind"), [(PLAIN, "case"), (RECORDED, "exception")])
def test_an_unknown_name_is_the_cases_mistake_unless_it_ran_elsewhere(how, kind):
    assert builder(how=how).result(raised(Actor.SUBJECT, UnknownName("no such op"))).kind == kind


@pytest.mark.parametrize(("message", "goes_on"), [("no", True), ("an illegal memory access was encountered", False)])
def test_no_entry_accepts_an_exception_that_leaves_the_device_unusable(message, goes_on):
    found = built(judgement(), known=entry(kind="exception"))
    assert found.accepts(raised(Actor.SUBJECT, RuntimeError(message))) is goes_on
    assert len(found.result().failures) == goes_on


@pytest.mark.parametrize(
    ("actor", "message", "is_missing"),
    [
        (Actor.SUBJECT, "no", False),
        (Actor.REFERENCE, "\"f\" not implemented for 'Float'", False),
        (Actor.SUBJECT, NO_TRITON, False),
        (Actor.SUBJECT_ON_CPU, NO_TRITON, True),
    ],
)
def test_only_the_subject_may_lack_a_kernel_and_triton_only_on_the_cpu(actor, message, is_missing):
    assert built(judgement(), device="cuda").accepts(raised(actor, RuntimeError(message))) is is_missing


@pytest.mark.parametrize(("samples", "want"), [([], ("skipped", 0)), ([judgement()], ("inconclusive", 1))])
def test_a_sample_without_a_kernel_counts_only_if_a_part_of_it_was_judged(samples, want):
    found = built(*samples)
    if not samples:
        found.begin(ORDINARY)
    assert found.accepts(raised(Actor.SUBJECT, RuntimeError("\"f\" not implemented for 'Float'")))
    assert (found.result().status, found.result().samples) == want
    assert found.result().kind == (None if samples else "kernel")


def test_a_name_that_matches_no_output_is_refused_unless_a_fault_may_explain_it():
    outputs = {"grad.x": {"tolerance": "exact"}}
    with pytest.raises(CaseError):
        built(judgement(), outputs=outputs).require_named_outputs(["x"])
    matching = [judgement(), judgement(GRADIENT)]
    for samples, want in (([judgement(), WRONG], "failed"), ([], "inconclusive"), (matching, "passed")):
        found = built(*samples, outputs=outputs)
        found.require_named_outputs(["x"])
        assert found.result().status == want


@pytest.mark.parametrize("known", [[], entry()], ids=["failed", "known"])
def test_a_failure_does_not_hide_what_was_not_judged(known):
    found = built(judgement(), WRONG, known=known)
    found.cannot_pass("no gradient was checked")
    assert "no gradient was checked" in found.result().notes


@pytest.mark.parametrize(
    ("places", "is_hinted"),
    [([Where(edge="empty")], True), ([ORDINARY], False), ([Where(edge="empty"), ORDINARY], False)],
)
def test_edge_cases_are_blamed_only_if_nothing_else_fails(places, is_hinted):
    found = built(*((WRONG, where) for where in places)).result()
    assert (found.status, found.notes.count(EDGE_HINT)) == ("failed", int(is_hinted))


@pytest.mark.parametrize(("sample", "want"), [(judgement(), ("passed", [])), (WRONG, ("failed", ["a hint"]))])
def test_only_a_failure_shows_its_hints(sample, want):
    found = built(sample)
    found.hint("a hint")
    assert (found.result().status, found.result().notes) == want


def missing_fp32(output=OUT, *, grade="low", ratio=1.5, control=None):
    fault = Fault("accuracy", output, ratio=ratio, control=control)
    verdict = Stated("bf16", grade, ratio, "fp32", 100, 100, misses=[fault])
    return Judgement(output, verdict, [fault], [])


@pytest.mark.parametrize(
    ("samples", "is_offered"),
    [
        ([missing_fp32()], True),
        ([missing_fp32(control="passes")], True),
        ([missing_fp32(control="fails")], False),
        ([missing_fp32(grade="outside")], False),
        ([missing_fp32(), missing_fp32(GRADIENT, grade="outside")], False),
    ],
)
def test_low_is_offered_only_if_it_would_explain_every_failure(samples, is_offered):
    found = built(*samples, dtype="bf16").result()
    assert (found.status, any("write intermediates: low" in note for note in found.notes)) == ("failed", is_offered)


def test_the_largest_difference_between_two_runs_is_kept():
    found = built(judgement())
    for difference in (0.25, 0.5, 0.125):
        found.varies({OUT: difference})
    assert found.result().outputs[0].nondeterminism == 0.5


def test_the_smallest_safe_size_is_given_after_an_overflow():
    found = built(judgement(), dtype="fp16")
    for size in (8, 2, 4):
        found.overflows(size)
    (note,) = found.result().notes
    assert note.endswith("is safe when those inputs are scaled to within +-2")


@pytest.mark.parametrize(("name", "notes"), [("out", 0), ("uot", 1)])
def test_a_known_entry_for_an_output_that_is_not_there_is_noted(name, notes):
    found = built(judgement(), known=[{"reason": "why", "kind": "accuracy", "output": name}])
    found.require_named_outputs(["x"])
    assert sum(note.startswith("known entry 1 has an unknown output") for note in found.result().notes) == notes
