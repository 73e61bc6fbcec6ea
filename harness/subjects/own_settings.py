"""What the user's code changes among the global settings holds for that code alone, and only during its check."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import imports, private, switches
from .switches import State


class OwnSettings:
    """Of one check. They come back whenever that code runs again, as they would still hold in the user's program."""

    def __init__(self) -> None:
        self._of_subject: State = {}
        self._of_others: State = {}
        self._replaced: State = {}  # by the subject's, while it runs
        self.changed: dict[str, Any] = {}  # all that the subject has run with, as a result stores it

    @contextmanager
    def as_subject(self) -> Iterator[None]:
        before, outer = switches.snapshot(), self._replaced
        self._replaced = {name: before[name] for name in self._of_subject} | outer
        try:
            switches.apply(self._of_subject)
            with imports.by_subject(), private.always_compiling():
                yield
        finally:
            own, self._replaced = _taken_back(before, self._of_subject), outer
            self._of_subject = {name: value for name, value in own.items() if name not in switches.OF_AUTOGRAD}
            self.changed |= {name: _shown(value) for name, value in own.items()}

    @contextmanager
    def as_other(self) -> Iterator[None]:
        """For a reference or a `make`. The harness's own arithmetic runs beside them, so only their folder lasts."""
        before = switches.snapshot()
        try:
            # The subject's folder too, since it may be its own reference.
            switches.apply(self._replaced | _folder(self._of_subject) | self._of_others)
            yield
        finally:
            self._of_others = _folder(_taken_back(before, self._of_others))


def _taken_back(before: State, own: State) -> State:
    """Puts back the settings from `before`. Gives those that had changed, and the latest values of the `own` ones."""
    after = switches.snapshot()
    if changes := switches.differences(before, after):
        switches.apply(before)
    return {name: after[name] for name in own} | changes


def _folder(state: State) -> State:
    return {name: value for name, value in state.items() if name == switches.WORKING_DIRECTORY}


def _shown(value: Any) -> Any:
    return value if isinstance(value, bool | int | str) else str(value).removeprefix("torch.")
