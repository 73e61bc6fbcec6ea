"""How far the model's output moves when one layer alone runs low."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ...oracle import private
from ...plan.check import is_within
from . import trees
from .head import Head
from .metrics import Metric, distance, in_float64, relative_error
from .passes import Seen
from .products import Products
from .sites import Arguments, Site, Visitor, walk
from .spill import Spill
from .subject import Subject, holding


class _OneLow(Visitor):
    """The layer gets the dtypes that it got in the low run."""

    def __init__(self, subject: Subject, name: str, seen: Seen, stack: ExitStack, products: Products) -> None:
        self._products = products
        self._subject, self._name, self._seen, self._stack = subject, name, seen, stack
        self._casts: list[tuple[Tensor, Tensor, int]] = []

    def watches(self, module: str) -> bool:
        return not self._seen.is_module and (not module or is_within(self._name, module))

    def enter(self, site: Site, arguments: Arguments) -> Arguments:
        if site.name != self._name:
            return arguments
        self._products.stop_reading()
        if self._is_like_fp32():
            self._stack.enter_context(self._products.widening(self._subject.low))
        subject, given = self._subject, trees.tensors(arguments)
        dtypes = self._seen.dtypes.get(site.call, [])
        dtypes = dtypes if len(dtypes) == len(given) else [subject.low] * len(given)
        low = [
            trees.cast(t, dtype if dtype.is_floating_point else t.dtype) for t, dtype in zip(given, dtypes, strict=True)
        ]
        self._casts = [
            (old, new, private.write_count(new)) for old, new in zip(given, low, strict=True) if new is not old
        ]
        if site.is_module:
            self._stack.enter_context(holding(site.target, subject.state(site.target, subject.low, subject.device)))
        lowered: Arguments = trees.refilled(arguments, low)
        return lowered

    def _is_like_fp32(self) -> bool:
        """Whether its own error has shown that it computes as if in fp32, and rounds once."""
        own = self._seen.own
        return own.grade in ("exact", "fp32") and not own.obstacle

    def leave(self, site: Site, output: Any) -> Any:
        if site.name != self._name:
            return output
        self._stack.close()
        # What it wrote to its copy of an input must reach the input itself.
        written = {id(new): old.copy_(new) for old, new, writes in self._casts if private.write_count(new) != writes}
        return trees.mapped(lambda t: written[id(t)] if id(t) in written else trees.cast(t, self._subject.wide), output)


def impacts(
    subject: Subject, seen: dict[str, Seen], metric: Metric, tick: Callable[[], None]
) -> dict[str, float | str]:
    """For each layer a figure, or why there is none. Around a 16-bit layer the rest runs in fp32, which is enough."""
    found: dict[str, float | str] = {}
    with subject.held_in(subject.wide), tempfile.TemporaryFile() as file:
        products, head = Products(Spill(file), subject), Head()
        with products, head:
            output = walk(subject, Visitor())
        if metric is relative_error:
            head.learn(output, runs=sum(layer.computes for layer in seen.values()))
        reference = in_float64(output)
        unmoved = distance(metric, reference, reference)

        def impact(name: str, layer: Seen) -> float | str:
            products.rewind()
            head.rewind()
            try:
                with ExitStack() as stack, products, head:
                    output = walk(subject, _OneLow(subject, name, layer, stack, products))
            except Exception as error:
                return f"it cannot run low alone: {type(error).__name__}: {error}".splitlines()[0]
            known = head.distance(output)
            return distance(metric, output, reference) if known is None else known

        for name, layer in seen.items():
            found[name] = impact(name, layer) if layer.computes else unmoved
            tick()
    return found
