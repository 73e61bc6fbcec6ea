"""A test suite's audit, for the terminal and as `audit.html`."""

import math
from pathlib import Path

from ..results.audit import AUDIT, Audit, Site, audit_text
from ..results.figures import number, percent
from ..results.run import replace_file
from . import terminal
from .audit_changes import Changes
from .page import filled
from .tables import Row

PAGE = "audit.html"
COLUMNS = ["site", "dtype", "calls", "rtol", "atol", "error", "uses", "catches"]
LEGEND = (
    "error: the largest difference seen; uses: the largest share of the tolerance taken; "
    "catches: the smallest uniform error that would fail"
)
_TEMPLATE = "harness.assert_accurate(op, *inputs, reference=reference)"
_SHOWN = 10


def weakest_first(audit: Audit) -> list[Site]:
    def rank(site: Site) -> tuple[object, ...]:
        catches = -1.0 if site.catches is None else site.catches
        return not site.discarded, not site.cannot_fail, not site.is_partly_blind, -catches, site.key

    return sorted(audit.sites, key=rank)


def where(site: Site) -> str:
    return f"{site.places[0].file}:{site.places[0].line}"


def _share(value: float | None) -> str:
    if value is None:
        return ""
    return "0" if value == 0 else percent(value) if value < 100 else "inf" if math.isinf(value) else f"{value:.0e}"


def row(site: Site) -> Row:
    figures = [number(site.rtol), number(site.atol), number(site.error), _share(site.used)]
    catches = "any" if site.catches == 0 else _share(site.catches)
    if site.cannot_fail and (site.discarded or site.same_tensor):
        catches = "nothing"
    return [where(site), site.dtype, str(site.comparisons), *(figures if site.measured else [""] * 4), catches]


def findings(site: Site) -> list[str]:
    def times(count: int) -> str:
        return "" if count == site.measured else f" in {count} of {site.measured} comparisons"

    verdict, found = "cannot fail" if site.cannot_fail else "cannot always fail", []
    if site.discarded:
        false = f", and it was False{times(site.failed)}" if site.failed else ""
        found.append(f"cannot fail: the result of allclose is thrown away{false}")
    elif site.failed:
        found.append(f"failed{times(site.failed)}")
    if site.same_tensor:
        found.append(f"{verdict}: both sides are the same tensor{times(site.same_tensor)}")
    if site.zeros_pass:
        found.append(f"{verdict}: zeros would pass{times(site.zeros_pass)}")
    if site.is_near_limit:
        found.append(f"near its limit: it uses {percent(site.used)} of its tolerance, so another seed may fail it")
    if site.without_values:
        found.append(f"no finite values were compared{times(site.without_values)}")
    if site.against_zeros:
        found.append(f"compares with zeros{times(site.against_zeros)}, where only atol counts")
    if site.unmeasured:
        found.append(f"{site.unmeasured} of {site.comparisons} comparisons were not measured")
    return found


def details(site: Site) -> list[tuple[str, str]]:
    lines = [("code", site.places[0].text)]
    lines += [("via", f"{place.file}:{place.line}: {place.text}") for place in site.places[1:]]
    lines.append(("test", site.test))
    if (pair := site.tighter) is not None:
        lines.append(("tighter", f"rtol={pair.rtol:g}, atol={pair.atol:g}  # measured on this run, not derived"))
    if site.replacement:
        lines.append(("derived", site.replacement))
    elif site.tighter is not None:
        lines.append(("derived", f"{_TEMPLATE}  # fill in the names"))
    return lines


def totals(audit: Audit) -> list[str]:
    sites = audit.sites
    if not sites:
        lines = ["No test called torch.testing.assert_close, torch.allclose or numpy.testing.assert_allclose."]
    else:
        counts = {
            "cannot fail": sum(site.cannot_fail for site in sites),
            "cannot always fail": sum(site.is_partly_blind for site in sites),
            "near the limit": sum(site.is_near_limit for site in sites),
            "could be tighter": sum(site.tighter is not None for site in sites),
        }
        found = ", ".join(f"{count} {name}" for name, count in counts.items())
        lines = [f"{sum(site.comparisons for site in sites)} comparisons in {len(sites)} sites and dtypes: {found}"]
    return lines + [f"The audit is incomplete: {problem}" for problem in audit.problems]


def change_lines(changes: Changes) -> list[str]:
    lines = []
    for site, why in changes.regressions:
        lines.append(f"REGRESSION {why}" if site is None else f"REGRESSION {where(site)} [{site.dtype}]: {why}")
    counts = f"{len(changes.regressions)} regressed, {changes.new} new, {changes.absent} did not run"
    return [*lines, f"Against the baseline: {counts}"]


def _entry(site: Site) -> str:
    title = f"{where(site)} [{site.dtype}]: {'; '.join(findings(site)) or f'catches {row(site)[-1]}'}"
    return "\n".join([title, *(f"  {label:<8}{text}" for label, text in details(site))])


def as_text(audit: Audit, changes: Changes | None, *, everything: bool) -> str:
    """Unless it shows `everything`, the weakest sites and those nearest their limits."""
    sites = weakest_first(audit)
    shown = sites
    if not everything:
        nearest = sorted((site for site in sites[_SHOWN:] if site.is_near_limit), key=lambda site: -site.used)
        shown = sites[:_SHOWN] + nearest[: _SHOWN // 2]
    parts = [_entry(site) for site in shown if findings(site) or site.tighter]
    if shown:
        rest = f"\n{len(sites) - len(shown)} more are in {PAGE}, and shown with -v" if len(shown) < len(sites) else ""
        parts.append(f"{terminal.table(COLUMNS, list(map(row, shown)))}\n({LEGEND}){rest}")
    parts.append("\n".join(totals(audit) + ([] if changes is None else change_lines(changes))))
    return terminal.printable("\n\n".join(parts))


def as_html(audit: Audit, changes: Changes | None) -> str:
    rows = [(site, row(site), findings(site), details(site)) for site in weakest_first(audit)]
    lines = totals(audit) + ([] if changes is None else change_lines(changes))
    return filled("audit", lines=lines, columns=COLUMNS, legend=LEGEND, rows=rows)


def write_audit(audit: Audit, changes: Changes | None, out: Path, *, with_data: bool) -> list[str]:
    """Returns the names of the files."""
    out.mkdir(parents=True, exist_ok=True)
    # A test's id may hold what UTF-8 cannot.
    texts = {PAGE: as_html(audit, changes).encode(errors="backslashreplace").decode()}
    if with_data:
        texts[AUDIT] = audit_text(audit)
    for name, text in texts.items():
        replace_file(out / name, text)
    return list(texts)
