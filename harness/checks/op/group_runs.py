"""Runs the reference on all rows of a large sample, a group at a time and with no bounds, and adds up what it gives."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.rows import Cut, Group
from ...inputs.sample import Sample
from ...inputs.undefined import Undefined
from ...numerics.formats import Format, torch_dtype, widened
from ...oracle.emulators import Rounder
from ...oracle.plain import Unbounded
from ...oracle.roundoff import Roundoff
from ...oracle.tracing import Tracer
from ...oracle.tracker import Tracker
from ...plan.check import OutputKey, gradient_key, output_key
from ...subjects.settings import default_device
from ...verdict.sums import Comparison, Sizes, Sum, noise_of
from ..common.execute import Context
from .memory import for_values, run_plainly
from .reference import OpReference, Program
from .subject import Outputs

# With fewer elements, one emulated kernel may be right by chance. Such a result gets so many.
_FEW_ELEMENTS, _KERNELS_FOR_FEW = 16, 4


class RowGroup(NamedTuple):
    indices: Tensor
    sample: Sample
    upstream: Outputs
    shares: Mapping[OutputKey, float]  # of each loss

    @classmethod
    def of(cls, group: Group, sample: Sample, upstream: Outputs) -> "RowGroup":
        """A loss's `upstream` gradient is that of all rows. A group that adds nothing to a loss may have NaN for it."""
        shares = {output_key(name): loss.share for name, loss in group.losses.items()}
        own = {key: values for key, values in upstream.items() if key not in shares}
        own |= {key: values.double() * shares[key] for key, values in upstream.items() if shares.get(key)}
        return cls(group.indices, sample, own, shares)


class GroupRuns(NamedTuple):
    context: Context
    reference: OpReference
    cut: Cut
    groups: Callable[[], Iterable[RowGroup]]  # they hold every row once
    returned: Collection[OutputKey]  # the subject's outputs
    first_input: Tensor  # of the whole sample

    def results(self, group: RowGroup) -> Outputs:
        """The reference's outputs and gradients. Raises `TooLarge`."""
        limit = for_values(self.context.protocol.max_memory)
        plain = run_plainly(self.reference, group.sample, limit, may_fuse=True).with_mutated()
        gradients = plain.gradients({key.path: widened(one, one.device) for key, one in group.upstream.items()})
        found = {output_key(name): out.detach() for name, out in plain.outputs.items()}
        return found | {gradient_key(name, self.returned): gradient for name, gradient in gradients.items()}

    def add(self, total: Sum, key: OutputKey, group: RowGroup, values: Tensor) -> None:
        cut = self.cut
        if key in group.shares:
            values = values * group.shares[key] if group.shares[key] else torch.zeros_like(values)
        place = None if (dim := cut.dim_of(key)) is None else (dim, cut.positions(key, group.indices))
        total.add(values, cut.entry_of(key, total.values, int(group.indices[0])), place)

    def comparison(self, key: OutputKey, got: Tensor, total: Sum, *, of_elements: bool = False) -> Comparison:
        # The tokens lie in all dimensions of the first input but the last.
        tokens = max(math.prod(self.first_input.shape[:-1]), self.cut.length)
        fmt, tolerance = Format.of(self._rounds_to), self.context.check.tolerance(key)
        return Comparison(got, total, fmt, tokens, tolerance, of_elements=of_elements)

    def emulated_noise(self, likes: Mapping[OutputKey, Tensor]) -> dict[OutputKey, Sizes]:
        """How far off a kernel that rounds every step would be in results like those, if that is known."""
        totals = {key: Sum(like) for key, like in likes.items()}
        small = [key for key, like in likes.items() if like.numel() < _FEW_ELEMENTS]
        for seed in range(_KERNELS_FOR_FEW):
            keys = small if seed else list(likes)
            for group in self.groups() if keys else ():
                if (errors := self._emulated_errors(group, keys, seed)) is None:
                    return {}
                for key, values in errors.items():
                    self.add(totals[key], key, group, values / math.sqrt(_KERNELS_FOR_FEW) if key in small else values)
        noises = {key: noise_of(total) for key, total in totals.items()}
        return {key: noise for key, noise in noises.items() if math.isfinite(noise.peak)}

    def _emulated_errors(self, group: RowGroup, keys: Collection[OutputKey], seed: int) -> Outputs | None:
        # float64 is emulated by fp32, whose errors are then scaled down.
        dtype = torch.float32 if self._rounds_to == torch.float64 else self._rounds_to
        scale = torch.finfo(self._rounds_to).eps / torch.finfo(dtype).eps / Rounder.magnified
        sample = group.sample.with_gradients(key.path for key in keys if key.is_gradient)
        exact = self._traced(sample, group.upstream, Unbounded(Roundoff.at("fp32", dtype)))
        # With the same seed, all groups round a weight's products alike, as a real kernel does.
        rounder = Rounder(Roundoff.at("low", dtype), 0.0, seed, None, is_alone=True)
        rounded = self._traced(sample, group.upstream, rounder)
        if not rounder.is_faithful:
            return None
        return {key: rounded.pop(key).detach().sub(exact.pop(key).detach()).mul_(scale) for key in exact.keys() & keys}

    def _traced(self, sample: Sample, upstream: Outputs, tracker: Tracker) -> Outputs:
        check, device = self.context.check, torch.device(self.context.reference_device)
        program = Program(self.reference, sample, self.returned, upstream, Undefined(check, sample))
        tracer = Tracer(program, sample.tensors, torch_dtype(check.float_dtype), device, prepare=program.prepare)
        with default_device("cpu"):
            return tracer.run(tracker)

    @property
    def _rounds_to(self) -> torch.dtype:
        check = self.context.check
        return torch.float16 if check.tf32 and check.float_dtype == "fp32" else torch_dtype(check.float_dtype)
