"""The plain sentences with which a check opens, in a terminal and in the reports alike."""

import math
from typing import NamedTuple

from ..spec.vocabulary import Comparison
from .figures import number, percent, some, worst_grade, worst_output
from .records import Failure, ResultFields

# How the note of a check without a separate reference begins.
OWN_REFERENCE = "the reference is the subject itself in float64"
# How those begin of a sample that was judged only in part.
TOO_LARGE = "a sample is too large for"
# How the failure of a gradient ends, if none of the subject's outputs has one.
NO_BACKWARD = "is missing, since the subject has no backward"

_MOST_NAMES = 5
_WEAK_ABOVE_UNVERIFIED, _WEAK_ABOVE_RESOLUTION = 0.5, 0.05
_ROUNDINGS = {"tf32": "use TF32 in a matmul", "low": "round to 16 bits on the way"}
# How a note ends that names the roundings which were allowed.
_FORBID = "write intermediates: fp32"
_WRONG_FORMULA = "a wrong formula, constant or index"
_LOOK_FOR = {
    "nonfinite": "Look for an overflow, a division by zero, or memory that was never written.",
    "bias": "Round to nearest, and keep constants in fp32.",
    "dtype": "Cast the result, or give its dtype under outputs.",
    "shape": "Make the two return the same outputs, in the same shapes.",
}
_AFTER_ERROR = {
    "case": "Mend this, and run it again.",
    "timeout": "Look for a loop that does not end. If it is only slow, raise --timeout.",
    "recording": "Make the recording again with this code and this release.",
}


class Weakness(NamedTuple):
    """Why a pass shows less than it seems to."""

    label: str  # short enough for a cell of a grid
    sentence: str


def opening(result: ResultFields) -> list[str]:
    """What was compared, how far off it is, how small a fault would have been caught, and what to do next."""
    if result.status == "skipped":
        return []
    sentences = [_what_was_compared(result)]
    if result.status == "passed":
        sentences += [*_how_close(result), _what_would_fail(result)]
        sentences += [_what_was_allowed(result), _what_fp32_showed(result)]
        sentences += [weakness.sentence for weakness in weaknesses(result)]
    elif result.status == "error":
        sentences.append(_AFTER_ERROR.get(result.kind or "", "The check did not finish. Mend this, and run it again."))
    elif result.failures and result.kind != "stale":
        failure = result.failures[0]
        if not failure.detail.endswith(NO_BACKWARD):
            sentences.append(_how_far(result, failure))
        sentences += [_what_would_fail(result), _what_to_do(result, failure)]
    elif result.kind == "stale":
        sentences.append("Remove that entry from the case.")
    else:
        sentences.append("Nothing was found wrong, but a wrong kernel could have done as well, so this is no pass.")
        sentences += [_what_passed(result), _what_fp32_showed(result)]
        sentences.append(_after_inconclusive(result))
    return list(filter(None, sentences))


def is_own_reference(result: ResultFields) -> bool:
    return any(note.startswith(OWN_REFERENCE) for note in result.notes)


def is_of_a_call(result: ResultFields) -> bool:
    """Of `harness.check`. Only a case file names its subject."""
    return not result.subject and result.typical.startswith("given")


def weaknesses(result: ResultFields) -> list[Weakness]:
    """Of a pass. A strong one has none."""
    if result.status != "passed":
        return []
    found = []
    if is_own_reference(result) and result.comparison != Comparison.DEVICE:
        cause = "comparing it with itself cannot see a wrong formula or backward"
        found.append(Weakness("no reference", f"This pass is weak: {cause}. Add a reference."))
    # What is correctly rounded is right, however wide its tolerance was.
    inexact = [output for output in result.outputs if output.grade != "exact"]
    loosest = max(inexact, key=lambda output: output.unverified, default=None)
    coarsest = max((output.resolution or 0.0 for output in inexact), default=0.0)
    start = "It is also weak" if found else "This pass is weak"
    advice = "" if result.dtype in ("fp32", "fp64") else " Check it in fp32 too."
    if loosest is not None and loosest.unverified > _WEAK_ABOVE_UNVERIFIED:
        share = percent(loosest.unverified)
        cause = f"the tolerance is too loose to judge {share} of the elements of {loosest.name} one by one"
        if loosest.unverified == 1:
            cause = f"the tolerance is too loose to judge any element of {loosest.name} alone"
        found.append(Weakness(f"{share} loose", f"{start}: {cause}.{advice}"))
    elif coarsest > _WEAK_ABOVE_RESOLUTION:
        found.append(Weakness("coarse", f"{start}: an error of nearly {percent(coarsest)} would pass too.{advice}"))
    return found


def _what_was_compared(result: ResultFields) -> str:
    if not result.outputs:
        return ""
    if result.comparison == Comparison.DEVICE:
        other = "the same code on the CPU"
    else:
        other = f"{'itself' if is_own_reference(result) else result.reference or 'its reference'} in float64"
    ran = f"{result.subject or 'It'} ran in {result.dtype} on {result.device}"
    inputs = "the given inputs" if is_of_a_call(result) else f"{result.samples} sample{'s' * (result.samples != 1)}"
    return f"{ran}, and was compared with {other} on {inputs}."


