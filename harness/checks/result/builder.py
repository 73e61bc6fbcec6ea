"""Gathers a check's judgements and faults, sample by sample, and makes its `Result`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import CaseError, Problem, unknown
from ...inputs.sample import Where, upstream_name
from ...oracle.expectation import Expectation
from ...plan.check import GRADIENTS, Check, OutputKey, is_within, output_key
from ...plan.execution import Execution
from ...results.records import Batch, Drift, plain
from ...results.result import Result, describe_sample
from ...subjects.devices import is_fatal
from ...verdict.records import Verdict
from . import status
from .deferral import Deferral
from .faults import EDGE_HINT, Fault, Judgement, StageError, Stop
from .groups import FaultGroups, folded
from .known import KnownFailures
from .plots import describe_typical, free_sizes
from .status import Standing
from .summary import LEAN, SCATTER, Summary

_NO_BATCH = (
    "batch_invariant was not checked, since the reference treats no rows of that input apart; "
    "if another input has the batch, name it, as in batch_invariant: x"
)


def _pooled_mean(check: Check) -> str | None:
    """The one that an op is judged by. Tensor cores truncate, and so lean, wherever a case allows them."""
    may_lean = check.tf32 or check.settings.summation == "textbook"
    if check.is_optimizer or check.stochastic or (check.dtype == "fp32" and may_lean):
        return None
    return LEAN if check.dtype == "fp32" else SCATTER


class ResultBuilder:
    def __init__(self, check: Check, how: Execution, *, stop_at_failure: bool = False) -> None:
        self._check, self._how, self._stop_at_failure = check, how, stop_at_failure
        self._known = KnownFailures(check, how.recorded)
        self._groups = FaultGroups(self._known.entries)
        self._summaries: dict[OutputKey, Summary] = {}
        self._covered: set[OutputKey] = set()
        self._rounding: set[OutputKey] = set()  # allowed 16-bit intermediates that the case did not promise
        self._ran: list[Where] = []
        self._samples = 0
        self._has_outputs = False  # of the current sample
        self._notes: dict[str, None] = {}
        self._hints: dict[str, None] = {}
        self._narrowing = self._doubt = ""
        self.random_note: str | None = None  # if the reference draws numbers that cannot be followed
        self._varying: dict[OutputKey, Where] = {}
        self._missing_kernel: str | None = None
        self._blind_spot: str | None = None
        self._answered = False
        self._fails_in_fp32 = False  # the control does, so rounding to 16 bits is not the cause
        self._safe_within: float | None = None
        self._drift: Drift | None = None
        self._batch: Batch | None = None
        self._deferral: Deferral | None = None

    @property
    def where(self) -> Where:
        return self._ran[-1]

    @property
    def has_outputs(self) -> bool:
        return bool(self._summaries)

    def begin(self, where: Where, *, new_sample: bool = True) -> None:
        """What is added next belongs to `where`. An optimizer's step is one sample for all its parameters."""
        self._ran.append(where)
        self._has_outputs = False
        if new_sample:
            self._samples += 1

    def leave_out(self, reason: str) -> None:
        """The current sample does not apply to the subject, or starts again."""
        self._samples -= 1
        self.note(reason)

    def covers(self, output: OutputKey) -> None:
        """That output was judged in some way, so a `known` entry for it may be stale."""
        self._known.ran(self.where, output)
        self._covered.add(output)
        self._has_outputs = True

    def admit(self, output: OutputKey, flaw: Fault | None) -> bool:
        """Gives the output its row in the result, and says whether it has no flaw that would keep it from a verdict."""
        summary = self._summary(output)
        if flaw is not None:
            summary.mark_outside()
            self.fail(flaw)
        return flaw is None

    def _summary(self, output: OutputKey) -> Summary:
        self.covers(output)
        key = folded(output)
        if self.where.other_dtype is not None:
            # A mixed group's other parameter can fail, and stays out of the figures.
            return Summary(key)
        if key not in self._summaries:
            self._summaries[key] = Summary(key, _pooled_mean(self._check))
        return self._summaries[key]

    def wants_resolution(self, output: OutputKey, verdict: Verdict) -> bool:
        return self.where.other_dtype is None and self._summary(output).resolutions.wants(self.where, verdict)

    def has_failed(self, output: OutputKey) -> bool:
        return self._summary(output).failed

    def misses_every_bound(self, output: OutputKey) -> bool:
        summary = self._summaries.get(folded(output))
        return summary is not None and summary.failed and summary.grade == "outside"

    @property
    def passes_so_far(self) -> bool:
        return not self.has_faults and self._without_failures().status == "passed"

    @property
    def has_vague_gradient(self) -> bool:
        return any(key.is_gradient and not summary.conclusive for key, summary in self._summaries.items())

    @property
    def fails_for_any_fault(self) -> bool:
        """Whether it has no `known` entry that might accept one."""
        return not self._known.entries

    def has_fault_of(self, kinds: Collection[str]) -> bool:
        """Whether or not a `known` entry accepts it."""
        return not self._groups.kinds().isdisjoint(kinds)

    def defer_explanations(self, max_memory: int) -> None:
        """If the check passes, its result works them out when they are first asked for."""
        self._deferral = Deferral(self._check, max_memory)

    def make_room(self, expected: Expectation[Any], input_elements: int, *, is_whole: bool) -> None:
        """Before the judgements of a sample are added. If they would keep too much memory, nothing waits any longer."""
        if self._deferral is not None and not self._deferral.keep(expected, input_elements, is_whole=is_whole):
            self._explain()

    def end_sample(self) -> bool:
        """Says whether its expectation must be released. A check that has failed has no reason to wait for that."""
        if self._deferral is not None and self._deferral.releases and self.has_faults:
            self._explain()
        return self._deferral is not None and self._deferral.releases

    def _explain(self) -> None:
        for summary in self._summaries.values():
            summary.explain()
        # A bound that only a resolution needed may have added a note.
        for expected in self._deferral.expectations if self._deferral else ():
            self.add_findings(expected)
        self._deferral = None

    def add(self, judgement: Judgement) -> None:
        # First, so that a run of the reference which raises leaves nothing half added.
        if self._deferral is None:
            judgement = judgement.with_control_measured()
        if self._deferral is None or not judgement.replays:
            judgement = judgement.with_resolution_measured()
        summary = self._summary(judgement.output)
        if judgement.faults and all(self._known.accepting(fault, self.where) is not None for fault in judgement.faults):
            judgement = replace(judgement, is_known=True)
        summary.add(judgement, self.where)
        if self._deferral is None:
            summary.explain()
        self.hint(*judgement.hints)
        if judgement.verdict.doubt:
            self.cannot_pass(judgement.verdict.doubt)
        for fault in judgement.faults:
            self.fail(fault)

    def fail(self, fault: Fault, where: Where | None = None) -> None:
        where = where or self.where
        entry = self._known.accepting(fault, where)
        self._fails_in_fp32 |= fault.control == "fails"
        self.hint(fault.hint)
        is_new = self._groups.add(fault, where, self._samples, entry)
        if is_new and self._how.listener is not None:
            # A kernel that is wrong may well crash next, and what was found by then must not be lost.
            self._how.tell(self.result())
        if entry is None and self._stop_at_failure:
            raise Stop

    def fails_only_in(self, scenario: str) -> bool:
        return {where.scenario for where in self._groups.places()} == {scenario}

    def accepts(self, error: StageError) -> bool:
        """Whether the check can go on after an exception: it is a missing kernel, or a `known` entry accepts it."""
        if is_fatal(error.cause):
            return False
        if (missing := error.missing_kernel(self._check)) is not None:
            if not self._has_outputs:
                self._samples -= 1
            self._missing_kernel = self._missing_kernel or missing
            return True
        fault = Fault("exception", detail=f"the {error.stage} raised {error.summary}")
        if self._known.accepting(fault, self.where) is None:
            return False
        self.fail(fault)
        return True

    def varies(self, differences: Mapping[OutputKey, float]) -> None:
        """Two runs on the current sample gave different values."""
        for output, difference in differences.items():
            self._varying.setdefault(key := folded(output), self.where)
            if key in self._summaries:
                self._summaries[key].varies(difference)

    def note(self, *texts: str) -> None:
        self._notes |= dict.fromkeys(filter(None, texts))

    def hint(self, *texts: str) -> None:
        """Notes that are shown only if the check fails."""
        self._hints |= dict.fromkeys(filter(None, texts))

    def add_findings(self, expected: Expectation[Any]) -> None:
        findings = expected.findings
        self.note(*findings.notes)
        self.random_note = self.random_note or findings.random_note
        self._doubt = self._doubt or findings.doubt
        self.hint(*findings.hints)
        if findings.overridden_cast:
            self.hint(
                f"the reference's cast to {findings.overridden_cast} ran in float64; "
                "write harness.low(x) where a kernel may round"
            )
        if findings.sorts_equal_integers:
            self.hint(
                "the reference sorts integers, some of which are equal; if the kernel may order those another way, "
                "undo the order on both sides before you compare them"
            )
        self._narrowing = self._narrowing or next(iter(findings.narrowings), "")

    def allow_rounding(self, output: OutputKey, where: str) -> None:
        self._rounding.add(folded(output))
        self.note(f"the subject may round to 16 bits {where}; to forbid that, write intermediates: fp32")

    def overflows(self, safe_within: float) -> None:
        """On the current sample an fp16 intermediate overflows in eager torch too, unless its inputs are that small."""
        self._safe_within = min(safe_within, self._safe_within or math.inf)

    def add_drift(self, drift: Drift | None) -> None:
        self._drift = drift

    def add_batch(self, batch: Batch) -> None:
        self._batch = batch

    def cannot_pass(self, reason: str) -> None:
        """The check is inconclusive at best."""
        self._blind_spot = reason

    @property
    def has_faults(self) -> bool:
        return bool(self._groups.places())

    @property
    def will_fail(self) -> bool:
        """Whether it has a fault that no `known` entry accepts."""
        return self._groups.has_unaccepted

    def withdraw_faults(self, reason: str) -> None:
        """The reference has turned out to be nothing to compare with."""
        self._groups, self._summaries = FaultGroups(self._known.entries), {}
        self.cannot_pass(reason)

    def answered(self) -> None:
        """Something other than an output's elements was judged, such as an exception that is wanted."""
        self._answered = True

    def judge_biases(self) -> None:
        """The `low` bound is wide enough to admit a truncating cast, and so is stochastic rounding's."""
        check = self._check
        for key, summary in self._summaries.items():
            is_low = check.promise(key) == "low" or key in self._rounding
            is_wide = is_low or (check.stochastic and not key.is_gradient)
            if is_wide and check.tolerance(key).derived:
                for fault in summary.judge_bias(stochastic=check.stochastic):
                    self.fail(fault, Where())

    def judge_pools(self) -> None:
        for summary in self._summaries.values():
            if excess := summary.judge_pools():
                self.fail(*excess)

    def require_named_outputs(self, inputs: Collection[str], left_out: Collection[str] = ()) -> None:
        """A name in the case that matches no output is a typo, and would leave its setting without effect."""
        if not self._covered or self._groups.places():
            return
        names = sorted(map(str, self._covered))
        for scope in self._check.settings.outputs:
            if not any(key.is_named_by(scope) for key in (*self._covered, *map(output_key, left_out))):
                raise CaseError([Problem(unknown("output", scope, names), ("outputs", scope))])
        possible = (*names, *inputs, GRADIENTS, upstream_name(inputs))
        for index, entry in self._known.entries.items():
            for scope in entry.output or ():
                if not any(is_within(name, scope) for name in possible):
                    self.note(f"known entry {index + 1} has an {unknown('output', scope, names)}")

    def result(self, error: StageError | None = None) -> Result:
        failures = self._groups.failures(self._ran)
        if error is not None:
            is_recorded = self._how.recorded is not None
            standing = status.of_error(self._check, error, is_recorded=is_recorded, has_outputs=self.has_outputs)
        elif failures:
            standing = status.of_failures(failures, self._samples)
        else:
            standing = self._without_failures()
        deferral = self._deferral if standing.status == "passed" else None
        raised = error if standing.kind == "exception" else None
        result = Result(
            **self._check.labels,
            **plain(standing._asdict()),
            sample=raised.stage.sample if raised else {},
            samples=self._samples,
            failures=failures,
            drift=self._drift,
            batch=self._batch,
            sizes=free_sizes(self._ran),
            typical=describe_typical(self._ran),
            known=self._known.uses(),
            traceback=plain(raised.trace) if raised else "",
            **({"outputs": [], "notes": []} if deferral else self._explanations(standing)),
        )
        return result.explained_by(partial(self._late_explanations, deferral, standing)) if deferral else result

    def _explanations(self, standing: Standing) -> dict[str, Any]:
        try:
            self._explain()
            outputs = [summary.record() for summary in self._summaries.values()]
        except RuntimeError as error:
            # The figures were to come from tensors on a GPU that has since been lost.
            if not is_fatal(error):
                raise
            outputs = []
        return {"outputs": outputs, "notes": plain(self._shown_notes(standing))}

    def _late_explanations(self, deferral: Deferral, standing: Standing) -> dict[str, Any]:
        with deferral.as_in_the_check():
            return self._explanations(standing)

    def _without_failures(self) -> Standing:
        summaries = self._summaries.values()
        has_elements = any(summary.elements for summary in summaries)
        if self._missing_kernel and not has_elements:
            return Standing("skipped", "kernel", self._missing_kernel)
        if self._missing_kernel:
            return Standing(
                "inconclusive", reason=f"only a part was judged; for the rest there is {self._missing_kernel}"
            )
        if doubt := self._blind_spot or status.why_vague(summaries):
            return Standing("inconclusive", reason=doubt)
        if self._check.settings.batch_invariant and self._batch is None and not self._check.compares_devices:
            return Standing("inconclusive", reason=_NO_BATCH)
        if has_elements or self._answered or any(self._check.tolerance(summary.key).exact for summary in summaries):
            return Standing("passed", reason=self._narrowing)
        return Standing(
            "inconclusive", reason="no output had an element to judge; if the op works in place, see mutates"
        )

    def _shown_notes(self, standing: Standing) -> list[str]:
        notes = []
        if self._varying:
            names = ", ".join(map(str, self._varying))
            place = describe_sample(next(iter(self._varying.values())).coordinates)
            notes.append(f"the subject is nondeterministic: two runs on one input differ in {names} (on {place})")
        notes += self._notes
        if self._safe_within is not None:
            outcome = "still fails" if any(where.within for where in self._groups.places()) else "is safe"
            notes.append(
                "an fp16 intermediate overflows on large inputs, as it does in eager torch; "
                f"the subject {outcome} when those inputs are scaled to within +-{self._safe_within:g}"
            )
        if standing.status in ("failed", "error") and standing.kind != "case":
            notes += self._hints
            places = self._groups.places()
            if places and all(where.edge for where in places) and EDGE_HINT not in self._hints:
                notes.append(EDGE_HINT)
        if standing.status == "inconclusive" and self._doubt and self._blind_spot is None:
            notes.append(
                f"rounding or a tie may change the result of {self._doubt}, which widens the tolerance of all that "
                "follows from it; if you can, pass that result to both sides as an input"
            )
        failing = [summary for summary in self._summaries.values() if summary.failed]
        meets_low = all(summary.grade == "low" and summary.misses_a_bound for summary in failing)
        if standing.status == "failed" and failing and meets_low and not self._fails_in_fp32:
            notes.append("16-bit intermediates would explain this error; if you intend them, write intermediates: low")
        if self._missing_kernel and standing.status in ("failed", "known"):
            notes.append(f"a part did not run: {self._missing_kernel}")
        if self._blind_spot and standing.status in ("failed", "known"):
            notes.append(self._blind_spot)
        return notes
