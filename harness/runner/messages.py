"""What a runner and its child say to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..checks.common.execution import Execution, Listener
from ..plan.stage import Stage
from ..results.result import Result
from ..results.run import Environment
from .tasks import Task


class Request(NamedTuple):
    task: Task[Any]
    how: Execution


class Spent(NamedTuple):
    stage: Stage


class Done(NamedTuple):
    result: Result
    extra: Any


# A bare `Stage` is about to run, and a bare `Result` has the failures so far.
Reply = Stage | Result | Spent | Environment | Done


@dataclass
class Relay(Listener):
    """Passes on each thing that it hears as a reply."""

    send: Callable[[Reply], None]

    def at(self, stage: Stage) -> None:
        self.send(stage)

    def found(self, result: Result) -> None:
        self.send(result)

    def spent(self, stage: Stage) -> None:
        self.send(Spent(stage))

    def ended(self, environment: Environment) -> None:
        self.send(environment)
