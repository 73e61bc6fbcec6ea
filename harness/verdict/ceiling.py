"""What holds where the bound is so wide that anything would pass, as a deep reference's is on unusual values.

No element may be NaN where eager torch gives a number, or err far more than eager torch and all emulated kernels do.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import fetch
from ..oracle.expectation import Expectation, Key
from ..oracle.spread import Spread
from .limits import Derived
from .misses import Miss, Symptoms, index_of
from .output import Output
from .records import Verdict

# Correct kernels reach 6 times the worst error of the others.
TIMES_THE_WORST = 16
# No kernel is counted on to do better than this, in eps of the output's largest value.
_LEAST_WORST = 0.25
# An error of this share of an output's largest value shows that rounding decides the result.
_ILL_CONDITIONED = 0.25


def under_ceiling(
    verdict: Verdict,
    key: Key,
    expected: Expectation[Key],
    eager: Callable[[], Tensor | None],
    *,
    noise: float = 0.0,
    in_fp32: bool = False,
) -> Verdict:
    """The passing `verdict`, or a failure in its place. Any error within `noise` is allowed.

    `eager` gives the reference's output in the tested dtype. It is called only if some element is far off.
    `in_fp32` is for an attention that may round nothing before its softmax.
    """
    limit = verdict.details and verdict.details.limit
    if not isinstance(limit, Derived) or limit.is_all_tight or verdict.misses or expected.special:
        return verdict
    output = limit.output
    if output.fmt is None or output.fmt.bits < 16 or output.other is not None or not math.isfinite(output.extent.peak):
        return verdict
    if not expected.is_followed or expected.findings.is_elementwise:
        return verdict
    tested = Format.of(expected.dtype)
    least = tested.eps * (_LEAST_WORST * output.extent.peak + tested.tiny)
    worst = _worst_error(output)
    is_far = expected.needs_ceiling and worst > max(TIMES_THE_WORST * least, noise)
    if not (is_far or math.isinf(worst)) or (of_eager := _errors_of_eager(eager(), output)) is None:
        return verdict
    if math.isinf(worst):
        miss = _nonfinite(output)
    elif in_fp32:
        miss = _beyond(output, _ceiling_in_fp32(key, expected, least), noise)
    else:
        miss = _beyond(output, _ceiling(key, expected, max(least, float(of_eager.max()))), noise)
    if miss is None:
        return verdict
    return replace(verdict, grade="outside", ratio=miss.ratio, misses=[miss], is_over_ceiling=True)


def _worst_error(output: Output) -> float:
    """Infinite if a value is not finite."""
    worst = 0.0
    for block in output.blocks():
        lowest, highest = fetch(*block.towards.aminmax())
        worst = math.inf if math.isnan(highest) else max(worst, highest, -lowest)
    return worst


def _errors_of_eager(eager: Tensor | None, output: Output) -> Tensor | None:
    """None unless eager torch has a number for every element."""
    if eager is None or eager.shape != output.shape or not eager.isfinite().all():
        return None
    return (eager.reshape(-1).to(output.reference) - output.reference).abs_()


def _nonfinite(output: Output) -> Miss | None:
    """Near the end of the format's range, an allowed error may overflow."""
    assert output.fmt is not None
    got, want = output.got.double(), output.reference
    positions = (~got.isfinite() & (want.abs() <= output.fmt.max / 2)).nonzero().flatten()
    if not len(positions):
        return None
    first = int(positions[0])
    value, right = fetch(got[first], want[first])
    symptoms = Symptoms(len(positions), overflow=bool(got[positions].isinf().all()))
    return Miss("nonfinite", index_of(first, output.shape), value, right, None, math.inf, symptoms)


def _ceiling(key: Key, expected: Expectation[Key], at_least: float) -> Tensor | None:
    """How far each element may be off. None if the emulated kernels cannot tell."""
    if (spread := expected.spread_on_any_values(key)) is None or _is_ill_conditioned(expected):
        return None
    # It covers what no rounding of a result shows, such as a ReLU of a sum that cancels exactly.
    in_fp32 = expected.bound(key, "fp32").double().nan_to_num(posinf=0.0)
    return torch.maximum(_above(spread, at_least), in_fp32)


def _ceiling_in_fp32(key: Key, expected: Expectation[Key], at_least: float) -> Tensor | None:
    """Eager torch and the usual ensemble round the scores, and large ones then decide which key is attended to."""
    if (spread := expected.spreads_in_fp32.get(key)) is None:
        return None
    return _above(spread, at_least)


def _above(spread: Spread, at_least: float) -> Tensor:
    """The ceiling that these emulated kernels give."""
    jumps = spread.reference.new_zeros(()) if spread.jumps is None else spread.jumps.reshape(-1).double()
    return 2 * jumps + TIMES_THE_WORST * max(at_least, _worst_emulated(spread))


def _is_ill_conditioned(expected: Expectation[Key]) -> bool:
    """Then a rounding may hit a pole, as when the values before a norm all round to one number."""
    for key in expected.outputs:
        spread = expected.spread_on_any_values(key)
        if spread is not None and _worst_emulated(spread) > _ILL_CONDITIONED * expected.extent(key).peak:
            return True
    return False


def _worst_emulated(spread: Spread) -> float:
    return max(float(errors.abs().max()) for errors in spread.errors)


def _beyond(output: Output, ceiling: Tensor | None, noise: float) -> Miss | None:
    if ceiling is None:
        return None
    ceiling = ceiling.clamp(min=noise).expand_as(output.reference)
    got, want = output.got.double(), output.reference
    ratios = (got - want).abs_().div_(ceiling)
    at = int(ratios.argmax())
    if (ratio := float(ratios[at])) <= 1:
        return None
    symptoms = Symptoms(int((ratios > 1).sum()))
    value, right, allowed = fetch(got[at], want[at], ceiling[at])
    return Miss("accuracy", index_of(at, output.shape), value, right, allowed, ratio, symptoms)
