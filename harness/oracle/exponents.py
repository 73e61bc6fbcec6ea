"""Finds the steps that lead to an exponent or an angle, where a good kernel does not round them to 16 bits.

Those are the steps of a table that depends on no data, such as RoPE's cosines or a decay matrix, the running sums of
log gates, and the steps of a fused loss that have one number for each token or sequence.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import takewhile

from .rules.linear import MATRIX_PRODUCTS
from .rules.registry import EXACT, rule_for
from .tape import Step

_EXPONENTIALS = ("exp", "exp2", "_softmax", "_safe_softmax")
# Each may magnify the relative error of its argument by as much as that is large.
_SENSITIVE = (*_EXPONENTIALS, "sin", "cos", "expm1", "pow", "sigmoid", "log_sigmoid_forward", "softplus")
_SUMS = ("add", "sub", "rsub", "neg")
# A loss has at least so many logits for each token.
_LEAST_CLASSES = 16


def with_wide_tables(steps: list[Step], data_slots: Collection[int]) -> list[Step] | None:
    """None if no step changes. A finished table may still round."""
    of_data = _following(steps, slots=data_slots)
    return _with_wide_exponents(steps, lambda step: id(step) not in of_data)


def with_wide_tokens(steps: list[Step], largest_output: int) -> list[Step] | None:
    """The same for a loss of a linear layer. None for an op that returns more than a few numbers for each token."""
    products = [_elements(step) for step in _of_forward(steps) if step.op.name in MATRIX_PRODUCTS]
    most = min(products, default=0) // _LEAST_CLASSES
    if largest_output > most:
        return None
    of_logits = _following(steps, ops=MATRIX_PRODUCTS)
    return _with_wide_exponents(steps, lambda step: id(step) in of_logits and 0 < _elements(step) <= most)


def with_wide_decays(steps: list[Step]) -> list[Step] | None:
    """The same for running sums, and for the sums and differences of those, of which an exponential is taken."""

    def is_of_decay(step: Step) -> bool:
        return step.op.name.rstrip("_") in (*_SUMS, *_EXPONENTIALS) or rule_for(step.op) in EXACT

    found = _following(steps, ops=("cumsum", "cumsum_"), through=is_of_decay)
    return _with_wide_exponents(steps, lambda step: id(step) in found) if found else None


def _following(
    steps: list[Step],
    *,
    slots: Collection[int] = (),
    ops: Collection[str] = (),
    through: Callable[[Step], bool] = lambda _: True,
) -> set[int]:
    """The ids of the forward's steps that depend on those slots, or that are or depend on one of those ops."""
    reached, found = set(slots), set()
    for step in _of_forward(steps):
        if step.op.name in ops or (any(read.slot in reached for read in step.reads) and through(step)):
            reached.update(_slots_of(step))
            found.add(id(step))
    return found


def _with_wide_exponents(steps: list[Step], may_be_wide: Callable[[Step], bool]) -> list[Step] | None:
    """Of the forward's steps that may be wide, those that lead to the argument of a sensitive one among them."""
    makers: dict[int, list[Step]] = {}  # by slot

    def makers_of(step: Step) -> list[Step]:
        return [maker for read in step.reads for maker in makers.get(read.slot, ())]

    waiting: list[Step] = []
    for step in filter(may_be_wide, _of_forward(steps)):
        if step.op.name.rstrip("_") in _SENSITIVE:
            waiting += makers_of(step)
        for slot in _slots_of(step):
            makers.setdefault(slot, []).append(step)
    wide: dict[int, Step] = {}
    while waiting:
        if id(step := waiting.pop()) not in wide:
            wide[id(step)] = replace(step, is_wide=True)
            waiting += makers_of(step)
    if all(rule_for(step.op) in EXACT for step in wide.values()):
        return None
    return [wide.get(id(step), step) for step in steps]


def _of_forward(steps: list[Step]) -> Iterator[Step]:
    return takewhile(lambda step: not step.backward, steps)


def _slots_of(step: Step) -> list[int]:
    """Those that it fills, or may write to."""
    return [read.slot for read in step.reads] if step.op.written else [slot for _, slot, _ in step.fills]


def _elements(step: Step) -> int:
    """Of its largest new result."""
    return max((math.prod(shape) for _, _, (_, shape, _) in step.fills), default=0)
