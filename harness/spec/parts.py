"""The nested parts of a case: inputs, outputs, tolerances, variants, examples and known failures."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ..errors import CaseError, Problem, nearest, show, unknown
from . import fields, vocabulary
from .expressions import is_template
from .fields import Arguments, Many, Model, NonNegative, Some, key
from .holds import Holds
from .quantisation import SCALE_DTYPES, WHOLE, Quantisation, quantisation_of


class Tolerance(Model):
    """`derived`, `exact`, `{rtol, atol}` or `{ulp}`."""

    shorthand = fields.word_schema(("derived", "exact"))

    exact: bool = key(False, "Equal to the correctly rounded reference")
    rtol: NonNegative | None = key(None, "Relative, against float64")
    atol: NonNegative | None = key(None, "Absolute, against float64")
    ulp: NonNegative | None = key(None, "In units of the last place")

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
        forms = [self.exact, self.ulp is not None, self.rtol is not None or self.atol is not None]
        if forms.count(True) > 1:
            raise ValueError("give either ulp, or rtol and atol, or exact")
        return self

    @property
    def derived(self) -> bool:
        return not self.exact and self.rtol is None and self.atol is None and self.ulp is None


EVERY_DTYPE = "*"


def _by_dtype(value: Any) -> Any:
    words = [*Tolerance.model_fields, *vocabulary.DTYPES, *vocabulary.DTYPES.values(), "half"]
    if not isinstance(value, dict) or any(nearest(name, words) in Tolerance.model_fields for name in value):
        return {EVERY_DTYPE: value}
    tolerances, problems = {}, []
    for name, item in value.items():
        try:
            dtype = name if name == EVERY_DTYPE else vocabulary.tested_dtype(name)
        except ValueError:
            problems.append(Problem(unknown("key", name, words[1:]), (str(name),)))
            continue
        if dtype in tolerances:
            problems.append(Problem(f"{dtype} is given twice", (str(name),)))
        tolerances[dtype] = item
    if problems:
        raise CaseError(problems)
    return tolerances


_ToleranceForms = Tolerance | dict[fields.TestedDtype | Literal["*"], Tolerance]
Tolerances = Annotated[dict[str, Tolerance], BeforeValidator(_by_dtype, json_schema_input_type=_ToleranceForms)]


class Intermediates(Model):
    """The accuracy that a subject promises between reading its inputs and rounding its outputs."""

    shorthand = fields.word_schema(vocabulary.PROMISES)

    forward: fields.Promise = key("fp32", "By default fp32")
    backward: fields.Promise = key("low", "By default low")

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


class Stored(Model):
    """The keys that say how an input or an output is stored."""

    dtype: fields.AnyDtype | None = None
    block: Some[int] | None = key(
        None, "The lengths of a block that shares a scale, along the last dimensions; -1 is all"
    )
    scale: fields.FloatDtype | None = key(None, "The dtype of the blocks' scales")

    @model_validator(mode="after")
    def _is_storable(self) -> Self:
        if any(length < 1 and length != WHOLE for length in self.block or ()):
            raise ValueError(
                f"a block's lengths are positive, or {WHOLE} for a whole dimension; got {show(self.block)}"
            )
        if self.scale not in (None, *SCALE_DTYPES):
            raise ValueError(f"a scale cannot be {self.scale}; give one of {', '.join(SCALE_DTYPES)}")
        quantisation_of(self.dtype, self.block, self.scale)
        return self

    @property
    def quantisation(self) -> Quantisation | None:
        return quantisation_of(self.dtype, self.block, self.scale)


class Input(Stored):
    """One tensor, or with `count` a list of tensors."""

    shorthand = {"type": ["array", "number", "string"]}

    shape: fields.Shape | None = key(None, "Sizes: numbers, names or expressions")
    count: fields.Length | None = key(None, "Makes it a list of that many tensors")
    keyword: bool = key(False, "Pass it by its name")
    grad: bool = key(True, "Whether its gradient is checked")
    dtype: fields.AnyDtype | None = key(None, "Its own dtype")
    values: Some[fields.Suite] | None = key(None, "Its own value suites")
    layouts: Some[fields.Layout] | None = key(None, "Its own layouts")
    range: Annotated[fields.Literal, BeforeValidator(_pair)] = key(None, "Its domain: [low, high], ends included")
    integers: Annotated[Any, BeforeValidator(_pair)] = key(None, "Whole numbers: [low, high], high excluded")
    data: fields.Literal = key(None, "A literal")
    file: fields.Text | None = key(None, "x.npy, x.safetensors or x.safetensors:NAME")
    make: fields.Target | None = key(None, "A function (shape, rng, **sizes) that returns a tensor")
    holds: Holds | None = key(None, "A built-in structure with its edge cases, such as {cu_seqlens: T} or mask")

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
        sources = [
            name for name in ("data", "file", "make", "holds", "integers", "range") if getattr(self, name) is not None
        ]
        if len(sources) > 1:
            raise ValueError(f"{' and '.join(sources)} exclude each other")
        if self.shape is None and not self.fixed:
            raise ValueError("give a shape, data or a file")
        if (how := self.quantisation) is not None:
            if self.count is not None or self.holds is not None or (self.grad and "grad" in self.model_fields_set):
                raise ValueError("a packed or block-scaled input cannot have count, holds or grad")
            if self.shape is not None and len(self.shape) < max(len(how.block), 1):
                raise ValueError(f"the shape {list(self.shape)} has too few dimensions for its blocks or its packing")
            return self
        if self.dtype == vocabulary.COMPLEX and sources and sources[0] in ("holds", "integers", "range"):
            raise ValueError(f"{sources[0]} is for real values; use make")
        if self.range is not None and self.dtype in vocabulary.DISCRETE_DTYPES:
            raise ValueError("range is for floats; use integers: [low, high]")
        if self.holds is not None:
            return self._with_defaults_of(self.holds)
        if self.integers is None and not self.fixed and self.make is None and "int" in (self.dtype or ""):
            raise ValueError(f"say which {self.dtype} values to draw, with integers: [low, high]")
        return self

    def _with_defaults_of(self, holds: Holds) -> Self:
        if misplaced := [name for name in ("count", "values") if getattr(self, name) is not None]:
            raise ValueError(f"holds and {misplaced[0]} exclude each other")
        if holds.dtype is None and self.dtype in vocabulary.DISCRETE_DTYPES:
            raise ValueError(f"{self.dtype} cannot hold these floats")
        # The model is frozen, and these are defaults, which must not count as keys that the case has set.
        vars(self)["dtype"] = self.dtype or holds.dtype
        if holds.mask is not None and "grad" not in self.model_fields_set:
            vars(self)["grad"] = False
        return self

    @property
    def fixed(self) -> bool:
        """Whether the values are the same in every sample."""
        return self.data is not None or self.file is not None


class Output(Stored):
    shorthand = {"type": "null"}

    dtype: fields.AnyDtype | None = key(None, "Its dtype, where that is not an input's")
    tolerance: Tolerances = key({}, "derived, exact, {rtol, atol} or {ulp}; or a mapping from dtype to these")
    indexes: str | None = key(None, "The input that it indexes, so that ties pass")
    dim: fields.Size | None = key(None, "The dimension that it indexes")
    grad: bool = key(True, "Whether it gets an upstream gradient")
    undefined: fields.Target | None = key(None, "A function of the inputs that is true where anything may stand")

    @model_validator(mode="before")
    @classmethod
    def _from_nothing(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _is_defined_if_scaled(self) -> Self:
        if self.undefined is not None and (how := self.quantisation) is not None and how.block:
            raise ValueError("undefined does not go with blocks; return only the defined part of the output")
        return self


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

    shorthand = {"type": "null"}
    has_free_keys = True

    op: fields.Target | None = key(
        None, "The function to check: file.py:name, package.module:name or torch.nn.functional.gelu"
    )
    optimizer: fields.Target | None = key(None, "The optimizer class to check")
    module: fields.Target | None = key(None, "The torch.nn.Module class to check")
    backend: fields.Backend | None = key(None, "How the subject is called")
    intermediates: Intermediates | None = key(None, "The accuracy that is promised between inputs and outputs")
    rounding: fields.Rounding | None = key(None, "How a 16-bit output is rounded")
    tolerance: Tolerances | None = key(None, "derived, exact, {rtol, atol} or {ulp}; or a mapping from dtype to these")
    args: Arguments = key({}, "Keyword arguments")
    requires: Many[str] = key((), "Further modules without which this variant is skipped")

    @model_validator(mode="before")
    @classmethod
    def _other_keys_are_arguments(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not isinstance(value.get("args") or {}, dict):
            return {} if value is None else value
        # A near miss of one of our own keys stays where it is, to be refused as a typo.
        # `required` is likelier to be an argument.
        near = [name for name in value if name != "required" and nearest(name, cls.model_fields, cutoff=0.85)]
        own = {name: value[name] for name in near}
        others = {name: item for name, item in value.items() if name not in own}
        args = value.get("args") or {}
        if shared := [name for name in others if name in ("reference", "inputs", "dtypes", "devices", "known")]:
            message = "all variants share this, so give it in the case; an argument of this name goes under args"
            raise CaseError(Problem(message, (name,)) for name in shared)
        if twice := [name for name in others if name in args]:
            raise CaseError(Problem("this argument is also under args", (name,)) for name in twice)
        return {**own, "args": {**args, **others}}


class Example(Model):
    """A known answer, or a call that must raise."""

    inputs: dict[str, Any] = key({}, "Literal values, by input")
    args: Arguments = key({}, "Keyword arguments")
    upstream: fields.Literal = key(None, "The gradient that flows into the output")
    state: dict[str, fields.Literal] = key({}, "An optimizer's state before the step")
    steps: int = key(1, "How many steps an optimizer takes", ge=1)
    expect: fields.Literal = key(None, "The answer, or a mapping of answers by output")
    rtol: Annotated[float, Field(ge=0, lt=1)] = key(1e-6, "How closely the reference must meet the answer")
    atol: NonNegative = key(0.0, "How closely the reference must meet the answer")
    raises: fields.Target | None = key(None, "The exception that the subject must raise")
    match: fields.Text | None = key(None, "What its message must hold")
    description: fields.Text = key("", "Free text")

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        if (self.expect in (None, {})) == (self.raises is None):
            raise ValueError("give either expect or raises")
        return self


class Known(Model):
    """An accepted failure. Every key but `reason`, `link` and `intermittent` narrows it."""

    reason: Annotated[fields.Text, Field(min_length=1)] = key(..., "The fault of the subject that this accepts")
    link: fields.Text | None = key(None, "Where it is reported")
    intermittent: bool = key(False, "It depends on the processor or on chance, so the entry is never stale")
    dtype: Some[fields.TestedDtype] | None = key(None, "Only in these dtypes")
    device: Some[fields.Device] | None = key(None, "Only on these devices")
    variant: Some[fields.Text] | None = key(None, "Only in these variants")
    backend: Some[fields.Backend] | None = key(None, "Only with these backends")
    comparison: Some[fields.Comparison] | None = key(None, "Only in this comparison")
    output: Some[str] | None = key(None, "Only in these outputs")
    values: Some[fields.Suite] | None = key(None, "Only with these value suites")
    layout: Some[fields.Layout] | None = key(None, "Only in these layouts")
    where: Many[fields.Condition] = key((), "Only where these conditions hold")
    kind: Some[fields.Kind] | None = key(None, "Only failures of these kinds")
    max_ratio: Annotated[float, Field(gt=0)] | None = key(None, "Only up to this multiple of the bound")
    cpu_capability: Some[fields.Capability] | None = key(None, "Only with these instruction sets")
    torch: fields.Versions | None = key(None, "Only in these versions, such as '>=2.13,<2.15'")

    @field_validator("*", mode="before")
    @classmethod
    def _narrows(cls, value: Any, info: ValidationInfo) -> Any:
        """A key that is left empty would not narrow the entry, which would then accept every failure."""
        items = fields.listed(value)
        is_empty = not items or any(item is None or not str(item).strip() for item in items)
        if is_empty and info.field_name not in ("reason", "link"):
            raise ValueError("this is empty; give a value, or leave the key out")
        return value


class Wraps(Model):
    """The optimizer inside a wrapper such as LARS."""

    shorthand = {"type": "string"}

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
        others = {name: item for name, item in value.items() if name not in ("params", "args")}
        args = value.get("args") or {}
        return {"params": shapes, "args": {**args, **others} if isinstance(args, dict) else args}


class Reference(Model):
    """A function, or a built-in update rule with its options."""

    shorthand = {"type": "string"}
    has_free_keys = True

    rule: fields.Target
    options: Arguments = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _other_keys_are_options(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value if isinstance(value, Reference) else {"rule": value}
        options = {name: item for name, item in value.items() if name != "rule"}
        return {"options": options, **({"rule": value["rule"]} if "rule" in value else {})}
