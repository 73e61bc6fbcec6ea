"""What a user could do about a failure. The result shows a hint only if the check fails."""

import os
import sys

from torch import Tensor

from ..backends.poison import holds_junk
from ..inputs.sample import Sample
from ..spec import grid
from .stages import StageError
from .tally import Tally


def after_exception(tally: Tally, error: StageError, sample: Sample) -> None:
    case = tally.check.case
    if any(spec.data is not None and spec.dtype is None for spec in case.inputs.values()):
        tally.hint("whole numbers in data count as floats; for indices, add dtype: int64")
    if error.who == "reference" and case.reference is None:
        tally.hint("the reference is the op itself in float64; if the op cannot run so, give a reference")
    if error.who == "reference" and case.reference is not None and tally.check.traits.framework:
        tally.hint("a reference is written in torch, whatever the backend of the subject is")
    if error.who == "subject on cpu":
        tally.hint(f"if the op has no CPU kernel, write devices: [{tally.check.device}]")
    if any(sample.names[name] < grid.SHORT for name in sample.where.free):
        tally.hint("if the op is not meant for this size, limit it, as in sweep: {N: {min: 3}}, or use where")
    if sample.where.coordinates.get("layout", "contiguous") != "contiguous":
        tally.hint("if the op is not meant for this layout, write layouts: [contiguous]")


def after_miss(tally: Tally, name: str, got: Tensor) -> None:
    if holds_junk(got):
        tally.hint(f"{name} holds the junk that fresh memory is filled with, so a part of it was never written")
    if tally.check.dtype == "bf16" and os.environ.get("TRITON_INTERPRET") == "1" and "triton" in sys.modules:
        tally.hint(
            "Triton's interpreter truncates casts to bf16 and cannot add in it, so this fault may be its own; "
            "rely on fp16 and fp32 there"
        )
