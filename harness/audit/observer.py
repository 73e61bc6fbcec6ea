"""Adds up the comparisons of each test by their call sites, and puts them on its report. It runs in every worker."""

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import pytest

from .rewrite import replacement
from .source import HELPER, CallSite, Use, call_site
from .tally import Tally
from .watch import ALLCLOSE, Comparison

# The attribute of a report that holds the figures, as plain data.
PAYLOAD = "harness_audit"
_RUNNERS = frozenset({"_pytest", "pluggy", "threading"})
_LIBRARIES = frozenset({"torch", "numpy", "hypothesis", __name__.partition(".")[0], *sys.stdlib_module_names})
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# After this many calls from one site in one test, only some are measured.
_ALL_MEASURED, _ONE_IN = 200, 16
_COMPREHENSION = re.compile(r"(\.<locals>\.<(genexpr|listcomp|setcomp|dictcomp)>)+$")
_NARROW = ("bfloat16", "float16", "float32")

# Where each caller is, from the comparison outwards: its code's identity, and an offset in it.
Chain = tuple[tuple[int, int], ...]


class _Site:
    def __init__(self, function: str, frames: list[FrameType], root: Path) -> None:
        # They are kept, so that their identities are not reused.
        self._codes = [frame.f_code for frame in frames]
        calls = [call_site(frame.f_code, frame.f_lasti) for frame in frames]
        self.use = _use(frames, calls) if function == ALLCLOSE else Use.TESTED
        comparing = [calls[0], *(call for call in calls[1:] if HELPER.match(call.label))]
        self.expects_zeros = any(call.expects_zeros for call in comparing)
        places, inner = [], ""
        for code, call in zip(self._codes, calls, strict=True):
            # Whether a comprehension has a frame of its own depends on the version of Python.
            if not _COMPREHENSION.search(inner):
                places.append(_place(code, call, root))
            inner = code.co_qualname
        lines = (replacement(call, frame) for call, frame in zip(calls, frames, strict=True) if call in comparing)
        self.description = {"function": function, "places": places[::-1], "replacement": next(filter(None, lines), "")}


def _use(frames: list[FrameType], calls: list[CallSite]) -> Use:
    """Follows a result out through the functions that return it."""
    for frame, call, outer in zip(frames, calls, [*frames[1:], None], strict=True):
        if call.use is not Use.RETURNED:
            return call.use
        if outer is None and frame.f_code.co_name.startswith("test"):
            return Use.DISCARDED
        if frame.f_back is not outer:
            break
    return Use.TESTED


def _place(code: CodeType, call: CallSite, root: Path) -> dict[str, Any]:
    """Its file is named in the same way on every machine."""
    path = Path(os.path.normpath(code.co_filename))
    if "site-packages" in path.parts:
        path = Path(*path.parts[path.parts.index("site-packages") + 1 :])
    elif path.is_absolute() and path.anchor == root.anchor:
        path = Path(os.path.relpath(path, root))
    scope = _COMPREHENSION.sub("", code.co_qualname)
    return {"file": path.as_posix(), "line": call.line, "scope": scope, "text": call.text, "label": call.label}


def _package(frame: FrameType) -> str:
    """Empty for the suite's own code, which may be in a package with the name of one of Python's, such as `test`."""
    name = str(frame.f_globals.get("__name__")).partition(".")[0]
    if name in sys.stdlib_module_names and not frame.f_code.co_filename.startswith((_STANDARD_LIBRARY, "<")):
        return ""
    return name


def _only_passes_on(frame: FrameType) -> bool:
    """Whether a library's frame stands between the suite and a comparison that the suite has asked for."""
    is_assertion = str(frame.f_globals.get("__name__")).startswith(("torch.testing", "numpy.testing", "contextlib"))
    return is_assertion or frame.f_code.co_name.startswith("__torch_")


def _suites_frames(caller: FrameType) -> list[FrameType]:
    """From the comparison out to the test. Empty if torch or NumPy compares for its own ends, as `gradcheck` does."""
    frames: list[FrameType] = []
    frame: FrameType | None = caller
    while frame is not None and (package := _package(frame)) not in _RUNNERS:
        if package not in _LIBRARIES or frame.f_code.co_name.startswith("test_"):
            frames.append(frame)
        elif not frames and not _only_passes_on(frame):
            return []
        frame = frame.f_back
    return frames


class Observer:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._sites: dict[tuple[str, Chain], _Site] = {}
        self._tallies: dict[tuple[_Site, str, bool], Tally] = {}  # by site, dtype, and whether the comparison held
        self._calls: Counter[_Site] = Counter()
        self._dtypes: dict[_Site, str] = {}  # of each site's latest measured comparison
        self._narrowed: str | None = None
        self._lock = threading.RLock()
        self._is_measuring = False
        self._problem = ""

    def complain(self, problem: str) -> None:
        self._problem = problem

    def see(self, comparison: Comparison, caller: FrameType) -> None:
        with self._lock:
            if self._is_measuring:
                return
            self._is_measuring = True
            try:
                self._see(comparison, caller)
            except Exception as error:
                # A fault of the audit must not fail a test. The report tells of it.
                self.complain(f"{caller.f_code.co_filename}:{caller.f_lineno}: {type(error).__name__}: {error}")
            finally:
                self._is_measuring = False

    def _see(self, comparison: Comparison, caller: FrameType) -> None:
        if not (frames := _suites_frames(caller)):
            return
        key = comparison.function, tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])
        site = self._sites.get(key) or self._sites.setdefault(key, _Site(comparison.function, frames, self._root))
        if site.use is Use.OTHER:
            return
        self._calls[site] = count = self._calls[site] + 1
        is_left_out = count > _ALL_MEASURED and count % _ONE_IN and comparison.holds
        if is_left_out and (total := self._tallies.get((site, self._dtypes.get(site, ""), True))) is not None:
            total.comparisons += 1
            total.unmeasured += 1
            return
        # It imports NumPy, which the suite has done by now.
        from .measure import measure

        for dtype, tally in measure(comparison, self._narrowed, site.expects_zeros):
            self._dtypes[site] = dtype
            tally.discarded = int(site.use is Use.DISCARDED)
            # Of a container's tensors, only some may be at fault.
            tally.failed = int(not comparison.holds and not 0 < tally.used <= 1)
            if (total := self._tallies.setdefault((site, dtype, comparison.holds), tally)) is not tally:
                total.add(tally)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """A test that has a dtype as its parameter often compares in fp32 all the same."""
        self._narrowed = None
        if (torch := sys.modules.get("torch")) is not None and hasattr(item, "callspec"):
            dtypes = {str(value) for value in item.callspec.params.values() if type(value) is torch.dtype}
            if len(dtypes) == 1 and (name := dtypes.pop().removeprefix("torch.")) in _NARROW:
                self._narrowed = name

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        with self._lock:
            tallies, self._tallies, problem, self._problem = self._tallies, {}, self._problem, ""
            self._calls.clear()
        entries = []
        for (site, dtype, holds), tally in tallies.items():
            # In a test that does not fail, a mismatch was expected.
            if holds or report.failed or site.use is Use.DISCARDED:
                entries.append({**site.description, "dtype": dtype, "tally": vars(tally)})
        if entries or problem:
            setattr(report, PAYLOAD, {"entries": entries, "problem": problem})
        return report
