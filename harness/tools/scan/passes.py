"""The two forwards that measure each layer: one in the low dtype, and one in float64 that is compared with it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import Parameter

from ...oracle import private
from ...results.scan import Range
from . import trees
from .gradients import Spread
from .own import Own, own_error
from .sites import Arguments, Site, Visitor, function_name, walk
from .subject import Slot, Subject, Widening, attributes, slots


@dataclass
class Seen:
    """One layer, over all its calls."""

    op: str
    is_module: bool
    own: Own = field(default_factory=Own)
    computes: bool = False  # unlike dropout in evaluation, or a reshape
    dtypes: dict[int, list[torch.dtype]] = field(default_factory=dict)  # of its inputs, by call
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # of its outputs in the spill file, by call
    inherited: float | None = None
    spread: Spread = field(default_factory=Spread)
    nonfinite: int = 0

    def range(self, dtype: torch.dtype) -> Range:
        return self.spread.record(dtype, self.nonfinite)


class LowPass(Visitor):
    """Its outputs wait in a file for the other pass, since all of them together need not fit in memory."""

    def __init__(self, spill: IO[bytes], tick: Callable[[], None], on_function: Callable[..., None] | None) -> None:
        self.seen: dict[str, Seen] = {}
        self.casts: dict[str, torch.dtype] = {}  # between modules, to a narrower dtype
        self._spill, self._tick, self._on_function = spill, tick, on_function
        self._given: list[tuple[Tensor, int]] = []
        self._before: tuple[Arguments, dict[Slot, Tensor], dict[str, Any] | None] = (((), {}), {}, None)

    def function(self, function: Callable[..., Any], arguments: Arguments) -> None:
        if self._on_function is not None:
            self._on_function(function, arguments)

    def narrowed(self, name: str, dtype: torch.dtype) -> None:
        self.casts[name] = dtype

    def enter(self, site: Site, arguments: Arguments) -> Arguments:
        def kept(tensor: Tensor) -> Tensor:
            return tensor if isinstance(tensor, Parameter) else tensor.clone()

        state = {slot: kept(tensor) for slot, tensor in slots(site.target).items()} if site.is_module else {}
        self._before = trees.mapped(kept, arguments), state, attributes(site.target) if site.is_module else None
        self._given = [(tensor, private.write_count(tensor)) for tensor in trees.floats(arguments)]
        return arguments

    def leave(self, site: Site, output: Any) -> Any:
        outputs = trees.floats(output)
        if not outputs and not site.is_module:
            return output
        op = type(site.target).__name__ if site.is_module else function_name(site.target)
        seen = self.seen.setdefault(site.name, Seen(op, site.is_module))
        seen.dtypes[site.call] = [tensor.dtype for tensor in trees.tensors(self._before[0])]
        unchanged = {t.untyped_storage().data_ptr() for t, writes in self._given if private.write_count(t) == writes}
        if not outputs or any(out.untyped_storage().data_ptr() not in unchanged for out in outputs):
            seen.computes = bool(outputs)
            seen.own = seen.own.worse(own_error(site, *self._before, outputs))
        data = save({str(at): out.cpu().clone(memory_format=torch.contiguous_format) for at, out in enumerate(outputs)})
        seen.places[site.call] = self._spill.tell(), self._spill.write(data)
        self._given, self._before = [], (((), {}), {}, None)
        self._tick()
        return output


class HighPass(Visitor):
    def __init__(self, seen: dict[str, Seen], spill: IO[bytes], dtype: torch.dtype, tick: Callable[[], None]) -> None:
        self._seen, self._spill, self._dtype, self._tick = seen, spill, dtype, tick
        self.first_nonfinite: str | None = None

    def leave(self, site: Site, output: Any) -> Any:
        if (seen := self._seen.get(site.name)) is None or site.call not in seen.places:
            return output
        start, size = seen.places[site.call]
        self._spill.seek(start)
        with private.unobserved():
            stored = load(self._spill.read(size))
            lows, highs = [stored[str(at)] for at in range(len(stored))], trees.floats(output)
            if highs and [low.shape for low in lows] == [high.shape for high in highs]:
                self._compare(seen, lows, highs)
        self.first_nonfinite = self.first_nonfinite or (site.name if seen.nonfinite else None)
        self._tick()
        return output

    def _compare(self, seen: Seen, lows: list[Tensor], highs: list[Tensor]) -> None:
        apart = size = 0.0
        for low, high in itertools.chain(*map(trees.pieces, lows, highs)):
            # A mask is the lowest value of its dtype, and so differs between the runs.
            if not (is_data := high.isfinite() & (high > -1e30)).all():
                seen.nonfinite += int((~is_data & (low.isnan() | low.isposinf())).sum())
                low, high = low[is_data], high[is_data]
            seen.nonfinite += low.numel() - int(low.isfinite().sum())
            seen.spread.add(high, self._dtype)
            apart, size = apart + float((low - high).square_().sum()), size + float(high.square().sum())
        seen.inherited = max(seen.inherited or 0.0, relative(apart, size))


def run_high(
    subject: Subject, seen: dict[str, Seen], spill: IO[bytes], tick: Callable[[], None]
) -> tuple[Any, HighPass, list[str]]:
    """The output in float64, the pass that compared the layers, and notes on it."""
    notes = []
    with subject.held_in(torch.float64, "cpu"):
        try:
            with Widening():
                output = walk(subject, high := HighPass(seen, spill, subject.low, tick))
        except Exception:
            for layer in seen.values():
                layer.inherited, layer.spread, layer.nonfinite = None, Spread(), 0
            notes.append("the model needs its own casts, so a part of the float64 run is narrower")
            try:
                output = walk(subject, high := HighPass(seen, spill, subject.low, tick))
            except Exception as error:
                error.add_note("This happened in the scan's float64 run on the CPU, which the model must allow.")
                raise
    if not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state()):
        notes.append("the model draws random numbers, which differ between dtypes and count as errors here")
    return output, high, notes


def relative(apart: float, size: float) -> float:
    """From two sums of squares."""
    if not math.isfinite(apart) or (apart and not size):
        return math.inf
    return math.sqrt(apart / size) if apart else 0.0
