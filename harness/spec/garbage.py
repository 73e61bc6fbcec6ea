"""Keeps Python's search for cycles away from work that makes very many objects, all of which stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Otherwise a large case file, or the tape of a long loop, has the whole heap searched several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def only_young_garbage_collected() -> Iterator[None]:
    """With such objects alive, a search of the whole heap takes seconds. Short-lived cycles are still freed."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
