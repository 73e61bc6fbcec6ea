"""Who is running at each moment of a check, so that an exception, a crash or a hang has an owner."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ...inputs.where import Where
from ...plan.check import Check
from ...plan.stage import Actor, Stage
from ...subjects import devices
from ...subjects.call_log import StaleRecording
from ...subjects.default_device import default_device
from ...subjects.kernels import is_missing_kernel
from .execution import Listener

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[2], Path(torch.__file__).parent))
_MOST_FRAMES = 6


class Stop(BaseException):
    """The harness itself ends a check early. Not an `Exception`, so that nothing takes it for the subject's."""


class StageError(Exception):
    def __init__(self, stage: Stage, cause: BaseException) -> None:
        super().__init__(str(stage))
        self.stage, self.actor, self.cause = stage, stage.actor, cause

    def missing_kernel(self, check: Check) -> str | None:
        """In words, if that is why the subject raised."""
        device = check.device if self.actor is Actor.SUBJECT else "cpu"
        if self.actor.is_subject and is_missing_kernel(self.cause, check.dtype, device):
            return f"no kernel for {check.dtype} on {device}: {self.summary}"
        return None

    @property
    def summary(self) -> str:
        """The exception's type and first line."""
        lines = str(self.cause).strip().splitlines()
        return type(self.cause).__name__ + (f": {lines[0][:400]}" if lines else "")

    @property
    def reason(self) -> str:
        return self.stage.describe(f"raised {self.summary}")

    @property
    def trace(self) -> str:
        """The frames in the user's code; those of torch and the harness only where there is no other."""
        frames = traceback.extract_tb(self.cause.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES) and frame.name != "__exit__"]
        shown = own[-_MOST_FRAMES:] or (frames[-_MOST_FRAMES:] if self.actor is Actor.HARNESS else [])
        lines = [f"{os.path.basename(f.filename)}:{f.lineno} in {f.name}: {f.line}" for f in shown]
        return "\n".join([*lines, *str(self.cause).strip()[:2000].splitlines()[1:10]])


class Stages:
    def __init__(self, check_id: str, device: str, listener: Listener) -> None:
        self._id, self._device, self._listener = check_id, device, listener
        self.where = Where()

    @contextmanager
    def running(self, actor: Actor, what: str = "") -> Iterator[None]:
        """Whatever is raised inside comes out as a `StageError`."""
        stage = Stage(actor, what, self.where.coordinates)
        self._listener.at(stage)
        device = self._device if actor in (Actor.SUBJECT, Actor.CONTROL) else "cpu"
        try:
            with devices.annotated(f"{self._id} {stage}", self._device), default_device(device):
                yield
        except (KeyboardInterrupt, StageError, StaleRecording, Stop):
            raise
        except BaseException as error:
            if devices.is_fatal(error):
                self._listener.spent(stage)
            devices.forget_error(self._device)
            raise StageError(replace(stage, sample=self.where.coordinates), error) from error
