"""A spawned child process, and the messages that go to it and come from it."""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from .child import Reply, Request

PACKAGE = Path(__file__).parent.parent
# `multiprocessing` would import the user's main script again in the child. This loads the very package that the
# parent has, under the same name, whatever else is called `harness` on the path.
_BOOTSTRAP = """
import importlib, importlib.util, json, sys
name, init, sys.path[:], arguments = json.loads(sys.argv[1])
spec = importlib.util.spec_from_file_location(name, init)
spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
importlib.import_module(name + ".runner.child").main(*arguments)
"""
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MOST_OUTPUT = 20_000


class Died(Exception):
    """The child ended. The message says how."""


class Child:
    def __init__(self, threads: int, instruction_set: str | None) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        arguments = [os.getpid(), instruction_set]
        start = [__name__.partition(".")[0], str(PACKAGE / "__init__.py"), list(map(str, sys.path)), arguments]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, json.dumps(start)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **dict.fromkeys(_THREAD_LIMITS, str(threads))},
            # A group of its own: Ctrl-C then does not look like a crash, and whatever it spawns can be ended with it.
            start_new_session=True,
        )
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(stream))
        self._replies.put(None)

    def send(self, request: Request) -> None:
        assert self._process.stdin is not None
        # If the child has gone, `receive` says how.
        with contextlib.suppress(OSError):
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()

    def receive(self, timeout: float, stop: threading.Event) -> Reply:
        """The next reply. Raises TimeoutError or Died, and KeyboardInterrupt once another thread sets `stop`."""
        deadline = time.monotonic() + timeout
        while not stop.is_set():
            # A process that the subject forked may keep the pipe open after the child has ended.
            has_ended = self._process.poll() is not None
            try:
                reply = self._replies.get(timeout=0.25)
            except queue.Empty:
                if has_ended:
                    raise Died(self._ending()) from None
                if time.monotonic() > deadline:
                    raise TimeoutError from None
                continue
            if reply is None:
                raise Died(self._ending())
            return reply
        raise KeyboardInterrupt

    def _ending(self) -> str:
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        if code >= 0:
            return f"exit code {code}"
        name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
        return f"{name}, perhaps for lack of memory" if name == "SIGKILL" else name

    def take_output(self) -> str:
        """What the child has printed since the last call; of a long text, the end."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        text = self._log.read().decode(errors="replace")
        self._log.truncate(0)
        return text

    def close(self) -> None:
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()
