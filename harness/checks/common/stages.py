"""Who is running at each moment of a check, so that an exception, a crash or a hang has an owner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...inputs.where import Where
from ...plan.stage import Actor, Stage
from ...subjects import devices
from ...subjects.call_log import StaleRecording
from ...subjects.default_device import default_device
from ..result.faults import StageError, Stop
from .execution import Execution, Spent


class Stages:
    def __init__(self, check_id: str, device: str, how: Execution) -> None:
        self._id, self._device, self._how = check_id, device, how
        self.where = Where()

    @contextmanager
    def running(self, actor: Actor, what: str = "") -> Iterator[None]:
        """Whatever is raised inside comes out as a `StageError`."""
        stage = Stage(actor, what, self.where.coordinates)
        self._how.tell(stage)
        device = self._device if actor in (Actor.SUBJECT, Actor.CONTROL) else "cpu"
        try:
            with devices.annotated(f"{self._id} {stage}", self._device), default_device(device):
                yield
        except (KeyboardInterrupt, StageError, StaleRecording, Stop):
            raise
        except BaseException as error:
            if devices.is_fatal(error):
                self._how.tell(Spent(stage))
            devices.forget_error(self._device)
            raise StageError(replace(stage, sample=self.where.coordinates), error) from error
