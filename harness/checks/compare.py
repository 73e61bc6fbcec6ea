"""One output against its reference, its twin on the CPU and its fp32 control. Ops and optimizers share this."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..oracle.expectation import Expectation
from ..oracle.formats import Mask, dtype_name, flat_array, torch_dtype
from ..oracle.judge import judge
from ..oracle.profile import furthest
from ..oracle.records import Verdict
from ..plan import is_within
from ..spec.parts import Tolerance
from . import hints
from .tally import Tally

_DERIVED = Tolerance()


@dataclass(frozen=True)
class Observed:
    """What the subject gave for one output. `key` is its name in the expectation."""

    name: str
    key: str
    got: Tensor
    on_cpu: Tensor | None = None  # in a device comparison
    control: Tensor | None = None


def well_formed(tally: Tally, seen: Observed, want: Tensor, dtypes: Collection[torch.dtype]) -> bool:
    """Judges the dtype and then the shape. `dtypes` are those that a float output may have; if empty, any."""
    name, got = seen.name, seen.got
    declared = tally.check.output(name).dtype
    if seen.on_cpu is not None:
        allowed = [seen.on_cpu.dtype]
    elif declared is not None and not (tally.check.dtype == "fp64" and got.dtype == torch.float64):
        allowed = [torch_dtype(declared)]
    elif want.is_floating_point():
        allowed = list(dtypes) or [got.dtype if got.is_floating_point() else torch_dtype(tally.check.dtype)]
    elif tally.check.traits.framework and _is_integer(want) and _is_integer(got):
        # Each framework has its own width for indices.
        allowed = [got.dtype]
    else:
        allowed = [got.dtype if got.is_complex() and want.is_complex() else want.dtype]
    tally.summary(name)
    if got.dtype not in allowed:
        detail = f"{name} is {dtype_name(got.dtype)}, not {' or '.join(map(dtype_name, allowed))}"
        tally.fail("dtype", name, detail=detail)
        if seen.on_cpu is None:
            tally.hint(f"if that dtype is intended, write outputs: {{{name}: {{dtype: {dtype_name(got.dtype)}}}}}")
    elif got.shape != want.shape or (seen.on_cpu is not None and seen.on_cpu.shape != want.shape):
        shape = seen.on_cpu.shape if seen.on_cpu is not None and got.shape == want.shape else got.shape
        tally.fail("shape", name, detail=f"{name} has shape {list(shape)}, not {list(want.shape)}")
    else:
        return True
    mark_outside(tally, name)
    return False


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def mark_outside(tally: Tally, name: str) -> None:
    summary = tally.summary(name)
    summary.failed, summary.grade = True, "outside"


def promise_for(tally: Tally, name: str) -> str:
    promises = tally.check.intermediates
    if tally.is_partner:
        # A case of fp32 alone says nothing of how its subject computes in 16 bits.
        return "low"
    if not is_within(name, "grad"):
        return promises.forward
    # A gradient cannot be more exact than the forward values that it reads.
    return max(promises.forward, promises.backward, key=("fp32", "tf32", "low").index)


def assess(tally: Tally, seen: Observed, expected: Expectation, *, bias: bool = False) -> Verdict:
    check, promise = tally.check, promise_for(tally, seen.name)
    tolerance = _DERIVED if tally.is_partner else check.tolerance(seen.name)
    got = seen.got
    if check.backend == "autocast" and not tolerance.derived and got.dtype == torch.float32 and seen.on_cpu is None:
        # What passed through 16 bits is counted in their ulps, though it comes back as fp32.
        narrow = got.to(expected.dtype)
        got = narrow if torch.allclose(narrow.float(), got, 0, 0, equal_nan=True) else got
    return judge(got, seen.key, expected, tolerance, promise, other=seen.on_cpu, bias=bias, stochastic=check.stochastic)


def record(tally: Tally, seen: Observed, expected: Expectation, verdict: Verdict, telling: Mask | None = None) -> None:
    summary = tally.summary(seen.name)
    summary.add(verdict, tally.where, telling)
    control = None
    with np.errstate(all="ignore"):
        if seen.on_cpu is not None:
            want = expected.values[seen.key]
            summary.raise_to(device=_distance(seen.got, want), cpu=_distance(seen.on_cpu, want))
        elif seen.control is not None and seen.control.shape == seen.got.shape and seen.got.is_floating_point():
            own = judge(seen.control, seen.key, expected, _DERIVED, "tf32", graded=False)
            distance, ulps = furthest(seen.got, seen.control)
            summary.raise_to(
                control_ratio=own.ratio,
                control_max_abs=own.distances.max_abs,
                control_distance=distance,
                control_distance_ulp=ulps,
            )
            control = "fails" if own.misses else "passes"
    if verdict.misses:
        hints.after_miss(tally, seen.name, seen.got)
    for miss in verdict.misses:
        kind = "example" if "example" in tally.where.coordinates and miss.kind == "accuracy" else miss.kind
        figures = {"index": miss.index, "got": miss.got, "want": miss.want, "allowed": miss.allowed}
        tally.fail(kind, seen.name, miss.symptoms, ratio=miss.ratio, control=control, **figures)


def _distance(got: Tensor, want: np.ndarray) -> float:
    """The largest error where the reference is within the dtype's range. A non-finite value there is infinitely far."""
    limit = torch.finfo(got.dtype).max if got.is_floating_point() else np.inf
    errors = np.abs(flat_array(got) - want)[np.abs(want) <= limit]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0.0))


def judge_biases(tally: Tally) -> None:
    """The `low` bound is wide enough to admit a truncating cast, and so is stochastic rounding's."""
    check = tally.check
    for name in tally.outputs:
        is_gradient = is_within(name, "grad")
        is_low = check.intermediates.forward == "low" or (is_gradient and check.intermediates.backward == "low")
        if (is_low or (check.stochastic and not is_gradient)) and check.tolerance(name).derived:
            tally.judge_bias(name)


def judge_pools(tally: Tally) -> None:
    """For ops. Tensor cores truncate, and so lean, wherever a case allows them."""
    check = tally.check
    is_plain_fp32 = check.dtype == "fp32" and not check.tf32 and check.case.summation != "textbook"
    for name in tally.outputs if not check.stochastic else ():
        if check.dtype != "fp32" or is_plain_fp32:
            tally.judge_pool(name, "lean" if is_plain_fp32 else "scatter")
