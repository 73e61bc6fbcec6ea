"""The parts of a result, as they are stored."""

import json
import math
import string
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Status = Literal["passed", "failed", "known", "inconclusive", "skipped", "error"]
STATUSES: tuple[Status, ...] = ("failed", "error", "inconclusive", "known", "passed", "skipped")
GRADES = ("exact", "fp32", "tf32", "low", "outside")
# The upper ends of a histogram's bins. Half an ulp is correctly rounded.
ULP_EDGES = (0.5, 1, 2, 4, 8, 16, 64, 256, 1024)
# A cell of an error map: not judged; no error but the last rounding; up to 2^-25 ... 1 of the bound, in doublings;
# up to 2 ... 2^26 times the tolerance, or more; infinitely far.
HEAT_LEVELS = f"-.{string.ascii_lowercase}{string.ascii_uppercase}!"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def to_json(self, indent: int | None = None) -> str:
        """Strict JSON: non-finite numbers are the strings "inf", "-inf" and "nan"."""
        return json.dumps(plain(self.model_dump()), indent=indent, allow_nan=False)


def plain(value: Any) -> Any:
    """`value` as data that strict JSON can hold."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if value is None or isinstance(value, int):
        return value
    return getattr(value, "__qualname__", None) or str(value)


class Control(Record):
    """The subject run in fp32 on the same inputs. With the output's `max_abs`, these are the three distances."""

    ratio: float = 0.0  # the control's worst error over its bound
    max_abs: float = 0.0  # control to reference
    distance: float = 0.0  # 16-bit output to control
    distance_ulp: float = 0.0


class Sides(Record):
    """In a device comparison: each side's largest distance from the reference."""

    device: float = 0.0
    cpu: float = 0.0
    nearer: Literal["device", "cpu", "equal"] = "equal"


class Pair(Record):
    rtol: float
    atol: float


class ErrorMap(Record):
    """Where the errors lie in one output of one sample: its worst sample if any fails, and else a large one."""

    sample: dict[str, Any] = Field(default_factory=dict)
    shape: list[int]
    steps: list[int]  # a cell spans so many elements in each dimension
    cells: str  # in row-major order, the level in `HEAT_LEVELS` of each cell's worst element
    index: list[int]  # of the worst element of all, which has the three values below
    got: float
    reference: float
    beside: float | None = None  # from the run in fp32; in a device comparison, from the CPU


class OutputSummary(Record):
    """One output over all samples. Errors are against the reference, or against the CPU in a device comparison."""

    name: str
    dtype: str = ""
    ratio: float = 0.0
    held_to: Literal["fp32", "tf32", "low", "explicit"] | None = None  # the bound that `ratio` refers to
    grade: Literal["exact", "fp32", "tf32", "low", "outside"] = "exact"
    max_ulp: float = 0.0
    max_abs: float = 0.0
    max_rel: float = 0.0
    bias_ulp: float | None = None
    unverified: float = 0.0
    conclusive: bool = True
    resolution: float | None = None  # the smallest relative error that would have failed
    sqnr: float | None = None  # of a quantised output, in dB
    best_sqnr: float | None = None  # the best that its format allows for the same values
    rtol: float | None = None
    atol: float | None = None
    allowed: Pair | None = None  # what the bound admits, on the samples that `rtol` and `atol` are from
    error: float | None = None  # the largest scaled error of those samples
    least_peak: float | None = None  # the least, over those samples, of the output's largest magnitude
    typical_fails: bool = False  # whether one of those samples is outside the bound
    ulps: list[int] = Field(default_factory=list)  # a histogram over `ULP_EDGES`
    by_length: dict[str, list[tuple[int, float, float]]] = Field(default_factory=dict)  # length, error, allowed
    by_values: dict[str, tuple[float, float]] = Field(default_factory=dict)  # error, allowed
    error_map: ErrorMap | None = None
    control: Control | None = None
    sides: Sides | None = None
    nondeterminism: float | None = None  # the largest difference between two runs on one input, if there was any


# The failure's index is one of a large sample's smaller call.
IN_SMALLER_CALL = "smaller_call"


class Failure(Record):
    """The worst instance of one kind of failure in one output."""

    output: str | None = None
    kind: str
    sample: dict[str, Any] = Field(default_factory=dict)
    index: list[int] | None = None
    got: float | None = None
    want: float | None = None
    allowed: float | None = None
    ratio: float | None = None
    samples: int = 1  # how many samples fail in this way
    detail: str = ""
    pattern: str = ""
    pooled: str | None = None  # if it is a figure of many elements: lean, scatter, rms, slice, gain or branch
    control: Literal["passes", "fails"] | None = None
    probe: str | None = None  # the way of calling the subject that shows it, if a plain call does not
    setup: dict[str, Any] = Field(default_factory=dict)  # what that probe chose, or `IN_SMALLER_CALL`
    known: str | None = None  # the reason of the entry that accepts it
    link: str | None = None


class Drift(Record):
    """An optimizer's whole run against the float64 trajectory. It never changes the status."""

    steps: int
    update_error: float  # of the total update, relative to its size
    lost_updates: float  # the share of the elements' updates that rounding swallowed
    first_nonfinite_step: int | None = None
    state_error: dict[str, float] = Field(default_factory=dict)  # after a spike, and `steps` zero gradients
    curve: list[tuple[int, float]] = Field(default_factory=list)  # `update_error` after some of the steps


class Batch(Record):
    """Whether a row's outputs kept their bits when the batch around it changed."""

    invariant: bool
    detail: str  # what was tried, or what changed them


class KnownUse(Record):
    """A `known` entry that had samples in its scope. It is stale if no check of the run matched it."""

    entry: int
    reason: str
    matched: bool
    stale: bool = False


class ResultFields(Record):
    """What one check found."""

    id: str
    case: str
    variant: str | None = None
    backend: str = "eager"
    dtype: str
    device: str
    comparison: str = "precision"
    subject: str = ""  # as the case names it, if it does so in text
    reference: str = ""  # likewise
    status: Status
    kind: str | None = None
    reason: str = ""
    sample: dict[str, Any] = Field(default_factory=dict)  # where an error happened
    samples: int = 0
    seconds: float = 0.0
    outputs: list[OutputSummary] = Field(default_factory=list)
    failures: list[Failure] = Field(default_factory=list)
    drift: Drift | None = None
    batch: Batch | None = None  # None if no other batch was tried
    sizes: dict[str, list[int]] = Field(default_factory=dict)
    typical: str = ""  # the inputs for which its outputs' tolerances hold
    flags: dict[str, Any] = Field(default_factory=dict)  # where they differed from the environment's
    interpreted: str = ""  # Triton's version, if its kernels were interpreted on the CPU
    notes: list[str] = Field(default_factory=list)
    known: list[KnownUse] = Field(default_factory=list)
    traceback: str = ""
    replay: str = ""
    saved: str = ""  # the folder of its saved failure, relative to the reports
