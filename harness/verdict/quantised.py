"""The verdict on a quantised output. Recipes differ in the scale that they pick, so each part is judged by itself.

A scale must suit its block's largest value. An element must be the reference over the subject's own scale, rounded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..numerics.scaling import LEAST_SCALE, SCALE_FLOOR, Elements, held_scales, squared_errors
from ..numerics.spacing import binades, ulp
from ..results.records import GRADES
from . import ratios
from .misses import Miss, index_of
from .profile import Distances
from .quantised_output import Quantised
from .records import Verdict

# A scale that a search has found must beat the usual one by this share of its block's squared error.
_CLEARLY_BETTER = 0.99
# A mean over fewer distinct values says too little of random rounding.
_LEAST_FOR_BIAS = 256
_SIGMAS, _LEAST_BIAS = 6.0, 0.05


@dataclass
class ElementVerdict(Verdict):
    apart: Distances = field(default_factory=Distances)

    @property
    def distances(self) -> Distances:
        return self.apart


def merged(verdicts: Sequence[Verdict]) -> Verdict:
    """Of an output, from those of its pieces."""
    if len(verdicts) == 1:
        return verdicts[0]
    worst = max(verdicts, key=lambda one: (bool(one.misses), one.ratio))
    grade = max((one.grade for one in verdicts), key=GRADES.index)
    elements, verified = sum(one.elements for one in verdicts), sum(one.verified for one in verdicts)
    largest = {
        name: max(getattr(one.distances, name) for one in verdicts) for name in ("max_abs", "max_rel", "max_ulp")
    }
    apart = Distances(**largest)
    return ElementVerdict(
        worst.dtype, grade, worst.ratio, worst.level, elements, verified, misses=worst.misses, apart=apart
    )


def judge_elements(
    name: str, output: Quantised, bound: Tensor, level: str, *, stochastic: bool, bias: bool
) -> ElementVerdict:
    """`bound` is how far each value may be from the reference before it is quantised."""
    fmt, reference, elements = output.format.fmt, output.reference, output.elements
    is_judged = output.blocks.spread(output.is_judged & output.scales.isfinite())
    sizes = output.each_scale.abs()
    has_scale = is_judged & (sizes > LEAST_SCALE)
    # A kernel may leave an integer's lowest value unused.
    lowest = torch.where(elements < -fmt.max, -output.format.reach, -fmt.max)
    wanted = torch.maximum(reference / output.each_scale, lowest).clamp_(max=fmt.max)
    wanted = torch.where(has_scale, wanted, elements)
    excess = ratios.finite_excess(elements, wanted - elements, fmt, stochastic=stochastic).clamp_(min=0)
    ratio = ratios.over(excess * sizes, bound)
    # Under a scale of zero any element will do, except one that makes NaN of it.
    ratio.masked_fill_(is_judged & ~elements.isfinite(), math.inf)
    is_exact = bool((output.format.nearest(wanted) == elements).logical_or_(~has_scale).all())
    typical = float(reference.nan_to_num(0.0, 0.0, 0.0).square_().mean().sqrt())
    verified = int((ratios.is_tight(bound, output.sizes, typical) * has_scale).sum())
    worst = float(ratio.max())
    grade = "outside" if worst > 1 else "exact" if is_exact else level
    found = ElementVerdict(output.how.elements, grade, worst, level, ratio.numel(), verified)
    found.apart = _distances(output, has_scale)
    if worst > 1:
        found.misses = [_element_miss(name, output, wanted, bound, ratio, stochastic)]
    elif stochastic and bias:
        found.misses = _biases(name, elements[has_scale], wanted[has_scale], output.format)
    return found


def _distances(output: Quantised, counts: Tensor) -> Distances:
    """An ulp is a step of the elements, times the scale."""
    errors = (output.values - output.reference).abs_().masked_fill_(~counts, 0.0).nan_to_num_(0.0, 0.0)
    steps = ulp(output.elements, output.format.fmt).mul_(output.each_scale.abs())
    relative = (errors / output.sizes).nan_to_num_(0.0, 0.0)
    return Distances(
        max_abs=float(errors.max()), max_rel=float(relative.max()), max_ulp=float(ratios.over(errors, steps).max())
    )


def _element_miss(name: str, output: Quantised, wanted: Tensor, bound: Tensor, ratio: Tensor, stochastic: bool) -> Miss:
    at = int(ratio.flatten().argmax())
    index = index_of(at, ratio.shape)
    element, right, scale, slack = (
        float(tensor[tuple(index)]) for tensor in (output.elements, wanted, output.each_scale, bound)
    )
    if not math.isfinite(element):
        is_zero = not float(output.blocks.spread(output.peaks)[tuple(index)])
        cause = "a block of zeros is divided by its scale of zero" if is_zero else "a cast that overflows must saturate"
        value = float(output.reference[tuple(index)])
        step = max(abs(value) * output.format.fmt.eps, abs(scale))
        return Miss(
            "nonfinite",
            output.in_whole(index),
            element,
            value,
            step,
            math.inf,
            detail=f"{name} holds {element}: {cause}",
        )
    fails = ratio > 1
    got, want = output.elements[fails], wanted[fails]
    if bool((got * want < 0).logical_and_(want.abs() >= output.format.fmt.max).all()):
        cause = "its largest values wrap around to the other sign, where they must saturate"
    elif len(got) >= 8 and bool(((got.abs() < want.abs()) & ((got - want).abs() < ulp(want, output.format.fmt))).all()):
        cause = "they are cut towards zero"
    elif output.how.is_packed and _is_swapped(output, wanted):
        cause = "the two halves of each byte are swapped; the first element belongs in the low half"
    else:
        cause = f"one is {element:g}, where the reference over its scale is {right:.6g}"
    step = float(ulp(wanted[tuple(index)], output.format.fmt)) * abs(scale)
    allowed = slack + (step if stochastic else step / 2)
    detail = f"the elements of {name} are not the nearest {output.how.elements} values ({cause})"
    return Miss(
        "accuracy", output.in_whole(index), element * scale, right * scale, allowed, float(ratio.max()), detail=detail
    )


def _is_swapped(output: Quantised, wanted: Tensor) -> bool:
    if wanted.shape[-1] % 2:
        return False
    swapped = output.elements.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return float((swapped == output.format.nearest(wanted)).double().mean()) > 0.9


def _biases(name: str, elements: Tensor, wanted: Tensor, form: Elements) -> list[Miss]:
    """Either neighbour passes under stochastic rounding, and so would a cast that always takes the same one."""
    nearest = form.nearest(wanted)
    is_between = nearest != wanted
    count = wanted[is_between].unique().numel()
    if count < _LEAST_FOR_BIAS:
        return []
    errors = ((elements - wanted) / ulp(wanted, form.fmt))[is_between]
    limit = max(_SIGMAS * 0.5 / math.sqrt(count), _LEAST_BIAS)
    for side, words in ((wanted, "away from zero"), (nearest - wanted, "towards the nearer neighbour")):
        if abs(mean := float((errors * side[is_between].sign()).mean())) > limit:
            detail = f"{name} leans by {mean:+.2f} of a step {words} (the limit is {limit:.2f}): it is not random"
            return [Miss("bias", None, None, None, limit, abs(mean) / limit, detail=detail)]
    return []


def judge_scales(name: str, output: Quantised, bound: Tensor, level: str, dtype: str) -> Verdict:
    """`bound` is as for the elements."""
    fmt, sizes = output.scale_format, output.scales.abs()
    assert fmt is not None
    least_peak = output.blocks.peaks((output.sizes - bound).clamp_(min=0).nan_to_num_(0.0))
    most_peak = output.blocks.peaks(output.sizes + bound)
    emptiest, fullest = _fillings(output)
    rounding = 0.0 if fmt.is_scale else ulp(sizes, fmt)
    low = least_peak / fullest - rounding - LEAST_SCALE
    high = (most_peak / emptiest + rounding + SCALE_FLOOR).clamp_(min=fmt.tiny)
    # Under a block of zeros any finite scale will do.
    high.masked_fill_(output.peaks == 0, fmt.max)
    fails = output.is_judged & ~((sizes >= low) & (sizes <= high))
    if fails.any():
        fails &= ~_beats_the_usual(output)
    verified = int((output.is_judged & (most_peak <= 2 * least_peak)).sum())
    found = Verdict(dtype, level, 0.0, level, sizes.numel(), verified)
    if fails.any():
        ratio = torch.maximum(low / sizes, sizes / high).nan_to_num_(math.inf, math.inf).masked_fill_(~fails, 0.0)
        found.grade, found.ratio = "outside", float(ratio.max())
        found.misses = [_scale_miss(name, output, low, high, ratio)]
    return found


def _fillings(output: Quantised) -> tuple[Tensor, Tensor]:
    """For each block, the least and the most that its largest size may be, over its scale."""
    form, fmt = output.format, output.scale_format
    assert fmt is not None
    # Floats lose nothing by a spare binade, and ROCm's kernels keep one.
    emptiest = torch.full_like(output.scales, form.fmt.max if form.is_integer else form.fmt.max / 2)
    fullest = torch.full_like(output.scales, form.reach)
    if fmt.is_scale or fmt.bits > 8:
        # From the recipe that rounds the largest size up to a power of two, to OCP's, which rounds it down.
        is_power = binades(output.scales) == output.scales
        emptiest.masked_fill_(is_power, form.fmt.last_binade / 2)
        fullest.masked_fill_(is_power, 2 * form.fmt.last_binade)
    return emptiest, fullest


def _beats_the_usual(output: Quantised) -> Tensor:
    """A quantiser that searches for its scales may clip an outlier, to round the other values more finely."""
    assert output.scale_format is not None
    usual = held_scales(output.peaks / output.format.fmt.max, output.scale_format)
    own, others = (squared_errors(output.reference, s, output.format, output.blocks) for s in (output.scales, usual))
    return own < _CLEARLY_BETTER * others


def _scale_miss(name: str, output: Quantised, low: Tensor, high: Tensor, ratio: Tensor) -> Miss:
    index = index_of(int(ratio.flatten().argmax()), ratio.shape)
    scale, peak, least, most = (float(tensor[tuple(index)]) for tensor in (output.scales, output.peaks, low, high))
    largest, elements = output.format.fmt.max, output.how.elements
    filling = (
        f"{peak:.6g} is {peak / abs(scale):.4g} times its scale, and {elements} ends at {largest:g}" if scale else ""
    )
    if not math.isfinite(scale):
        kind, detail = "nonfinite", f"a scale of {name} is {scale}, though its block is finite"
    elif abs(scale) < least:
        kind = "accuracy"
        detail = f"a scale of {name} is too small, so its block's largest values saturate ({filling or 'it is zero'})"
    else:
        kind, detail = "accuracy", f"a scale of {name} is too large, so its block loses precision ({filling})"
    least = max(least, 0.0)
    middle = math.copysign((least + most) / 2, -1.0 if scale < 0 else 1.0)
    return Miss(
        kind,
        output.in_whole(index, of_scales=True),
        scale,
        middle,
        (most - least) / 2,
        float(ratio.max()),
        detail=detail,
    )
