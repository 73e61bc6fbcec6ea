"""Known answers. The reference must meet them on the unrounded values, and the subject must meet the reference."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ..inputs.upstream import by_output
from ..oracle.formats import Array, flat_array
from ..spec.errors import CaseError, Problem, unknown
from ..spec.parts import Example
from .stages import StageError
from .tally import Tally

# A bound for fp32 arithmetic, scaled to float64's.
_TO_FLOAT64 = 2.0**-29


def meets_expectation(
    tally: Tally, example: Example, outputs: Mapping[str, Tensor], bounds: Mapping[str, Array], names: list[str]
) -> None:
    """`outputs` are the reference's; `names` are those that an `expect` without names stands for."""
    every = list(outputs)
    who = "reference" if tally.check.case.reference is not None else "subject, in float64,"
    for name, literal in by_output(example.expect, every if isinstance(example.expect, dict) else names).items():
        if name not in outputs:
            tally.fail("example", name, detail=f"expect has an {unknown('output', name, every)}")
            continue
        try:
            shape, want = tuple(outputs[name].shape), np.asarray(literal, dtype=np.float64)
        except (TypeError, ValueError):
            raise CaseError([Problem(f"the lists expected of {name} differ in length", ("examples",))]) from None
        if want.shape not in (shape, ()):
            tally.fail(
                "example", name, detail=f"the {who} gives {name} the shape {list(shape)}, not {list(want.shape)}"
            )
            continue
        got, want = flat_array(outputs[name]), np.broadcast_to(want, shape).reshape(-1)
        with np.errstate(invalid="ignore"):
            own = np.nan_to_num(bounds.get(name, 0.0), posinf=0.0) * _TO_FLOAT64
            allowed = example.atol + example.rtol * np.abs(np.nan_to_num(want, posinf=0.0, neginf=0.0)) + own
            wrong = ~((np.abs(got - want) <= allowed) | (got == want) | (np.isnan(got) & np.isnan(want)))
        if wrong.any():
            at = int(np.argmax(wrong))
            tally.fail(
                "example",
                name,
                index=[int(position) for position in np.unravel_index(at, shape)],
                got=float(got[at]),
                want=float(want[at]),
                allowed=float(allowed[at]),
                detail=f"the {who} misses the known answer for {name} (rtol {example.rtol:g})",
            )


def meets_raises(tally: Tally, example: Example, error: StageError | None) -> None:
    wanted = example.raises
    name = wanted.replace(":", ".").rpartition(".")[2] if isinstance(wanted, str) else getattr(wanted, "__name__", "")
    if error is None:
        tally.fail("example", None, detail=f"the subject did not raise {name}")
    elif name not in [kind.__name__ for kind in type(error.cause).__mro__]:
        tally.fail("example", None, detail=f"the subject did not raise {name}, but {error.summary}")
    elif example.match is not None and example.match not in str(error.cause):
        tally.fail("example", None, detail=f"the subject raised {error.summary}, without {example.match!r}")
    else:
        tally.answered()
