"""Finds the gradients that are zero by mathematics, such as that of the maximum which is subtracted before a softmax.

Autograd still sends such a gradient on. It then holds only the rounding errors of its terms, and takes those out of the
largest score's gradient. A fused kernel treats the maximum as a constant, and keeps its errors. So most of the emulated
kernels drop that gradient.
"""

from torch import Tensor

from .shadow import Shadow
from .sizes import extremes
from .tape import Step

OPS = frozenset({"sum", "add"})
# What float64 leaves of terms that cancel is far below these shares of the terms, and of the bound.
_OF_THE_TERMS = 1e-9
_OF_THE_BOUND = 1e-3


def cancels(terms: Tensor | float, out: Tensor, shadow: Shadow) -> bool:
    """Whether the result of one of the `OPS` is zero in every element. `terms` is its first argument."""
    if not (isinstance(terms, Tensor) and terms.is_floating_point()) or (bound := shadow.get(out)) is None:
        return False
    if out.is_complex() or not _largest(out) < _OF_THE_TERMS * _largest(terms):
        return False
    return bool((out.abs() <= _OF_THE_BOUND * bound).all())


def keep_noise_of_results(steps: list[Step]) -> None:
    """Unmarks the steps whose gradient is never added to another, such as that of a bias before a norm.

    Every kernel has to compute that one.
    """
    added: set[int] = set()
    for step in reversed(steps):
        reads = {read.slot for read in step.reads}
        results = reads if step.may_write else {slot for _, slot, _ in step.fills}
        is_added = not added.isdisjoint(results)
        step.cancels = step.cancels and is_added
        if is_added or step.op.name in ("add", "add_"):
            added |= reads


def _largest(values: Tensor) -> float:
    least, most = extremes(values)
    return max(most, -least)
