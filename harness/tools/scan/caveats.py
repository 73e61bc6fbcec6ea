"""What a scan could not judge, and what its reader should know."""

from collections.abc import Mapping
from typing import Any

import torch

from ...numerics.formats import dtype_name
from . import trees
from .emit import Emitter
from .metrics import has_shapes_of
from .passes import Seen
from .sites import leaves


def overflows(output: Any, reference: Any) -> bool:
    pairs = zip(trees.floats(output), trees.floats(reference), strict=False)
    return any(a.shape == b.shape and bool((~a.isfinite().cpu() & (b.abs() < 1e30)).any()) for a, b in pairs)


def output_notes(output: Any, reference: Any) -> list[str]:
    notes = []
    if not has_shapes_of(output, reference):
        notes.append("the output has another shape in float64, so it needs a metric of your own")
    if any(bool(tensor.isnan().any()) for tensor in trees.floats(reference)):
        notes.append("the output holds NaN in float64 too, so precision is not the cause; the errors leave that out")
    return notes


def is_unjudged(layer: Seen) -> bool:
    """One call that is outside its bound counts, even if another could not be judged."""
    return bool(layer.own.obstacle) and layer.own.grade != "outside"


def unjudged(model: torch.nn.Module, seen: Mapping[str, Seen], moved: Mapping[str, float | str]) -> dict[str, str]:
    idle = (
        name for module, name in leaves(model).items() if name not in seen and "Dropout" not in type(module).__name__
    )
    found = dict.fromkeys(idle, "it was not called as a module")
    for name, layer in seen.items():
        apart = "the float64 run does not make the same call" if layer.inherited is None and layer.computes else ""
        if causes := [cause for cause in (layer.own.obstacle, apart, moved[name]) if cause and isinstance(cause, str)]:
            found[name] = "; ".join(causes)
    return found


def stray_casts(casts: Mapping[str, torch.dtype], low: torch.dtype) -> dict[str, str]:
    cause = "it casts to {}, which loses more than the scan's dtype; this shows only in the later inherited errors"
    stray = {name: dtype for name, dtype in casts.items() if torch.finfo(dtype).eps > torch.finfo(low).eps}
    return {name: cause.format(dtype_name(dtype)) for name, dtype in stray.items()}


def notes(model: torch.nn.Module, emitter: Emitter | None) -> list[str]:
    notes = []
    if any(module.training for module in model.modules()):
        notes.append("the model ran in evaluation mode")
    if emitter is not None and emitter.left_out:
        notes.append(f"no case was written for {', '.join(emitter.left_out)}: YAML cannot hold the call")
    return notes
