"""What a run of the reference showed about the reference itself."""

import inspect
import math
import os
from dataclasses import dataclass, field

import torch

_ORACLE = os.path.dirname(__file__) + os.sep
_CHECKS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "checks") + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep

NARROW = "the reference computes in less than float64"


@dataclass
class Findings:
    notes: dict[str, None] = field(default_factory=dict)
    left_torch: bool = False  # it took values out of torch, where they cannot be followed
    only_moves: bool = True  # it does no arithmetic, so even the sign of a zero is determined
    fewest_roundings: float = math.inf  # the size of its smallest rounded step, which many outputs may share
    fewest_in_backward: float = math.inf
    tiles: int = 1  # while an op is followed in tiles, a step stands for so many
    is_elementwise: bool = True
    has_complex: bool = False
    has_fixed_weights: bool = False  # which a kernel may round, the same way in every sample
    depth: int = 0  # how many steps of its forward mix elements. A matmul or a factorisation counts as several
    selected_dim: int | None = None  # along which dimension it last picked indices

    def roundings_behind(self, output: str) -> float:
        return (
            min(self.fewest_roundings, self.fewest_in_backward) if output.startswith("grad.") else self.fewest_roundings
        )

    def note(self, text: str) -> None:
        self.notes[text] = None

    def narrowed(self, dtype: torch.dtype) -> None:
        name = str(dtype).removeprefix("torch.")
        self.note(
            f"{NARROW}: it asks for {name}{_calling_line()}. The harness overrode that, to keep the verdict exact; "
            "remove the cast, or write harness.low(x) where a kernel may round"
        )

    def narrow_inside(self, what: str) -> None:
        self.note(f"{NARROW}: {what} gives float32 values, so the verdict is no more exact than that")


def _calling_line() -> str:
    """The innermost line of the reference that is running, if it is Python outside torch."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_CHECKS):
        file = frame.f_code.co_filename
        if not file.startswith((_ORACLE, _TORCH)):
            return f" in {frame.f_code.co_name}, at {os.path.basename(file)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
