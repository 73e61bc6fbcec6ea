"""Keeps Triton from tuning a kernel anew for a call that the user never asked for, as in fp32 or on other rows.

Tuning compiles every config, which takes minutes for a chunked linear attention.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .patching import patched


@contextmanager
def without_tuning() -> Iterator[None]:
    """Inside, an autotuner that meets a new key takes the config that it took last, or else another that compiles."""
    if (autotuner := sys.modules.get("triton.runtime.autotuner")) is None:
        yield
        return
    from triton.compiler.errors import CompileTimeAssertionFailure

    usual = autotuner.Autotuner.run
    # These are what a tuner itself passes over.
    unfit = (autotuner.OutOfResources, autotuner.PTXASError, CompileTimeAssertionFailure)

    def run(tuner: Any, /, *args: Any, **keywords: Any) -> Any:
        if len(tuner.configs) <= 1:
            return usual(tuner, *args, **keywords)
        *earlier, last = _configs(tuner, args, keywords)
        for config in earlier:
            try:
                return _run_with(config, usual, tuner, args, keywords)
            except unfit:
                continue
        return _run_with(last, usual, tuner, args, keywords)

    with patched(autotuner.Autotuner, run=run):
        yield


class _ForAnyKey(dict[object, object]):
    """Stands in for a tuner's cache."""

    def __init__(self, tuned: dict[object, object], config: object) -> None:
        super().__init__(tuned)
        self._config = config

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: object) -> object:
        return self._config


def _configs(tuner: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """Those that pruning leaves for these arguments, with the latest first."""
    latest = getattr(tuner, "best_config", None)
    with patched(tuner, nargs=dict(zip(tuner.arg_names, args, strict=False))):
        configs = tuner.prune_configs({"warmup": False, **keywords})
    return sorted(configs, key=lambda config: latest is None or config != latest)


def _run_with(config: Any, run: Callable[..., Any], tuner: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The tuner remembers nothing of it, so the user's own calls are still tuned."""
    with patched(tuner, cache=_ForAnyKey(tuner.cache, config), best_config=config):
        return run(tuner, *args, **keywords)
