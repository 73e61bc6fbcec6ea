"""Keeps a kernel from passing with a gross error that a wide tolerance hides.

In 16 bits, a correct kernel takes some decisions the other way, and may lose most digits where terms cancel. So the
tolerance of those elements is wide, and may hide a wrong threshold or formula. The fp32 control shows it.
In any dtype, the tolerance of a large angle's cosine may be wider than the cosine. The reference itself, in that dtype,
shows how far off a kernel need be.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...numerics.formats import Format
from ...numerics.pieces import fetch, in_blocks, tiles
from ...oracle import private
from ...oracle.call import tensors_in
from ...plan.check import OutputKey
from ...results.figures import percent
from ...verdict.records import Verdict
from ...verdict.scores import LEAST_SLICE
from ..common.compare import Observed
from .reference import OpExpectation

# In eps of the tested dtype, as a share of the output's rms.
_GROSS = 2.0
# As a share of one row. A ReLU that falls the other way in fp32 moves a row by less.
_GROSS_IN_A_ROW = 0.25
# As a share of an element or of the rms, and times the worst error of the reference in the tested dtype.
_GROSS_IN_AN_ELEMENT, _BEYOND_EAGER = 0.5, 8.0
_TILE = 2**20
# In eps of the tested dtype. A kernel that rounds to 16 bits whatever its inputs are has few elements so near.
_EXACT = 1 / 64
_IF_DECISIONS = (
    "in 16 bits a correct kernel may take as many decisions the other way, so look for a wrong threshold or index"
)
_IF_SMOOTH = "in 16 bits a correct kernel may be as far off there, so look for a wrong formula or index"


class _Narrowing(private.OpMode):
    """Notices a step that rounds to 16 bits or fewer. It cannot see into a Triton or CUDA kernel."""

    has_happened = False

    def handle(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        if any(out.is_floating_point() and out.itemsize <= 2 for out in tensors_in(result)):
            self.has_happened |= any(one.is_floating_point() and one.itemsize > 2 for one in tensors_in(args))
        return result


class _Shared(NamedTuple):
    """The control's errors, in the elements where the subject errs alike."""

    overall: float  # as a share of the output's rms
    in_a_row: float  # as a share of that row's, in the worst one

    def flaw(self, eps: float) -> str | None:
        """In words, if they are gross."""
        if self.overall > _GROSS * eps:
            return f"is off by {percent(self.overall)} of its rms"
        return f"is off by {percent(self.in_a_row)} in one row" if self.in_a_row > _GROSS_IN_A_ROW else None


def why_in_doubt(
    seen: Observed, expected: OpExpectation, verdict: Verdict, run_control: Callable[[], object]
) -> str | None:
    """For an output that has passed on typical values."""
    findings, control, want = expected.findings, seen.control, expected.outputs[seen.output]
    if verdict.level != "low" or findings.quantises:
        return None
    if verdict.verified == verdict.elements and not findings.has_decisions:
        return None
    if control is None or control.shape != seen.got.shape or not control.is_floating_point():
        return None
    eps, rms = Format.of(expected.dtype).eps, expected.extent(seen.output).rms
    if not rms or not _is_exact_but_for_some(control, want, eps, rms):
        return None
    # The bound may take a run of the reference, so it comes second.
    if _shared(seen.got, control, want, None, eps, rms).flaw(eps) is None:
        return None
    bound = _bound_of_control(expected, seen.output, eps * rms)
    if (flaw := _shared(seen.got, control, want, bound, eps, rms).flaw(eps)) is None:
        return None
    # A ReLU's gradient shows a rounding only in its mask.
    with _Narrowing() as narrowing:
        run_control()
    if narrowing.has_happened:
        return None
    why = _IF_DECISIONS if expected.may_jump else _IF_SMOOTH
    return f"{seen.output} {flaw}, and in the same elements when it runs in fp32; {why}, and check it in fp32"


