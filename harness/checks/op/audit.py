"""Holds a reference that runs on an accelerator to the CPU's, since a device may be wrong in float64 too."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.choice import choose
from ...inputs.rows import Cut
from ...inputs.sample import Sample
from ...numerics.spacing import flat
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey, output_key
from ...spec.options import Options
from ..common.execute import Context
from ..common.reference_device import OffDevice, Route, agrees, require_agreement, route
from .costs import Costs
from .cutting import likely_cuts
from .reference import OpExpectation, OpReference
from .shrinking import shrunk
from .subject import Outputs

# In elements of a sample's inputs, outputs and gradients. The CPU should get about the first, and may get the second.
_SMALL, _AFFORDABLE = 2**16, 2**19
_MOST_CUTS = 4
_NOT_AUDITED = "the reference does not run on the CPU, so nothing shows that the device is right in float64"


class _StandIn(NamedTuple):
    """What the CPU computes too."""

    sample: Sample
    on_device: OpExpectation


class Audit:
    def __init__(self, context: Context, reference: OpReference) -> None:
        self._check, self._builder, self._reference = context.check, context.builder, reference
        self._device, self._max_memory = context.reference_device, context.protocol.max_memory
        # A limit that was raised for the device alone does not hold for the CPU.
        self._on_host = None if context.how.may_fall_back else Costs(context.check, reference, Options.max_memory)
        self._routes: list[Route] = []

    def require_sound(self, sample: Sample, returned: list[OutputKey], expected: OpExpectation) -> None:
        """Of the first sample, and of any that takes another way through the reference. Raises `OffDevice`."""
        if self._device == "cpu" or route(expected) in self._routes:
            return
        if expected.findings.left_torch:
            raise OffDevice("it computes outside torch")
        if any(out.numel() for out in expected.outputs.values()):
            self._routes.append(route(expected))
        sample, on_device = self._stand_in(sample, returned, expected) or (sample, expected)
        if self._on_host is not None and not self._on_host.fits(sample):
            raise OffDevice("no sample that the CPU has room for can show that it is right")
        upstream = {key: values.cpu() for key, values in on_device.upstream.items()}
        try:
            on_cpu = OpExpectation(self._check, self._reference, sample.on("cpu"), returned, upstream, rough=True)
        except Exception:
            findings = expected.findings
            # Each of these may hide a kernel, whose errors would not be followed.
            if self._reference.is_the_subject or findings.reads_values or findings.has_custom_backward:
                raise OffDevice("it cannot be compared with the CPU") from None
            self._builder.note(_NOT_AUDITED)
            return
        # A tie may break either way.
        indices = [key for key in on_cpu.outputs if self._check.output(key).indexes is not None]
        require_agreement(on_device, on_cpu, left_out=indices)

    def _stand_in(self, sample: Sample, returned: list[OutputKey], expected: OpExpectation) -> _StandIn | None:
        """None if the CPU is to take the sample itself."""
        elements = sum(tensor.numel() for tensor in (*sample.tensors.values(), *expected.outputs.values()))
        if elements <= _SMALL:
            return None
        whole = replace(sample, rows=None, layouts={}, shares_forward=False)
        # Such a subject runs the reference's own kernels, and shares even a fault that they have only at this size.
        if self._reference.is_the_subject:
            rows = self._some_rows(whole, elements, returned, expected)
            if rows is not None or elements <= _AFFORDABLE:
                return rows
        return self._smaller(whole, elements, returned, expected)

    def _some_rows(
        self, whole: Sample, elements: int, returned: list[OutputKey], expected: OpExpectation
    ) -> _StandIn | None:
        """Rows that give, on their own, what they gave in the large sample."""
        for cut in itertools.islice(self._cuts(whole, expected), _MOST_CUTS):
            rows = choose(cut, whole.tensors, max(2, cut.length * _SMALL // elements))
            part = replace(whole, tensors=cut.take(whole.tensors, rows))
            if sum(tensor.numel() for tensor in part.tensors.values()) > _AFFORDABLE / 2:
                continue
            upstream = {key: cut.of_result(key, values, rows) for key, values in expected.upstream.items()}
            found = self._on_device(part, returned, upstream, expected)
            if found is not None and _repeats(found.on_device, expected.outputs, cut, rows):
                return found
        return None

    def _smaller(
        self, whole: Sample, elements: int, returned: list[OutputKey], expected: OpExpectation
    ) -> _StandIn | None:
        """A sample of its own, which takes the same steps. A weight that stays large gets no gradient there."""
        if (found := shrunk(self._reference, whole, elements, _SMALL, self._max_memory)) is None:
            return None
        part, upstream = found.sample, {}
        if found.elements > _AFFORDABLE:
            part = part.with_gradients(
                name for name in part.signature.gradients if part.tensors[name].numel() <= _SMALL
            )
        shapes = {name: tensor.shape for name, tensor in part.tensors.items()} | found.shapes
        for key, values in expected.upstream.items():
            if (shape := shapes.get(key.path)) is not None and shape.numel() <= values.numel():
                upstream[key] = values.flatten()[: shape.numel()].view(shape)
        return self._on_device(part, returned, upstream, expected)

    def _on_device(
        self, part: Sample, returned: list[OutputKey], upstream: Outputs, expected: OpExpectation
    ) -> _StandIn | None:
        """None unless the reference takes the same way for this part as it did for the `expected` whole."""
        try:
            own = OpExpectation(self._check, self._reference, part, returned, upstream, rough=True, device=self._device)
        except (Exception, TooLarge):
            return None
        return _StandIn(part, own) if route(own) == route(expected) else None

    def _cuts(self, sample: Sample, expected: OpExpectation) -> Iterator[Cut]:
        outputs = {key.path: out for key, out in expected.forward.items()}
        return likely_cuts(self._reference, sample, outputs, self._max_memory)


def _repeats(part: OpExpectation, whole: Outputs, cut: Cut, rows: Tensor) -> bool:
    """Whether the part has the values of the whole in all that has rows. Sums over the rows differ, of course."""
    keys = [key for key in whole if cut.dim_of(key) is not None]
    if not keys or part.outputs.keys() != whole.keys():
        return False
    has_loss = any(output_key(name) in part.upstream for name in cut.losses)
    for key in keys:
        values = flat(cut.of_result(key, whole[key], rows))
        if values.shape != part.values[key].shape:
            return False
        if has_loss and key.is_gradient:
            # In a mean, each row's gradient depends on how many rows there are.
            values = values * (torch.linalg.vector_norm(part.values[key]) / torch.linalg.vector_norm(values))
        if not agrees(values, part, key):
            return False
    return True
