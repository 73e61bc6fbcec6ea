"""At full depth, spreads each input's rows over more than 2^31 elements, which a 32-bit offset cannot reach."""

from dataclasses import replace
from typing import Any

from ....inputs.undefined import Undefined
from ....plan.check import CaseCheck
from ....plan.execution import Actor
from ....subjects.far_run import far_run, far_strides
from .base import Judged, OnFewSamples
from .canaries import has_own_memory

FAR_OFFSETS = "far_offsets"
_MOST_INPUTS = 8
_MOST_ELEMENTS = 2**20


class FarOffsets(OnFewSamples):
    wants_long = False

    def probe(self, judged: Judged) -> None:
        check, sample = self.context.check, judged.found.sample
        if not isinstance(check, CaseCheck) or check.depth != "full":
            return
        if not has_own_memory(self) or not judged.is_within(_MOST_ELEMENTS):
            return
        names = []
        for slot, spec in check.case.inputs.items():
            # A kernel that takes no strides cannot be given these.
            if "strided" in (spec.layouts or check.case.layouts or self.context.protocol.layouts):
                names += [name for name in sample.signature.tensors_of(slot) if far_strides(sample.tensors[name].shape)]
        for name in [name for name in names if sample.tensors[name].is_floating_point()][:_MOST_INPUTS]:
            self._spread(judged, name)

    def _spread(self, judged: Judged, name: str) -> None:
        context, sample = self.context, judged.found.sample
        upstream = {str(key): values for key, values in judged.upstream.items()}

        def run() -> dict[str, Any]:
            return far_run(*self.subject.prepared(sample, context.backend), context.check.device, name, upstream)

        with context.stages.running(Actor.SUBJECT, f"with offsets past 2^31 in {name}"):
            found = context.log.take(FAR_OFFSETS, (sample.tensors, name), run)
        for refusal in found["refusals"]:
            context.builder.note(f"offsets past 2^31 were not tried in {name}: {refusal}")
        undefined, outputs = Undefined(context.check, sample), {}
        for key in judged.sound:
            if (out := found["outputs"].get(str(key))) is not None:
                outputs[key] = undefined.cleared_where_it_fits(key, out.to(context.reference_device))
        for fault in self.newly_wrong(judged, outputs):
            detail = f"{fault.output} is wrong once the rows of {name} reach past 2^31 elements, as with 32-bit offsets"
            context.builder.fail(replace(fault, detail=detail, probe=FAR_OFFSETS, setup={"input": name}))
