"""One output against its reference, the same subject on the CPU, its fp32 control, or a second run."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ...inputs.sample import Where
from ...numerics.formats import dtype_name, has_fractions, torch_dtype
from ...oracle.expectation import Expectation
from ...plan.check import Check, OutputKey
from ...results.records import Control, Sides
from ...spec.parts import Tolerance
from ...subjects.guards import bits, holds_junk
from ...verdict.distance import differ, difference, from_reference, furthest
from ...verdict.judge import against_fp32, judge
from ...verdict.misses import Miss
from ...verdict.profile import largest_error
from ...verdict.records import Verdict
from ...verdict.resolution import resolution
from ...verdict.statistics import Fresh, no_fresh_samples
from ..result.faults import Fault, Judgement

_DERIVED = Tolerance()


@dataclass(frozen=True)
class Observed:
    """What the subject gave for one output."""

    output: OutputKey
    key: Hashable  # its key in the expectation
    got: Tensor
    on_cpu: Tensor | None = None  # in a device comparison
    control: Tensor | None = None
    start: Tensor | None = None  # a parameter before its step


def flaw(check: Check, seen: Observed, want: Tensor, dtypes: Collection[torch.dtype]) -> Fault | None:
    """A wrong dtype, or else a wrong shape. `dtypes` are those that a float output may have; if empty, any."""
    output, got = seen.output, seen.got
    allowed = _allowed_dtypes(check, seen, want, dtypes)
    if got.dtype not in allowed:
        detail = f"{output} is {dtype_name(got.dtype)}, not {' or '.join(map(dtype_name, allowed))}"
        hint = f"if that dtype is intended, write outputs: {{{output}: {{dtype: {dtype_name(got.dtype)}}}}}"
        return Fault("dtype", output, detail, hint=hint if seen.on_cpu is None else "")
    for side in (got, seen.on_cpu):
        if side is not None and side.shape != want.shape:
            return Fault("shape", output, f"{output} has shape {list(side.shape)}, not {list(want.shape)}")
    return None


def _allowed_dtypes(check: Check, seen: Observed, want: Tensor, dtypes: Collection[torch.dtype]) -> list[torch.dtype]:
    got, declared = seen.got, check.output(seen.output).dtype
    if seen.on_cpu is not None:
        return [seen.on_cpu.dtype]
    if declared is not None and not (check.dtype == "fp64" and got.dtype == torch.float64):
        return [torch_dtype(declared)]
    if want.is_floating_point():
        real = [dtype for dtype in dtypes if not dtype.is_complex]
        return real or [got.dtype if got.is_floating_point() else torch_dtype(check.float_dtype)]
    if want.is_complex():
        return [dtype for dtype in dtypes if dtype.is_complex] or [got.dtype if got.is_complex() else want.dtype]
    if check.is_integer and want.dtype == torch.int64:
        # The reference was given int64, so it does not say how wide the result is.
        return list(dict.fromkeys([torch_dtype(check.dtype), torch.int64]))
    if check.traits.framework and _is_integer(want) and _is_integer(got):
        # Each framework has its own width for indices.
        return [got.dtype]
    return [want.dtype]


def _is_integer(tensor: Tensor) -> bool:
    return not (has_fractions(tensor) or tensor.dtype == torch.bool)


def assess(
    check: Check,
    where: Where,
    seen: Observed,
    expected: Expectation[Any],
    *,
    bias: bool,
    promise: str | None = None,
    fresh: Fresh = no_fresh_samples,
) -> Verdict:
    """`promise` takes the place of the check's."""
    tolerance, promise = check.tolerance(seen.output), promise or check.promise(seen.output)
    if where.other_dtype is not None:
        # A case of fp32 alone says nothing of how its subject computes in 16 bits.
        tolerance, promise = _DERIVED, "low"
    got = seen.got
    if check.traits.mixes_precision and not tolerance.derived and got.dtype == torch.float32 and seen.on_cpu is None:
        # What passed through 16 bits is counted in their ulps, though it comes back as fp32.
        narrow = got.to(expected.dtype)
        got = narrow if torch.allclose(narrow.float(), got, 0, 0, equal_nan=True) else got
    how = {"gradient": seen.output.is_gradient, "bias": bias, "stochastic": check.stochastic}
    return judge(got, seen.key, expected, tolerance, promise, other=seen.on_cpu, fresh=fresh, **how)


def resolution_of(
    check: Check, seen: Observed, expected: Expectation[Any], verdict: Verdict, promise: str
) -> float | None:
    """`promise` is the widest that the output may be held to."""
    if verdict.misses or not has_fractions(seen.got):
        return None
    if promise == "low" and expected.dtype.itemsize > 2:
        promise = "tf32" if expected.tf32 else "fp32"
    got = seen.got.to(torch_dtype(verdict.dtype))
    return resolution(
        verdict, got, seen.key, expected, promise, other=seen.on_cpu, stochastic=check.stochastic, start=seen.start
    )


