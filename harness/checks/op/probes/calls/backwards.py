"""A backward must give the same gradients whenever it runs, and whichever of them are wanted."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .....numerics.formats import Format, torch_dtype
from .....plan.check import OutputKey
from .....subjects.call_sequence import OWN, Checkpointing
from ....result.faults import Fault, StageError
from ...subject import Outputs
from .findings import Mechanism, is_refusal
from .trial import Trial, is_gross, peak, raised_by, real

INTERLEAVED = Mechanism(
    "two_forwards",
    "state",
    "when other forwards run before its backward, as in gradient accumulation or a pipeline",
    "what the forward saves for the backward is shared between calls",
)
SECOND = Mechanism(
    "second_backward",
    "state",
    "in a second backward with retain_graph=True",
    "the first backward overwrites what the forward saved, and autograd cannot see that",
)
CHECKPOINTED = Mechanism(
    "checkpoint",
    "state",
    "under activation checkpointing",
    "the forward that runs again does not give the backward what the first one would have",
)
ONE_INPUT = Mechanism(
    "one_input",
    "partial_gradient",
    "when {input} is the only input that needs a gradient",
    "the subject skips work that this gradient needs, along with that for the frozen inputs",
)
ONE_OUTPUT = Mechanism(
    "one_output",
    "partial_gradient",
    "when {output} is the only output that gets a gradient",
    "the backward mistreats an upstream gradient that is None or zero",
)

# Each takes a forward and a backward.
_MOST_TURNS = 16
# The gradients from each output alone add up to the whole within so many ulps of the largest, or fp32's share.
_ULPS, _LEAST_SHARE = 4, 1e-4


def all_at_once(trial: Trial, slot: str, last: str | None) -> bool:
    """Says whether all is well with new values in the same memory, several forwards and a second backward.

    It takes about half the calls that it does to try each alone. The latest call was on `slot`, with the other values.
    """
    results: list[Outputs] = []

    def calls() -> None:
        trial.refill(slot)
        trial.forward(slot)
        outputs = trial.outputs(slot)
        trial.place("between", trial.other)
        trial.forward("between")
        if last is not None:
            # A subject need not take another shape.
            raised_by(lambda: trial.forward(last))
        trial.backward(slot, retain_graph=may_repeat(trial))
        results.append(outputs | trial.gradients(slot))
        trial.backward("between")
        if may_repeat(trial):
            trial.backward(slot)
            results.append(trial.gradients(slot))

    return raised_by(calls) is None and not any(map(trial.fault_in, results))


def may_repeat(trial: Trial) -> bool:
    """A case that gives an input away as scratch gives up what was saved of it. Other frameworks keep no graph."""
    signature = trial.own.signature
    return set(signature.scratch) <= set(signature.state) and not trial.context.check.traits.framework


def interleaved(trial: Trial, last: str) -> Fault | None:
    """The backwards come in neither a stack's order nor a queue's. `last` names the values of a third forward."""

    def calls() -> Fault | None:
        for slot, values in (("first", OWN), ("second", trial.other), ("third", last)):
            trial.place(slot, values)
            trial.forward(slot)
        trial.backward("second")
        trial.backward("first")
        return trial.fault_in(trial.gradients("first"))

    return INTERLEAVED.tried(trial, calls, last=last) if trial.has_backward else None


def second_backward(trial: Trial, slot: str) -> Fault | None:
    """It may raise instead."""
    if not (trial.has_backward and may_repeat(trial)):
        return None
    found: list[Outputs] = []

    def calls() -> None:
        trial.place(slot)
        found.append(trial.call(slot, retain_graph=True))
        trial.backward(slot)
        found.append(trial.gradients(slot))

    fault = None if raised_by(calls) else trial.fault_in(found[1], found[0])
    return fault and SECOND.fault(fault)


def checkpointed(trial: Trial, slot: str) -> Fault | None:
    """It may raise instead, which spoils no gradient in silence."""

    def attempt(checkpointing: Checkpointing) -> tuple[Fault | None, StageError | None]:
        found: Outputs = {}
        trial.place(slot)
        error = raised_by(lambda: found.update(trial.call(slot, checkpointing=checkpointing)))
        return trial.fault_in(found), None if error is None or is_refusal(trial.context.check, error) else error

    # Only torch's own may condemn a subject, but it is slow to load.
    if attempt("imitated") == (None, None):
        return None
    fault, error = attempt("torch")
    if error is not None:
        trial.context.builder.note(f"under activation checkpointing the subject raises {error.summary}")
    return fault and CHECKPOINTED.fault(fault)


def each_input_alone(trial: Trial, slot: str) -> Iterator[Fault]:
    def calls(name: str) -> Fault | None:
        trial.place(slot, needs_gradient=[name])
        return trial.fault_in(trial.call(slot))

    signature = trial.own.signature
    for name in _some(signature.gradients) if len(signature.with_unjudged) > 1 else ():
        if fault := ONE_INPUT.tried(trial, partial(calls, name), input=name):
            yield fault


def each_output_alone(trial: Trial, slot: str) -> Iterator[Fault]:
    """A backward is linear, so the oracle is needed only if the parts do not add up to the whole."""
    keys, parts = list(trial.own.upstream.given), {}

    def calls(key: OutputKey) -> None:
        trial.place(slot)
        trial.forward(slot)
        trial.backward(slot, only=key)
        parts[key] = trial.gradients(slot)

    for key in keys[:_MOST_TURNS] if len(keys) > 1 else ():
        if fault := ONE_OUTPUT.tried(trial, partial(calls, key), output=key.path):
            yield fault
    if not parts or trial.is_random:
        return
    if len(parts) == len(keys):
        gradients = [key for key in parts[keys[0]] if key in trial.trusted]
        suspects = [key for key in gradients if not _adds_up(trial, key, [part[key] for part in parts.values()])]
    else:
        suspects = [key for key in next(iter(parts.values())) if key in trial.trusted]
    for key, part in parts.items() if suspects else ():
        if fault := ONE_OUTPUT.tried(trial, partial(_miss_alone, trial, key, part, suspects), output=key.path):
            yield fault


def _miss_alone(trial: Trial, output: OutputKey, part: Outputs, suspects: list[OutputKey]) -> Fault | None:
    expected = trial.expectation(trial.own, {output: trial.own.upstream.given[output]})
    for key in suspects:
        fault = trial.clear_miss(trial.own, expected, trial.first | part, key)
        # Beside the whole gradient, which has passed, an error may be mere rounding.
        error = real(part[key]) - real(expected.outputs[key]) if fault and fault.index is not None else None
        if error is not None and is_gross(trial.first[key], real(trial.first[key]) + error, _share(trial, key)):
            return fault
    return None


def _adds_up(trial: Trial, key: OutputKey, parts: list[Tensor]) -> bool:
    whole = trial.first[key]
    if any(part.shape != whole.shape for part in parts) or not peak(whole):
        return not any(map(peak, parts))
    share = _share(trial, key) * max(1.0, sum(map(peak, parts)) / peak(whole))
    return not is_gross(real(whole), torch.stack([real(part) for part in parts]).sum(0), share)


def _share(trial: Trial, key: OutputKey) -> float:
    """A gradient in fp32, such as a state's, still carries the roundings of a kernel in 16 bits."""
    tested = torch_dtype(trial.context.check.float_dtype)
    return max(_ULPS * torch.finfo(trial.first[key].dtype).eps, Format.of(tested).eps, _LEAST_SHARE)


def _some(names: tuple[str, ...]) -> tuple[str, ...]:
    """Of a block's many parameters, the first and the last."""
    half = _MOST_TURNS // 2
    return names if len(names) <= _MOST_TURNS else (*names[:half], *names[-half:])
