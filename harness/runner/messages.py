"""What a runner and its child say to each other."""

from typing import Any, NamedTuple

from ..checks.common.execution import Execution, News
from ..results.result import Result
from .tasks import Task


class Request(NamedTuple):
    task: Task[Any]
    how: Execution


class Done(NamedTuple):
    result: Result
    extra: Any


Reply = News | Done
