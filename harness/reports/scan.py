"""A model's scan, for the terminal and as `scan.html`."""

import math
from pathlib import Path

from ..results.figures import number, some
from ..results.run import replace_files
from ..results.scan import Layer, Range, ScanFields
from . import terminal
from .page import filled
from .tables import Row

DATA, PAGE = "scan.json", "scan.html"
ERRORS = {"own_error": "own error", "inherited_error": "inherited error", "impact": "impact"}
_LEADERS, _NAMED, _PLOT_WIDTH, _LEVELS = 5, 8, 96, "▁▂▃▄▅▆▇█"


class Scan(ScanFields):
    """What `harness.scan` returns. `str(scan)` is the terminal's view."""

    def __str__(self) -> str:
        return as_text(self)


def leaders(scan: Scan, error: str) -> list[Layer]:
    """The layers that have any of that error, worst first."""
    return sorted((x for x in scan.layers if getattr(x, error)), key=lambda layer: -getattr(layer, error))


def findings(scan: Scan) -> list[str]:
    lines = [f"{scan.model} in {scan.dtype} on {scan.device} is {number(scan.error)} from float64 ({scan.metric})."]
    if outside := [layer.name for layer in leaders(scan, "own_error") if layer.grade == "outside"]:
        lines.append(f"Less accurate than {scan.dtype} allows: {some(outside, _NAMED)}.")
    if scan.first_nonfinite is not None:
        lines.append(f"The first value that is not finite comes from {scan.first_nonfinite}.")
    for error, label in ERRORS.items():
        if worst := leaders(scan, error):
            lines.append(f"The largest {label} is at {worst[0].name}: {number(getattr(worst[0], error))}.")
    if scan.layers:
        nearest = min(scan.layers, key=lambda layer: layer.range.headroom)
        lines.append(
            f"The least headroom to overflow is a factor of {number(nearest.range.headroom)}, at {nearest.name}."
        )
    if scan.first_nonfinite_gradient is not None:
        lines.append(
            f"Without a loss scale, the first gradient that is not finite is at {scan.first_nonfinite_gradient}."
        )
    if scan.loss_scales is not None:
        lines.append("Loss scales from 2^{:.0f} to 2^{:.0f} work.".format(*map(math.log2, scan.loss_scales)))
    elif scan.has_loss:
        lines.append("No loss scale was found that keeps every gradient within the range.")
    if (keep := scan.keep) is not None:
        choice = f"keeping {', '.join(keep.modules) or 'nothing'} in {'fp64' if scan.dtype == 'fp32' else 'fp32'}"
        outcome = "is met by" if keep.reached else "was not met; the best found is"
        lines.append(f"The target of {number(keep.target)} {outcome} {choice}: a run gave {number(keep.error)}.")
    return lines + [f"Note: {note}." for note in scan.notes]


def unjudged(scan: Scan) -> list[str]:
    causes: dict[str, list[str]] = {}
    for name, cause in scan.unjudged.items():
        causes.setdefault(cause, []).append(name)
    return [f"{some(names, _NAMED)}: {cause}" for cause, names in causes.items()]


def columns(scan: Scan) -> list[str]:
    usual = ["layer", "op", "own error", "grade", "inherited error", "impact", "headroom", "underflow"]
    return [*usual, "gradient's headroom", "gradient's underflow"] if scan.has_loss else usual


def row(scan: Scan, layer: Layer) -> Row:
    def of(found: Range | None) -> Row:
        return ["", ""] if found is None else [number(found.headroom), f"{found.underflow:.1%}"]

    op = f"{layer.op} ({layer.calls} calls)" if layer.calls > 1 else layer.op
    errors = number(layer.own_error), layer.grade or "", number(layer.inherited_error), number(layer.impact)
    usual = [layer.name, op, *errors, *of(layer.range)]
    return usual + of(layer.gradient_range) if scan.has_loss else usual


def _by_depth(scan: Scan, error: str) -> str:
    """One character for each layer, or for the worst of some neighbours, on a logarithmic scale."""
    step = math.ceil(len(scan.layers) / _PLOT_WIDTH) or 1
    values = [getattr(layer, error) or 0.0 for layer in scan.layers]
    values = [max(values[start : start + step]) for start in range(0, len(values), step)]
    high = max((value for value in values if value < math.inf), default=0.0) or 1.0
    low = min(max(min((value for value in values if value > 0), default=high), high * 1e-6), high / 10)

    def level(value: float) -> str:
        if not 0 < value < math.inf:
            return "!" if value > 0 else " "
        return _LEVELS[round((len(_LEVELS) - 1) * max(math.log(value / low), 0) / math.log(high / low))]

    return f"{ERRORS[error]:<16}|{''.join(map(level, values))}| {number(low)} to {number(high)}"


def as_text(scan: Scan) -> str:
    chosen = {layer.name for error in ERRORS for layer in leaders(scan, error)[:_LEADERS]}
    shown = [layer for layer in scan.layers if layer.name in chosen or len(scan.layers) <= 3 * _LEADERS]
    title = f"The worst {len(shown)} of {len(scan.layers)} layers:\n" if len(shown) < len(scan.layers) else ""
    parts = [
        "Errors by depth, from the first layer to the last:\n" + "\n".join(_by_depth(scan, error) for error in ERRORS),
        title + terminal.table(columns(scan), [row(scan, layer) for layer in shown]),
        "\n".join(f"Not judged: {line}" for line in unjudged(scan)),
        "\n".join(findings(scan)),
    ]
    return terminal.printable("\n\n".join(filter(None, parts)))


def as_html(scan: Scan) -> str:
    rows = [(layer, row(scan, layer)) for layer in scan.layers]
    keys = {"findings": findings(scan), "unjudged": unjudged(scan), "columns": columns(scan), "rows": rows}
    return filled("scan", scan=scan, **keys)


def write_scan(scan: Scan, out: Path) -> None:
    replace_files({out / DATA: scan.to_json(indent=1) + "\n", out / PAGE: as_html(scan)})
