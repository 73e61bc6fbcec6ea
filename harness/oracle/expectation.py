"""The reference's values for one sample, and their bounds, each computed when it is first needed."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .blocks import Extent, Pieces
from .formats import Array, flat_array, spans, widened
from .marker import ACTIVE
from .noise import Noise, sampled_bounds
from .opaque import sampled_bound
from .roundoff import Roundoff
from .tracker import Tracker
from .verdict import UNVERIFIED_ABOVE, rms
from .watch import ExitWatch

# Two matmuls, or six sums.
_DEEP = 6
# A bound of this share of the values would hide a fault of a few times that.
_LOOSE_IN_FP32 = 2e-3

# The whole reference, gradients included: float64 copies of the inputs to the outputs, by name.
Program = Callable[[dict[str, Tensor]], dict[str, Tensor]]


@contextmanager
def float64_by_default() -> Iterator[None]:
    """The setting in which references run. Attention takes its plain path, since a fused kernel hides its steps."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.set_default_dtype(default)


class Expectation:
    """Runs `program` on exactly the values in `inputs`, which must already be rounded as the subject's are.

    `special` marks the `extreme` and `nonfinite` suites, and `hyper` names the inputs that are hyper-parameters.
    `scalar_slack` is a relative error to allow in the program's Python floats. `typical` values are unlike each other
    enough for their errors to be independent, which a deep graph's sampled bound rests on.
    """

    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, Tensor],
        dtype: torch.dtype,
        *,
        special: bool = False,
        tf32: bool = False,
        hyper: Collection[str] = (),
        scalar_slack: float = 0.0,
        typical: bool = False,
        textbook: bool = False,
    ) -> None:
        self._typical, self._textbook = typical, textbook
        self.dtype, self.special, self.tf32 = dtype, special, tf32
        self._program, self._inputs, self._hyper, self._scalar_slack = program, inputs, hyper, scalar_slack
        self.outputs, bounds, tracker = self._trace("fp32")
        self.findings = tracker.findings
        self.values = {name: flat_array(out) for name, out in self.outputs.items()}
        self._extents: dict[str, Extent] = {}
        self._bounds = {"fp32": self._tightened("fp32", bounds)}

    @cached_property
    def spreads_nan(self) -> bool:
        """Whether a NaN in the reference comes from the inputs, so that the subject must have it too."""
        return any(t.is_floating_point() and bool(t.isnan().any()) for t in self._inputs.values())

    def extent(self, name: str) -> Extent:
        if name not in self._extents:
            self._extents[name] = Extent.of(self.values[name])
        return self._extents[name]

    @cached_property
    def input_elements(self) -> int:
        """Of the largest input."""
        return max((tensor.numel() for tensor in self._inputs.values()), default=0)

    def bound(self, name: str, level: str) -> Array:
        """How far from its reference each element of an output may be, before it is rounded to its dtype."""
        if level not in self._bounds:
            self._bounds[level] = self._tightened(level, self._trace(level)[1])
        return self._bounds[level][name]

    def _roundoff(self, level: str) -> Roundoff:
        return Roundoff.at(level, self.dtype, special=self.special, tf32=self.tf32, textbook=self._textbook)

    def _tightened(self, level: str, bounds: dict[str, Array]) -> dict[str, Array]:
        """Sampled bounds, where the derived ones of a deep or a complex reference say too little."""
        findings = self.findings
        applies = not self.special and (findings.has_complex or (self._typical and findings.depth >= _DEEP))
        loose = [name for name in bounds if applies and self._is_loose(name, bounds[name], level)]
        if not loose or findings.left_torch:
            return bounds
        roundoff = self._roundoff(level)

        def run(noise: Noise) -> dict[str, Tensor]:
            return self._run(roundoff, {name: widened(tensor) for name, tensor in self._inputs.items()}, noise)[0]

        with np.errstate(all="ignore"):
            sampled = sampled_bounds(run, {name: self.values[name] for name in loose})
        findings.note(f"the reference is {'complex' if findings.has_complex else 'deep'}, so its bound is sampled")
        floor = 2 * roundoff.sub * max(1.0, self._largest_input) + roundoff.tiny
        return bounds | {name: np.minimum(bounds[name], sampled[name] + floor) for name in loose}

    def _is_loose(self, name: str, bound: Array, level: str) -> bool:
        if not bound.size or not (self.outputs[name].is_floating_point() or self.outputs[name].is_complex()):
            return False
        values = self.values[name]
        limit = _LOOSE_IN_FP32 if level == "fp32" else UNVERIFIED_ABOVE
        return bool((bound > limit * np.maximum(np.abs(values), rms(values))).mean() > 0.5)

    def _prepare(self) -> None:
        """Before each run of the program, for work that is not to be followed."""

    def _run(
        self, roundoff: Roundoff, inputs: dict[str, Tensor], noise: Noise | None = None
    ) -> tuple[dict[str, Tensor], Tracker]:
        self._prepare()
        tracker = Tracker(roundoff, self._scalar_slack, noise)
        for name in self._hyper:
            tracker.shadow.mark_hyper(inputs[name])
        token = ACTIVE.set((tracker, self.dtype))
        try:
            with np.errstate(all="ignore"), float64_by_default(), ExitWatch(tracker.findings), tracker:
                outputs = self._program(inputs)
        finally:
            ACTIVE.reset(token)
        return {name: out.detach() for name, out in outputs.items()}, tracker

    def _trace(self, level: str) -> tuple[dict[str, Tensor], dict[str, Array], Tracker]:
        roundoff = self._roundoff(level)
        outputs, tracker = self._run(roundoff, {name: widened(tensor) for name, tensor in self._inputs.items()})
        errors = {name: tracker.shadow.dense(out) for name, out in outputs.items()}
        if tracker.findings.left_torch:
            tracker.findings.only_moves = False
            tracker.findings.note("the reference computes outside torch, so its bound is sampled and may be too small")
            for name, error in zip(outputs, self._sampled(roundoff, outputs, tracker), strict=True):
                errors[name] = (errors[name] + error).nan_to_num(nan=np.inf, posinf=np.inf)
        # A kernel may multiply in another order, so that an input magnifies what an intermediate lost to underflow.
        underflow = 2 * roundoff.sub * max(1.0, self._largest_input) if roundoff.sub else 0.0
        bounds, owners = {}, Counter(error.untyped_storage().data_ptr() for error in errors.values())
        for name, error in errors.items():
            is_shared = owners[error.untyped_storage().data_ptr()] > 1 or not error.is_contiguous()
            bound = flat_array(error).copy() if is_shared else flat_array(error)
            # Hardware may flush any subnormal result to zero.
            for part in (bound[span] for span in spans(bound.size)):
                np.copyto(part, np.maximum(part + underflow, roundoff.tiny / 16), where=part > 0)
            bounds[name] = np.repeat(bound, 2) if outputs[name].is_complex() else bound
        return outputs, bounds, tracker

    @cached_property
    def _largest_input(self) -> float:
        floats = (Pieces(tensor) for tensor in self._inputs.values() if tensor.is_floating_point())
        sizes = (np.abs(pieces[span]) for pieces in floats for span in spans(len(pieces)))
        return max((float(size.max(initial=0.0, where=np.isfinite(size))) for size in sizes), default=0.0)

    def _sampled(self, roundoff: Roundoff, outputs: dict[str, Tensor], tracker: Tracker) -> list[Tensor]:
        inputs = {name: widened(tensor) for name, tensor in self._inputs.items()}

        def run(shake: Callable[[Tensor], Tensor]) -> list[Tensor]:
            return list(self._run(roundoff, {name: shake(t) for name, t in inputs.items()})[0].values())

        errors, narrow = sampled_bound(run, [*inputs.values()], [*outputs.values()], tracker.shadow.dense, roundoff)
        if narrow:
            tracker.findings.narrow_inside("its code outside torch")
        return [error for error in errors if error is not None]
