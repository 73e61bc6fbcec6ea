"""Names the mechanism, once a result has failed under the subject's masks. It never fails one that has passed."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from ....inputs.sample import Sample
from ....numerics.formats import Format
from ....plan.check import OutputKey
from ..subject import Outputs
from .model import MaskedReference, Masks
from .windows import rms

SCALE, BACKWARD_MASK = "dropout scale", "backward's mask"

# An explanation leaves no more than this share of the error.
_LEFT = 0.35
# Fewer elements of the rarer kind say too little about distances.
_LEAST_RARE = 24
_OTHER_MASK = (
    "the backward uses another mask than the forward did: it must save the mask, or draw it again from the same seed "
    "and offsets"
)


class Diagnosis:
    def __init__(
        self, model: MaskedReference, sample: Sample, masks: Masks, upstream: Mapping[OutputKey, Tensor], got: Outputs
    ) -> None:
        self._model, self._sample, self._masks, self._upstream, self._got = model, sample, masks, upstream, got
        self._want = self._results(masks)

    def _results(self, masks: Masks, *, scales: bool = True) -> Outputs:
        return self._model.results(self._sample, masks, self._upstream, scales=scales)

    @cached_property
    def _unscaled(self) -> Outputs:
        return self._results(self._masks, scales=False)

    @cached_property
    def _all_kept(self) -> Outputs:
        return self._results(self._model.all(kept=True))

    def is_far(self, key: OutputKey) -> bool:
        """More than any rounding explains."""
        got = self._got[key]
        if key not in self._want or not got.is_floating_point():
            return False
        return self._off(key, self._want) > max(Format.of(got.dtype).eps, 1e-5) * rms(self._want[key])

    def _off(self, key: OutputKey, results: Outputs) -> float:
        return rms(self._got[key].double() - results[key])

    def _explains(self, key: OutputKey, results: Outputs) -> bool:
        return self._off(key, results) < _LEFT * self._off(key, self._want)

    def of_output(self, key: OutputKey, *, is_backwards_mask: bool) -> tuple[str, str] | None:
        """The probe that it counts as, and the sentence. `is_backwards_mask` if a gradient showed the masks."""
        if self._explains(key, self._unscaled):
            return SCALE, f"{key} lacks dropout's scale: the kept elements are not multiplied by {self._scale}"
        if (factor := self._factor(key)) is not None:
            detail = f"{key} has the wrong scale: the kept elements are multiplied by {factor:.4g}, not {self._scale}"
            return SCALE, detail
        if is_backwards_mask and all(mask.all() for mask in self._masks) and self._has_enough:
            return BACKWARD_MASK, "the backward applies no mask: dropped elements get a gradient too"
        return (BACKWARD_MASK, _OTHER_MASK) if is_backwards_mask and self._is_as_far_as_chance(key) else None

    def of_gradient(self, key: OutputKey) -> tuple[str, str] | None:
        """Where the outputs are right."""
        if any(self._explains(key, {key: self._want[key] * share}) for share in self._model.shares):
            return SCALE, f"the backward lacks dropout's scale: {key} is not multiplied by {self._scale}"
        unmasked = (self._all_kept, self._results(self._model.all(kept=True), scales=False))
        if any(self._explains(key, results) for results in unmasked):
            return BACKWARD_MASK, "the backward applies no mask: dropped elements get a gradient too"
        got, want = self._got[key].double(), self._want[key]
        if self._explains(key, {key: want * (got * want).sum() / want.square().sum()}):
            return None
        is_other = self._has_other_zeros(key) or self._is_as_far_as_chance(key)
        return (BACKWARD_MASK, _OTHER_MASK) if is_other else None

    @property
    def _scale(self) -> str:
        shares = set(self._model.shares)
        return f"1/(1-p) = {1 / min(shares):.4g}" if len(shares) == 1 and min(shares) else "1/(1-p)"

    def _factor(self, key: OutputKey) -> float | None:
        """By which the subject scales, if the output is linear in that."""
        dropped = self._results(self._model.all(kept=False))[key]
        effect, seen = self._want[key] - dropped, self._got[key].double() - dropped
        if len(self._masks) != 1 or effect.count_nonzero() < 4 or not self._model.shares[0]:
            return None
        ratio = float((seen * effect).sum() / effect.square().sum())
        is_linear = self._off(key, {key: dropped + ratio * effect}) < _LEFT / 4 * self._off(key, self._want)
        return ratio / self._model.shares[0] if is_linear and ratio > 0 else None

    def _has_other_zeros(self, key: OutputKey) -> bool:
        """Dropped elements have a gradient, and kept ones have none."""
        got, want, all_kept = self._got[key].double(), self._want[key], self._all_kept[key]
        is_large = all_kept.abs() > 0.1 * rms(all_kept)
        is_leaked, is_lost = is_large & (want == 0) & (got != 0), is_large & (want != 0) & (got == 0)
        return bool(is_leaked.any() and is_lost.any()) and int(torch.count_nonzero(is_leaked | is_lost)) >= 4

    @property
    def _has_enough(self) -> bool:
        pairs = zip(self._masks, self._model.shares, strict=True)
        return sum(mask.numel() * min(share, 1 - share) for mask, share in pairs) >= _LEAST_RARE

    def _is_as_far_as_chance(self, key: OutputKey) -> bool:
        """The results of three independent masks are about equally far from each other."""
        if not self._has_enough:
            return False
        other = self._results(self._model.random(seed=99))
        off, apart = self._off(key, self._want), rms(other[key] - self._want[key])
        return 0.6 * apart < off < 1.5 * apart and self._off(key, other) < 1.2 * off
