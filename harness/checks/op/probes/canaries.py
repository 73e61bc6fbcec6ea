"""Puts canaries around what the subject allocates, so that a write past an output's end is seen."""

from collections.abc import Mapping
from typing import Any

from ....numerics.formats import dtype_name
from ....plan.execution import Actor
from ....spec.vocabulary import device_type
from ....subjects.fences import fenced_run
from ...result.faults import Fault
from .base import Judged, OnFewSamples

CANARIES = "canaries"
_MOST_ELEMENTS = 2**20


def has_own_memory(probe: OnFewSamples) -> bool:
    """Whether the subject takes its memory from torch's allocator, where the harness can see it."""
    check = probe.context.check
    return not (check.traits.framework or check.backend == "compile" or device_type(check.device) == "lazy")


class Canaries(OnFewSamples):
    def probe(self, judged: Judged) -> None:
        sample, context = judged.found.sample, self.context
        if not has_own_memory(self) or not judged.is_within(_MOST_ELEMENTS):
            return
        upstream = {str(key): values for key, values in judged.upstream.items()}

        def run() -> dict[str, Any]:
            call = (*self.subject.prepared(sample, context.backend), context.check.device, upstream)
            found = fenced_run(*call)
            # Some ops grow a tensor that they have allocated, and a fenced one cannot.
            return (
                fenced_run(*call, only=_output_sizes(judged)) if found["refusals"] and not found["breaches"] else found
            )

        with context.stages.running(Actor.SUBJECT):
            found = context.log.take(CANARIES, sample.tensors, run)
        for breach in found["breaches"][:1]:
            context.builder.fail(Fault("overwrite", detail=_sentence(breach, judged), probe=CANARIES))
        if found["refusals"] and not found["breaches"]:
            context.builder.note(f"it did not run with canaries around what it allocates: {found['refusals'][0]}")


def _output_sizes(judged: Judged) -> dict[str, set[int]]:
    sizes: dict[str, set[int]] = {"forward": set(), "backward": set()}
    for key, out in judged.found.outputs.items():
        sizes["backward" if key.is_gradient else "forward"].add(out.numel())
    return sizes


def _sentence(breach: Mapping[str, Any], judged: Judged) -> str:
    is_backward, kind = breach["phase"] == "backward", (breach["shape"], breach["dtype"])
    outputs = {key: out for key, out in judged.found.outputs.items() if key.is_gradient == is_backward}
    alike = [str(key) for key, out in outputs.items() if (list(out.shape), dtype_name(out.dtype)) == kind]
    count = "1 element" if breach["elements"] == 1 else f"up to {breach['elements']} elements"
    side = "past the end" if breach["is_after"] else "before the start"
    likeness = f" (the shape of {' and '.join(alike[:3])})" if alike else ""
    return f"the {breach['phase']} wrote {count} {side} of the {kind[1]} tensor {kind[0]} that it allocated{likeness}"
