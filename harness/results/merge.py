"""Puts the parts of a run together again."""

from collections.abc import Mapping

from ..errors import CaseError, Problem
from . import outcome
from .result import Result
from .run import Run, Shard


def merged(parts: Mapping[str, Run]) -> Run:
    """One run from shards, or from runs of different checks, by their names. Raises CaseError if they do not fit."""
    if problems := _mismatches(parts):
        raise CaseError(problems)
    runs = list(parts.values())
    if len(runs) == 1 and runs[0].shard is None:
        return runs[0]
    shards = [run.shard for run in runs if run.shard is not None]
    count, present = shards[0].count if shards else 0, {shard.index for shard in shards}
    missing = [f"{index}/{count}" for index in range(1, count + 1) if index not in present]
    missing += [name for run in runs for name in run.missing_shards]
    complete = not missing and all(run.complete for run in runs)
    results = _results(parts)
    if shards:
        positions: dict[str, int] = {}
        for run, shard in zip(runs, shards, strict=True):
            positions.update(zip((result.id for result in run.results), shard.positions, strict=False))
        results.sort(key=lambda result: positions.get(result.id, 0))
        # Only all shards together can tell that nothing matches a `known` entry.
        results = outcome.mark_stale(results, shards[0].strict) if complete else results
    environment, recorded = runs[0].environment, None
    for run in runs:
        environment = environment.merged(run.environment)
        recorded = recorded.merged(run.recorded) if recorded and run.recorded else recorded or run.recorded
    deferred = {case: depth for run in runs for case, depth in run.deferred.items()}
    return Run(
        complete=complete,
        missing_shards=missing,
        environment=environment,
        recorded=recorded,
        deferred=deferred,
        unrecorded=sorted({name for run in runs for name in run.unrecorded} - {result.case for result in results}),
        results=results,
    )


def _mismatches(parts: Mapping[str, Run]) -> list[Problem]:
    (first_name, first), problems = next(iter(parts.items())), []
    seen: dict[int, str] = {}
    for name, run in parts.items():
        ours, theirs = run.shard, first.shard
        message = ""
        if differing := [k for k in ("seed", "depth") if getattr(run.environment, k) != getattr(first.environment, k)]:
            message = f"it was run with another --{differing[0]} than {first_name}"
        elif (ours and ours.count) != (theirs and theirs.count):
            message = f"it is {_label(ours)}, and {first_name} is {_label(theirs)}"
        elif ours and theirs and ours.plan != theirs.plan:
            message = f"it is a shard of other cases, code or options than {first_name}"
        elif ours and seen.setdefault(ours.index, name) != name:
            message = f"it is {_label(ours)}, and so is {seen[ours.index]}"
        if message:
            problems.append(Problem(message, file=name))
    return problems


def _label(shard: Shard | None) -> str:
    return "no shard" if shard is None else f"shard {shard.index}/{shard.count}"


def _results(parts: Mapping[str, Run]) -> list[Result]:
    """A check that one machine skipped may have run on another. Two verdicts on one check are refused."""
    chosen: dict[str, tuple[str, Result]] = {}
    for name, run in parts.items():
        for result in run.results:
            if result.id not in chosen or chosen[result.id][1].status == "skipped":
                chosen[result.id] = name, result
            elif result.status != "skipped":
                raise CaseError([Problem(f"{result.id} was also run in {chosen[result.id][0]}", file=name)])
    return [result for _, result in chosen.values()]
