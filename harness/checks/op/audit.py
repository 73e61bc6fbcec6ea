"""Holds a reference that runs on an accelerator to the CPU's, since a device may be wrong in float64 too."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...inputs.rows import Cut, choose
from ...inputs.sample import Sample
from ...numerics.spacing import flat
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey, output_key
from ..common.execute import Context
from ..common.reference_device import OffDevice, agrees, require_agreement, route
from .cutting import likely_cuts
from .reference import OpExpectation, OpReference
from .subject import Outputs

# The CPU takes a whole sample if its inputs, outputs and gradients have no more elements than this.
_SMALL = 2**16
_MOST_CUTS = 4


class Audit:
    def __init__(self, context: Context, reference: OpReference) -> None:
        self._check, self._reference = context.check, reference
        self._device, self._max_memory = context.reference_device, context.protocol.max_memory
        self._routes: list[object] = []

    def require_sound(self, sample: Sample, returned: list[OutputKey], expected: OpExpectation) -> None:
        """Of the first sample, and of any that takes another way through the reference. Raises `OffDevice`."""
        if self._device == "cpu" or route(expected) in self._routes:
            return
        if expected.findings.left_torch:
            raise OffDevice("it computes outside torch")
        if any(out.numel() for out in expected.outputs.values()):
            self._routes.append(route(expected))
        sample, on_device = self._some_rows(sample, returned, expected) or (sample, expected)
        upstream = {key: values.cpu() for key, values in on_device.upstream.items()}
        try:
            on_cpu = OpExpectation(self._check, self._reference, sample.on("cpu"), returned, upstream, rough=True)
        except Exception:
            raise OffDevice("it cannot be compared with the CPU") from None
        # A tie may break either way.
        indices = [key for key in on_cpu.outputs if self._check.output(key).indexes is not None]
        require_agreement(on_device, on_cpu, left_out=indices)

    def _some_rows(
        self, sample: Sample, returned: list[OutputKey], expected: OpExpectation
    ) -> tuple[Sample, OpExpectation] | None:
        """Rows that give, on their own, what they gave in the large sample. So they can stand for it on the CPU."""
        elements = sum(tensor.numel() for tensor in (*sample.tensors.values(), *expected.outputs.values()))
        if elements <= _SMALL:
            return None
        whole = replace(sample, rows=None, layouts={})
        for cut in itertools.islice(self._cuts(whole, expected), _MOST_CUTS):
            rows = choose(cut, sample.tensors, max(2, cut.length * _SMALL // elements))
            part = replace(whole, tensors=cut.take(sample.tensors, rows))
            upstream = {key: _rows_of(values, cut, key, rows) for key, values in expected.upstream.items()}
            try:
                own = OpExpectation(
                    self._check, self._reference, part, returned, upstream, rough=True, device=self._device
                )
            except (Exception, TooLarge):
                continue
            if route(own) == route(expected) and _repeats(own, expected.outputs, cut, rows):
                return part, own
        return None

    def _cuts(self, sample: Sample, expected: OpExpectation) -> Iterator[Cut]:
        outputs = {key.path: out for key, out in expected.forward.items()}
        return likely_cuts(self._reference, sample, outputs, self._max_memory)


def _rows_of(tensor: Tensor, cut: Cut, key: OutputKey, rows: Tensor) -> Tensor:
    dim = cut.dim_of(key)
    return tensor if dim is None else tensor.index_select(dim, rows.to(tensor.device))


def _repeats(part: OpExpectation, whole: Outputs, cut: Cut, rows: Tensor) -> bool:
    """Whether the part has the values of the whole in all that has rows. Sums over the rows differ, of course."""
    keys = [key for key in whole if cut.dim_of(key) is not None]
    if not keys or part.outputs.keys() != whole.keys():
        return False
    has_loss = any(output_key(name) in part.upstream for name in cut.losses)
    for key in keys:
        values = flat(_rows_of(whole[key], cut, key, rows))
        if values.shape != part.values[key].shape:
            return False
        if has_loss and key.is_gradient:
            # In a mean, each row's gradient depends on how many rows there are.
            values = values * (torch.linalg.vector_norm(part.values[key]) / torch.linalg.vector_norm(values))
        if not agrees(values, part, key):
            return False
    return True