def judgement(check: Check, where: Where, seen: Observed, expected: Expectation[Any], verdict: Verdict) -> Judgement:
    """The verdict, with what the CPU or the control adds to it."""
    sides = None
    control: Callable[[], Control] | None = None
    control_did: Literal["passes", "fails"] | None = None
    if seen.on_cpu is not None:
        want = expected.values[seen.key]
        sides = Sides(device=from_reference(seen.got, want), cpu=from_reference(seen.on_cpu, want))
    elif seen.control is not None and seen.control.shape == seen.got.shape and seen.got.is_floating_point():
        missed_by = _largest_error(verdict) if verdict.misses else None
        control = partial(_control, seen, seen.control, expected, missed_by)
        may_run_code = not expected.replays_at("fp32") and (expected.tf32 or expected.may_sample("fp32"))
        if verdict.misses or may_run_code:
            found = control()
            fails = found.ratio > 1 or (verdict.is_over_ceiling and _misses_too(seen.control, verdict.misses[0]))
            control, control_did = (lambda: found), "fails" if fails else "passes"
    # The control is held to the bound alone, which says little of a reference that marks its roundings.
    tells = not expected.findings.marked_eps
    faults = []
    for miss in verdict.misses:
        fault = Fault(**vars(miss), output=seen.output, control=control_did if tells else None)
        is_example = where.example is not None and miss.kind == "accuracy"
        faults.append(replace(fault, kind="example") if is_example else fault)
    hints = _hints(check, seen) if faults else []
    beside = seen.on_cpu if control is None else seen.control
    return Judgement(
        seen.output, verdict, faults, hints, control=control, control_tells=tells, sides=sides, beside=beside
    )


def _control(seen: Observed, control: Tensor, expected: Expectation[Any], missed_by: float | None) -> Control:
    """`missed_by` is the largest error of a subject that fails.

    Beside a pass the control is only a figure, and not worth the whole ensemble. Nor is one that errs as 16 bits do.
    """
    ratio, max_abs = against_fp32(control, seen.key, expected)
    is_in_doubt = ratio > 1 and missed_by is not None and not 0 < missed_by <= 2 * max_abs
    if is_in_doubt and expected.is_rough and expected.may_sample("fp32"):
        return _control(seen, control, expected.thorough, missed_by)
    distance, ulps = furthest(seen.got, control)
    return Control(ratio=ratio, max_abs=max_abs, distance=distance, distance_ulp=ulps)


def _largest_error(verdict: Verdict) -> float:
    return largest_error(verdict.details.widest) if verdict.details else 0.0


def _misses_too(control: Tensor, miss: Miss) -> bool:
    """At that very element."""
    assert miss.index is not None
    assert miss.want is not None
    error = abs(float(control[tuple(miss.index)]) - miss.want)
    return not math.isfinite(error) or (miss.allowed is not None and error > miss.allowed)


def _hints(check: Check, seen: Observed) -> list[str]:
    hints = []
    if holds_junk(seen.got):
        hints.append(
            f"{seen.output} holds the junk that fresh memory is filled with, so a part of it was never written"
        )
        if not check.is_optimizer:
            hints.append(f"if that part is never used, write outputs: {{{seen.output}: {{undefined: FUNCTION}}}}")
    return hints


def differences(first: Mapping[OutputKey, Tensor], second: Mapping[OutputKey, Tensor]) -> dict[OutputKey, float]:
    """The largest in each output of a second run. It is reported, and is no failure: atomics add in any order."""
    found = {}
    for key, tensor in first.items():
        if key not in second or tensor.shape != second[key].shape:
            found[key] = math.inf
        elif not identical(tensor, second[key]):
            found[key] = difference(tensor, second[key])
    return found


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first is second:
        return True
    ours = bits(first)
    theirs = bits(second).to(ours.device)
    if _fills_words(ours) and _fills_words(theirs):
        # torch compares one element at a time, however narrow.
        ours, theirs = ours.view(torch.int64), theirs.view(torch.int64)
    return torch.equal(ours, theirs)


def _fills_words(flat: Tensor) -> bool:
    is_aligned = flat.nbytes % 8 == 0 and flat.storage_offset() * flat.element_size() % 8 == 0
    return flat.is_cpu and flat.numel() > 1 and flat.stride() == (1,) and is_aligned


def identical(first: Tensor, second: Tensor) -> bool:
    """All NaNs are alike here, and so are both zeros."""
    if same_bits(first, second):
        return True
    is_alike = has_fractions(first) and first.shape == second.shape and first.dtype == second.dtype
    return is_alike and not differ(first, second)
