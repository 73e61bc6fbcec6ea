"""Makes a small sample of a large one, along whatever dimensions the reference allows. Its rows may meet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from ...inputs.sample import Sample
from ...oracle.plain import TooLarge
from .cutting import candidates
from .memory import run_plainly
from .reference import OpReference

# Fewer would leave nothing to sum, or to take the top few of.
_LEAST_ROWS = 16
_MOST_REFUSALS = 64


class Shrunk(NamedTuple):
    sample: Sample
    shapes: dict[str, torch.Size]  # of the reference's outputs
    elements: int  # of its inputs, outputs and gradients


def shrunk(reference: OpReference, sample: Sample, elements: int, wanted: int, max_memory: int) -> Shrunk | None:
    """From so many `elements` to about the `wanted` number, or as near as it gets. None if nothing can be cut."""
    found = None
    refused: list[Mapping[str, int]] = []
    while elements > wanted and len(refused) < _MOST_REFUSALS:
        untried = (cut for cut in candidates(sample) if cut.length > _LEAST_ROWS and cut.inputs not in refused)
        if (cut := next(untried, None)) is None:
            break
        count = max(_LEAST_ROWS, min(cut.length * wanted // elements, cut.length // 2))
        smaller = replace(sample, tensors=cut.take(sample.tensors, torch.arange(count)))
        try:
            outputs, _, footprint, *_ = run_plainly(reference, smaller, max_memory)
        except (Exception, TooLarge):
            refused.append(cut.inputs)
            continue
        sample, elements = smaller, footprint.inputs + footprint.outputs + footprint.gradients
        found = Shrunk(sample, {name: out.shape for name, out in outputs.items()}, elements)
    return found
