"""How far the model's output moves when one layer alone runs low."""

import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...oracle import private
from . import trees
from .passes import Seen, relative
from .sites import Arguments, Site, Visitor, walk
from .subject import Subject, holding

_COSTLY = (F.linear, F.conv1d, F.conv2d, F.conv3d, torch.addmm, torch.mm, torch.matmul, Tensor.matmul)

Metric = Callable[[Any, Any], Any]
# Elements that stay in the cache together.
_PIECE = 2**16


@dataclass(frozen=True)
class _Product:
    signature: object
    place: tuple[int, int]
    strides: tuple[int, ...]
    device: torch.device


class Prefix(TorchFunctionMode):
    """Up to the layer that runs low, every run is the same, so its costly products are read back from a file.

    It stores those of its first run. After `rewind`, it gives them back until `leave`.
    """

    def __init__(self, spill: IO[bytes]) -> None:
        super().__init__()
        self._spill = spill
        self._products: list[_Product] = []
        self._is_storing, self._ahead = True, iter(self._products[:0])

    def rewind(self) -> None:
        self._is_storing, self._ahead = False, iter(self._products)

    def leave(self) -> None:
        self._ahead = iter(self._products[:0])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(func is costly for costly in _COSTLY) or "out" in kwargs or torch.is_grad_enabled():
            return func(*args, **kwargs)
        signature = func, [(tensor.shape, tensor.dtype) for tensor in trees.tensors((args, kwargs))]
        if (product := next(self._ahead, None)) is not None and product.signature == signature:
            self._spill.seek(product.place[0])
            values = load(self._spill.read(product.place[1]))[""]
            return torch.empty_strided(values.shape, product.strides, dtype=values.dtype, device=product.device).copy_(
                values
            )
        self.leave()
        result = func(*args, **kwargs)
        self._is_storing &= type(result) is Tensor and result.is_floating_point() and result.layout == torch.strided
        if self._is_storing:
            place = self._spill.tell(), self._spill.write(save({"": result.cpu().contiguous()}))
            self._products.append(_Product(signature, place, result.stride(), result.device))
        return result


def relative_error(output: Any, reference: Any) -> float:
    """Over all the float outputs, where the reference is finite."""
    apart = size = 0.0
    for got, want in zip(trees.floats(output), trees.floats(reference), strict=True):
        if not math.isfinite(norm := float(torch.linalg.vector_norm(want))):
            is_data = want.isfinite() & (want > -1e30)
            got, want, norm = got[is_data], want[is_data], float(torch.linalg.vector_norm(want[is_data]))
        pieces = zip(got.cpu().reshape(-1).split(_PIECE), want.reshape(-1).split(_PIECE), strict=True)
        apart, size = apart + sum(float(torch.linalg.vector_norm(b - a)) ** 2 for a, b in pieces), size + norm**2
    return relative(apart, size)


def kl(output: Any, reference: Any) -> float:
    """The mean over positions, with the largest float output as logits along its last dimension."""
    got, want = (torch.atleast_2d(max(trees.floats(v), key=Tensor.numel)).flatten(0, -2) for v in (output, reference))
    total, rows = 0.0, max(_PIECE // want.shape[-1], 1)
    for ours, theirs in zip(got.cpu().split(rows), want.split(rows), strict=True):
        ours, theirs = ours.double().log_softmax(-1), theirs.log_softmax(-1)
        total += float((theirs - ours).mul_(theirs.exp()).masked_fill_(theirs == -math.inf, 0.0).sum())
    return max(total / len(want), 0.0)


METRICS: dict[str, Metric] = {"relative": relative_error, "kl": kl}


def in_float64(output: Any) -> Any:
    return trees.mapped(lambda tensor: trees.cast(tensor.detach().cpu(), torch.float64), output)


def has_shapes_of(output: Any, reference: Any) -> bool:
    return [tensor.shape for tensor in trees.floats(output)] == [tensor.shape for tensor in trees.floats(reference)]


def distance(metric: Metric, output: Any, reference: Any) -> float:
    """`reference` is already `in_float64`. The built-in metrics widen the output piece by piece."""
    if metric in METRICS.values() and not has_shapes_of(output, reference):
        return math.inf
    value = float(metric(output if metric in METRICS.values() else in_float64(output), reference))
    return math.inf if math.isnan(value) else value


class _OneLow(Visitor):
    """The layer gets the dtypes that it got in the low run."""

    def __init__(self, subject: Subject, name: str, seen: Seen, stack: ExitStack, prefix: Prefix) -> None:
        self._prefix = prefix
        self._subject, self._name, self._seen, self._stack = subject, name, seen, stack
        self._casts: list[tuple[Tensor, Tensor, int]] = []

    def enter(self, site: Site, arguments: Arguments) -> Arguments:
        if site.name != self._name:
            return arguments
        self._prefix.leave()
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
    with subject.held_in(subject.wide), tempfile.TemporaryFile() as spill:
        with (prefix := Prefix(spill)):
            reference = in_float64(walk(subject, Visitor()))
        unmoved = distance(metric, reference, reference)
        for name, layer in seen.items():
            try:
                prefix.rewind()
                with ExitStack() as stack, prefix:
                    output = walk(subject, _OneLow(subject, name, layer, stack, prefix)) if layer.computes else None
            except Exception as error:
                found[name] = f"it cannot run low alone: {type(error).__name__}: {error}".splitlines()[0]
            else:
                found[name] = distance(metric, output, reference) if layer.computes else unmoved
            tick()
    return found
