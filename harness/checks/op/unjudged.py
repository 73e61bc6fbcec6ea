"""Finds the gradients that a check was asked for and cannot judge, so that it does not pass as if it had."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...inputs.sample import Sample
from ...inputs.upstream import takes_upstream
from ...numerics.formats import widened
from ...plan.check import OutputKey
from ...subjects.switches import GRAD_ENABLED
from ..common.compare import same_bits
from ..common.execute import Context
from .reference import OpExpectation, is_alike
from .subject import Outputs

# Relative. It is above float32's spacing, since a reference may compute in that.
_NUDGE = 2.0**-20
# Of an output's elements. So many lie that near a step only if the steps are as fine as a float's.
_SHARE_THAT_MOVES = 0.01


class UnjudgedGradients:
    def __init__(self, context: Context) -> None:
        self._context, self._builder = context, context.builder
        self._has_doubt = False

    def look_at(
        self, sample: Sample, outputs: Outputs, differentiable: Sequence[OutputKey], expected: OpExpectation
    ) -> None:
        """Raises if the reference has no gradient at all, and the subject has."""
        floats = takes_upstream(self._context.check, outputs)
        for key in expected.upstream:
            # If none has one, the failure itself says so.
            if differentiable and key not in differentiable:
                fix = _fix(key, is_alone=False)
                self._builder.hint(
                    f"the subject's {key} has no gradient, which counts as zeros; if intended, write {fix}"
                )
        lacking = [key for key in floats if key not in expected.upstream]
        if not sample.signature.gradients or not lacking:
            return
        if any(key not in expected.outputs or not is_alike(expected.outputs[key], outputs[key]) for key in floats):
            return
        detached = [key for key in lacking if key in differentiable]
        if detached and not expected.upstream:
            raise ValueError("it has no gradient, though the subject has; write it in torch, or set backward: false")
        for key in detached:
            if outputs[key].numel() and not _is_repeat(sample, key, expected):
                self._doubt(key, "the reference detaches it and the subject does not", is_alone=False)
        self._look_at_constants(sample, [key for key in lacking if key not in differentiable], expected)

    def _look_at_constants(self, sample: Sample, keys: Sequence[OutputKey], expected: OpExpectation) -> None:
        """Neither side differentiates these. Beside others that is usual, as for the statistics that a norm returns."""
        is_alone = not expected.upstream
        is_turned_off = self._context.stages.own_settings.changed.get(GRAD_ENABLED) is False
        if is_alone:
            self._builder.note("neither the subject nor the reference has a gradient, so none was checked")
        is_telling = sample.where.typical or sample.where.example is not None
        if self._has_doubt or not keys or not is_telling or not (is_alone or is_turned_off):
            return
        cause = "the subject turns autograd off" if is_turned_off else "neither the subject nor the reference has one"
        for key in _varying(sample, keys, expected):
            self._doubt(key, cause, is_alone=is_alone)

    def _doubt(self, key: OutputKey, cause: str, *, is_alone: bool) -> None:
        self._has_doubt = True
        fix = _fix(key, is_alone=is_alone)
        self._builder.cannot_pass(f"no gradient through {key} was checked, since {cause}; if intended, write {fix}")


def _fix(key: OutputKey, *, is_alone: bool) -> str:
    return "backward: false" if is_alone else f"outputs: {{{key}: {{grad: false}}}}"


def _is_repeat(sample: Sample, key: OutputKey, expected: OpExpectation) -> bool:
    """An input that was overwritten and is returned too gets its upstream gradient once."""
    others = (expected.outputs[other] for other in expected.upstream)
    return key.path in sample.signature.mutable and any(same_bits(expected.outputs[key], out) for out in others)


def _varying(sample: Sample, keys: Sequence[OutputKey], expected: OpExpectation) -> list[OutputKey]:
    """Those that follow the smallest change of the inputs. The gradient of any other, such as a mask, is truly zero."""
    # Both nudges go the same way, so that an input which lies on a step falls to one side of it.
    near, far = (expected.eager(_nudged(sample, size)) for size in (_NUDGE, 2 * _NUDGE))
    found = []
    for key in keys:
        if (
            key not in near
            or key not in far
            or (moved := (near[key] != far[key]) & ~near[key].isnan()).sum() > _SHARE_THAT_MOVES * moved.numel()
        ):
            found.append(key)
    return found


def _nudged(sample: Sample, size: float) -> Sample:
    """Each element by another amount, since a norm does not follow a common factor."""
    generator = torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {}
    for name, values in sample.tensors.items():
        tensors[name] = widened(values, values.device)
        if name in sample.signature.gradients:
            shares = torch.rand(values.shape, generator=generator, dtype=torch.float64, device="cpu")
            tensors[name] = tensors[name] * (1 + size * shares.to(values.device))
    return replace(sample.forward_only(), tensors=tensors)
