"""The `repro.py` of each failure that only a probe shows. To add one, add its entry to `WRITERS`."""

from collections.abc import Callable

from . import between_calls, memory
from .base import ProbeScript
from .batch_invariance import batch_invariance
from .masks import MASK_WRITERS
from .other_configs import other_configs

# By the `probe` of a failure.
WRITERS: dict[str, Callable[[ProbeScript], None]] = {
    "batch_invariance": batch_invariance,
    "canaries": memory.canaries,
    "unused_elements": memory.unused_elements,
    "leaks": memory.leaks,
    "far_offsets": memory.far_offsets,
    "other_configs": other_configs,
    **MASK_WRITERS,
    **between_calls.WRITERS,
}
