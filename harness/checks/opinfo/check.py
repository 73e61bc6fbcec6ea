"""The check of one entry of torch's OpInfo database. The op in float64 is its own reference."""

import re

from ...numerics.formats import torch_dtype
from ...plan.check import CaseCheck
from ...plan.execution import Actor
from ...results.result import Result
from ...spec.case import Case, OpInfoCase
from ...spec.vocabulary import device_type
from ...subjects.settings import seed_global_generators
from ..common.execute import Context, Skip
from ..op.calling import Op
from ..op.loop import OpCheck
from .calls import OpInfoCall, OpInfoCaller
from .private import OpInfo, database, sample_inputs
from .survey import Unjudgeable, chosen_calls

# The kind of a skip whose op cannot be judged in any dtype, or on any device.
BY_NATURE = "op"


def all_cases() -> list[Case]:
    """torch promises no fp32 between the steps of a 16-bit op, and builds many of its ops from several kernels."""
    cases: list[Case] = []
    for name in database():
        keys = {"op": "torch.ops", "backend": "eager", "intermediates": "low", "tags": [name]}
        cases.append(OpInfoCase(name=re.sub(r"\W", "_", name), **keys))
    return cases


def run_opinfo(context: Context, check: CaseCheck) -> Result:
    builder = context.builder
    with context.stages.running(Actor.START, "the OpInfo database"):
        entry = database()[check.case.tags[0]]
    calls = _calls(context, check, entry)
    op = Op(
        subject=lambda: OpInfoCaller(check, entry, calls, is_reference=False),
        reference=lambda: OpInfoCaller(check, entry, calls, is_reference=True),
        reference_backend="eager",
        has_reference=False,
        is_own_reference=True,
        may_return_more=False,
    )
    loop = OpCheck(context, op)
    context.note_own_reference(has_examples=False)
    for call in calls:
        builder.hint(f"sample {call.index} is {call.described}")
    loop.run(sample for call in calls for sample in call.samples(check.settings, context.reference_device))
    result = builder.result()
    if result.status == "inconclusive" and builder.random_note:
        raise Skip(BY_NATURE, "its results depend on random numbers, which cannot be judged")
    return result


def _calls(context: Context, check: CaseCheck, entry: OpInfo) -> list[OpInfoCall]:
    dtype, running = torch_dtype(check.dtype), context.stages.running
    devices = [device_type(check.device), "cpu"] if check.compares_devices else [device_type(check.device)]
    for device in devices:
        if dtype not in entry.supported_dtypes(device):
            raise Skip("kernel", f"OpInfo lists no {check.dtype} for it on {device}")
    has_backward = all(dtype in entry.supported_backward_dtypes(device) for device in devices)
    with running(Actor.DRAWING):
        seed_global_generators(check.sample_seed()[0], "cpu")
        given = sample_inputs(entry, dtype, requires_grad=has_backward)
    with running(Actor.REFERENCE):
        try:
            return chosen_calls(entry, given, check.depth)
        except Unjudgeable as why:
            raise Skip(BY_NATURE, str(why)) from None
