"""Finds the states of a reference's recurrences, such as `h` in `h = gate * h + term`.

A good kernel carries such a state in fp32, and applies its gates in fp32 too. An error in either would grow from step
to step. It does round each term, and a product of gates, when it makes a matmul of a chunk.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .tape import Place, Read, Step, Tape

# A chain of fewer additions is a formula, and no recurrence.
_LEAST_UPDATES = 8
_ADDITIONS = ("add", "sub", "addcmul", "lerp")
_PRODUCTS = ("mul", "div")
_COPIES = ("clone", "_to_copy", "copy")
# What a gate's logarithm may be summed by. A rounding there is as bad as one of the gate.
_SUMS = ("add", "sub", "rsub", "maximum", "cumsum", *_COPIES)


@dataclass(eq=False)
class _Value:
    """What one step of the forward gave."""

    step: Step
    name: str
    elements: int
    operands: list["_Value | None"]  # of each of the step's reads. None for an input or a constant
    sizes: list[int]  # how many different elements each of those has, or 0 if that is unknown
    state: int | None = None  # the position of the operand that it updates
    updates: int = 0  # how many additions have led to it
    last: "_Value | None" = None  # the end of the longest chain that goes through it
    is_carried: bool = False
    follows: set["_Value"] = field(default_factory=set)  # the chains on which it depends, by their ends

    @property
    def earlier(self) -> "_Value | None":
        return None if self.state is None else self.operands[self.state]

    @property
    def gates(self) -> list[int]:
        """The positions of the operands that scale the state."""
        others = [position for position in range(len(self.operands)) if position != self.state]
        if self.name == "lerp" or (self.name == "addcmul" and self.state):
            return others[1:]
        return others if self.name in _PRODUCTS else []

    @property
    def terms(self) -> list[int]:
        """The positions of the operands that are added to the state."""
        if self.name not in _ADDITIONS:
            return []
        return [position for position in range(len(self.operands)) if position not in (self.state, *self.gates)]


def steps_with_wide_states(tape: Tape) -> list[Step] | None:
    """The tape's steps, so that states and gates are not rounded, and terms are. None if it has no recurrence."""
    if tape.backward_start < _LEAST_UPDATES:
        return None
    values = _values_of(tape.steps[: tape.backward_start])
    if not any(value.updates >= _LEAST_UPDATES for value in values):
        return None
    _follow_chains(values)
    recurrences = _recurrences(values)
    changed: dict[int, Step] = {}
    for value in values:
        if value.is_carried and value.last in recurrences:
            changed[id(value.step)] = replace(value.step, is_wide=True, terms=tuple(value.terms))
            for position in value.gates:
                _widen(value.operands[position], changed, through=_leads_to_gate)
            for position in value.terms:
                # Its factors are a matmul's operands. Any other term is computed in registers, and rounded once.
                if not _is_outer_product(term := value.operands[position]):
                    _widen(term, changed, through=_leads_to_term)
    for value in _updates_at_the_ends(values, recurrences):
        step = changed.get(id(value.step), value.step)
        changed[id(value.step)] = replace(step, terms=tuple(range(len(value.operands))))
    return [changed.get(id(step), step) for step in tape.steps] if changed else None


def _values_of(steps: list[Step]) -> list[_Value]:
    values = []
    places: dict[int, Place] = {}
    latest: dict[tuple[int, Place | None], _Value] = {}  # of a whole slot, or of a part that was written to
    for step in steps:
        operands = [latest.get((read.slot, read.place)) or latest.get((read.slot, None)) for read in step.reads]
        sizes = [_distinct(read.place or places.get(read.slot)) for read in step.reads]
        if step.op.written and step.reads:
            target = step.reads[0]
        elif step.fills:
            target = Read(step.fills[0][1], None, False)
            places[target.slot] = step.fills[0][2]
        else:
            continue
        elements = _distinct(target.place or places.get(target.slot))
        value = _Value(step, step.op.name.rstrip("_"), elements, operands, sizes)
        _link(value)
        latest[target.slot, target.place] = value
        values.append(value)
    return values


def _distinct(place: Place | None) -> int:
    if place is None:
        return 0
    _, shape, strides = place
    return math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)


