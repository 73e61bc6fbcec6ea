"""The `repro.py` of each failure that only a probe shows. To add one, add its entry to `WRITERS`."""

from collections.abc import Callable

from . import between_calls
from .base import ProbeScript

# By the `probe` of a failure.
WRITERS: dict[str, Callable[[ProbeScript], None]] = {
    **between_calls.WRITERS,
}
