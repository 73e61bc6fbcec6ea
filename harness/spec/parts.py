"""The nested parts of a case: inputs, outputs, tolerances, variants, examples and known failures."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from . import fields, vocabulary
from .errors import CaseError, Problem, nearest, show, unknown
from .expressions import is_template
from .fields import Arguments, Many, Model, NonNegative, Some


class Tolerance(Model):
    """`derived`, `exact`, `{rtol, atol}` or `{ulp}`."""

    exact: bool = False
    rtol: NonNegative | None = None
    atol: NonNegative | None = None
    ulp: NonNegative | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            raise ValueError(f"say what {value} is: {{rtol: {value}}}, {{atol: {value}}} or {{ulp: {value}}}")
        if isinstance(value, str):
            return {"exact": vocabulary.one_of("tolerance", value, ("derived", "exact")) == "exact"}
        return value

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.exact + (self.ulp is not None) + (self.rtol is not None or self.atol is not None) > 1:
            raise ValueError("give either ulp, or rtol and atol, or exact")
        return self

    @property
    def derived(self) -> bool:
        return not self.exact and self.rtol is None and self.atol is None and self.ulp is None


EVERY_DTYPE = "*"


def _by_dtype(value: Any) -> Any:
    words = [*Tolerance.model_fields, *vocabulary.DTYPES, *vocabulary.DTYPES.values(), "half"]
    if not isinstance(value, dict) or any(nearest(key, words) in Tolerance.model_fields for key in value):
        return {EVERY_DTYPE: value}
    tolerances, problems = {}, []
    for key, item in value.items():
        try:
            dtype = key if key == EVERY_DTYPE else vocabulary.float_dtype(key)
        except ValueError:
            problems.append(Problem(unknown("key", key, words[1:]), (str(key),)))
            continue
        if dtype in tolerances:
            problems.append(Problem(f"{dtype} is given twice", (str(key),)))
        tolerances[dtype] = item
    if problems:
        raise CaseError(problems)
    return tolerances


Tolerances = Annotated[dict[str, Tolerance], BeforeValidator(_by_dtype)]


class Intermediates(Model):
    """The accuracy that a subject promises between reading its inputs and rounding its outputs."""

    forward: fields.Promise = "fp32"
    backward: fields.Promise = "low"

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if isinstance(value, str):
            return dict.fromkeys(("forward", "backward"), vocabulary.one_of("promise", value, vocabulary.PROMISES))
        return value


def _pair(value: Any) -> Any:
    if not is_template(value) and not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError(f"expected [low, high], got {show(value)}")
    return value


class Input(Model):
    """One tensor, or with `count` a list of tensors."""

    shape: fields.Shape | None = None
    count: fields.Length | None = None
    keyword: bool = False
    grad: bool = True
    dtype: fields.AnyDtype | None = None
    values: Some[fields.Suite] | None = None
    layouts: Some[fields.Layout] | None = None
    range: Annotated[fields.Literal, BeforeValidator(_pair)] = None
    integers: Annotated[Any, BeforeValidator(_pair)] = None
    data: fields.Literal = None
    file: fields.Text | None = None
    make: fields.Target | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_shape(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("give a shape such as [B, D], or [] for a scalar tensor")
        if isinstance(value, dict | Input):
            return value
        return {"data": value} if hasattr(value, "tolist") else {"shape": value}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [key for key in ("data", "file", "make", "integers", "range") if getattr(self, key) is not None]
        if len(sources) > 1:
            raise ValueError(f"{' and '.join(sources)} exclude each other")
        if self.shape is None and not self.fixed:
            raise ValueError("give a shape, data or a file")
        if self.range is not None and self.dtype in vocabulary.DISCRETE_DTYPES:
            raise ValueError("range is for floats; use integers: [low, high]")
        if self.integers is None and not self.fixed and self.make is None and "int" in (self.dtype or ""):
            raise ValueError(f"say which {self.dtype} values to draw, with integers: [low, high]")
        return self

    @property
    def fixed(self) -> bool:
        """Whether the values are the same in every sample."""
        return self.data is not None or self.file is not None


class Output(Model):
    dtype: fields.AnyDtype | None = None
    tolerance: Tolerances = Field(default_factory=dict)
    indexes: str | None = None
    dim: fields.Size | None = None
    grad: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_nothing(cls, value: Any) -> Any:
        return {} if value is None else value


class Limits(Model):
    """What a free size may be."""

    min: int = Field(1, ge=0)
    max: int | None = Field(None, ge=0)
    multiple_of: int = Field(1, ge=1)

    @model_validator(mode="after")
    def _satisfiable(self) -> Self:
        if self.max is not None and self.max // self.multiple_of * self.multiple_of < self.min:
            raise ValueError(f"no multiple of {self.multiple_of} lies between {self.min} and {self.max}")
        return self

    def fit(self, size: int) -> int:
        """The allowed size next to `size`, rounding up where there is a choice."""
        step = self.multiple_of
        size = -(-max(size, self.min) // step) * step
        return size if self.max is None else min(size, self.max // step * step)


class Variant(Model):
    """Another implementation of the case's mathematics."""

    op: fields.Target | None = None
    optimizer: fields.Target | None = None
    module: fields.Target | None = None
    backend: fields.Backend | None = None
    intermediates: Intermediates | None = None
    rounding: fields.Rounding | None = None
    tolerance: Tolerances | None = None
    args: Arguments = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _other_keys_are_arguments(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not isinstance(value.get("args") or {}, dict):
            return {} if value is None else value
        # A near miss of one of our own keys stays where it is, to be refused as a typo.
        own = {key: item for key, item in value.items() if nearest(key, cls.model_fields, cutoff=0.85)}
        others = {key: item for key, item in value.items() if key not in own}
        args = value.get("args") or {}
        if shared := [key for key in others if key in ("reference", "inputs", "dtypes", "devices", "known")]:
            message = "all variants share this, so give it in the case; an argument of this name goes under args"
            raise CaseError(Problem(message, (key,)) for key in shared)
        if twice := [key for key in others if key in args]:
            raise CaseError(Problem("this argument is also under args", (key,)) for key in twice)
        return {**own, "args": {**args, **others}}


class Example(Model):
    """A known answer, or a call that must raise."""

    inputs: dict[str, Any] = Field(default_factory=dict)
    args: Arguments = Field(default_factory=dict)
    upstream: fields.Literal = None
    state: dict[str, fields.Literal] = Field(default_factory=dict)
    steps: int = Field(1, ge=1)
    expect: fields.Literal = None
    rtol: Annotated[float, Field(ge=0, lt=1)] = 1e-6
    atol: NonNegative = 0.0
    raises: fields.Target | None = None
    match: fields.Text | None = None
    description: fields.Text = ""

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        if (self.expect in (None, {})) == (self.raises is None):
            raise ValueError("give either expect or raises")
        return self


class Known(Model):
    """An accepted failure. Every key but `reason`, `link` and `intermittent` narrows it."""

    reason: Annotated[fields.Text, Field(min_length=1)]
    link: fields.Text | None = None
    intermittent: bool = False
    dtype: Some[fields.FloatDtype] | None = None
    device: Some[fields.Device] | None = None
    variant: Some[fields.Text] | None = None
    backend: Some[fields.Backend] | None = None
    comparison: Some[fields.Comparison] | None = None
    output: Some[str] | None = None
    values: Some[fields.Suite] | None = None
    layout: Some[fields.Layout] | None = None
    where: Many[fields.Condition] = ()
    kind: Some[fields.Kind] | None = None
    max_ratio: Annotated[float, Field(gt=0)] | None = None
    cpu_capability: Some[fields.Capability] | None = None
    torch: fields.Versions | None = None


class Wraps(Model):
    """The optimizer inside a wrapper such as LARS."""

    optimizer: fields.Target
    args: Arguments = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_target(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Wraps) else {"optimizer": value}


class Group(Model):
    """An optimizer's parameter group. Keys other than `params` are its hyper-parameters."""

    params: Some[fields.Shape]
    args: Arguments = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _other_keys_are_arguments(cls, value: Any) -> Any:
        if not isinstance(value, dict) or "params" not in value:
            return value
        shapes = value["params"]
        shapes = list(shapes.values()) if isinstance(shapes, dict) else fields.listed(shapes)
        if shapes and not any(isinstance(shape, list | tuple) for shape in shapes):
            shapes = [shapes]
        others = {key: item for key, item in value.items() if key not in ("params", "args")}
        args = value.get("args") or {}
        return {"params": shapes, "args": {**args, **others} if isinstance(args, dict) else args}


class Reference(Model):
    """A function, or a built-in update rule with its options."""

    rule: fields.Target
    options: Arguments = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _other_keys_are_options(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value if isinstance(value, Reference) else {"rule": value}
        options = {key: item for key, item in value.items() if key != "rule"}
        return {"options": options, **({"rule": value["rule"]} if "rule" in value else {})}
