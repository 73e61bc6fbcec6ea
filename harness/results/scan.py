"""The record of a model's scan, and the contents of `scan.json`."""

from typing import Literal

from pydantic import Field

from .records import Record
from .run import Environment


class Range(Record):
    nonfinite: int = 0  # how many values of the low run are infinite or NaN, and should not be
    headroom: float  # the dtype's largest value over the largest true one
    underflow: float  # the share of the true values, other than zeros, that lie below the dtype's normal range


class Layer(Record):
    """A leaf module, or a function between modules. Each figure is the worst over its calls, or None if unjudged."""

    name: str
    op: str
    kind: Literal["module", "function"]
    calls: int
    own_error: float | None
    grade: str | None
    inherited_error: float | None
    impact: float | None
    range: Range
    gradient_range: Range | None = None


class Keep(Record):
    """Modules to keep in fp32, and the model's error in a run that did so."""

    target: float
    modules: list[str]
    error: float
    reached: bool


class ScanFields(Record):
    format: int = 1
    model: str
    dtype: str
    device: str
    metric: str
    error: float  # of the whole model in the low dtype, by the metric
    layers: list[Layer]  # in the order in which they ran
    first_nonfinite: str | None = None
    has_loss: bool = False
    first_nonfinite_gradient: str | None = None
    loss_scales: tuple[float, float] | None = None  # the lowest and the highest that work
    keep: Keep | None = None
    unjudged: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    environment: Environment = Environment()
