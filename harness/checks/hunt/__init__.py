"""`harness hunt`: searches for inputs on which a subject fails, and shrinks them."""

import functools
import time

from ...results import Find, Result
from ..context import Context
from .driver import smallest_failure
from .exhaustive import try_every_length, try_every_value
from .optimizer import Runs, runs
from .search import drawn_trials, pin
from .trial import Trials, fails


def hunt(context: Context, seconds: float) -> tuple[Result, Find]:
    check, start = context.check, time.monotonic()
    limits = check.seed, start + seconds, max(10.0, seconds / 2)
    if check.kind == "optimizer":
        stepper = Runs(context)
        run = smallest_failure(functools.partial(runs, check), stepper.run, *limits)
        find = Find(trials=stepper.count, worst=stepper.worst, keys=run.keys(check) if run else {})
        return _outcome(context, find, stepper.run(run) if run else None)
    trials = Trials(context)
    values, trial = try_every_value(trials)
    trial = trial or try_every_length(trials, start + seconds / 3)
    trial = trial or smallest_failure(functools.partial(drawn_trials, trials), trials.run, *limits)
    find = Find(trials=trials.count, values=values, worst=trials.worst, **(pin(check, trial) if trial else {}))
    return _outcome(context, find, trials.run(trial) if trial else None)


def _outcome(context: Context, find: Find, repeated: Result | None) -> tuple[Result, Find]:
    if repeated is not None and fails(repeated):
        return repeated, find
    reason = "a failure did not repeat" if find.keys else "" if find.trials else "no input could be judged"
    result = Result(**context.check.labels, status="inconclusive" if reason else "passed", reason=reason)
    return result, find.model_copy(update={"keys": {}})
