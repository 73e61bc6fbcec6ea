"""Chooses the one sample of which an output gets a heat map."""

from typing import NamedTuple

from ...inputs.sample import Where
from ...results.records import ErrorMap
from ...verdict.heat import error_map, joined
from .faults import Judgement


class _Map(NamedTuple):
    worth: tuple[float, ...]
    where: Where
    found: ErrorMap


class Maps:
    """It is the sample that the failure's message names. Without a failure, it is the largest ordinary one."""

    def __init__(self) -> None:
        self._best: _Map | None = None
        self._parts: _Map | None = None  # so far, of the latest sample that is judged some rows at a time

    @property
    def chosen(self) -> ErrorMap | None:
        return self._best and self._best.found.model_copy(update={"sample": self._best.where.coordinates})

    def add(self, judgement: Judgement, where: Where) -> None:
        verdict, faults, rows = judgement.verdict, judgement.faults, judgement.rows
        if verdict.details is None or not verdict.elements:
            return
        if faults:
            worth = (True, int(not judgement.is_known), max(fault.size for fault in faults))
        else:
            worth = (False, where.ordinary + where.typical, verdict.elements)
        # Any part may be of the sample that a later part makes the worst.
        if rows is None and self._best is not None and worth <= self._best.worth:
            return
        is_fine = bool(faults) or rows is not None
        new = _Map(worth, where, error_map(verdict.details.limit, judgement.beside, rows, fine=is_fine))
        if rows is not None:
            new = self._parts = self._with_earlier_parts(new)
        if self._best is None or new.worth > self._best.worth or (new.worth, where) == self._best[:2]:
            self._best = new

    def _with_earlier_parts(self, new: _Map) -> _Map:
        earlier = self._parts
        if earlier is None or (earlier.where, earlier.found.shape) != (new.where, new.found.shape):
            return new
        worse, other = (new, earlier) if new.worth > earlier.worth else (earlier, new)
        return worse._replace(found=joined(worse.found, other.found))
