"""A layer's own error: its output against float64 on the very inputs that it received."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn import functional as F

from ...checks.result.summary import CONCLUSIVE_SHARE
from ...numerics.formats import Format, widened
from ...oracle.expectation import Expectation, Program
from ...oracle.roundoff import UNVERIFIED_ABOVE
from ...results.records import GRADES
from ...spec.parts import Tolerance
from ...subjects.settings import default_device
from ...verdict import means
from ...verdict.judge import judge
from ...verdict.records import Verdict
from ...verdict.statistics import GAIN
from . import trees
from .sites import Arguments, Site
from .subject import Slot, holding, limits_of

# The oracle makes several float64 copies of a weight, so a large one is judged in slices of this many elements.
_SLICE = 2**21


@dataclass(frozen=True)
class Own:
    ratio: float = 0.0
    grade: str = "exact"
    obstacle: str = ""  # why it could not be judged

    def worse(self, other: "Own") -> "Own":
        """The ratio is against the widest bound that either needed."""
        grade, ratio = max((max(GRADES.index(own.grade), 1), own.ratio) for own in (self, other))
        is_exact = self.grade == other.grade == "exact"
        return Own(ratio, "exact" if is_exact else GRADES[grade], self.obstacle or other.obstacle)


@dataclass(frozen=True)
class _Part:
    target: Any
    arguments: Arguments
    state: Mapping[Slot, Tensor]
    outputs: Sequence[Tensor]
    attributes: dict[str, Any] | None = None


def own_error(
    site: Site,
    arguments: Arguments,
    state: Mapping[Slot, Tensor],
    attributes: dict[str, Any] | None,
    outputs: Sequence[Tensor],
) -> Own:
    """`arguments`, `state` and a module's `attributes` are as they were before the call."""
    if not any(output.numel() for output in outputs):
        return Own(obstacle="it gives no floats")
    own = Own()
    try:
        with default_device("cpu"):
            for part in _parts(_Part(site.target, arguments, state, outputs, attributes)):
                own = own.worse(_fairly_judged(part))
    except Exception as error:
        return Own(obstacle=f"it does not run in float64 on the CPU: {type(error).__name__}: {error}".splitlines()[0])
    return own


def _fairly_judged(part: _Part) -> Own:
    with limits_of(torch.float64) as asked:
        own = _judged(part)
    # It takes a constant from its dtype, which may be the low one, or fp32 after a cast.
    for dtype in (part.outputs[0].dtype, torch.float32):
        if asked and own.grade == "outside":
            with limits_of(dtype):
                own = _judged(part)
    # A bound follows its reference's steps, and so would excuse a 16-bit accumulator that is written out in Python.
    if (own.obstacle or own.grade == "low") and (stock := _with_stock_forward(part)) is not None:
        against_stock = _judged(stock)
        return against_stock if own.obstacle or against_stock.grade == "outside" else own
    return own


def _with_stock_forward(part: _Part) -> _Part | None:
    """For one of torch's modules whose forward was replaced by another way to compute the same."""
    layer = part.target
    stock: Any = next((kind for kind in type(layer).__mro__ if kind.__module__.startswith("torch.nn.modules.")), Module)
    if stock is Module or part.attributes is None or getattr(layer.forward, "__func__", None) is stock.forward:
        return None
    stock_part = replace(part, attributes=part.attributes | {"forward": stock.forward.__get__(layer)})
    try:
        ours, theirs = (_program(one)({k: widened(t) for k, t in _inputs(one).items()}) for one in (part, stock_part))
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-12)
    except Exception:
        return None
    return stock_part


def _parts(whole: _Part) -> Iterator[_Part]:
    layer, given = whole.target, trees.tensors(whole.arguments)
    is_plain = type(layer) in (torch.nn.Linear, torch.nn.Embedding) and "forward" not in vars(layer)
    # The walk has one hook of each kind on it.
    if not is_plain or len(layer._forward_hooks) + len(layer._forward_pre_hooks) > 2 or layer.weight.numel() <= _SLICE:
        yield whole
    elif isinstance(layer, torch.nn.Embedding):
        used, index = given[0].unique(return_inverse=True)
        yield _Part(F.embedding, ((index, layer.weight[used]), {}), {}, whole.outputs)
    else:
        step = max(_SLICE // layer.in_features, 1)
        for rows in (slice(start, start + step) for start in range(0, layer.out_features, step)):
            operands = given[0], layer.weight[rows], None if layer.bias is None else layer.bias[rows]
            yield _Part(F.linear, (operands, {}), {}, [whole.outputs[0][..., rows]])


def _inputs(part: _Part) -> dict[str, Tensor]:
    return {str(at): tensor for at, tensor in enumerate([*trees.tensors(part.arguments), *part.state.values()])}


def _program(part: _Part) -> Program[int]:
    count = len(trees.tensors(part.arguments))

    def program(wide: dict[str, Tensor]) -> dict[int, Tensor]:
        values = list(wide.values())
        args, kwargs = trees.refilled(part.arguments, values[:count])
        state = dict(zip(part.state, values[count:], strict=True))
        with holding(part.target, state, part.attributes) if isinstance(part.target, Module) else nullcontext():
            return dict(enumerate(trees.floats(part.target(*args, **kwargs))))

    return program


def _judged(part: _Part) -> Own:
    inputs, program = _inputs(part), _program(part)
    floats = [tensor.dtype for tensor in trees.floats([part.arguments, part.outputs]) if tensor.element_size() > 1]
    dtype = max(floats, key=lambda dtype: Format.of(dtype).eps)
    # The ensemble costs 12 runs, and rests on values that are unlike each other. So it is the last resort.
    for is_sampled in (False, True):
        expected = Expectation(program, inputs, dtype, typical=is_sampled)
        if [out.shape for out in expected.outputs.values()] != [out.shape for out in part.outputs]:
            return Own(obstacle="in float64 its outputs have other shapes")
        verdicts = [
            judge(out.cpu(), at, expected, Tolerance(), "low", bias=True)
            for at, out in enumerate(part.outputs)
            if out.numel()
        ]
        if all(map(_is_conclusive, verdicts)):
            own = Own()
            for verdict in verdicts:
                own = own.worse(_of_verdict(verdict))
            return own
    is_finite = all(bool(tensor.isfinite().all()) for tensor in trees.floats(inputs))
    usual = "it rounds so often that its bound is too wide" if is_finite else "its inputs or weights are not finite"
    cause = expected.findings.random_note or usual
    return Own(obstacle=f"a wrong output would pass: {cause}")


def _is_conclusive(verdict: Verdict) -> bool:
    if verdict.misses or verdict.verified_share >= CONCLUSIVE_SHARE:
        return True
    return verdict.evidence is not None and verdict.evidence.statistic(GAIN).limit <= UNVERIFIED_ABOVE


def _of_verdict(verdict: Verdict) -> Own:
    """The `low` bound admits a truncating cast, which its bias gives away."""
    biases = means.biases([verdict.bias], gradient=True) if verdict.grade == "low" and verdict.bias else []
    lean = max((abs(bias.mean) / bias.limit for bias in biases), default=0.0)
    return Own(lean, "outside") if lean > 1 else Own(verdict.ratio, verdict.grade)
