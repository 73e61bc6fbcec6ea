"""Keeps two runs from writing to one folder. The system ends a lock with its process, however that ends."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import CaseError, Problem
from ..spec.case import display_path

LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path, option: str) -> Iterator[None]:
    """Raises CaseError if another run has the folder. `option` is the one that names it."""
    path = folder / LOCK
    try:
        descriptor = _acquire(path)
    except BlockingIOError:
        message = f"another run is writing to {display_path(folder)}; wait for it, or give another folder"
        raise CaseError([Problem(message, (option,))]) from None
    except OSError as error:
        raise CaseError([Problem(f"cannot write {display_path(path)}: {error.strerror}", (option,))]) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _acquire(path: Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if not _try_lock(descriptor):
            os.close(descriptor)
            raise BlockingIOError
        # The run before may have removed the file since it was opened here.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    """Where there are no locks, as on some clusters' file systems, a run must still be possible."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
