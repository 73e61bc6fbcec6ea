"""How a check's kernels are interpreted, and what a result says about that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from packaging.version import Version

from ...results.figures import some

# The tests of the mends have passed with each release from the first to the last.
FIRST_TESTED, LAST_TESTED = (3, 6), (3, 9)
PRETENDED = "the subject asks for CUDA, so the harness pretended to have it for"
IDLE = "the subject launched no Triton kernel on the CPU"
# Of one autotuner, that a check tries on one sample.
MOST_CONFIGS = 16
_MOST_LISTED = 4


@dataclass
class Interpretation:
    zero_lanes: bool = False  # whether a masked load without `other` gives zeros, in place of junk
    is_subject: bool = True  # false while a reference or the control runs, whose `tl.dot` keeps all of fp32
    config_offset: int = 0  # an autotuner takes the config that is this far after its usual one

    version: str = ""  # Triton's, once a kernel has been interpreted
    has_launched: bool = False  # the subject has launched a kernel, and not only its reference
    has_idle_kernel: bool = False  # the subject's code names a kernel, and it launched none
    may_want_cuda: bool = False  # the subject has raised, and a pretended GPU might have prevented that
    most_configs: int = 0  # the number of configs that the subject's largest autotuner has to choose from
    reference_bits: int = 64  # of the narrowest float to which a reference's kernel has rounded float64
    most_steps: int = 0  # the function calls inside the longest launch
    # These are sets that keep the order in which their items were met.
    undefined_loads: dict[str, None] = field(default_factory=dict)  # places in the kernels' files
    tf32_dots: dict[str, None] = field(default_factory=dict)  # likewise
    configs: dict[str, None] = field(default_factory=dict)  # those that were taken for autotuned kernels
    cuda_questions: dict[str, None] = field(default_factory=dict)  # those that got a pretended answer

    @contextmanager
    def other_configs(self, offset: int) -> Iterator[dict[str, None]]:
        """Gives the configs that are taken inside. After an exception they stay in `configs`, for its hint."""
        usual_offset, usual_configs = self.config_offset, self.configs
        self.config_offset, self.configs = offset, {}
        try:
            yield self.configs
        finally:
            self.config_offset = usual_offset
        self.configs = usual_configs

    def notes(self) -> list[str]:
        notes = []
        if self.version:
            notes.append(
                f"its Triton kernels were interpreted on the CPU (Triton {self.version}), and not compiled for a GPU"
            )
        if self.version and Version(self.version).release[:2] > LAST_TESTED:
            notes.append(
                f"the harness mends the interpreter of Triton {_dotted(FIRST_TESTED)} to {_dotted(LAST_TESTED)}, "
                f"and has not been tested with {self.version}, so confirm this result on a GPU"
            )
        if self.most_configs > MOST_CONFIGS:
            notes.append(f"an autotuner has {self.most_configs} configs, and only {MOST_CONFIGS} are sure to have run")
        if self.cuda_questions:
            notes.append(f"{PRETENDED} {listed(self.cuda_questions)}")
        return notes

    def hints(self, *, allows_tf32: bool) -> list[str]:
        """Possible causes of a failure."""
        hints = []
        if self.tf32_dots and not allows_tf32:
            hints.append(
                f"tl.dot cuts its fp32 operands to TF32 at {listed(self.tf32_dots)}, as it does on a GPU; "
                'pass input_precision="ieee" there, or write intermediates: tf32 in a case for fp32'
            )
        if self.undefined_loads:
            hints.append(
                f"the masked loads at {listed(self.undefined_loads)} have no `other`, so their undefined lanes held "
                "junk; that matters only if those lanes reach a result, as through a sum or a maximum"
            )
        if self.configs:
            hints.append(f"unless the failure names a config, the autotuned kernels ran as {listed(self.configs)}")
        return hints


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def listed(items: Iterable[str]) -> str:
    return some(list(items), _MOST_LISTED)
