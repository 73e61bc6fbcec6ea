"""How a trial's faults are worded."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from .....plan.check import Check
from .....subjects.call_sequence import WOULD_RECOMPILE
from .....subjects.devices import is_out_of_memory
from ....result.faults import Fault, StageError
from .trial import Trial, raised_by


class Mechanism(NamedTuple):
    """One way of calling the subject."""

    probe: str  # a failure stores it, and it chooses the `repro.py`
    kind: str
    when: str  # completes `out is wrong ...`
    cause: str

    def fault(self, found: Fault, verb: str = "is wrong", **setup: Any) -> Fault:
        """It comes before the plain misses that it may cause in later samples, since it says why."""
        detail = f"{found.output} {verb} " + f"{self.when}: {self.cause}".format(**setup)
        return replace(found, kind=self.kind, detail=detail, ratio=math.inf, pooled=None, probe=self.probe, setup=setup)

    def tried(self, trial: Trial, calls: Callable[[], Fault | None], **setup: Any) -> Fault | None:
        """The fault that the calls show. They pass one by one, so it is a fault too if they raise together."""
        found: list[Fault | None] = []
        error = raised_by(lambda: found.append(calls()))
        if error is None:
            return found[0] and self.fault(found[0], **setup)
        if is_refusal(trial.context.check, error):
            return None
        when = self.when.format(**setup)
        detail = f"the subject raises {when}: {error.summary}"
        return Fault(self.kind, None, detail, ratio=math.inf, probe=self.probe, setup=setup)


def is_refusal(check: Check, error: StageError) -> bool:
    """Whether the subject says that it cannot be called so, or could only at a cost that a probe does not pay."""
    cause = error.cause
    is_costly = is_out_of_memory(cause) or WOULD_RECOMPILE in str(cause)
    is_missing = isinstance(cause, NotImplementedError) or error.missing_kernel(check) is not None
    return not error.actor.is_subject or is_costly or is_missing
