"""An output's resolution: the smallest relative error, in all its elements alike, that would have failed."""

import math

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import WHOLE, cut
from ..numerics.spacing import elements, operand, ulp
from ..oracle.expectation import Expectation, Key
from ..oracle.roundoff import BEYOND_FP32, OPERANDS
from .limits import Derived, Limit
from .ratios import is_loose, is_unbounded
from .records import Verdict
from .statistics import LEAST_SLICE, evidence_of_whole

# So fine a resolution is not worth further runs of the reference.
FINE_ENOUGH = 0.02
_MOST_ELEMENTS = 2**12


def resolution(
    verdict: Verdict,
    got: Tensor,
    key: Key,
    expected: Expectation[Key],
    widest: str,
    *,
    other: Tensor | None = None,
    stochastic: bool = False,
    start: Tensor | None = None,
) -> float | None:
    """Of a float output that passed. None if not even twice the right values would fail.

    A wrong output would be held to the `widest` bound that is allowed, though this one may have met a tighter one.
    Given a parameter's `start`, the error is relative to its update.
    """
    if verdict.details is None or not verdict.elements:
        return None
    reference, fmt = expected.values[key], Format.of(got.dtype)
    evidence, thorough = verdict.evidence, expected.thorough_for(widest)
    may_widen = thorough is not expected and expected.affords_ensemble and verdict.level != "explicit"
    is_thorough = may_widen and _needs_whole_ensemble(verdict, expected, widest)
    if is_thorough:
        expected = thorough
        evidence = evidence and evidence_of_whole(got, other, key, expected)
    stride = verdict.elements // _MOST_ELEMENTS + 1
    some = WHOLE if stride == 1 else slice(None, None, stride)
    values = cut(reference, some)
    changes = values if start is None else values - cut(elements(start), some).to(values.device).double()
    sides = 2 if other is not None else 1

    def by_bound(allowed: Tensor) -> float:
        return sides * _least_share(allowed, values, changes, fmt, ulps=2 if stochastic else 1)

    limit: Limit = verdict.details.limit
    if verdict.level == "explicit":
        least = by_bound(limit.allowed(some))
        return least if least < 1 else None
    is_widest = verdict.level == "low" and not is_thorough
    bound = limit.bound if is_widest and isinstance(limit, Derived) else expected.bound(key, widest)
    least = by_bound(cut(bound, some))
    may_emulate = evidence is None and widest in ("low", OPERANDS) and start is None and not got.is_complex()
    if may_emulate and least > FINE_ENOUGH and is_loose(bound, reference, expected.dtype):
        evidence = evidence_of_whole(got, other, key, expected)
    if evidence is not None and start is None:
        # The statistics are asked only once an element has missed the fp32 bound, if there is one. A wider one that
        # costs no run can only make the figure coarser.
        tightest = expected.bound(key, BEYOND_FP32 if expected.can_spare_fp32(key) else "fp32")
        is_always_asked = expected.findings.marked_eps or is_unbounded(tightest)
        by_tightest = 0.0 if is_always_asked else by_bound(cut(tightest, some)) / 2
        least = min(least, max(evidence.resolution, by_tightest))
    return least if least < 1 else None


def _needs_whole_ensemble(verdict: Verdict, expected: Expectation[Key], widest: str) -> bool:
    """One emulated kernel may be nearly right in a few elements by chance, and it tips none of a router's decisions.

    Without a tape, the runs for a router could not wait until the figure is read, and would slow every pass.
    """
    return verdict.elements < LEAST_SLICE or (expected.may_select_others and expected.replays_at(widest))


def _least_share(bound: Tensor, values: Tensor, changes: Tensor, fmt: Format, ulps: int) -> float:
    """A relative error fails as soon as it takes one element out of its bound."""
    sizes = values.abs()
    shares = torch.add(bound, ulp(sizes, fmt), alpha=ulps).div_(changes.abs())
    is_in_range = sizes.le_(operand(fmt.max / 2, sizes))
    return shares.div_(is_in_range).nan_to_num_(nan=math.inf, posinf=math.inf).min().item()