def why_too_far(seen: Observed, expected: OpExpectation, verdict: Verdict) -> str | None:
    """For an output that has met the bound of `fp32` on typical values, which says little of some elements."""
    findings, key = expected.findings, seen.output
    if verdict.level != "fp32" or not 0.5 <= verdict.verified_share < 1 or not seen.got.is_floating_point():
        return None
    may_differ = findings.may_have_ties or findings.quantises or findings.has_mask or not expected.is_followed
    if may_differ or seen.on_cpu is not None or expected.has_encoded or not (rms := expected.extent(key).rms):
        return None
    want = expected.outputs[key]
    if expected.undefined.mask(key, seen.got) is not None:
        return None
    if (own := _worst_share(seen.got, want, rms)) <= _GROSS_IN_AN_ELEMENT:
        return None
    if (eager := expected.eager_outputs.get(key)) is None or eager.shape != want.shape:
        return None
    if own <= _BEYOND_EAGER * (of_eager := _worst_share(eager, want, rms)):
        return None
    sizes = f"{key} is off by up to {percent(own)}, and the reference in the same dtype by only {percent(of_eager)}"
    return f"{sizes}; the tolerance of those elements is too wide to fail it, as for a very large angle"


def _worst_share(got: Tensor, want: Tensor, rms: float) -> float:
    """Of the element, or of the rms if that is more."""
    worst = 0.0
    for right, own in in_blocks(want, got):
        shares = (own - right).abs_().div_(right.abs().clamp_(min=rms))
        worst = max(worst, float(shares.nan_to_num_(0.0, 0.0).amax()))
    return worst


def _is_exact_but_for_some(control: Tensor, want: Tensor, eps: float, rms: float) -> bool:
    peak = exact = counted = 0.0
    for right, in_fp32 in in_blocks(want, control):
        errors = (in_fp32 - right).abs_().nan_to_num_(0.0, 0.0)
        is_exact = errors < right.abs() * (_EXACT * eps)
        found = fetch(errors.amax(), is_exact.sum().double(), right.count_nonzero().double())
        peak, exact, counted = max(peak, found[0]), exact + found[1], counted + found[2]
    return peak > _GROSS_IN_A_ROW * eps * rms and exact > counted / 2


def _bound_of_control(expected: OpExpectation, key: OutputKey, jump: float) -> Tensor:
    """The sampled bound has seen both sides of a threshold, but not every way to break a tie among many values.

    The derived one allows for all of those. It is far wider, and infinite even if a tie only reorders a top-k.
    """
    sampled = expected.bound(key, "fp32")
    has_tie = expected.findings.has_maximum and not sampled.amax() < jump
    return expected.derived_in_fp32(key) if has_tie else sampled


def _shared(got: Tensor, control: Tensor, want: Tensor, bound: Tensor | None, eps: float, rms: float) -> _Shared:
    """Only what lies beyond the control's `bound` counts. A row counts as no smaller than an eps of the usual one."""
    width = want.shape[-1] if want.dim() > 1 and want.shape[-1] >= LEAST_SLICE else 1
    rows = [one.detach().reshape(-1, width) for one in (want, got, control)]
    squares = worst = 0.0
    for tile in tiles(rows[0].shape, 1, _TILE):
        right, low, in_fp32 = (one[tile].to(want) for one in rows)
        allowed = 0.0 if bound is None else bound.view(-1, width)[tile]
        errors = (in_fp32 - right).abs_()
        is_shared = (low - in_fp32).abs_() < errors / 2
        excess = torch.where(is_shared, errors - allowed, 0.0).clamp_(min=0).nan_to_num_(0.0, 0.0).norm(dim=1)
        sizes = right.nan_to_num(0.0).norm(dim=1).clamp_(min=eps * rms * math.sqrt(width))
        found = fetch(excess.dot(excess), (excess / sizes).amax())
        squares, worst = squares + found[0], max(worst, found[1])
    return _Shared(math.sqrt(squares / want.numel()) / rms, worst if width > 1 else 0.0)
