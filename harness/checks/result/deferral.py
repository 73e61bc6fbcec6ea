"""Lets a passing check put off its explanations until someone asks for them, as long as that keeps little memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar
from warnings import catch_warnings
from weakref import WeakValueDictionary

from ...inputs.given import MOST_COPIED
from ...oracle.expectation import Expectation
from ...plan.check import CaseCheck, Check
from ...subjects import flags
from ...subjects.settings import settings

# For all results together, since people keep lists of them. They get a share of `max_memory`, up to a limit.
_MOST_BYTES, _SHARE_OF_MEMORY = 2**30, 1 / 16
# For an output's element: the subject's and the control's values and an upstream gradient; its reference and two
# bounds; and the ensemble's errors. Only the first is left of a sample that is released.
_PER_JUDGED, _PER_EXPECTED, _PER_EMULATED = 8, 16, 24
# For an input's element: the caller's tensor and its copy, in at most float32.
_PER_INPUT, _PER_SAMPLE = 8, 2**17
# A sample that takes more than this is released, though that makes its explanation run the tape again.
_MOST_BYTES_UNRELEASED = 2**27
_LOCK = threading.RLock()


class _Claim:
    """So many bytes of the memory that unexplained results may keep, for as long as it lives."""

    taken: ClassVar[int] = 0

    def __init__(self, size: int) -> None:
        self._size = size
        with _LOCK:
            _Claim.taken += size

    def __del__(self) -> None:
        with _LOCK:
            _Claim.taken -= self._size


# Layouts and variants share an expectation, which counts once. Whoever holds a claim holds its expectation too.
_OF_EXPECTATIONS: WeakValueDictionary[int, _Claim] = WeakValueDictionary()


class Deferral:
    """One check's share of the memory that unexplained results may keep."""

    def __init__(self, check: Check, max_memory: int) -> None:
        self._claims: list[_Claim] = []
        self._check, self._limit = check, min(_MOST_BYTES, max_memory * _SHARE_OF_MEMORY)
        self.expectations: list[Expectation[Any]] = []
        self.releases = False  # each expectation is to free its tensors once its sample is done

    def keep(self, expected: Expectation[Any], input_elements: int, *, is_whole: bool) -> bool:
        """Whether the explanations of that sample may wait too.

        Only one that `is_whole` is released, since the parts of another would not fit in memory together again. That
        of a case is not, since its other variants would have to derive it again.
        """
        # A larger input is the caller's own memory, which may change.
        if expected.input_elements > MOST_COPIED or not expected.affords_ensemble:
            return False
        outputs = sum(values.numel() for values in expected.values.values())
        own = _PER_SAMPLE + _PER_JUDGED * outputs
        shared = _PER_INPUT * input_elements + (_PER_EXPECTED + _PER_EMULATED * expected.is_rough) * outputs
        may_release = is_whole and expected.replays and not isinstance(self._check, CaseCheck)
        if may_release and (self.releases or own + shared > _MOST_BYTES_UNRELEASED):
            self.releases, own, shared = True, own + expected.input_bytes, 0
        elif self.releases:
            return False
        with _LOCK:
            claims = [_Claim(own), _OF_EXPECTATIONS.setdefault(id(expected), _Claim(shared))]
            if _Claim.taken > self._limit:
                return False
        self._claims += claims
        self.expectations.append(expected)
        return True

    @contextmanager
    def as_in_the_check(self) -> Iterator[None]:
        """Whatever global state the code that asks is in."""
        check = self._check
        with _LOCK, settings(check.device), flags.shortcuts(**check.shortcuts()), catch_warnings(action="ignore"):
            yield
