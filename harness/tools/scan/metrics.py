"""How far a model's output is from its reference, as one number."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import trees
from .passes import relative

Metric = Callable[[Any, Any], Any]


def relative_error(output: Any, reference: Any) -> float:
    """Over all the float outputs, where the reference is finite."""
    apart = size = 0.0
    for got, want in zip(trees.floats(output), trees.floats(reference), strict=True):
        if not math.isfinite(norm := float(torch.linalg.vector_norm(want))):
            is_data = want.isfinite() & (want > -1e30)
            got, want, norm = got[is_data], want[is_data], float(torch.linalg.vector_norm(want[is_data]))
        pieces = trees.pieces(got.cpu(), want)
        apart, size = apart + sum(float(torch.linalg.vector_norm(b - a)) ** 2 for a, b in pieces), size + norm**2
    return relative(apart, size)


def kl(output: Any, reference: Any) -> float:
    """The mean over positions, with the largest float output as logits along its last dimension."""
    got, want = (torch.atleast_2d(max(trees.floats(v), key=Tensor.numel)).flatten(0, -2) for v in (output, reference))
    total, rows = 0.0, max(trees.PIECE // want.shape[-1], 1)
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
