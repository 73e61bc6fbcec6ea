"""Known answers. The reference must meet them on the unrounded values, and the subject must meet the reference."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ...errors import CaseError, Problem, unknown
from ...inputs.upstream import by_output
from ...numerics.spacing import flat
from ...plan.check import OutputKey, output_key
from ...spec.case import Case
from ...spec.parts import Example
from ...verdict.misses import index_of
from ...verdict.ratios import same
from ..result.builder import ResultBuilder
from ..result.faults import Fault, StageError

# A bound for fp32 arithmetic, scaled to float64's.
_TO_FLOAT64 = 2.0**-29


def missed_answers(
    case: Case, example: Example, outputs: Mapping[OutputKey, Tensor], bounds: Mapping[OutputKey, Tensor]
) -> Iterator[Fault]:
    """`outputs` are the reference's. An `expect` without names does not stand for gradients."""
    keys = {str(key): key for key in outputs if isinstance(example.expect, dict) or not key.is_gradient}
    who = "reference" if case.reference is not None else "subject, in float64,"
    for name, literal in by_output(example.expect, list(keys)).items():
        if name not in keys:
            yield Fault("example", output_key(name), f"expect has an {unknown('output', name, keys)}")
            continue
        key = keys[name]
        try:
            shape, want = tuple(outputs[key].shape), torch.from_numpy(np.array(literal, dtype=np.float64))
        except (TypeError, ValueError):
            raise CaseError([Problem(f"the lists expected of {name} differ in length", ("examples",))]) from None
        if want.shape not in (shape, ()):
            yield Fault("example", key, f"the {who} gives {name} the shape {list(shape)}, not {list(want.shape)}")
            continue
        got, want = flat(outputs[key]).cpu(), want.expand(shape).flatten()
        own = bounds[key].cpu().double().nan_to_num(posinf=0.0) * _TO_FLOAT64
        allowed = example.atol + example.rtol * want.nan_to_num(posinf=0.0, neginf=0.0).abs() + own
        wrong = ~(((got - want).abs() <= allowed) | same(got, want))
        if wrong.any():
            at = int(wrong.nonzero()[0])
            index = index_of(at, shape)
            detail = f"the {who} misses the known answer for {name} (rtol {example.rtol:g})"
            yield Fault("example", key, detail, index, float(got[at]), float(want[at]), float(allowed[at]))


def judge_raising(builder: ResultBuilder, example: Example, error: StageError | None) -> None:
    wanted = example.raises
    name = wanted.replace(":", ".").rpartition(".")[2] if isinstance(wanted, str) else getattr(wanted, "__name__", "")
    if error is None:
        builder.fail(Fault("example", detail=f"the subject did not raise {name}"))
    elif name not in [kind.__name__ for kind in type(error.cause).__mro__]:
        builder.fail(Fault("example", detail=f"the subject did not raise {name}, but {error.summary}"))
    elif example.match is not None and example.match not in str(error.cause):
        builder.fail(Fault("example", detail=f"the subject raised {error.summary}, without {example.match!r}"))
    else:
        builder.answered()
