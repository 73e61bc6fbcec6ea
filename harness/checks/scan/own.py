"""A layer's own error: its output against float64 on the very inputs that it received."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...oracle import measures
from ...oracle.expectation import Expectation
from ...oracle.judge import judge
from ...oracle.records import Verdict
from ...results import GRADES
from ...spec.parts import Tolerance
from ..summary import CONCLUSIVE_SHARE
from . import trees
from .sites import Arguments, Site
from .subject import Slot, holding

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


def own_error(site: Site, arguments: Arguments, state: Mapping[Slot, Tensor], outputs: Sequence[Tensor]) -> Own:
    """`arguments` and `state` are as they were before the call."""
    if not any(output.numel() for output in outputs):
        return Own(obstacle="it gives no floats")
    own = Own()
    try:
        for part in _parts(_Part(site.target, arguments, state, outputs)):
            own = own.worse(_judged(part))
    except Exception as error:
        return Own(obstacle=f"it does not run in float64 on the CPU: {type(error).__name__}: {error}".splitlines()[0])
    return own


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


def _judged(part: _Part) -> Own:
    given = trees.tensors(part.arguments)
    inputs = {str(at): tensor for at, tensor in enumerate([*given, *part.state.values()])}
    floats = [tensor.dtype for tensor in trees.floats([given, part.outputs]) if tensor.element_size() > 1]
    dtype = max(floats, key=lambda dtype: torch.finfo(dtype).eps)

    def program(wide: dict[str, Tensor]) -> dict[str, Tensor]:
        values = list(wide.values())
        args, kwargs = trees.refilled(part.arguments, values[: len(given)])
        if not isinstance(part.target, torch.nn.Module):
            return {str(at): out for at, out in enumerate(trees.floats(part.target(*args, **kwargs)))}
        with holding(part.target, dict(zip(part.state, values[len(given) :], strict=True))):
            return {str(at): out for at, out in enumerate(trees.floats(part.target(*args, **kwargs)))}

    # A sampled bound costs 16 runs, and rests on values that are unlike each other. So it is the last resort.
    for is_sampled in (False, True):
        expected = Expectation(program, inputs, dtype, typical=is_sampled)
        if [out.shape for out in expected.outputs.values()] != [out.shape for out in part.outputs]:
            return Own(obstacle="in float64 its outputs have other shapes")
        verdicts = [
            judge(out.cpu(), str(at), expected, Tolerance(), "low", bias=True)
            for at, out in enumerate(part.outputs)
            if out.numel()
        ]
        if all(verdict.misses or verdict.verified.mean() >= CONCLUSIVE_SHARE for verdict in verdicts):
            own = Own()
            for verdict in verdicts:
                own = own.worse(_of_verdict(verdict))
            return own
    cause = next(iter(expected.findings.notes), "its inputs are not finite, or its bound is too wide")
    return Own(obstacle=f"a wrong output would pass: {cause}")


def _of_verdict(verdict: Verdict) -> Own:
    """The `low` bound admits a truncating cast, which its bias gives away."""
    biases = measures.biases([verdict.bias], gradient=True) if verdict.grade == "low" and verdict.bias else []
    lean = max((abs(bias.mean) / bias.limit for bias in biases), default=0.0)
    return Own(lean, "outside") if lean > 1 else Own(verdict.ratio, verdict.grade)
