"""Tells a listener of each `assert_close`, `torch.allclose` and `assert_allclose`, once the suite has imported them."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ..subjects.patching import once_imported
from . import private

ASSERT_CLOSE, ALLCLOSE, ASSERT_ALLCLOSE = "assert_close", "allclose", "assert_allclose"


class Comparison(NamedTuple):
    function: str
    actual: Any
    expected: Any
    rtol: Any  # None for the default of each dtype
    atol: Any
    holds: bool


def _of_torch(holds: bool, actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, **_: Any) -> Comparison:
    return Comparison(ASSERT_CLOSE, actual, expected, rtol, atol, holds)


def _of_numpy(
    holds: bool, actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, *_: Any, **__: Any
) -> Comparison:
    return Comparison(ASSERT_ALLCLOSE, actual, desired, rtol, atol, holds)


def _is_being_compiled() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


class Watch:
    def __init__(self, listener: Callable[[Comparison, FrameType], None], complain: Callable[[str], None]) -> None:
        self._listener, self._complain = listener, complain
        self._undo = contextlib.ExitStack()
        self._is_on = True
        for name, watch in (("torch", self._watch_torch), ("numpy.testing", self._watch_numpy)):
            self._undo.enter_context(once_imported(name, functools.partial(self._watch, watch)))

    def stop(self) -> None:
        self._is_on = False
        self._undo.close()

    def _watch(self, watch: Callable[[ModuleType], None], module: ModuleType) -> None:
        try:
            watch(module)
        except Exception as error:
            # This runs within the suite's own import, which must not fail.
            self._complain(f"it cannot watch this version of {module.__name__}: {type(error).__name__}: {error}")

    def _watch_numpy(self, testing: ModuleType) -> None:
        self._replace(testing.assert_allclose, _of_numpy)

    def _watch_torch(self, torch: ModuleType) -> None:
        def allclose(
            kernel: Any, keys: Any, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, nan: Any = False
        ) -> bool:
            __tracebackhide__ = True
            holds: bool = kernel.call_boxed(keys, a, b, rtol, atol, nan)
            # A thread of TorchScript's has no caller in Python.
            if (caller := sys._getframe().f_back) is not None:
                self._listener(Comparison(ALLCLOSE, a, b, rtol, atol, holds), caller)
            return holds

        self._undo.callback(private.wrap_allclose(allclose))
        private.hide_from_dynamo(allclose)
        private.hide_from_dynamo(self._replace(torch.testing.assert_close, _of_torch))

    def _replace(self, original: Callable[..., None], read: Callable[..., Comparison]) -> Callable[..., None]:
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if _is_being_compiled() or not self._is_on:
                return original(*args, **kwargs)
            try:
                original(*args, **kwargs)
            except AssertionError:
                self._listener(read(False, *args, **kwargs), sys._getframe(1))
                raise
            self._listener(read(True, *args, **kwargs), sys._getframe(1))

        _rebind(original, watched)
        self._undo.callback(_rebind, watched, original)
        return watched


def _rebind(old: Callable[..., None], new: Callable[..., None]) -> None:
    """In every module that has it, such as a plugin that has imported it by name."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # `vars` would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            if names.get(old.__name__) is old:
                names[old.__name__] = new
