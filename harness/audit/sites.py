"""Turns a call site's figures into its stored record, with a tighter tolerance where they allow one."""

import math
from typing import Any

from ..results.audit import Site
from ..results.records import Pair
from ..spec.vocabulary import float_dtype
from .tally import MARGIN, Tally

# An assertion that catches this is as tight as the usual defaults, and is left alone.
_FINE, _FINE_IN_FP64 = 3e-5, 1e-6


def site(description: dict[str, Any], tally: Tally, test: str) -> Site:
    figures = {name: value for name, value in vars(tally).items() if name in Site.model_fields}
    has_scale = tally.least_peak < math.inf
    figures["catches"] = tally.catches if has_scale else None
    figures["fewest_elements"] = tally.fewest_elements if has_scale else 0
    dtype = " as ".join(map(_short, description["dtype"].split(" as ")))
    return Site(**{**description, "dtype": dtype}, **figures, tighter=_tighter(tally), test=test)


def _short(dtype: str) -> str:
    try:
        return float_dtype(dtype)
    except ValueError:
        return dtype


def _rounded_up(value: float) -> float:
    """To one digit."""
    nearest = float(f"{value:.0e}")
    if nearest >= value or not math.isfinite(value):
        return nearest
    return float(f"{nearest + 10 ** math.floor(math.log10(value)):.0e}")


def _tighter(tally: Tally) -> Pair | None:
    """One that every comparison meets with the margin, and that sees an error at least twice as small."""
    if tally.unmeasured or tally.failed or tally.same_tensor or tally.least_peak == math.inf:
        return None
    if tally.catches < (_FINE_IN_FP64 if tally.rounding < _FINE_IN_FP64 else _FINE):
        return None
    rounding = min(_rounded_up(tally.rounding), tally.least_rtol)
    needed, share = _rounded_up(tally.needed_atol), MARGIN * tally.used
    options = [(max(rounding, _rounded_up(share * tally.rtol)), _rounded_up(share * tally.atol))] if share else []
    # `needed_atol` counts on each comparison's own rtol, where that is below a few roundings.
    if rounding >= min(tally.rounding, tally.rtol):
        options.append((rounding, needed if share else min(needed, tally.least_atol)))
    tighter = [(rtol, atol) for rtol, atol in options if rtol <= tally.least_rtol and atol <= tally.least_atol]
    # The first kind only scales the tolerance, which may leave no room for another machine's rounding near zero.
    for rtol, atol in reversed(tighter):
        if rtol + atol / tally.least_peak < tally.catches / 2:
            return Pair(rtol=rtol, atol=atol)
    return None
