"""Judges the outputs that a case says are quantised, and measures the noise of those and of plain fp8 ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.sample import Where
from ...numerics.formats import Format, dtype_name, torch_dtype
from ...numerics.spacing import ulp
from ...oracle.roundoff import OPERANDS, Roundoff
from ...plan.check import Check, OutputKey, output_key
from ...spec.quantisation import SCALE_DTYPES, Quantisation
from ...verdict.quantised import judge_elements, judge_scales, merged
from ...verdict.quantised_output import Quantised, QuantisedOutput
from ...verdict.records import Verdict
from ...verdict.sqnr import Powers, powers_of
from ..common.compare import same_bits
from ..result.builder import ResultBuilder
from ..result.faults import Fault, Judgement
from . import roundings
from .encodings import HOLDERS, SCALES
from .reference import OpExpectation

Outputs = Mapping[OutputKey, Tensor]
_IF_MALFORMED = "a quantised output is the pair (elements, scales), and its scales are in row-major order, not swizzled"


class _Allowance(NamedTuple):
    """How far each value may be off before it is quantised."""

    bound: Tensor
    level: str
    is_unpromised: bool = False  # it is a usual rounding, which the case does not mention


class QuantisedJudge:
    def __init__(self, check: Check, builder: ResultBuilder) -> None:
        self._check, self._builder = check, builder
        self._dtypes: dict[OutputKey, list[torch.dtype]] = {}
        # For an output's elements and for its scales alike: the key of the elements, and how they are stored.
        self._owners: dict[OutputKey, tuple[OutputKey, Quantisation]] = {}
        for name, settings in check.settings.outputs.items():
            if (how := settings.quantisation) is None:
                continue
            key = output_key(name)
            self._dtypes[key] = [HOLDERS.get(how.elements) or torch_dtype(how.elements)]
            if how.block:
                self._dtypes[_scales(key)] = [torch_dtype(one) for one in ([how.scale] if how.scale else SCALE_DTYPES)]
            # Packed integers that have no scales are judged as any other integers are.
            if how.block or how.elements == "e2m1":
                self._owners |= dict.fromkeys(_parts(key, how), (key, how))

    def judges(self, key: OutputKey) -> bool:
        return key in self._owners

    def knows_form_of(self, key: OutputKey) -> bool:
        return key in self._dtypes

    def flaw(self, key: OutputKey, got: Tensor, want: Tensor) -> Fault | None:
        """A wrong dtype, or else a wrong shape."""
        if got.dtype not in self._dtypes[key] and not (got.dtype == torch.float64 and self._check.dtype == "fp64"):
            allowed = " or ".join(map(dtype_name, self._dtypes[key]))
            return Fault("dtype", key, f"{key} is {dtype_name(got.dtype)}, not {allowed}", hint=_IF_MALFORMED)
        if got.shape != want.shape:
            return Fault("shape", key, f"{key} has shape {list(got.shape)}, not {list(want.shape)}", hint=_IF_MALFORMED)
        return None

    def verdicts(
        self, keys: Sequence[OutputKey], outputs: Outputs, on_cpu: Outputs | None, expected: OpExpectation, where: Where
    ) -> dict[OutputKey, Verdict]:
        """Of both parts of each of these outputs, since other scales give the same elements another meaning.

        There are none for an output that is empty, or has a malformed part.
        """
        found: dict[OutputKey, Verdict] = {}
        for key, how in dict(self._owners[key] for key in keys).items():
            if (output := self._output(key, how, outputs, expected)) is None:
                continue
            parts = _parts(key, how)
            if on_cpu is not None and all(part in on_cpu and same_bits(outputs[part], on_cpu[part]) for part in parts):
                counts = {part: outputs[part].numel() for part in parts}
                found |= {part: Verdict(how.elements, "exact", 0.0, "fp32", n, n) for part, n in counts.items()}
                continue
            own = self._assess(key, output, expected, bias=where.typical)
            if expected.is_rough and any(verdict.misses for verdict in own):
                own = self._assess(key, output, expected.thorough, bias=where.typical)
            found |= zip(parts, own, strict=True)
        return found

    def judgement(
        self, key: OutputKey, verdict: Verdict, outputs: Outputs, expected: OpExpectation, *, measures_noise: bool
    ) -> Judgement:
        owner, how = self._owners[key]
        output = self._output(key, how, outputs, expected) if measures_noise and key == owner else None
        faults = [Fault(**vars(miss), output=key) for miss in verdict.misses]
        return Judgement(key, verdict, faults, [], powers=None if output is None else partial(powers_of, output))

    def _output(
        self, key: OutputKey, how: Quantisation, outputs: Outputs, expected: OpExpectation
    ) -> QuantisedOutput | None:
        for part in _parts(key, how):
            if part not in outputs or self.flaw(part, outputs[part], expected.outputs[part]):
                return None
        scales = outputs[_scales(key)] if how.block else None
        return QuantisedOutput(outputs[key], scales, expected.outputs[key], how) if outputs[key].numel() else None

    def _assess(self, key: OutputKey, output: QuantisedOutput, expected: OpExpectation, *, bias: bool) -> list[Verdict]:
        """Of its elements, and of its scales if it has any."""
        judges: list[Callable[[Quantised, Tensor, str], Verdict]]
        judges = [partial(judge_elements, str(key), stochastic=self._check.stochastic, bias=bias)]
        if output.scales is not None:
            judges.append(partial(judge_scales, str(key), dtype=dtype_name(output.scales.dtype)))
        of_pieces: list[list[Verdict]] = [[] for _ in judges]
        for piece in output.pieces():
            for judge, verdicts in zip(judges, of_pieces, strict=True):
                verdicts.append(self._verdict(judge, key, piece, expected))
        return [merged(verdicts) for verdicts in of_pieces]

    def _verdict(
        self,
        judge: Callable[[Quantised, Tensor, str], Verdict],
        key: OutputKey,
        piece: Quantised,
        expected: OpExpectation,
    ) -> Verdict:
        """Under the tightest allowance that it meets, or else the widest."""
        for allowance in self._allowances(key, piece, expected):
            verdict = judge(piece, allowance.bound, allowance.level)
            if all(miss.kind == "bias" for miss in verdict.misses):
                if allowance.is_unpromised:
                    self._builder.allow_rounding(key, "before it quantises, and when it divides by the scale")
                break
        return replace(verdict, grade="fp32") if verdict.grade == "explicit" else verdict

    def _allowances(self, key: OutputKey, piece: Quantised, expected: OpExpectation) -> Iterator[_Allowance]:
        check, tested, sizes = self._check, Format.of(expected.dtype), piece.sizes
        if not (tolerance := check.tolerance(key)).derived:
            in_ulps = ulp(sizes, tested).mul_(tolerance.ulp or 0.0)
            yield _Allowance(in_ulps.add_(sizes, alpha=tolerance.rtol or 0.0).add_(tolerance.atol or 0.0), "explicit")
            return
        roundoff = Roundoff(tested)
        dividing = sizes * roundoff.u + roundoff.tiny if piece.how.block else torch.zeros_like(sizes)
        if (fmt := piece.scale_format) is not None and fmt.bits == 16:
            # A kernel may divide by its scale in fp32, and only then store the scale.
            scales = piece.each_scale.abs()
            dividing += (sizes * ulp(scales, fmt, 0.5) / scales).nan_to_num_(0.0, 0.0)

        def bound(level: str) -> Tensor:
            return piece.own(expected.bound(key, level)) + dividing

        yield _Allowance(bound("fp32"), "fp32")
        if expected.tf32:
            yield _Allowance(bound("tf32"), "tf32")
        is_unpromised = roundings.is_fp32_by_default(check, key)
        if expected.dtype.itemsize == 2 and (is_unpromised or check.promise(key) == "low"):
            # The value, the scale's reciprocal and their product may each be rounded.
            in_16_bits = ulp(sizes, tested, 0.5).add_(sizes, alpha=tested.eps)
            yield _Allowance(bound("fp32") + in_16_bits, "low", is_unpromised)
            widest = roundings.widest_promise(check, key, expected, is_own_reference=False)
            if widest in (OPERANDS, "low"):
                yield _Allowance(bound(widest) + in_16_bits, "low", is_unpromised)


def _scales(key: OutputKey) -> OutputKey:
    return output_key(key.path + SCALES)


def _parts(key: OutputKey, how: Quantisation) -> list[OutputKey]:
    return [key, _scales(key)] if how.block else [key]


def noise_of_fp8(got: Tensor, want: Tensor) -> Callable[[], Powers] | None:
    """None for an output of any other dtype."""
    if got.itemsize > 1 or not got.is_floating_point() or Format.of(got.dtype).is_scale or not got.numel():
        return None
    return partial(powers_of, QuantisedOutput(got, None, want, Quantisation(dtype_name(got.dtype))))
