"""Makes each trial from the reference's file, in the judge's process."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import Module

from ...checks.common.compare import identical
from ...errors import CaseError, Problem
from ...numerics.formats import torch_dtype
from ...spec.case import display_path
from ...subjects.op_run import named_outputs
from . import files, models, weights
from .inputs import GIVEN, VARIATIONS, drawn, mapped, redrawn, tensors_in
from .job import Job, Trial


class OutsideDomain(Exception):
    """The reference itself is not meant for a trial's inputs. The text says how that shows."""


@contextmanager
def _blamed_on_reference(job: Job, doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        problem = Problem(f"{doing} raised {type(error).__name__}: {error}", file=display_path(job.reference))
        raise CaseError([problem]) from None


def _seed(job: Job, *purpose: int) -> int:
    return int(np.random.SeedSequence([job.seed, *purpose]).generate_state(1)[0]) // 2


def make_trial(job: Job, name: str) -> tuple[Trial, Module]:
    """With the reference's model. Raises CaseError if the reference's file is at fault, or else OutsideDomain."""
    variation = VARIATIONS[name]
    seed, weights_seed = _seed(job, 0, list(VARIATIONS).index(name)), _seed(job, 1, variation.has_other_weights)
    with _blamed_on_reference(job, "loading it"):
        get_inputs = files.required(job.reference, ["get_inputs"])
        reference = models.prepared(models.reference_model(job, weights_seed), job, "cpu")
    if variation.has_other_weights:
        weights.vary_constants(reference, weights_seed)
    try:
        with _blamed_on_reference(job, "get_inputs"):
            if name == GIVEN:
                inputs = drawn(get_inputs, seed, job.device)
            else:
                inputs = redrawn(get_inputs, seed, job.device, variation.scale)
        dtype = None if job.dtype is None else torch_dtype(job.dtype)
        inputs = mapped(inputs, lambda values: values.detach().to("cpu", dtype if values.is_floating_point() else None))
        # On the CPU, since a value outside an op's domain may leave a GPU unusable.
        with _blamed_on_reference(job, "the model"), torch.no_grad():
            copies = mapped(inputs, torch.clone)
            outputs = named_outputs(copy.deepcopy(reference)(*copies), (), (), torch.float64)
    except CaseError as error:
        if variation.scale is None:
            raise
        raise OutsideDomain(error.problems[0].message) from None
    if variation.scale is not None and not all(output.float().isfinite().all() for output in outputs.values()):
        raise OutsideDomain("the reference is not finite")
    mutated = []
    for position, (before, after) in enumerate(zip(inputs, copies, strict=True)):
        if not all(map(identical, tensors_in(before), tensors_in(after))):
            mutated.append(position)
    return Trial(seed, weights_seed, variation.has_other_weights, inputs, mutated), reference
