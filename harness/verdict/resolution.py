"""An output's resolution: the smallest relative error, in all its elements alike, that would have failed."""

import numpy as np
from torch import Tensor

from ..numerics.formats import Array, Format, flat_array
from ..oracle.expectation import Expectation, Key
from ..oracle.roundoff import OPERANDS
from .ratios import is_loose, is_unbounded
from .records import Verdict
from .statistics import LEAST_SLICE, evidence_of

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
    reference, fmt = expected.old_values[key], Format.of(got.dtype)
    evidence, thorough = verdict.evidence, expected.thorough_for(widest)
    is_rough = thorough is not expected
    is_few = is_rough and expected.affords_ensemble and reference.size < LEAST_SLICE and verdict.level != "explicit"
    if is_few:
        # One emulated kernel may be nearly right in so few elements by chance.
        expected = thorough
        evidence = evidence and evidence_of(got, other, key, expected)
    is_widest = verdict.level in ("low", "explicit") and not is_few
    bound = verdict.allowed if is_widest else expected.old_bound(key, widest)
    changes = reference if start is None else reference - flat_array(start)
    sides = 2 if other is not None else 1

    def by_bound(allowed: Array) -> float:
        return sides * _least_share(allowed, reference, changes, fmt, ulps=2 if stochastic else 1)

    with np.errstate(all="ignore"):
        least = by_bound(bound)
        may_emulate = evidence is None and verdict.level != "explicit" and widest in ("low", OPERANDS)
        if may_emulate and least > FINE_ENOUGH and start is None and not got.is_complex():
            evidence = evidence_of(got, other, key, expected) if is_loose(bound, reference, expected.dtype) else None
        if evidence is not None and start is None:
            # The statistics are asked only once an element has missed the fp32 bound, if there is one.
            tightest = expected.old_bound(key, "fp32")
            least = min(least, max(evidence.resolution, 0.0 if is_unbounded(tightest) else by_bound(tightest) / 2))
    return least if least < 1 else None


def _least_share(bound: Array, reference: Array, changes: Array, fmt: Format, ulps: int) -> float:
    """A relative error fails as soon as it takes one element out of its bound."""
    stride = reference.size // _MOST_ELEMENTS + 1
    sizes, changes = np.abs(reference[::stride]), np.abs(changes[::stride])
    shares = (bound[::stride] + ulps * fmt.ulp(sizes)) / changes
    return float(shares.min(initial=np.inf, where=(changes > 0) & (sizes <= fmt.max / 2)))
