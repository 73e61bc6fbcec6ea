"""A NaN that is multiplied by zero, or added to a mask's -inf, spreads in one algorithm and not in another."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...inputs.altered import in_place_of_nan
from ...inputs.sample import Sample
from ...plan.check import OutputKey
from ..common import compare
from ..common.compare import Observed
from ..common.execute import Context
from .reference import OpExpectation
from .subject import OpSubject

# What stands in for the NaNs, as a multiple of the tensor's largest size. Huge values get past a maximum or a gate.
_STAND_INS = (0.0, 0.0, 256.0, -256.0)


class NeedlessNan:
    """Gives a subject's output the reference's value, wherever both NaN and a finite value are right."""

    def __init__(self, context: Context, subject: OpSubject) -> None:
        self._context, self._check, self._subject = context, context.check, subject
        self._latest: tuple[OpExpectation, OpExpectation, dict[OutputKey, Tensor]] | None = None

    def forget(self) -> None:
        self._latest = None

    def excused(self, sample: Sample, expected: OpExpectation, seen: Observed) -> Observed:
        key, want = seen.output, expected.outputs[seen.output]
        if not want.is_floating_point() or not (sample.special or math.isnan(expected.extent(key).peak)):
            return seen

        def excuse(got: Tensor) -> Tensor:
            if got.shape != want.shape or not got.is_floating_point():
                return got
            return self._with_right_values(sample, expected, key, self._without_spread(sample, got, want))

        on_cpu = None if seen.on_cpu is None else excuse(seen.on_cpu)
        control = None if seen.control is None else excuse(seen.control)
        return replace(seen, got=excuse(seen.got), on_cpu=on_cpu, control=control)

    def _without_spread(self, sample: Sample, got: Tensor, want: Tensor) -> Tensor:
        """The `nonfinite` suite may hit padding that the case promises to be finite, or that torch documents so."""
        spread = got.double().isnan() & want.isfinite()
        if not sample.special or not spread.any():
            return got
        if all(values.double().isfinite().all() for values in sample.tensors.values()):
            return got
        if self._check.settings.padding != "any" or self._subject.hands_nonfinite_to_attention(sample):
            return torch.where(spread, want, got.double()).to(got.dtype)
        return got

    def _with_right_values(self, sample: Sample, expected: OpExpectation, key: OutputKey, got: Tensor) -> Tensor:
        """With NaN in place of each value that is right whatever the NaNs among the inputs stand for."""
        lacks_nan = expected.outputs[key].isnan() & ~got.double().isnan()
        if not lacks_nan.any() or not expected.spreads_nan:
            return got
        finite, independent = self._stand_in(sample, expected)
        if key not in independent or not (free := lacks_nan & independent[key]).any():
            return got
        claimed = torch.where(free, got.double(), finite.outputs[key]).to(got.dtype)
        seen = Observed(key, key, claimed)
        # The other elements of the output show which roundings the subject takes, and are held to that.
        promise = "low" if finite.dtype.itemsize <= 2 else None
        if compare.assess(self._check, sample.where, seen, finite, bias=False, promise=promise).misses:
            return got
        return got.double().masked_fill(free, math.nan).to(got.dtype)

    def _stand_in(self, sample: Sample, expected: OpExpectation) -> tuple[OpExpectation, dict[OutputKey, Tensor]]:
        """The expectation with numbers in place of the NaNs, and the elements that are the same for any numbers."""
        if self._latest is not None and self._latest[0] is expected:
            return self._latest[1:]
        expectations = (
            expected.for_sample(self._check, in_place_of_nan(self._check, sample, size, number))
            for number, size in enumerate(_STAND_INS)
        )
        finite = next(expectations)
        independent = {key: torch.ones_like(out, dtype=torch.bool) for key, out in finite.outputs.items()}
        for other in expectations:
            for key, out in finite.outputs.items():
                if key in other.outputs and other.outputs[key].shape == out.shape == expected.outputs[key].shape:
                    # A huge stand-in may overflow, or leave a domain, and so spread a NaN of its own.
                    independent[key] &= other.outputs[key].isnan() | other.outputs[key].isclose(out, 1e-12, 0)
                else:
                    independent[key].fill_(False)
        alike = {key: mask for key, mask in independent.items() if mask.shape == expected.outputs[key].shape}
        self._latest = expected, finite, alike
        return finite, alike
