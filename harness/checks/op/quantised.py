"""Judges the outputs that a case says are quantised, and measures the noise of those and of plain fp8 ones."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.sample import Where
from ...numerics.formats import Format, dtype_name, torch_dtype
from ...numerics.scaling import Blocks
from ...numerics.spacing import ulp
from ...oracle.roundoff import OPERANDS, Roundoff
from ...plan.check import Check, OutputKey, output_key
from ...spec.quantisation import SCALE_DTYPES, Quantisation
from ...verdict.quantised import Quantised, judge_elements, judge_scales
from ...verdict.records import Verdict
from ...verdict.sqnr import Powers, powers_of
from ..result.builder import ResultBuilder
from ..result.faults import Fault, Judgement
from . import roundings
from .encodings import HOLDERS, SCALES
from .reference import OpExpectation

Outputs = Mapping[OutputKey, Tensor]
# SQNR is measured on the first rows that hold about so many elements.
_MOST_MEASURED = 2**16


class _Part(NamedTuple):
    """Of a quantised output: its elements or its scales."""

    name: str  # the output's
    how: Quantisation
    is_scales: bool


class _Tensors(NamedTuple):
    elements: Tensor
    scales: Tensor | None
    reference: Tensor


class QuantisedJudge:
    def __init__(self, check: Check, builder: ResultBuilder) -> None:
        self._check, self._builder = check, builder
        self._parts: dict[OutputKey, _Part] = {}
        self._dtypes: dict[OutputKey, list[torch.dtype]] = {}
        for name, settings in check.settings.outputs.items():
            if (how := settings.quantisation) is None:
                continue
            key, scales = output_key(name), output_key(name + SCALES)
            self._dtypes[key] = [HOLDERS.get(how.elements) or torch_dtype(how.elements)]
            # Packed integers that have no scales are judged as any other integers are.
            if how.block or how.elements == "e2m1":
                self._parts[key] = _Part(name, how, is_scales=False)
            if how.block:
                self._parts[scales] = _Part(name, how, is_scales=True)
                self._dtypes[scales] = [torch_dtype(one) for one in ([how.scale] if how.scale else SCALE_DTYPES)]

    def judges(self, key: OutputKey) -> bool:
        return key in self._parts

    def knows_form_of(self, key: OutputKey) -> bool:
        return key in self._dtypes

    def flaw(self, key: OutputKey, got: Tensor, want: Tensor) -> Fault | None:
        """A wrong dtype, or else a wrong shape."""
        hint = "a quantised output is the pair (elements, scales), and its scales are in row-major order, not swizzled"
        if got.dtype not in self._dtypes[key] and not (got.dtype == torch.float64 and self._check.dtype == "fp64"):
            allowed = " or ".join(map(dtype_name, self._dtypes[key]))
            return Fault("dtype", key, f"{key} is {dtype_name(got.dtype)}, not {allowed}", hint=hint)
        if got.shape != want.shape:
            return Fault("shape", key, f"{key} has shape {list(got.shape)}, not {list(want.shape)}", hint=hint)
        return None

    def judge(
        self, key: OutputKey, outputs: Outputs, expected: OpExpectation, where: Where, is_new: bool
    ) -> Verdict | None:
        """Adds the verdict to the result. There is none if the output's other part is malformed, and so has failed."""
        part = self._parts[key]
        if (tensors := self._tensors(part, outputs, expected)) is None:
            return None
        verdict = self._assess(part, tensors, expected, bias=where.typical)
        faults = [Fault(**vars(miss), output=key) for miss in verdict.misses]
        powers = _powers(*tensors, part.how) if is_new and where.typical and not part.is_scales else None
        self._builder.add(Judgement(key, verdict, faults, [], powers=powers))
        return verdict

    def fault_in(self, key: OutputKey, outputs: Outputs, expected: OpExpectation) -> Fault | None:
        """In either part of that output, since other scales give the same elements another meaning."""
        part = self._parts[key]
        if (tensors := self._tensors(part, outputs, expected)) is None:
            return None
        for other_key, other in self._parts.items():
            if other.name == part.name and (misses := self._assess(other, tensors, expected, bias=False).misses):
                return Fault(**vars(misses[0]), output=other_key)
        return None

    def _tensors(self, part: _Part, outputs: Outputs, expected: OpExpectation) -> _Tensors | None:
        """None if they are empty or malformed."""
        own, scales = output_key(part.name), output_key(part.name + SCALES)
        for needed in (own, scales) if part.how.block else (own,):
            if needed not in outputs or self.flaw(needed, outputs[needed], expected.outputs[needed]):
                return None
        if not outputs[own].numel():
            return None
        return _Tensors(outputs[own], outputs[scales] if part.how.block else None, expected.outputs[own])

    def _assess(self, part: _Part, tensors: _Tensors, expected: OpExpectation, *, bias: bool) -> Verdict:
        output, key = Quantised(*tensors, part.how), output_key(part.name)
        judge: Callable[[Tensor, str], Verdict]
        if part.is_scales and tensors.scales is not None:
            judge = partial(judge_scales, part.name, output, dtype=dtype_name(tensors.scales.dtype))
        else:
            judge = partial(judge_elements, part.name, output, stochastic=self._check.stochastic, bias=bias)
        verdict = self._verdict(judge, key, output, expected)
        if verdict.misses and expected.is_rough:
            return self._verdict(judge, key, output, expected.thorough)
        return verdict

    def _verdict(
        self, judge: Callable[[Tensor, str], Verdict], key: OutputKey, output: Quantised, expected: OpExpectation
    ) -> Verdict:
        """Under the tightest bound that it meets, of those that its promise allows."""
        for bound, level, is_unpromised in self._bounds(key, output, expected):
            verdict = judge(bound, level)
            if all(miss.kind == "bias" for miss in verdict.misses):
                if is_unpromised:
                    self._builder.allow_rounding(key, "just before it quantises, and when it divides by the scale")
                break
        if verdict.grade == "explicit":
            verdict.grade = "fp32"
        return verdict

    def _bounds(self, key: OutputKey, output: Quantised, expected: OpExpectation) -> Iterator[tuple[Tensor, str, bool]]:
        """How far a value may be off before it is quantised, its level, and whether it exceeds the promise."""
        check, tested, sizes = self._check, Format.of(expected.dtype), output.reference.abs()
        if not (tolerance := check.tolerance(key)).derived:
            in_ulps = ulp(sizes, tested).mul_(tolerance.ulp or 0.0)
            yield in_ulps.add_(sizes, alpha=tolerance.rtol or 0.0).add_(tolerance.atol or 0.0), "explicit", False
            return
        roundoff = Roundoff(tested)
        dividing = sizes * roundoff.u + roundoff.tiny if output.how.block else torch.zeros_like(sizes)
        if (fmt := output.scale_format) is not None and fmt.bits == 16:
            # A kernel may divide by its scale in fp32, and only then store the scale.
            scales = output.each_scale.abs()
            dividing += (sizes * ulp(scales, fmt, 0.5) / scales).nan_to_num_(0.0, 0.0)

        def bound(level: str) -> Tensor:
            return expected.bound(key, level).view(sizes.shape) + dividing

        yield bound("fp32"), "fp32", False
        if expected.tf32:
            yield bound("tf32"), "tf32", False
        is_unpromised = roundings.is_fp32_by_default(check, key)
        if expected.dtype.itemsize == 2 and (is_unpromised or check.promise(key) == "low"):
            # The value, the scale's reciprocal and their product may each be rounded.
            in_16_bits = ulp(sizes, tested, 0.5).add_(sizes, alpha=tested.eps)
            yield bound("fp32") + in_16_bits, "low", is_unpromised
            widest = roundings.widest_promise(check, key, expected, is_own_reference=False)
            if widest in (OPERANDS, "low"):
                yield bound(widest) + in_16_bits, "low", is_unpromised


def noise_of_fp8(got: Tensor, want: Tensor) -> Callable[[], Powers] | None:
    """None for an output of any other dtype."""
    if got.itemsize > 1 or not got.is_floating_point() or Format.of(got.dtype).is_scale or not got.numel():
        return None
    return _powers(got.flatten(), None, want.flatten(), Quantisation(dtype_name(got.dtype)))


def _powers(elements: Tensor, scales: Tensor | None, reference: Tensor, how: Quantisation) -> Callable[[], Powers]:
    if elements.numel() > _MOST_MEASURED:
        length = Blocks(how.block, elements.shape).lengths[0]
        count = max(_MOST_MEASURED * len(elements) // elements.numel() // length, 1)
        elements, reference = elements[: count * length], reference[: count * length]
        scales = None if scales is None else scales[:count]
    return lambda: powers_of(Quantised(elements, scales, reference, how))
