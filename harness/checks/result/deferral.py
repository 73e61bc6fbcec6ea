"""Lets a passing check put off its explanations until someone asks for them, as long as that keeps little memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from warnings import catch_warnings

from ...inputs.given import MOST_COPIED
from ...oracle.expectation import Expectation
from ...plan.check import Check
from ...subjects import flags
from ...subjects.settings import settings

# For all results together, since people keep lists of them. They get a share of `max_memory`, up to a limit.
_MOST_BYTES, _SHARE_OF_MEMORY = 2**30, 1 / 16
# For an output's element: its reference, two bounds, the subject's and the control's values, and an upstream gradient.
# As much again for the ensemble's errors. For an input's: the caller's tensor and its copy, in at most float32.
_PER_OUTPUT, _PER_INPUT, _PER_SAMPLE = 24, 8, 2**17
# Of a released output's element, only the subject's and the control's values and an upstream gradient are left.
_PER_RELEASED = 8
# A sample that takes more than this is released, though that makes its explanation run the tape again.
_MOST_BYTES_UNRELEASED = 2**27
_LOCK = threading.RLock()


class Deferral:
    """One check's share of the memory that unexplained results may keep."""

    _taken: ClassVar[int] = 0

    def __init__(self, check: Check, max_memory: int) -> None:
        self._own = 0
        self._check, self._limit = check, min(_MOST_BYTES, max_memory * _SHARE_OF_MEMORY)
        self.expectations: list[Expectation[Any]] = []
        self.releases = False  # each expectation is to free its tensors once its sample is done

    def keep(self, expected: Expectation[Any], input_elements: int, *, is_whole: bool) -> bool:
        """Whether the explanations of that sample may wait too.

        Only one that `is_whole` is released, since the parts of another would not fit in memory together again.
        """
        # A larger input is the caller's own memory, which may change.
        if expected.input_elements > MOST_COPIED or not expected.affords_ensemble:
            return False
        outputs = sum(values.numel() for values in expected.values.values())
        size = _PER_SAMPLE + _PER_INPUT * input_elements + _PER_OUTPUT * outputs * (2 if expected.is_rough else 1)
        if is_whole and expected.replays and (self.releases or size > _MOST_BYTES_UNRELEASED):
            self.releases, size = True, _PER_SAMPLE + expected.input_bytes + _PER_RELEASED * outputs
        elif self.releases:
            return False
        with _LOCK:
            if Deferral._taken + size > self._limit:
                return False
            Deferral._taken += size
        self._own += size
        self.expectations.append(expected)
        return True

    def __del__(self) -> None:
        with _LOCK:
            Deferral._taken -= self._own

    @contextmanager
    def as_in_the_check(self) -> Iterator[None]:
        """Whatever global state the code that asks is in."""
        check = self._check
        with _LOCK, settings(check.device), flags.shortcuts(**check.shortcuts()), catch_warnings(action="ignore"):
            yield
