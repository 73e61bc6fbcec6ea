"""Where values and gradients lie in a dtype's range, and the loss scales that keep the gradients within it."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import CaseError, Problem
from ...results.scan import Range
from . import trees
from .sites import Arguments, Site, Visitor, walk
from .subject import Subject

Loss = Callable[[Any], Tensor]
# As far as loss scalers go.
_MOST_POWER = 40
_TRIES = 6


@dataclass
class Spread:
    """Of the true values, since those that the low run holds have already overflowed or vanished."""

    largest: float = 0.0
    nonzero: int = 0
    subnormal: int = 0
    least_rms: float = math.inf  # of any one tensor, over its elements that are not zero

    def add(self, values: Tensor, dtype: torch.dtype) -> None:
        sizes = values.detach().abs().nan_to_num_(0.0, 0.0)
        if not (nonzero := int(sizes.count_nonzero())):
            return
        largest = float(sizes.max())
        self.largest, self.nonzero = max(self.largest, largest), self.nonzero + nonzero
        self.subnormal += int((sizes < torch.finfo(dtype).tiny).sum()) - (sizes.numel() - nonzero)
        self.least_rms = min(self.least_rms, largest * math.sqrt(float(sizes.div_(largest).square_().sum()) / nonzero))

    def record(self, dtype: torch.dtype, nonfinite: int) -> Range:
        headroom = torch.finfo(dtype).max / self.largest if self.largest else math.inf
        return Range(nonfinite=nonfinite, headroom=headroom, underflow=self.subnormal / max(self.nonzero, 1))


class _Watch(Visitor):
    """A layer's gradients are those of its outputs and of its parameters."""

    def __init__(self, see: Callable[[str, Tensor], None]) -> None:
        self._see = see
        self.parameters: dict[Tensor, str] = {}

    def enter(self, site: Site, arguments: Arguments) -> Arguments:
        used = [*trees.floats(arguments), *(site.target.parameters() if site.is_module else ())]
        for tensor in (tensor for tensor in used if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad):
            self.parameters.setdefault(tensor, site.name)
        return arguments

    def leave(self, site: Site, output: Any) -> Any:
        for out in (out for out in trees.floats(output) if out.requires_grad and not out.is_leaf):
            out.register_hook(functools.partial(self._seen, site.name))
        return output

    def _seen(self, name: str, grad: Tensor | None) -> None:
        if grad is not None:
            self._see(name, grad.to_dense())

    def take(self, parameter: Tensor) -> None:
        """Dropped at once, so that the parameters' gradients never exist together."""
        self._seen(self.parameters[parameter], parameter.grad)
        parameter.grad = None


def _backward(
    subject: Subject, dtype: torch.dtype, loss: Loss, scale: float, see: Callable[[str, Tensor], None]
) -> None:
    watch = _Watch(see)
    with subject.held_in(dtype), torch.enable_grad():
        # These are copies.
        floats = [parameter for parameter in subject.model.parameters() if parameter.is_floating_point()]
        if not any(parameter.requires_grad for parameter in floats):
            for frozen in floats:
                frozen.requires_grad_()
        value = loss(trees.mapped(lambda tensor: trees.cast(tensor, subject.wide), walk(subject, watch, grad=True)))
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            message = "it must return one number, as a tensor that depends on the model's output"
            raise CaseError([Problem(message, ("--loss",))])
        for parameter in watch.parameters:
            parameter.register_post_accumulate_grad_hook(watch.take)
        (value * scale).backward()


@dataclass(frozen=True)
class Gradients:
    ranges: dict[str, Range]
    first_nonfinite: str | None
    scales: tuple[float, float] | None


def gradients(subject: Subject, loss: Loss) -> Gradients:
    spreads: dict[str, Spread] = {}
    _backward(subject, subject.wide, loss, 1.0, lambda name, g: spreads.setdefault(name, Spread()).add(g, subject.low))

    def nonfinite(scale: float) -> Counter[str]:
        found: Counter[str] = Counter()
        _backward(subject, subject.low, loss, scale, lambda name, g: found.update({name: int((~g.isfinite()).sum())}))
        return +found

    unscaled = nonfinite(1.0)
    ranges = {name: spread.record(subject.low, unscaled[name]) for name, spread in spreads.items()}
    live, info = [spread for spread in spreads.values() if spread.nonzero], torch.finfo(subject.low)
    scales = None
    if live:
        # Once a tensor's rms is a normal number, underflow costs it no more than rounding does.
        lowest = max(math.ceil(math.log2(info.tiny / min(spread.least_rms for spread in live))), -_MOST_POWER)
        highest = min(math.floor(math.log2(info.max / max(spread.largest for spread in live))), _MOST_POWER)
        # A step inside a module may overflow sooner than any layer's result does.
        tried = range(highest, max(lowest - 1, highest - _TRIES), -1)
        top = next((power for power in tried if not nonfinite(2.0**power)), None)
        scales = None if top is None else (2.0**lowest, 2.0**top)
    return Gradients(ranges, next(iter(unscaled), None), scales)
