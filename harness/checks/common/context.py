"""What the parts of a running check share."""

from dataclasses import dataclass

from ...inputs.protocol import CheckProtocol
from ...inputs.where import Where
from ...numerics.formats import torch_dtype
from ...plan.check import Check
from ...plan.outputs import output_key
from ...subjects.backends.base import Backend
from ...subjects.call_log import CallLog
from ..result.builder import ResultBuilder
from .execution import Execution
from .stages import Stages


@dataclass(frozen=True)
class Context:
    check: Check
    how: Execution
    protocol: CheckProtocol
    builder: ResultBuilder
    stages: Stages
    backend: Backend
    log: CallLog

    @property
    def has_control(self) -> bool:
        """Whether the subject also runs in fp32."""
        is_alone = self.how.recorded is None and not self.check.compares_devices
        return self.how.control and is_alone and torch_dtype(self.check.dtype).itemsize == 2

    def begin(self, where: Where, *, new_sample: bool = True) -> None:
        self.stages.where = where
        self.builder.begin(where, new_sample=new_sample)

    def note_own_reference(self, *, has_examples: bool) -> None:
        check = self.check
        blind_to = "formula" if check.is_optimizer else "formula or backward"
        self.builder.note(f"the reference is the subject itself in float64, which cannot see a wrong {blind_to}")
        self.builder.hint(
            "if one of its defaults depends on the dtype, as the eps of rms_norm and Adafactor do, give it in args"
        )
        is_plain = check.device == "cpu" and not has_examples and not check.tolerance(output_key("out")).exact
        if check.dtype == "fp64" and is_plain:
            self.builder.cannot_pass(
                "in fp64 on the CPU the subject is its own reference; give a reference or examples"
            )
