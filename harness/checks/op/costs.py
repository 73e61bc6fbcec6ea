"""What it would take to judge a sample, or some of its rows, under a check's limit on memory."""

import math
from dataclasses import replace

from ...inputs.rows import Cut
from ...inputs.sample import Sample
from ...numerics.formats import torch_dtype
from ...oracle.plain import TooLarge
from ...plan.check import Check
from . import memory
from .memory import Footprint, Footprints
from .reference import OpReference


class Costs:
    """It adds to the `footprints` of earlier checks.

    If the subject `is_recorded`, a comparison of devices runs it only once. So it gets the recorded check's plan.
    """

    def __init__(
        self,
        check: Check,
        reference: OpReference,
        max_memory: int,
        footprints: Footprints | None = None,
        *,
        is_recorded: bool = False,
    ) -> None:
        self.check, self.reference, self.max_memory = check, reference, max_memory
        self._runs = 2 if check.compares_devices and not is_recorded else 1
        # These go by the shapes, so that each is found once for all the suites.
        self._footprints: Footprints = {} if footprints is None else footprints

    def fits(self, sample: Sample, *, with_ensemble: bool = True) -> bool:
        if memory.is_surely_small(sample, self.max_memory):
            return True
        return self.of_whole(sample, with_ensemble=with_ensemble) <= self.max_memory

    def to_run(self, sample: Sample) -> int:
        """The bytes of the subject's inputs."""
        not_contiguous = [sample.tensors[name] for name, layout in sample.layouts.items() if layout is not None]
        return self._runs * memory.to_run(sample.tensors.values(), not_contiguous)

    def of_whole(self, sample: Sample, *, with_ensemble: bool = True, beyond: bool = False) -> float:
        """In bytes. It may be infinite if it is over the limit, or with `beyond`, if it is several times that."""
        footprint = self._footprint(sample, beyond)
        return math.inf if footprint is None else footprint.to_judge(with_ensemble=with_ensemble) + self.to_run(sample)

    def of_rows(
        self, sample: Sample, cut: Cut, count: int, *, with_ensemble: bool = True, beyond: bool = False
    ) -> float:
        """Likewise, to run the subject at full size, and judge so many rows at a time."""
        footprint = self._footprint(replace(sample, tensors=cut.first_rows(sample.tensors, count)), beyond)
        if footprint is None:
            return math.inf
        dtype, scale = torch_dtype(self.check.dtype), cut.length / count
        for_all_rows = memory.to_return(math.ceil(footprint.outputs * scale), dtype)
        # On the CPU, a subject that is not fused makes what the reference makes, for all rows.
        if self.check.device == "cpu" and footprint.largest > footprint.inputs:
            for_all_rows += math.ceil(footprint.largest * scale) * dtype.itemsize
        return footprint.to_judge(with_ensemble=with_ensemble) + for_all_rows + self.to_run(sample)

    def _footprint(self, sample: Sample, beyond: bool) -> Footprint | None:
        if (found := self._measured(sample, beyond=False)) is None and beyond:
            return self._measured(sample, beyond=True)
        return found

    def _measured(self, sample: Sample, *, beyond: bool) -> Footprint | None:
        if (key := (shapes_of(sample), self.max_memory, beyond)) not in self._footprints:
            self._footprints[key] = self._run(sample, beyond)
        return self._footprints[key]

    def _run(self, sample: Sample, beyond: bool) -> Footprint | None:
        known = memory.footprint_of_inputs(sample)
        if known.to_judge(with_ensemble=False) > self.max_memory:
            return None
        limit = self.max_memory // 2 if beyond else known.plain_share_of(self.max_memory)
        try:
            return memory.run_plainly(self.reference, sample, limit).footprint
        except TooLarge:
            return None
        except Exception:
            # The check itself meets this exception too, and reports it.
            return known


def shapes_of(sample: Sample) -> object:
    """With all else that decides what the reference makes."""
    shapes = tuple(tensor.shape for tensor in sample.tensors.values())
    return shapes, sample.signature.gradients, repr(sample.names), sample.where.example
