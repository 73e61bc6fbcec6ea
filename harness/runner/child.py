"""The child's side: it performs one task after another, and reports who is running before each step."""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
from dataclasses import replace
from typing import Any, NamedTuple

from ..plan.execution import Execution, News
from ..results.result import Result
from ..spec.garbage import no_garbage_collection
from .tasks import Task

_PR_SET_PDEATHSIG = 1


class Request(NamedTuple):
    task: Task[Any]
    how: Execution


class Done(NamedTuple):
    result: Result
    extra: Any


Reply = News | Done


def main(parent: int, instruction_set: str | None) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A subject that prints or reads must not disturb the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # A kernel that hangs would otherwise outlive a parent that was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return

    def send(reply: Reply) -> None:
        replies.write(pickle.dumps(reply))
        replies.flush()

    with no_garbage_collection():
        from ..subjects.backends.instruction_set import choose

        if instruction_set is not None:
            choose(instruction_set)

        from ..checks.op.cache import ReferenceCache
        from ..subjects import private
        from ..subjects.settings import environment

        # Ahead of the first report of a stage, so that it does not count against the timeout.
        private.preload()
        # Or every full collection would walk the hundreds of thousands of objects that torch has just made.
        gc.freeze()
    # The report names the machine even if every check crashes.
    send(environment("cpu"))
    cache = ReferenceCache()
    while True:
        try:
            request: Request = pickle.load(requests)
        except EOFError:
            return
        how = replace(request.how, listener=send)
        send(Done(*request.task.perform(how, cache)))
