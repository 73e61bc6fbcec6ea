"""Where a check's reference, bounds and verdict run, and what sends them back to the CPU."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import CaseError, Problem
from ...oracle.expectation import Expectation
from ...plan.check import CaseCheck, Check
from ...plan.execution import Execution, on_this_machine
from ...spec import grid
from ...spec.case import Case
from ...spec.options import AUTOMATIC
from ...subjects import devices

# Of a bound for fp32 arithmetic. Two sound runs in float64 differ by a millionth of this, and no verdict depends on it.
_SHARE_OF_BOUND = 2.0**-10
_FLOAT64_NOISE = 2.0**-40
# A sampled bound varies a little between devices.
_MOST_BOUND_RATIO = 2.0
# Of a sample's inputs. A smaller one is judged sooner by the CPU, since the oracle waits for a GPU after most ops, and
# each wait takes a whole time slice if other processes use that GPU.
LEAST_FOR_DEVICE = 2**18


class OffDevice(BaseException):
    """The check must start again with its reference on the CPU. Its text completes `since on the device ...`.

    Not an `Exception`, so that nothing takes it for the subject's or the reference's.
    """


class NeedsRoom(BaseException):
    """The check must start again with a higher limit on memory. It is no `Exception` for the same reason."""


def may_run_beside_subject(check: Check, how: Execution) -> bool:
    """Whether the harness may choose the subject's accelerator for the reference."""
    own = on_this_machine(check, how.recorded).device
    # In fp64 the subject and its reference would run the same kernels, and agree even if those are wrong.
    if how.reference_device != AUTOMATIC or own == "cpu" or check.dtype == "fp64":
        return False
    return devices.float64_problem(own) is None


def largest_sample(case: Case) -> int:
    """The elements of its inputs. The sizes that the harness chooses are small, so they count as short."""
    points = (grid.short_point(case, row) for row in grid.rows(case))
    return max((sum(grid.input_elements(case, point.names)) for point in points if point is not None), default=0)


def choose_reference_device(check: Check, how: Execution) -> str:
    wanted = how.reference_device
    if wanted == AUTOMATIC:
        is_worth_it = how.elements >= LEAST_FOR_DEVICE and may_run_beside_subject(check, how)
        return check.device if is_worth_it else "cpu"
    if wanted != "cpu" and (problem := devices.problem(wanted) or devices.float64_problem(wanted)):
        option = "--reference-device" if isinstance(check, CaseCheck) else "reference_device"
        raise CaseError([Problem(f"the reference cannot run where {option} says, since {problem}")])
    return wanted


class Route(NamedTuple):
    """Differs where a reference takes another way through its code, as it does if it launches a kernel on a GPU."""

    left_torch: bool
    reads_values: bool
    has_custom_backward: bool
    unfollowed: list[str]


def route(expected: Expectation[Any]) -> Route:
    findings = expected.findings
    # Whether a bound is sampled is noted only once it has been asked for.
    unfollowed = [note for note in findings.notes if "may be too small" in note]
    return Route(findings.left_torch, findings.reads_values, findings.has_custom_backward, unfollowed)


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
