"""A check's status, and the reason for it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...errors import CaseError, Problem
from ...oracle.roundoff import UNVERIFIED_ABOVE
from ...plan.check import CaseCheck, Check, Role
from ...plan.execution import Actor
from ...results.figures import percent
from ...results.records import Failure, Status
from ...results.result import headline
from ...spec.case import targets
from ...spec.resolve import UnknownName
from .faults import StageError
from .summary import Summary


class Standing(NamedTuple):
    status: Status
    kind: str | None = None
    reason: str = ""


def of_failures(failures: Sequence[Failure], samples: int) -> Standing:
    """The worst comes first, and those that a `known` entry accepts come last."""
    worst = failures[0]
    if worst.known is None:
        return Standing("error" if worst.kind == "exception" else "failed", worst.kind, headline(worst, samples))
    return Standing("known", worst.kind, "; ".join(dict.fromkeys(str(failure.known) for failure in failures)))


def of_error(check: Check, error: StageError, *, is_recorded: bool, has_outputs: bool) -> Standing:
    """Some mistakes in a case show only once torch is loaded, or the op has run."""
    cause = error.cause
    case = check.case if isinstance(check, CaseCheck) else None
    if isinstance(cause, UnknownName) and not is_recorded:
        paths = {} if case is None else {target: path for path, target in reversed(list(targets(case)))}
        cause = CaseError([Problem(str(cause), paths.get(cause.target, ()))])
    if isinstance(cause, CaseError):
        return Standing("error", "case", "; ".join(str(check.locate(problem)) for problem in cause.problems))
    # A GPU kernel need not have a version for the CPU, and the CPU beside a recording is any machine's.
    is_optional = is_recorded or (case is not None and "cpu" not in (case.devices or ("cpu",)))
    if error.actor is Actor.SUBJECT_ON_CPU and is_optional and not has_outputs:
        return Standing("skipped", "kernel", f"the subject does not run on the CPU: {error.summary}")
    return Standing("error", "exception", error.reason)


def why_vague(summaries: Iterable[Summary]) -> str | None:
    """Why a wrong output could have passed too, if one could."""
    vague = [summary for summary in summaries if not summary.conclusive]
    if not vague:
        return None
    names = ", ".join(str(summary.key) for summary in vague)
    if "explicit" in vague[0].ratios:
        return f"the tolerance is so wide that zeros would pass for {names}"
    cause = "its tolerance is too wide"
    if "low" in vague[0].ratios:
        cause = "it meets only the wide tolerance for 16-bit intermediates, so rely on the fp32 check"
    if vague[0].key.role is Role.PARAMETER:
        cause = "the update is no larger than its tolerance, so a step that did nothing would pass"
    if vague[0].underflows:
        cause = "the right ones underflow in fp16, so scale them up or use bf16"
    coarse = vague[0].resolutions.finest()
    if coarse is not None and coarse > UNVERIFIED_ABOVE:
        cause += f" (an error of up to {percent(coarse)} would pass)"
    return f"wrong values in {names} would have passed too: {cause}"
