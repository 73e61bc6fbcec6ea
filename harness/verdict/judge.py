"""One output of one sample against its expectation: the grade that it earns, and where it misses its promise."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..numerics.formats import Format, dtype_name
from ..numerics.pieces import Extent, in_blocks
from ..numerics.spacing import ulp
from ..oracle.expectation import Expectation, Key
from ..oracle.roundoff import BEYOND_FP32, EXACT_IN_FP32, NEARLY_EXACT, OPERANDS
from ..oracle.spread import Spread
from ..spec.parts import Tolerance
from .limits import Derived, Explicit, Limit
from .means import BiasTest, may_lean
from .misses import Miss, Symptoms, find_misses
from .output import Output
from .profile import largest_error
from .ratios import is_loose, is_unbounded
from .records import Details, Verdict
from .statistics import GAIN, Fresh, Statistic, evidence_of, failing_statistic, looked_into, no_fresh_samples

# By an output's dtype.
_TIGHT_LEVELS = {torch.bfloat16: NEARLY_EXACT, torch.float16: NEARLY_EXACT, torch.float32: EXACT_IN_FP32}
_IF_TIES = (
    "but many values tie, as the logits of padded tokens do, and the kernel may rightly pick others among them; "
    "mask those tokens, or use inputs that do not tie"
)


def judge(
    got: Tensor,
    key: Key,
    expected: Expectation[Key],
    tolerance: Tolerance,
    promise: str,
    *,
    other: Tensor | None = None,
    gradient: bool = False,
    bias: bool = False,
    stochastic: bool = False,
    fresh: Fresh = no_fresh_samples,
) -> Verdict:
    """Judges `got` against the reference or, given `other`, against that second implementation."""
    stochastic = stochastic and got.element_size() <= 2
    narrow = tolerance.derived and expected.bound_dtype == torch.float32
    output = Output(got, key, expected, other, stochastic=stochastic, narrow=narrow)
    levels = _levels_without_16_bits(expected)
    if expected.dtype.itemsize <= 2:
        levels.append(OPERANDS if promise == OPERANDS else "low")
    promised = levels[-1] if promise == "low" else promise if promise in levels else "fp32"

    sweeps: dict[str, _Sweep] = {}
    grade = "outside"
    for_fp32 = _stand_in_for_fp32(output, key, expected)
    for level in levels:
        widest = Derived(output, key, expected, for_fp32 if level == "fp32" else level)
        sweep = sweeps[level] = _sweep(widest, to_the_end=tolerance.derived and level == promised)
        if not sweep.failing:
            grade = "exact" if sweep.is_exact else level
            break
    if tolerance.derived:
        sweep = sweeps.get(promised, sweep)
    else:
        keeps_signs = expected.findings.only_moves and not gradient
        sweep = _sweep(Explicit(output, tolerance, keeps_signs=keeps_signs), to_the_end=True)

    limit = sweep.limit
    details = Details(limit, widest, input_elements=expected.input_elements)
    elements = output.reference.numel()
    found = Verdict(dtype_name(got.dtype), grade, sweep.ratio, limit.level, elements, sweep.verified, details)
    if sweep.failing:
        found.misses = find_misses(limit, sweep.failing)
        found.ratio = max(miss.ratio for miss in found.misses)
    # The limits on mean errors are those of the wider bound.
    details.has_shares = not found.misses and other is None and output.fmt is not None and limit.level != OPERANDS
    # Nearly equal values err alike on the grid of a small format.
    details.has_shares &= not expected.findings.marked_eps
    if found.level == for_fp32:
        found.level = "fp32"
    if found.level == OPERANDS:
        # Results know only the three promises.
        found.level = "low"
        found.grade = "low" if found.grade == OPERANDS else found.grade

    may_emulate = got.is_floating_point() and expected.rounds_coarsely and not found.misses
    if may_emulate and isinstance(limit, Derived) and _needs_ensemble(found, limit, expected):
        found.evidence = evidence_of(got, other, key, expected)
    if found.evidence is not None:
        bias = bias and not _is_noisy(key, expected)
        if not expected.is_rough and (worst := failing_statistic(found.evidence, fresh)) is not None:
            spread = expected.spreads[key]
            _hold_against(found, looked_into(worst, got, other, spread), key, spread)

    findings = expected.findings
    if bias and got.is_floating_point() and got.element_size() <= 2 and other is None and _can_show_bias(expected):
        fewest = findings.fewest_with_backward if gradient else findings.fewest_roundings
        # Only under `low` can outputs share the rounding of a step before the last.
        is_independent = stochastic and promise != "low"
        test = BiasTest(expected.values[key], None, math.inf if is_independent else fewest, expected.is_deep)
        if for_fp32 == NEARLY_EXACT:
            test = test._replace(bound=widest.bound)
        elif for_fp32 == "fp32" or may_lean(output, test):
            test = test._replace(bound=expected.bound(key, "fp32"))
        details.bias_test = test
    return found


def _hold_against(found: Verdict, failing: Statistic, key: object, spread: Spread) -> None:
    detail = failing.describe(key)
    if failing.name == GAIN and spread.gain_of_ties() > max(0.0, abs(failing.value) - failing.limit):
        found.doubt = f"{detail}, {_IF_TIES}"
        return
    found.grade, found.ratio = "outside", failing.ratio
    symptoms = Symptoms(worst_slice=failing.slice)
    found.misses = [Miss("accuracy", None, None, None, failing.limit, failing.ratio, symptoms, failing.name, detail)]


def against_fp32(got: Tensor, key: Key, expected: Expectation[Key]) -> tuple[float, float]:
    """The ratio of a float output that is held to the `fp32` bound, or to that of `tf32`, and its largest error."""
    output = Output(got, key, expected, None, stochastic=False, narrow=expected.bound_dtype == torch.float32)
    levels = _levels_without_16_bits(expected)
    if got.numel() and expected.may_be_nearly_exact:
        levels.insert(0, NEARLY_EXACT)
    for level in levels:
        limit = Derived(output, key, expected, level)
        sweep = _sweep(limit, to_the_end=level == levels[-1], graded=False)
        if not sweep.failing:
            break
    return sweep.ratio, largest_error(limit)


def _levels_without_16_bits(expected: Expectation[Key]) -> list[str]:
    return ["fp32", "tf32"] if expected.tf32 else ["fp32"]


def _can_show_bias(expected: Expectation[Key]) -> bool:
    """Rounded weights make a right kernel lean, and so do the few factors with which a chunk's terms cancel."""
    return not expected.findings.has_fixed_weights and expected.excess_of_chunks == 1


