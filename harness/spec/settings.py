"""How a subject is judged, wherever its inputs come from."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationError

from ..errors import CaseError, show
from . import fields, parts
from .explain import explained
from .fields import Many, Model, key


def _outputs(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    names = [] if value is None else fields.listed(value)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"expected distinct names, or a mapping from names to settings, got {show(value)}")
    return {name: {} for name in names}


_OutputForms = tuple[str, ...] | dict[str, parts.Output]
_Outputs = Annotated[dict[str, parts.Output], BeforeValidator(_outputs, json_schema_input_type=_OutputForms)]


class Settings(Model):
    """The keys that a case file shares with `harness.check`."""

    name: fields.Name
    backend: fields.Backend = key("eager", "How the subject is called")
    backward: bool = key(True, "Whether gradients are checked")
    intermediates: parts.Intermediates = key(
        parts.Intermediates(), "The accuracy that is promised between inputs and outputs"
    )
    rounding: fields.Rounding = key("nearest", "How a 16-bit output is rounded")
    summation: fields.Summation = key("usual", "textbook allows sums their worst-case error")
    tolerance: parts.Tolerances = key({}, "derived, exact, {rtol, atol} or {ulp}; or a mapping from dtype to these")
    outputs: _Outputs = key({}, "Names, or settings by name")
    known: Many[parts.Known] = key((), "Accepted failures")
    mutates: Many[str] = key((), "Inputs that the op may overwrite")
    requires: Many[str] = key((), "Modules without which the case is skipped")

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            name = str(keys.get("name", "case"))
            raise CaseError(problem.under(name) for problem in explained(error, type(self))) from None
