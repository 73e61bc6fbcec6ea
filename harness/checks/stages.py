"""Who is running at each moment of a check, so that an exception, a crash or a hang has an owner."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..backends import devices
from ..backends.tape import StaleRecording
from ..message import describe_sample
from ..plan import Check
from ..results import plain

# Told ("at", who, sample) before anything runs, ("found", result so far) after each new kind of failure, and
# ("spent", who) once this process can no longer use its device.
Progress = Callable[..., None]
_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)
_MOST_FRAMES = 6


class Stop(BaseException):
    """The harness itself ends a check early. Not an `Exception`, so that nothing takes it for the subject's."""


class StageError(Exception):
    def __init__(self, who: str, sample: dict[str, Any], cause: BaseException) -> None:
        super().__init__(who)
        self.who, self.sample, self.cause = who, sample, cause

    @property
    def summary(self) -> str:
        """The exception's type and first line."""
        lines = str(self.cause).strip().splitlines()
        return type(self.cause).__name__ + (f": {lines[0][:400]}" if lines else "")

    @property
    def reason(self) -> str:
        place = describe_sample(self.sample)
        return f"the {self.who} raised {self.summary}" + (f" (on {place})" if place else "")

    @property
    def trace(self) -> str:
        """The frames in the user's code; those of torch and the harness only where there is no other."""
        frames = traceback.extract_tb(self.cause.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES) and frame.name != "__exit__"]
        shown = own[-_MOST_FRAMES:] or (frames[-_MOST_FRAMES:] if self.who == "harness" else [])
        lines = [f"{os.path.basename(f.filename)}:{f.lineno} in {f.name}: {f.line}" for f in shown]
        return "\n".join([*lines, *str(self.cause).strip()[:2000].splitlines()[1:10]])


class Stages:
    def __init__(self, check: Check, progress: Progress | None = None) -> None:
        self._id, self._device, self._progress = check.id, check.runs_on, progress
        self.sample: dict[str, Any] = {}

    def at(self, sample: Mapping[str, Any]) -> None:
        self.sample = plain(dict(sample))

    @contextmanager
    def running(self, who: str) -> Iterator[None]:
        if self._progress is not None:
            self._progress("at", who, self.sample)
        try:
            with devices.annotated(f"{self._id} {who}", self._device):
                yield
        except (KeyboardInterrupt, StageError, StaleRecording, Stop):
            raise
        except BaseException as error:
            if self._progress is not None and devices.is_fatal(error):
                self._progress("spent", who)
            devices.forget_error(self._device)
            raise StageError(who, self.sample, error) from error
