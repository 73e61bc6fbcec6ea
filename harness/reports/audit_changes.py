"""What has become weaker since an earlier audit."""

from typing import NamedTuple

from ..results.audit import Audit, Site
from ..results.figures import percent

# A tolerance that a test computes from its data varies a little between runs.
_WIDER = 1.25
# The largest of this many random values hardly ever varies by this factor.
_ENOUGH_ELEMENTS, _COARSER = 32, 4


class Changes(NamedTuple):
    regressions: list[tuple[Site | None, str]]
    new: int
    absent: int  # the baseline's sites that did not run


def against(baseline: Audit, audit: Audit) -> Changes:
    earlier = {site.key: site for site in baseline.sites}
    keys = {site.key for site in audit.sites}
    earlier |= _edited(
        [s for s in baseline.sites if s.key not in keys], [s for s in audit.sites if s.key not in earlier]
    )
    regressions: list[tuple[Site | None, str]] = []
    for site in audit.sites:
        if why := _regression(earlier.get(site.key), site):
            regressions.append((site, why))
    matched = len(keys & earlier.keys())
    if earlier and not matched:
        regressions.append((None, "none of the baseline's assertions ran, so nothing was compared"))
    return Changes(regressions, len(keys) - matched, len(baseline.sites) - matched)


def _edited(gone: list[Site], new: list[Site]) -> dict[tuple[str, ...], Site]:
    """Where a test has lost as many sites as it has gained, they are the same ones, in order."""
    by_test: dict[tuple[str, ...], tuple[list[Site], list[Site]]] = {}
    for side, sites in enumerate((gone, new)):
        for site in sorted(sites, key=lambda site: [place.line for place in site.places]):
            test = site.places[0].file, site.places[0].scope, site.dtype
            by_test.setdefault(test, ([], []))[side].append(site)
    found: dict[tuple[str, ...], Site] = {}
    for lost, gained in by_test.values():
        if len(lost) == len(gained):
            found |= {site.key: old for site, old in zip(gained, lost, strict=True)}
    return found


def _regression(old: Site | None, new: Site) -> str:
    if old is None:
        return "it is new, and cannot fail" if new.cannot_fail else ""
    if new.discarded and not old.discarded:
        return "its result is now thrown away"
    # A site that was blind in some tests is blind in all of a run that selects only those.
    if new.cannot_fail and not (old.cannot_fail or (old.is_partly_blind and new.comparisons < old.comparisons)):
        return "it can no longer fail"
    if not old.measured or not new.measured:
        return ""
    is_wider = new.rtol > _WIDER * old.rtol or new.atol > _WIDER * old.atol
    is_traded = new.rtol < old.rtol or new.atol < old.atol
    is_coarser = (new.catches or 0.0) > _WIDER * (old.catches or 0.0)
    if is_wider and (is_coarser or not is_traded):
        before, after = (f"rtol={site.rtol:.3g}, atol={site.atol:.3g}" for site in (old, new))
        return f"its tolerance grew from {before} to {after}"
    is_steady = min(old.fewest_elements, new.fewest_elements) >= _ENOUGH_ELEMENTS
    if is_steady and old.catches and new.catches and new.catches > _COARSER * old.catches:
        return f"it caught an error of {percent(old.catches)}, and now only one of {percent(new.catches)}"
    return ""
