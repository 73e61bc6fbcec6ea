"""What only a whole run can tell: whether its parts fit, which `known` entries are stale, and the exit code."""

from collections.abc import Mapping, Sequence

from ..errors import CaseError, Problem
from ..spec.vocabulary import device_type
from .result import Result
from .run import Run, Shard

OK, FAILED, BAD_INPUT, NOT_JUDGED, INTERRUPTED = 0, 1, 2, 3, 130


def mark_stale(results: Sequence[Result], strict: bool, depth: str) -> list[Result]:
    """An entry is stale if samples in its scope ran, and no check of the run had a failure that it accepts."""
    if depth == "quick":
        # It leaves out most sizes, values and layouts, and so most triggers.
        return list(results)
    # A check that stopped early may not have reached the samples that fail.
    stopped = {result.case for result in results if result.status == "error"}
    alive = set()
    for result in results:
        alive |= {(result.case, use.entry) for use in result.known if use.matched or result.case in stopped}
    marked = []
    for result in results:
        uses = [use.model_copy(update={"stale": (result.case, use.entry) not in alive}) for use in result.known]
        notes = [
            f"stale known entry {use.entry + 1}, since its samples pass: {use.reason}" for use in uses if use.stale
        ]
        update: dict[str, object] = {"known": uses}
        if notes:
            # Reading a result's notes makes it explain itself, which may still wait.
            update["notes"] = [*result.notes, *notes]
        if notes and strict and result.status not in ("failed", "error"):
            update |= {"status": "failed", "kind": "stale", "reason": notes[0]}
        marked.append(result.model_copy(update=update))
    return marked


def is_judged(result: Result) -> bool:
    return result.status in ("passed", "failed", "known")


def unmet(results: Sequence[Result], required: Sequence[str]) -> list[str]:
    """The required devices on which nothing was judged."""
    judged = {device_type(result.device) for result in results if is_judged(result)}
    return [device for device in required if device_type(device) not in judged]


def shortfalls(results: Sequence[Result], required: Sequence[str]) -> list[str]:
    """Why a run without a failure is still not green."""
    lines = [f"device {device} is required, and no check was judged on it" for device in unmet(results, required)]
    return lines if any(map(is_judged, results)) else [*lines, "nothing was judged"]


def exit_code(results: Sequence[Result], required: Sequence[str]) -> int:
    if any(result.status == "error" and result.kind in ("case", "recording") for result in results):
        return BAD_INPUT
    if any(result.status in ("failed", "error") for result in results):
        return FAILED
    return NOT_JUDGED if shortfalls(results, required) else OK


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
        results = mark_stale(results, shards[0].strict, runs[0].environment.depth) if complete else results
    environment, recorded = runs[0].environment, None
    for run in runs:
        environment = environment.merged(run.environment)
        recorded = recorded.merged(run.recorded) if recorded and run.recorded else recorded or run.recorded
    deferred = {case: depth for run in runs for case, depth in run.deferred.items()}
    return Run(
        started=min((run.started for run in runs if run.started), default=""),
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