def _how_close(result: ResultFields) -> list[str]:
    if (worst := worst_output(result)) is None:
        return []
    if worst_grade(result) == "exact":
        if result.comparison == Comparison.DEVICE:
            return ["Both give the same values."]
        is_in_part = any(note.startswith(TOO_LARGE) for note in result.notes)
        return [f"Every element{' that got a tolerance of its own' * is_in_part} is as near as its dtype allows."]
    sentences = []
    furthest = max(result.outputs, key=lambda output: output.error or 0.0)
    if furthest.error and math.isfinite(furthest.error):
        start = "The" if result.typical.startswith("given") else "On ordinary inputs, the"
        size = f"{percent(furthest.error)} of that element, or of the rms if that is more"
        sentences.append(f"{start} largest error is in {furthest.name}: {size}.")
    share = percent(worst.ratio)
    if worst.held_to == "explicit":
        return [*sentences, f"No element takes more than {share} of the tolerance that you set."]
    if worst.ratio < 0.001:
        return [*sentences, "Nearly all of its error is the rounding of the result, which a correct kernel has too."]
    return [
        *sentences,
        f"Leaving aside the rounding of the result, no element takes more than {share} of its tolerance.",
    ]


def _what_was_allowed(result: ResultFields) -> str:
    """A backward may round on the way unless the case forbids it, which nobody guesses."""
    grade = worst_grade(result)
    names = [output.name for output in result.outputs if output.grade == grade and output.held_to != "explicit"]
    if grade not in _ROUNDINGS or not names or any(note.endswith(_FORBID) for note in result.notes):
        return ""
    start = f"{some(names, _MOST_NAMES)} passed only because a kernel may {_ROUNDINGS[grade]}"
    return f"{start}. If yours should not, {_FORBID}."


def _what_passed(result: ResultFields) -> str:
    """Where the tolerance of only some outputs is too wide."""
    names = [output.name for output in result.outputs if output.conclusive]
    if not 0 < len(names) < len(result.outputs):
        return ""
    return f"The tolerance is tight enough for {some(names, _MOST_NAMES)}."


def _after_inconclusive(result: ResultFields) -> str:
    """Any other reason says itself what to do."""
    if all(output.conclusive for output in result.outputs):
        return ""
    wider = "" if result.dtype in ("fp32", "fp64") else " in fp32, or"
    return f"Check it{wider} on smaller sizes, or on values that neither cancel nor tie."


def _what_fp32_showed(result: ResultFields) -> str:
    names = [output.name for output in result.outputs if output.control and output.control.ratio > 1]
    if not names:
        return ""
    start = f"The same code in fp32 would fail in {some(names, _MOST_NAMES)}"
    return f"{start}. Unless it rounds on purpose there too, look for a wrong formula or constant."


def _how_far(result: ResultFields, failure: Failure) -> str:
    """A failure that is no matter of one element's size says all in its headline."""
    if failure.got is None or failure.want is None or not failure.allowed:
        return ""
    if not math.isfinite(error := abs(failure.got - failure.want)):
        return ""
    start, allowed = f"The worst element of {failure.output} is off by {number(error)}", number(failure.allowed)
    if failure.allowed < abs(failure.want):
        allowed += f" ({percent(failure.allowed / abs(failure.want))} of the value)"
    if any(output.name == failure.output and output.held_to == "explicit" for output in result.outputs):
        return f"{start}, where the tolerance that you set allows {allowed}."
    who = "two correct kernels differ" if result.comparison == Comparison.DEVICE else "a correct kernel is off"
    return f"{start}, where {who} by at most {allowed}."


def _what_would_fail(result: ResultFields) -> str:
    measured = [(output.resolution, output.name) for output in result.outputs if output.resolution]
    if not measured:
        return ""
    if len(measured) == len(result.outputs) > 2 and len({percent(share) for share, _ in measured}) == 1:
        return f"This check catches a systematic error of {percent(measured[0][0])} in any output."
    coarsest = sorted(measured, reverse=True)[:_MOST_NAMES]
    shown = ", ".join(f"{percent(share)} in {name}" for share, name in measured if (share, name) in coarsest)
    rest = ", and less in the rest" if len(measured) > len(coarsest) else ""
    return f"This check catches a systematic error of {shown}{rest}."


def _what_to_do(result: ResultFields, failure: Failure) -> str:
    if failure.known:
        return "The case lists this failure as known, so it does not fail the run."
    if failure.detail.endswith(NO_BACKWARD):
        return "If it is only for inference, write backward: false. Otherwise wrap it in a torch.autograd.Function."
    if failure.probe == "unused_elements":
        return "A plain call does not show this. If such elements are always finite, write padding: finite."
    if failure.probe:
        return "A plain call does not show this. Mend it, or list it under known."
    if failure.control == "passes":
        cause = "overflows" if failure.kind == "nonfinite" else "is rounded or accumulated"
        return f"It passes in fp32, so the formula is right. Look for a value that {cause} in {result.dtype}."
    if failure.control == "fails" and failure.kind in ("accuracy", "bias"):
        cause = (
            "an epsilon or a step that loses digits on such values" if _spares_usual_values(failure) else _WRONG_FORMULA
        )
        return f"It fails in fp32 too, so {result.dtype} is not the cause. Look for {cause}."
    if failure.kind != "accuracy":
        return _LOOK_FOR.get(failure.kind, "Mend it, or list it under known.")
    if result.comparison == Comparison.DEVICE:
        return "The two checks against float64 say which side is wrong."
    return f"Look for {_WRONG_FORMULA}, or for a step that loses digits."


def _spares_usual_values(failure: Failure) -> bool:
    return "with values" in failure.pattern and "normal" not in failure.pattern and "zeros" not in failure.pattern
