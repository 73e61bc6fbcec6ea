"""How a check's kernels are interpreted, and what a result says about that."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging.version import Version

# The tests of the mends have passed with each release from the first to the last.
FIRST_TESTED, LAST_TESTED = (3, 6), (3, 9)
PRETENDED = "the subject insists on CUDA, so the harness pretended for"
_MOST_LISTED = 4


@dataclass
class Interpretation:
    zero_lanes: bool = False  # whether a masked load without `other` gives zeros, in place of junk
    is_subject: bool = True  # false while a reference or the control runs, whose `tl.dot` keeps all of fp32

    version: str = ""  # Triton's, once a kernel has been interpreted
    may_want_cuda: bool = False  # the subject has raised, and a pretended GPU might have prevented that
    reference_bits: int = 64  # of the narrowest float to which a reference's kernel has rounded float64
    most_steps: int = 0  # the function calls inside the longest launch
    # These are places in the kernels' files, in the order in which they were met.
    undefined_loads: dict[str, None] = field(default_factory=dict)
    tf32_dots: dict[str, None] = field(default_factory=dict)
    configs: dict[str, None] = field(default_factory=dict)  # those that were taken for autotuned kernels
    cuda_questions: dict[str, None] = field(default_factory=dict)  # those that got a pretended answer

    def notes(self) -> list[str]:
        if not self.version:
            return []
        notes = [f"its Triton kernels were interpreted on the CPU (Triton {self.version}), and not compiled for a GPU"]
        if Version(self.version).release[:2] > LAST_TESTED:
            notes.append(
                f"the harness mends the interpreter of Triton {_dotted(FIRST_TESTED)} to {_dotted(LAST_TESTED)}, "
                f"and has not been tested with {self.version}, so confirm this result on a GPU"
            )
        if self.configs:
            notes.append("no autotuner ran; each value of a kernel's tuning key got one of its configs")
        if self.cuda_questions:
            notes.append(f"{PRETENDED} {_listed(self.cuda_questions)}")
        return notes

    def hints(self, *, allows_tf32: bool) -> list[str]:
        """Possible causes of a failure."""
        hints = []
        if self.tf32_dots and not allows_tf32:
            hints.append(
                f"tl.dot cuts its fp32 operands to TF32 at {_listed(self.tf32_dots)}, as it does on a GPU; "
                'pass input_precision="ieee" there, or write intermediates: tf32 in a case for fp32'
            )
        if self.undefined_loads:
            hints.append(
                f"the masked loads at {_listed(self.undefined_loads)} have no `other`, so their undefined lanes held "
                "junk; if the check passes with padding: zero, the kernel relies on those lanes"
            )
        if self.configs:
            hints.append(f"the autotuned kernels ran as {_listed(self.configs)}")
        return hints


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def _listed(items: Iterable[str]) -> str:
    names = list(items)
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest
