"""An output's finest resolution over the samples of a check, measured on no more of them than it takes."""

from collections.abc import Callable
from typing import NamedTuple

from ...inputs.sample import Where
from ...verdict.records import Verdict
from ...verdict.resolution import FINE_ENOUGH

_MOST_ODD_TRIES = 16


class _Try(NamedTuple):
    is_ordinary: bool
    has_ensemble: bool  # the verdict has made the runs of the reference that a measurement may take
    samples_before: int


class Resolutions:
    def __init__(self) -> None:
        self._finest: dict[bool, float] = {}  # by whether the sample is ordinary
        self._waiting: list[tuple[_Try, Callable[[], float | None]]] = []
        self._samples = 0

    def wants(self, where: Where, verdict: Verdict) -> bool:
        """Of the next sample. One that is wanted now may be spared by those that are still waiting."""
        return self._is_worth(self._next_try(where, verdict))

    def _next_try(self, where: Where, verdict: Verdict) -> _Try:
        return _Try(where.ordinary, verdict.evidence is not None and not verdict.evidence.is_shaky, self._samples)

    def _is_worth(self, one: _Try) -> bool:
        if one.has_ensemble:
            return one.is_ordinary or True not in self._finest
        if one.is_ordinary:
            return self._finest.get(True, 1.0) > FINE_ENOUGH
        return not self._finest and one.samples_before < _MOST_ODD_TRIES

    def add(self, where: Where, verdict: Verdict, measure: Callable[[], float | None] | None) -> None:
        """`measure` waits for `catch_up`."""
        if measure is not None:
            self._waiting.append((self._next_try(where, verdict), measure))
        self._samples += 1

    def catch_up(self) -> float | None:
        """Gives that of the last sample which was waiting, if it was measured."""
        found = None
        while self._waiting:
            one, measure = self._waiting[0]
            found = measure() if self._is_worth(one) else None
            if found is not None:
                self._finest[one.is_ordinary] = min(found, self._finest.get(one.is_ordinary, 1.0))
            del self._waiting[0]
        return found

    def finest(self) -> float | None:
        """An odd sample, such as one of length 1, counts only where there is no other."""
        self.catch_up()
        return self._finest.get(True, self._finest.get(False))
