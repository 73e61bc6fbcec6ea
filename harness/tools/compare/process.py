"""Starts the candidate's process, and hands it one trial at a time.

The runner's child would not do: it answers in pickles, through which a candidate could run code in the judge.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from pydantic import ValidationError

from .job import ANSWER, CALL_LOG, JOB, TRIAL, Answer, Job, Trial

_PR_SET_PDEATHSIG = 1
_OUTPUT, _MOST_OUTPUT = "output.txt", 4000
_POLL_SECONDS = 0.01


def end_with_parent(parent: int) -> None:
    """A kernel that hangs would otherwise outlive a judge that was killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit(1)


class CandidateProcess:
    def __init__(self, job: Job, folder: Path) -> None:
        self._folder, self.call_log = folder, folder / CALL_LOG
        (folder / JOB).write_text(job.to_json(), encoding="utf-8")
        words = [sys.executable, "-P", "-u", "-m", f"{__package__}.child", str(folder), str(os.getpid())]
        with (folder / _OUTPUT).open("ab") as output:
            self._process = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=output, stderr=output, bufsize=0, start_new_session=True
            )

    def run(self, trial: Trial, timeout: float) -> Answer:
        answer, deadline = self._folder / ANSWER, time.monotonic() + timeout
        assert self._process.stdin is not None
        # If the process has gone, or has spoilt its folder, no answer comes, and the loop says why.
        with contextlib.suppress(OSError, RuntimeError):
            answer.unlink(missing_ok=True)
            self.call_log.unlink(missing_ok=True)
            torch.save(tuple(trial), self._folder / TRIAL)
            self._process.stdin.write(b"\n")
        while not answer.is_file():
            if (code := self._process.poll()) is not None:
                ending = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
                return Answer(kind="crash", reason=f"the candidate ended its process before it was judged: {ending}")
            if time.monotonic() > deadline:
                return Answer(kind="timeout", reason=f"the candidate's trial took more than {timeout:g} seconds")
            time.sleep(_POLL_SECONDS)
        try:
            return Answer.model_validate_json(answer.read_bytes())
        except (OSError, ValidationError):
            return Answer(kind="tampering", reason="the candidate wrote to the judge's files")

    def output(self) -> str:
        """The end of what it has printed."""
        with contextlib.suppress(OSError), (self._folder / _OUTPUT).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_OUTPUT))
            return file.read(_MOST_OUTPUT).decode(errors="replace")
        return ""

    def close(self) -> None:
        """With whatever it has started."""
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.communicate()
