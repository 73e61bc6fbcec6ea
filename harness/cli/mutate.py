"""`harness mutate`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer
from tabulate import tabulate

from .. import outcome
from ..options import Options
from ..plan import Check
from ..reports.terminal import printable
from ..results import Result
from ..spec.vocabulary import OP_MUTANTS, OPTIMIZER_MUTANTS
from .pool import Pool
from .selection import selected_checks


def mutate(paths: Sequence[Path], options: Options, keyword: str | None, workers: str) -> int:
    checks = [check for check in selected_checks(paths, options, keyword) if check.comparison == "precision"]
    with Pool(options, workers, checks) as pool:
        plain = pool.run("checking", checks)
        sound = [c for c, r in zip(checks, plain, strict=True) if r.status in ("passed", "known", "inconclusive")]
        mutants = [replace(check, mutant=name) for check in sound for name in _names(check)]
        results = pool.run("mutating", mutants)
    found: dict[str, dict[str, list[str]]] = {check.id: {} for check in sound}
    for mutant, result in zip(mutants, results, strict=True):
        found[mutant.id].setdefault(_fate(result), []).append(str(mutant.mutant))
    rows = [
        [name, len(fates.get("caught", ())), *(", ".join(fates.get(fate, ())) for fate in ("survived", "no effect"))]
        for name, fates in found.items()
    ]
    lines = [tabulate(rows, ["check", "caught", "survived", "changed nothing"], maxcolwidths=50), ""] if rows else []
    lines += [line for check in sound for line in _survivors(check, found[check.id])]
    lines += [
        f"{m.id}, {m.mutant}: not tried: {r.reason}"
        for m, r in zip(mutants, results, strict=True)
        if _fate(r) == "not tried"
    ]
    left = [r for r in plain if r.id not in found and not (r.status == "skipped" and r.kind == "device")]
    lines += [f"{result.id}: not mutated, since it is {result.status} as it stands: {result.reason}" for result in left]
    fates = list(map(_fate, results))
    lines.append(f"{fates.count('caught')} faults caught, {fates.count('survived')} survived, in {len(sound)} checks")
    typer.echo(printable("\n".join(lines)))
    code = outcome.exit_code(plain, ())
    if code in (outcome.BAD_INPUT, outcome.FAILED) or "survived" in fates:
        return max(code if code == outcome.BAD_INPUT else 0, outcome.FAILED)
    return outcome.OK if "caught" in fates else outcome.NOT_JUDGED


def _names(check: Check) -> tuple[str, ...]:
    return OPTIMIZER_MUTANTS if check.kind == "optimizer" else OP_MUTANTS


def _fate(result: Result) -> str:
    """An error says nothing of the check: the subject could not take the changed inputs."""
    if result.status in ("error", "skipped"):
        return "not tried"
    return "caught" if result.status == "failed" else "no effect" if result.kind == "unchanged" else "survived"


def _survivors(check: Check, fates: dict[str, list[str]]) -> list[str]:
    if "survived" not in fates:
        return []
    outputs = ["out", "grad", *check.case.outputs]
    if any(not check.tolerance(name).derived and not check.tolerance(name).exact for name in outputs):
        advice = "tighten its tolerance, or remove it to get a derived one"
    elif check.case.known:
        advice = "a known entry may be too wide"
    elif check.intermediates.forward == "low" and check.dtype != "fp32":
        advice = "intermediates: low allows that; harness.low in the reference is tighter"
    else:
        advice = "its bound is wide at these inputs"
    return [f"SURVIVED {check.id}: {', '.join(fates['survived'])}; {advice}"]
