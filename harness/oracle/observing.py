"""Tells an observer what kind of step the reference has just taken."""

import sys

from .call import Call
from .findings import Observer, Tie
from .rules import EXACT, Rule, decisions, linear, movement, ordering, pointwise

_PURE_MOVES = (movement.factory, movement.moved, movement.cast, movement.chosen, movement.same_error)
# A scan in log space has a running sum of gates beside its own, and the two cancel.
_DEPTHS = {linear.matmul: 3, linear.convolution: 3, linear.reduction: 1, linear.running_logsumexp: 2}
MATMULS = (linear.matmul, linear.convolution)
_ACTIVATIONS = (pointwise.library_function, ordering.monotone_pointwise, decisions.comparison)
_SELECTIONS = (ordering.monotone, ordering.selection, ordering.windowed_selection)
_GUARDS = ("add", "clamp", "clamp_min")
_OF_FLOAT64 = (sys.float_info.epsilon, sys.float_info.min)


def observe(observer: Observer, call: Call, rule: Rule | None, *, is_own_step: bool) -> None:
    """A step is not its own if it is on hyper-parameters alone, or if those of its formula stand for it."""
    op, out = call.op, call.out
    if (is_own_step or call.backward) and rule not in EXACT and out.is_floating_point() and out.numel():
        observer.saw_rounding(out, backward=call.backward)
    if rule is not None and decisions.may_jump(call):
        observer.saw_decision(is_idle=decisions.is_idle(call), backward=call.backward)
    if call.backward:
        return
    if observer.findings.has_decisions and not call.outputs[-1].is_floating_point() and not call.exact(call.outputs):
        observer.saw_doubt(call.within or op.name)
    if op.name == "topk" and not call.named["sorted"]:
        observer.saw_unsorted()
    if op.name in _GUARDS and any(isinstance(arg, float) and arg in _OF_FLOAT64 for arg in call.args):
        observer.saw_float64_epsilon()
    if rule in _DEPTHS:
        observer.saw_depth(_DEPTHS[rule])
    if rule in MATMULS:
        observer.saw_matmul(is_inner=bool(call.within), is_of_inputs=call.exact(call.data[-2:]), elements=out.numel())
    if joins_results(call):
        observer.saw_join()
    if rule in _SELECTIONS and call.args[0].is_floating_point() and not call.within:
        observer.saw_maximum(ranks=op.name in ("topk", "sort"))
        if observer.findings.matmuls and out.is_floating_point() and out.numel():
            # Of a stored product's many roundings, only these are left to average out.
            observer.saw_rounding(out, backward=False)
    if rule in _ACTIVATIONS:
        exponentials = out.numel() if op.name in ("exp", "exp2") else 0
        observer.saw_activation(exponentials=exponentials, is_of_inputs=exponentials > 0 and call.exact(call.data))
    if not (call.within or op.is_pointwise or rule in (movement.factory, movement.cast) or op.name == "clone"):
        observer.saw_mixing()
    if is_own_step and rule is ordering.selection:
        observer.saw_selection(call.named.get("dim"), _tie_in(call), is_decision=decisions.may_jump(call))
    if ordering.sorts_integers(call) and call.exact(call.data) and not call.exact(call.outputs):
        observer.saw_equal_integers_sorted()
    if is_own_step and out.is_floating_point() and rule not in _PURE_MOVES:
        observer.saw_arithmetic()


def joins_results(call: Call) -> bool:
    is_join = call.op.name in ("stack", "cat") and not (call.backward or call.within)
    return is_join and call.out.is_floating_point() and not call.exact(call.data)


def _tie_in(call: Call) -> Tie | None:
    source, chosen = call.args[0], call.outputs[-1]
    if call.exact([chosen]) or not call.exact([source]):
        return None
    return Tie(source.detach().clone(), chosen.clone(), call.named.get("dim"))
