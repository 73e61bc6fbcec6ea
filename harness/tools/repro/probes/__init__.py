"""The `repro.py` of each failure that only a probe shows. To add one, add its entry to `WRITERS`."""

from collections.abc import Callable

from .base import ProbeScript
from .batch_invariance import batch_invariance

# By the `probe` of a failure.
WRITERS: dict[str, Callable[[ProbeScript], None]] = {"batch_invariance": batch_invariance}
