"""The check of one entry of torch's OpInfo database. The op in float64 is its own reference."""

import math
import re
from dataclasses import replace

from ...inputs.protocol import latest_protocol
from ...numerics.formats import torch_dtype
from ...plan.check import CaseCheck
from ...plan.execution import Actor, Execution
from ...results.result import Result
from ...spec.case import Case, OpInfoCase
from ...spec.parts import Intermediates
from ...spec.vocabulary import device_type
from ...subjects.private import compiled_code_dropped
from ...subjects.settings import seed_global_generators
from ..common.execute import Context, Skip, execute
from ..op.calling import Op
from ..op.loop import OpCheck
from ..op.probes import PROBES
from .calls import OpInfoCall, OpInfoCaller
from .private import OpInfo, database, sample_inputs
from .survey import Unjudgeable, is_several_kernels, written_arguments

_MOST_SAMPLES = {"quick": 1, "standard": 2, "full": math.inf}
# The kind of a skip whose op cannot be judged in any dtype, or on any device.
NATURE = "op"


def all_cases() -> list[Case]:
    cases: list[Case] = []
    for name in database():
        cases.append(OpInfoCase(name=re.sub(r"\W", "_", name), op="torch.ops", tags=[name], backend="eager"))
    return cases


def run_opinfo(check: CaseCheck, how: Execution) -> Result:
    """In two steps, since what the op promises depends on what the first finds."""
    protocol, opinfo = latest_protocol(check.depth, PROBES, how.max_memory), _OpInfoCheck(check)
    with compiled_code_dropped():
        prepared = execute(check, opinfo.prepare, how, protocol)
        if prepared.status in ("skipped", "error"):
            return prepared
        if opinfo.is_several_kernels:
            case = check.case.model_copy(update={"intermediates": Intermediates(forward="low")})
            check = replace(check, settings=case)
        return execute(check, opinfo.run, how, protocol)


class _OpInfoCheck:
    def __init__(self, check: CaseCheck) -> None:
        self._check = check
        self._calls: list[OpInfoCall] = []
        self.is_several_kernels = False

    @property
    def _op(self) -> OpInfo:
        return database()[self._check.case.tags[0]]

    def prepare(self, context: Context) -> None:
        check, running = self._check, context.stages.running
        dtype, device = torch_dtype(check.dtype), device_type(check.device)
        with running(Actor.START, "the OpInfo database"):
            op = self._op
        if dtype not in op.supported_dtypes(device):
            raise Skip("kernel", f"OpInfo lists no {check.dtype} for it on {device}")
        if check.compares_devices and dtype not in op.supported_dtypes("cpu"):
            raise Skip("kernel", f"OpInfo lists no {check.dtype} for it on cpu")
        devices = (device, "cpu") if check.compares_devices else (device,)
        has_backward = all(dtype in op.supported_backward_dtypes(name) for name in devices)
        with running(Actor.DRAWING):
            seed_global_generators(check.sample_seed()[0], "cpu")
            given = sample_inputs(op, dtype, requires_grad=has_backward)
        with running(Actor.REFERENCE):
            self._calls = self._chosen([OpInfoCall(index, sample) for index, sample in enumerate(given)])
            if dtype.itemsize == 2:
                self.is_several_kernels = any(is_several_kernels(op, call) for call in self._calls)

    def _chosen(self, calls: list[OpInfoCall]) -> list[OpInfoCall]:
        """The largest, since many ops start with scalars and empty tensors, which show little."""
        chosen, reasons = [], []
        for call in sorted(calls, key=lambda call: -sum(tensor.numel() for tensor in call.tensors.values())):
            try:
                chosen.append(replace(call, mutates=written_arguments(self._op, call)))
            except Unjudgeable as why:
                reasons.append(str(why))
            if len(chosen) >= _MOST_SAMPLES[self._check.depth]:
                break
        if not chosen:
            raise Skip(NATURE, reasons[0] if reasons else "OpInfo has no sample of it for the CPU")
        return chosen

    def run(self, context: Context) -> Result:
        check, builder = context.check, context.builder
        op = Op(
            subject=lambda: OpInfoCaller(check, self._op, self._calls, is_reference=False),
            reference=lambda: OpInfoCaller(check, self._op, self._calls, is_reference=True),
            reference_backend="eager",
            has_reference=False,
            is_own_reference=True,
            may_return_more=False,
        )
        loop = OpCheck(context, op)
        context.note_own_reference(has_examples=False)
        if self.is_several_kernels:
            builder.note("torch runs this op as several kernels, so it may round to 16 bits between its steps")
        samples = []
        for call in self._calls:
            samples += call.samples(check.settings, context.reference_device)
            builder.hint(f"sample {call.index} is {call.given.summary()}")
        loop.run(samples)
        result = builder.result()
        if result.status == "inconclusive" and builder.random_note:
            raise Skip(NATURE, "its results are random numbers, and only their shapes and dtypes were checked")
        return result
