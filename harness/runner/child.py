"""The child's side: it runs one check after another, and reports who is running before each step."""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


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

    def reply(*message: Any) -> None:
        replies.write(pickle.dumps(message))
        replies.flush()

    from ..backends.ways.instruction_set import choose

    if instruction_set is not None:
        choose(instruction_set)

    from ..backends import private
    from ..backends.settings import environment
    from ..checks.execute import execute
    from ..checks.replay.capture import try_capture
    from ..checks.shelf import Shelf

    # Ahead of the first report of a stage, so that it does not count against the timeout.
    private.preload()
    # Or every full collection would walk the hundreds of thousands of objects that torch has just made.
    gc.freeze()
    reply("ready", environment("cpu"))
    shelf = Shelf()
    while True:
        try:
            task, check, keywords = pickle.load(requests)
        except EOFError:
            return
        if task == "capture":
            reply("done", try_capture(check, **keywords))
        else:
            reply("done", *execute(check, progress=reply, shelf=shelf, **keywords))
