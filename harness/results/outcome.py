"""What only a whole run can tell: which `known` entries are stale, and the exit code."""

from collections.abc import Sequence

from ..spec.vocabulary import device_type
from .result import Result

OK, FAILED, BAD_INPUT, NOT_JUDGED, INTERRUPTED = 0, 1, 2, 3, 130


def mark_stale(results: Sequence[Result], strict: bool) -> list[Result]:
    """An entry is stale if samples in its scope ran, and no check of the run had a failure that it accepts."""
    # A check that stopped early may not have reached the samples that fail.
    stopped = {result.case for result in results if result.status == "error"}
    alive = set()
    for result in results:
        alive |= {(result.case, use.entry) for use in result.known if use.matched or result.case in stopped}
    marked = []
    for result in results:
        uses = [use.model_copy(update={"stale": (result.case, use.entry) not in alive}) for use in result.known]
        notes = [
            f"stale known entry {use.entry + 1}, since its samples pass: {use.reason}" for use in uses if use.stale
        ]
        update: dict[str, object] = {"known": uses, "notes": [*result.notes, *notes]}
        if notes and strict and result.status not in ("failed", "error"):
            update |= {"status": "failed", "kind": "stale", "reason": notes[0]}
        marked.append(result.model_copy(update=update))
    return marked


def is_judged(result: Result) -> bool:
    return result.status in ("passed", "failed", "known")


def unmet(results: Sequence[Result], required: Sequence[str]) -> list[str]:
    """The required devices on which nothing was judged."""
    judged = {device_type(result.device) for result in results if is_judged(result)}
    return [device for device in required if device_type(device) not in judged]


def shortfalls(results: Sequence[Result], required: Sequence[str]) -> list[str]:
    """Why a run without a failure is still not green."""
    lines = [f"device {device} is required, and no check was judged on it" for device in unmet(results, required)]
    return lines if any(map(is_judged, results)) else [*lines, "nothing was judged"]


def exit_code(results: Sequence[Result], required: Sequence[str]) -> int:
    if any(result.status == "error" and result.kind in ("case", "recording") for result in results):
        return BAD_INPUT
    if any(result.status in ("failed", "error") for result in results):
        return FAILED
    return NOT_JUDGED if shortfalls(results, required) else OK