def _link(value: _Value) -> None:
    """To the operand of its own size that the most additions have led to."""
    if value.name not in (*_ADDITIONS, *_PRODUCTS, *_COPIES):
        return
    updates = {}
    for position, operand in enumerate(value.operands):
        is_overwritten = value.name == "copy" and position == 0
        if operand is not None and operand.elements == value.sizes[position] == value.elements and not is_overwritten:
            updates[position] = operand.updates
    if updates:
        value.state = max(updates, key=updates.__getitem__)
        value.updates = updates[value.state]
    value.updates += value.name in _ADDITIONS


def _follow_chains(values: list[_Value]) -> None:
    for value in reversed(values):
        last = value.last = value.last or value
        # A step that only reads the state leads to no further updates. The first ones may be a gate's own formula.
        value.is_carried = last.updates >= max(_LEAST_UPDATES, value.updates + 2) and value.updates > 2
        earlier = value.earlier
        if earlier is not None and (earlier.last is None or earlier.last.updates < last.updates):
            earlier.last = last
    for value in values:
        for operand in filter(None, value.operands):
            value.follows |= operand.follows
        if value.is_carried and value.last is not None:
            value.follows.add(value.last)


def _recurrences(values: list[_Value]) -> set[_Value | None]:
    """The chains that are linear recurrences, by their ends.

    A residual stream and a GRU are none, since their terms or gates are functions of the state. They are stored in 16
    bits. The delta rule is none for the same reason, and its chunks lose more to a matrix's inverse. Nor are a plain
    sum and Horner's rule, whose steps nothing else reads.
    """
    decaying, nonlinear, reads = set(), set(), Counter[_Value | None]()
    for value in values:
        if not value.is_carried:
            reads.update(operand.last for operand in value.operands if operand is not None and operand.is_carried)
            continue
        # A copy into a row of a buffer is kept for later steps.
        reads[value.last] += value.name == "copy" and value.step.reads[0].place is not None
        gates = [value.operands[position] for position in value.gates]
        terms = [value.operands[position] for position in value.terms]
        if gates or value.name in _PRODUCTS or any(map(_is_outer_product, terms)):
            decaying.add(value.last)
        for operand in filter(None, gates + terms):
            if value.last in operand.follows:
                nonlinear.add(value.last)
    return {last for last in decaying - nonlinear if reads[last] >= _LEAST_UPDATES // 2}


def _updates_at_the_ends(values: list[_Value], recurrences: set[_Value | None]) -> list[_Value]:
    """The first and last additions of each chain. They may be no updates of its state, so all operands may round."""
    firsts = {value.last: value for value in reversed(values) if value.is_carried and value.last in recurrences}
    seen = {value for value in values if value.last in recurrences and not value.is_carried}
    waiting = [*firsts.values(), *seen]
    while waiting:
        value = waiting.pop()
        for operand in filter(None, value.operands):
            if operand.elements == value.elements and not operand.is_carried and operand not in seen:
                seen.add(operand)
                waiting.append(operand)
    return [value for value in seen if value.name in _ADDITIONS and not value.step.op.written]


def _is_outer_product(value: _Value | None) -> bool:
    """Or a multiple of one."""
    if value is None:
        return False
    if value.name in ("mm", "bmm"):
        return sum(value.sizes) < value.elements
    if value.name != "mul":
        return False
    is_broadcast = len(value.sizes) == 2 and all(1 < size < value.elements for size in value.sizes)
    return is_broadcast or (value.updates == 0 and _is_outer_product(value.earlier))


def _widen(start: _Value | None, changed: dict[int, Step], *, through: Callable[[_Value, _Value], bool]) -> None:
    """That value's step, and those of each operand that it reaches `through` such a link."""
    waiting = [start]
    while waiting:
        if (value := waiting.pop()) is None or id(value.step) in changed:
            continue
        changed[id(value.step)] = replace(value.step, is_wide=True)
        waiting += [operand for operand in value.operands if operand is not None and through(value, operand)]


def _leads_to_gate(value: _Value, operand: _Value) -> bool:
    return value.name in _COPIES or operand.name in _SUMS


def _leads_to_term(value: _Value, operand: _Value) -> bool:
    return operand.step.op.is_pointwise and not operand.follows