def _stand_in_for_fp32(output: Output, key: Key, expected: Expectation[Key]) -> str:
    """The level of a cheaper bound that settles whether it meets that one, or else `fp32`.

    A kernel that rounds only its result is mostly far inside it, and one for tensor cores far outside.
    """

    def misses(level: str) -> bool:
        return bool(_sweep(Derived(output, key, expected, level), to_the_end=False, graded=False).failing)

    tight = _TIGHT_LEVELS.get(output.got.dtype)
    if tight is not None and output.got.numel() and expected.may_be_nearly_exact and not misses(tight):
        return tight
    return BEYOND_FP32 if expected.can_spare_fp32(key) and misses(BEYOND_FP32) else "fp32"


@dataclass
class _Sweep:
    """What one pass over an output's blocks finds."""

    limit: Limit
    ratio: float = 0.0
    is_exact: bool = True
    verified: int = 0
    failing: list[slice] = field(default_factory=list)


def _sweep(limit: Limit, *, to_the_end: bool, graded: bool = True) -> _Sweep:
    """Unless `to_the_end`, it stops at the first block that fails."""
    found = _Sweep(limit, is_exact=graded)
    for block in limit.output.blocks():
        ratio = limit.worst(block)
        found.ratio = max(found.ratio, ratio)
        if not ratio <= 1:
            limit.is_missed = True
            found.failing.append(block.span)
            if not to_the_end:
                break
        if graded:
            found.is_exact = found.is_exact and ratio == 0 and block.is_exact()
            found.verified += limit.count_verified(block)
    return found


def _needs_ensemble(found: Verdict, limit: Derived, expected: Expectation[Key]) -> bool:
    output = limit.output
    if expected.findings.marked_eps and is_loose(limit.bound, output.reference, expected.dtype):
        return True
    if expected.findings.has_marker and not expected.findings.has_marker_and_kink and found.verified_share < 0.5:
        return True
    if found.level != "low":
        return not limit.is_finite and is_unbounded(limit.bound)
    if not is_loose(limit.bound, output.reference, expected.dtype):
        return False
    if expected.is_deep or found.verified_share < 0.5:
        return True
    # The bound of a shallow op finds a wrong slice, and neither other statistic fails so small an error.
    errors = Extent.of_blocks(block.target - block.y for block in output.blocks())
    return errors.rms > Format.of(expected.dtype).eps / 2 * output.extent.rms


def _is_noisy(key: Key, expected: Expectation[Key]) -> bool:
    """Half an ulp of bias cannot show among errors of many ulps."""
    fmt, reference = Format.of(expected.dtype), expected.values[key]
    noisy = 0.0
    for r, sigma in in_blocks(reference, expected.spreads[key].sigma):
        noisy += ulp(r, fmt, 4).lt_(sigma).sum().item()
    return noisy > reference.numel() / 2
