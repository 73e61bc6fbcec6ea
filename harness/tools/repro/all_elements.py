"""How a `repro.py` shows a failure that no one element shows: a mean, or a fault in random rounding."""

import textwrap
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ...checks.op.reference import OpExpectation
from ...checks.result.pooled import LEAN, SCATTER
from ...numerics.formats import Format
from ...plan.outputs import OutputKey
from ...verdict.means import BIAS_LIMIT, MEAN_SHARE_LIMIT, STOCHASTIC_LIMIT
from ...verdict.ratios import verified
from .script import Script

# No input can have such a name.
_WANT, _BOUND, _ULP = "right/want", "right/bound", "right/ulp"
# Over so many roundings, chance moves a mean by less than a seventh of the limit for stochastic rounding.
_ROUNDINGS, _LEAST_RUNS = 2**14, 16


def right_values(script: Script, expected: OpExpectation, output: OutputKey) -> dict[str, Tensor]:
    """The reference, its ulps and its bound, which is NaN for the elements that do not count."""
    failure, values = script.failure, expected.values[output]
    fmt = Format.of(script.dtype_of(output))
    level = {LEAN: "fp32", SCATTER: "low"}.get(str(failure.pooled), script.check.promise(output))
    bound, ulp = expected.bound(output, "fp32" if failure.kind == "bias" else level), fmt.ulp(values)
    counts = (np.abs(values) <= fmt.max) & np.isfinite(bound)
    if failure.kind == "bias":
        counts &= (np.abs(values) >= fmt.tiny) & (bound < ulp / 16) & (fmt.round(values) != values)
    elif failure.pooled:
        counts &= verified(values, bound) & (bound > 0)
    shape = tuple(expected.outputs[output].shape)
    # A complex output has two values for each element.
    shape = (*shape, 2) if expected.outputs[output].is_complex() else shape
    arrays = {_WANT: values, _BOUND: np.where(counts, bound, np.nan), _ULP: ulp}
    return {name: torch.from_numpy(array.copy()).view(shape) for name, array in arrays.items()}


def assert_all_right(script: Script, got: str, first_line: int, tensors: Mapping[str, Tensor]) -> None:
    """`got` is an expression for the output, which the lines from `first_line` on compute."""
    failure, add = script.failure, script.lines.append
    add(f"got = {got}.detach()")
    if script.check.stochastic:
        counted = max(1, int(tensors[_BOUND].isfinite().sum()))
        _repeat(script, first_line, max(_LEAST_RUNS, _ROUNDINGS // counted))
    add("got = torch.view_as_real(got) if got.is_complex() else got")
    add(f"want, bound, ulp = t[{_WANT!r}], t[{_BOUND!r}], t[{_ULP!r}]")
    add("error = torch.where(bound.isnan(), nan, got.double() - want)")
    if failure.kind == "bias":
        add("ulps = (error / ulp).clamp(-2, 2)")
        add("bias = (ulps * want.sign()).nanmean().item()")
        limit = STOCHASTIC_LIMIT if script.check.stochastic else BIAS_LIMIT
        add(f'assert abs(bias) <= {limit}, f"the mean error is {{bias:+.2f}} ulp"')
        if script.check.stochastic:
            add("bias = (ulps * ((want / ulp).round() - want / ulp).sign()).nanmean().item()")
            add(f'assert abs(bias) <= {limit}, f"it leans by {{bias:+.2f}} ulp towards the nearer neighbour"')
    elif failure.pooled:
        sign = " * (error * want).sign()" if failure.pooled == LEAN else ""
        add(f"share = ((error.abs() - ulp / 2).clamp(min=0){sign} / bound).nanmean().item()")
        add(f'assert abs(share) <= {MEAN_SHARE_LIMIT}, f"the mean error is {{share:.2f}} of the bound"')
    else:
        add("wrong = (error.abs() > bound + ulp) | (got.isnan() & ~bound.isnan())")
        add('assert not wrong.any(), f"{wrong.sum()} results are more than one ulp outside the bound"')


def _repeat(script: Script, first_line: int, runs: int) -> None:
    once = textwrap.indent("\n".join(script.lines[first_line:]), "    ")
    script.lines[first_line:] = [
        "# The rounding is random, so one run says too little.",
        "saved, runs = t, []",
        f"for _ in range({runs}):",
        "    t = {name: values.clone() for name, values in saved.items()}",
        once,
        "    runs.append(got)",
        "got = torch.stack(runs)",
    ]
