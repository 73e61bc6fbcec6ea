"""Where a check's reference, bounds and verdict run, and what sends them back to the CPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...errors import CaseError, Problem
from ...oracle.expectation import Expectation
from ...plan.check import CaseCheck, Check
from ...plan.execution import Execution, on_this_machine
from ...spec.options import AUTOMATIC
from ...subjects import devices

# Of a bound for fp32 arithmetic. Two sound runs in float64 differ by a millionth of this, and no verdict depends on it.
_SHARE_OF_BOUND = 2.0**-10
_FLOAT64_NOISE = 2.0**-40
# A sampled bound varies a little between devices.
_MOST_BOUND_RATIO = 2.0


class OffDevice(BaseException):
    """The check must start again with its reference on the CPU. Its text completes `since on the device ...`.

    Not an `Exception`, so that nothing takes it for the subject's or the reference's.
    """


def choose_reference_device(check: Check, how: Execution) -> str:
    wanted = how.reference_device
    if wanted == AUTOMATIC:
        own = on_this_machine(check, how.recorded).device
        # In fp64 the subject and its reference would run the same kernels, and agree even if those are wrong.
        is_usable = own != "cpu" and check.dtype != "fp64" and devices.float64_problem(own) is None
        return own if is_usable else "cpu"
    if wanted != "cpu" and (problem := devices.problem(wanted) or devices.float64_problem(wanted)):
        option = "--reference-device" if isinstance(check, CaseCheck) else "reference_device"
        raise CaseError([Problem(f"the reference cannot run where {option} says, since {problem}")])
    return wanted


def route(expected: Expectation[Any]) -> object:
    """Differs where a reference takes another way through its code, as it does if it launches a kernel on a GPU."""
    findings = expected.findings
    # Whether a bound is sampled is noted only once it has been asked for.
    unfollowed = [note for note in findings.notes if "may be too small" in note]
    return findings.left_torch, findings.reads_values, findings.has_custom_backward, *unfollowed


def require_agreement(on_device: Expectation[Any], on_cpu: Expectation[Any], left_out: Iterable[object] = ()) -> None:
    """Raises `OffDevice` unless two expectations of one sample have the same values and like bounds."""
    if route(on_device) != route(on_cpu) or on_device.outputs.keys() != on_cpu.outputs.keys():
        raise OffDevice("it takes another way through its code than on the CPU")
    for key in on_cpu.outputs.keys() - set(left_out):
        name = key[-1] if isinstance(key, tuple) else key
        is_alike = on_device.outputs[key].shape == on_cpu.outputs[key].shape
        if not (is_alike and agrees(on_device.values[key].cpu(), on_cpu, key)):
            raise OffDevice(f"its {name} in float64 disagrees with the CPU's")
        sizes = sorted(_total(expected.bound(key, "fp32")) for expected in (on_device, on_cpu))
        if sizes[1] > _MOST_BOUND_RATIO * sizes[0]:
            raise OffDevice(f"its bound for {name} disagrees with the CPU's")


def agrees(values: Tensor, expected: Expectation[Any], key: object) -> bool:
    """Whether these flat values could take the place of that output's. NaN agrees only with NaN."""
    own = expected.values[key]
    # A check in fp64 has a bound for float64 itself, of which each side may use all.
    share = 2.0 if expected.dtype == torch.float64 else _SHARE_OF_BOUND
    allowed = expected.bound(key, "fp32").double() * share + own.abs().nan_to_num(0.0, 0.0) * _FLOAT64_NOISE
    is_same = (values == own) | (values.isnan() & own.isnan())
    return bool((is_same | ((values - own).abs() <= allowed)).all())


def _total(bound: Tensor) -> float:
    """Without the infinite ones, which would hide all others."""
    return float(bound.double().nan_to_num(0.0, 0.0).sum())
