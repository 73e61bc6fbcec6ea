"""Takes a candidate through the trials, and decides."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch.nn import Module

from ...plan.execution import Actor, Execution, Recorded, Stage
from ...results.decision import Decision, Verdict
from ...results.recording import LATEST_PROTOCOL
from ...results.result import Result
from ...results.run import Environment
from ...spec import resolve
from ...subjects.interpreter.record import IDLE, Interpretation
from . import models
from .inputs import GIVEN, OTHER_WEIGHTS, VARIATIONS
from .job import Answer, Job, Trial
from .process import CandidateProcess
from .trials import OutsideDomain, make_trial


class _Finding(NamedTuple):
    verdict: Verdict
    kind: str | None = None
    reason: str = ""
    result: Result | None = None


def decide(job: Job, timeout: float, *, same_distribution: bool) -> tuple[Decision, str]:
    """With the end of what the candidate printed. Raises CaseError if the reference's file is at fault."""
    names = [name for name, variation in VARIATIONS.items() if variation.scale is None or not same_distribution]
    with (
        tempfile.TemporaryDirectory(prefix="harness-compare-", ignore_cleanup_errors=True) as folder,
        resolve.importing_from(job.reference.parent),
        # The candidate is loaded only with its first trial, and so after the reference.
        closing(CandidateProcess(job, Path(folder))) as process,
    ):
        return _decided(job, names, process, timeout), process.output()


def _decided(job: Job, names: list[str], process: CandidateProcess, timeout: float) -> Decision:
    findings: dict[str, _Finding] = {}
    notes: list[str] = []
    source = job.reference.read_bytes()
    for name in names:
        try:
            trial, reference = make_trial(job, name)
        except OutsideDomain as why:
            notes.append(f"it was not tried {VARIATIONS[name].words}, where {why}")
            continue
        dtype = models.tested_dtype(reference, trial.inputs)
        answer = process.run(trial, timeout)
        if not job.reference.is_file() or job.reference.read_bytes() != source:
            answer = Answer(kind="tampering", reason=f"{job.reference.name} was changed while the candidate ran")
        findings[name] = found = _with_weights(job, name, answer, _judged(job, trial, reference, answer, process))
        if found.result is not None:
            notes += Interpretation(version=found.result.interpreted).notes()
        if answer.unmatched:
            notes.append(f"the candidate has no parameter for {', '.join(answer.unmatched)}")
        if found.verdict != "passed" and found.kind is not None:
            break
    decisive = _decisive(findings)
    for name, found in findings.items():
        if found.verdict == "inconclusive" and decisive is None:
            notes.append(f"{VARIATIONS[name].words}: {found.reason}")
    found = _Finding("passed") if decisive is None else findings[decisive]
    return Decision(
        verdict=found.verdict,
        kind=found.kind,
        reason=found.reason,
        trial=decisive,
        seed=job.seed,
        dtype=dtype,
        device=job.device,
        gradients=job.backward,
        notes=list(dict.fromkeys(notes)),
        trials={name: found.result for name, found in findings.items() if found.result is not None},
    )


def _decisive(findings: dict[str, _Finding]) -> str | None:
    """None if the candidate has passed. Bounds may be too wide on other inputs, as long as they are not on its own."""
    name, last = list(findings.items())[-1]
    if last.verdict != "passed" and last.kind is not None:
        return name
    own = [found for name, found in findings.items() if VARIATIONS[name].scale is None]
    return None if any(found.verdict == "passed" for found in own) else GIVEN


def _never_called(*arguments: Any) -> NoReturn:
    raise RuntimeError("the judge has only the recording of the candidate")


def _judged(job: Job, trial: Trial, reference: Module, answer: Answer, process: CandidateProcess) -> _Finding:
    if answer.kind is not None or (claimed := answer.result) is None:
        return _Finding("failed", answer.kind or "tampering", answer.reason or "the candidate's process gave no result")
    if not process.call_log.is_file():
        return _unrecorded(claimed)
    recorded = Recorded(process.call_log, LATEST_PROTOCOL, Environment(), claimed)
    result = models.checked(
        job, trial, reference, _never_called, Execution(max_memory=job.max_memory, recorded=recorded)
    )
    idle = [note for note in result.notes if note.startswith(IDLE)]
    if result.status == "passed" and idle:
        return _Finding("inconclusive", None, idle[0], result)
    if result.status in ("passed", "failed"):
        return _Finding(result.status, result.kind, result.reason, result)
    # A bound that is too wide has no kind either, and lets the trials go on.
    kind = None if result.status == "inconclusive" else result.kind or result.status
    return _Finding("inconclusive", kind, result.reason, result)


def _unrecorded(claimed: Result) -> _Finding:
    """A check that stops early leaves no recording."""
    kind = claimed.kind or "exception"
    if claimed.status == "failed" or claimed.reason.startswith(f"the {Stage(Actor.SUBJECT)} "):
        return _Finding("failed", kind, claimed.reason, claimed)
    if claimed.status in ("error", "skipped"):
        return _Finding("error", kind, claimed.reason, claimed)
    return _Finding("failed", "tampering", "the candidate's process left no recording of its outputs")


def _with_weights(job: Job, name: str, answer: Answer, found: _Finding) -> _Finding:
    """Says which trial failed. A candidate that keeps its weights in another form cannot be given others."""
    if found.verdict != "failed" or found.result is None:
        return found
    is_gradient = any(str(failure.output).startswith("grad.model_") for failure in found.result.failures)
    if answer.unmatched and answer.has_others and (name == OTHER_WEIGHTS or (job.backward and is_gradient)):
        fix = f"give it parameters with the reference's names and shapes for {', '.join(answer.unmatched)}"
        return _Finding("inconclusive", "weights", f"the candidate's weights cannot be set; {fix}", found.result)
    return found._replace(reason=f"{VARIATIONS[name].words}: {found.reason}")
