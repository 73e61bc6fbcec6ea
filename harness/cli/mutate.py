"""`harness mutate`."""

from collections import defaultdict
from enum import Enum, auto
from typing import Any

import typer
from tabulate import tabulate

from ..plan.check import CaseCheck, gradient_key, output_key
from ..reports.tables import lacks_device
from ..reports.terminal import printable
from ..results import outcome
from ..runner.runner import Answer
from ..runner.tasks import MutateTask, RunTask
from ..spec.option_text import parse_options
from ..tools.records import OpMutant, OptimizerMutant
from .arguments import Keyword, Paths, Workers, command
from .driving import counting, project_driver, worker_count
from .selection import selected_checks


class _Fate(Enum):
    CAUGHT = auto()
    SURVIVED = auto()
    NO_EFFECT = auto()
    NOT_TRIED = auto()


@command("dtype", "device", "backend", "depth", "seed", "timeout", "threads", "max_memory")
def mutate(paths: Paths = None, keyword: Keyword = None, workers: Workers = "auto", **flags: Any) -> int:
    """Plant faults in each subject, and list those that its check does not catch.

    The exit codes are those of harness run, and 1 if a fault survives.
    """
    options = parse_options(**flags)
    checks = [check for check in selected_checks(paths, options, keyword) if not check.compares_devices]
    tasks, unsound = [], []
    with project_driver(options, worker_count(workers, checks, options)) as driver:
        with counting("checking", len(checks), options) as advance:
            plain = [answer.result for answer in driver.run([RunTask(check) for check in checks], advance)]
        for check, result in zip(checks, plain, strict=True):
            if result.status in ("passed", "known", "inconclusive"):
                mutants = OptimizerMutant if check.is_optimizer else OpMutant
                tasks += [MutateTask(check, mutant) for mutant in mutants]
            elif not lacks_device(result):
                unsound.append(f"{result.id}: not mutated, since it is {result.status} as it stands: {result.reason}")
        with counting("mutating", len(tasks), options) as advance:
            answers = driver.run(tasks, advance)
    fates = [_fate(answer) for answer in answers]
    caught, survived = fates.count(_Fate.CAUGHT), fates.count(_Fate.SURVIVED)
    total = f"{caught} faults caught, {survived} survived, in {len({task.check.id for task in tasks})} checks"
    typer.echo(printable("\n".join([*_findings(tasks, answers), *unsound, total])))
    code = outcome.exit_code(plain, ())
    if code in (outcome.BAD_INPUT, outcome.FAILED):
        return code
    if survived:
        return outcome.FAILED
    return outcome.OK if caught else outcome.NOT_JUDGED


def _fate(answer: Answer[bool]) -> _Fate:
    """An error says nothing of the check: the subject could not take the changed inputs."""
    if answer.result.status in ("error", "skipped"):
        return _Fate.NOT_TRIED
    if answer.result.status == "failed":
        return _Fate.CAUGHT
    return _Fate.SURVIVED if answer.extra else _Fate.NO_EFFECT


def _findings(tasks: list[MutateTask], answers: list[Answer[bool]]) -> list[str]:
    mutants: dict[tuple[str, _Fate], list[str]] = defaultdict(list)
    rows, survivors, not_tried = [], [], []
    for task, answer in zip(tasks, answers, strict=True):
        mutants[task.check.id, _fate(answer)].append(task.mutant)
        if _fate(answer) is _Fate.NOT_TRIED:
            not_tried.append(f"{task.check.id}, {task.mutant}: not tried: {answer.result.reason}")
    for name, check in {task.check.id: task.check for task in tasks}.items():
        survived = ", ".join(mutants[name, _Fate.SURVIVED])
        rows.append([name, len(mutants[name, _Fate.CAUGHT]), survived, ", ".join(mutants[name, _Fate.NO_EFFECT])])
        if survived:
            survivors.append(f"SURVIVED {name}: {survived}; {_advice(check)}")
    table = tabulate(rows, ["check", "caught", "survived", "changed nothing"], maxcolwidths=50) if rows else ""
    return [table, "", *survivors, *not_tried] if table else []


def _advice(check: CaseCheck) -> str:
    keys = [*map(output_key, ["out", *check.case.outputs]), *map(gradient_key, check.case.inputs)]
    if any(not tolerance.derived and not tolerance.exact for tolerance in map(check.tolerance, keys)):
        return "tighten its tolerance, or remove it to get a derived one"
    if check.case.known:
        return "a known entry may be too wide"
    if check.intermediates.forward == "low" and check.dtype != "fp32":
        return "intermediates: low allows that; harness.low in the reference is tighter"
    return "its bound is wide at these inputs"
