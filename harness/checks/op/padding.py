"""Finds the elements of a sample that are padding: no output depends on them, whatever the floats are."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from ...inputs.altered import shuffled
from ...plan.check import OutputKey
from ...subjects.op_run import RETURNED
from .dependence import Dependence, Masks, irregular

# It passes any maximum or threshold, and its square is still finite in fp32.
_HUGE = 1e18
_SHUFFLES = 3
_MOST_INPUTS = 8


class Padding:
    """The methods raise `Unknowable`."""

    def __init__(self, dependence: Dependence) -> None:
        self._dependence = dependence
        self.watched = _computed(dependence)  # the elements of the outputs that NaN in the padding must not reach
        self._floats = [key for key in self.watched if dependence.expected.outputs[key].is_floating_point()]

    def candidates(self) -> Masks:
        """By input: the elements that these very values leave unused."""
        # A module's parameters are never left uninitialised.
        state = self._dependence.sample.signature.state
        names = [name for name, mask in self._cut_off.items() if mask.any() and name not in state]
        if all(tensor.is_floating_point() for tensor in self._dependence.sample.tensors.values()):
            names = [name for name in names if not _is_one_end(self._cut_off[name])]
        return {name: self._cut_off[name] for name in names[:_MOST_INPUTS] if self._is_ignored(name)}

    def among(self, masks: Masks) -> Masks:
        """What a router or a comparison passes over depends on the values, and is data all the same."""
        dependence = self._dependence
        for number in range(_SHUFFLES):
            changes = {name: shuffled(dependence.tensors[name], number) for name in dependence.names}
            still = self._cut_off_with(changes)
            masks = {name: mask for name, mask in masks.items() if name in still and still[name][mask].all()}
        return masks

    def is_read(self, masks: Masks) -> bool:
        """By the reference itself, which then takes its padding to be finite."""
        dependence = self._dependence
        (weightless,) = dependence.unread({}, {key: irregular(self.watched[key]) for key in self._floats})
        # Attention may mask its keys, and multiply as many values by zero. The lone key of a row has no weight
        # either, but those are few.
        multiplied = sum(int((weightless[name] & ~self._cut_off[name]).sum()) for name in weightless)
        if 2 * multiplied > sum(int(mask.sum()) for mask in masks.values()):
            return True
        return not self._keeps(masks, math.nan)

    def spoils_gradients(self, masks: Masks, upstream: Mapping[OutputKey, Tensor]) -> bool:
        """Autograd multiplies by a mask's zeros, so a reference's backward often reads what its forward does not."""
        for name, gradient in self._gradients_with_nan(masks, upstream).items():
            # The gradient of an element that is NaN may be anything.
            if (gradient.isnan() & ~masks[name] if name in masks else gradient.isnan()).any():
                return True
        return False

    def spoils_training(self, masks: Masks, upstream: Mapping[OutputKey, Tensor]) -> bool:
        """Here the gradient of the padding counts too, since it flows on into the model's weights."""
        return any(gradient.isnan().any() for gradient in self._gradients_with_nan(masks, upstream).values())

    def _gradients_with_nan(self, masks: Masks, upstream: Mapping[OutputKey, Tensor]) -> dict[str, Tensor]:
        changes = {name: self._dependence.tensors[name].masked_fill(mask, math.nan) for name, mask in masks.items()}
        return self._dependence.gradients(changes, upstream)

    @cached_property
    def _cut_off(self) -> Masks:
        return self._cut_off_with({})

    def _cut_off_with(self, changes: Mapping[str, Tensor]) -> Masks:
        """An upstream NaN passes through a weight of zero, and stops only at a mask or an index."""
        upstream = {key: torch.where(self.watched[key], math.nan, 0.0) for key in self._floats}
        return self._dependence.unread(changes, upstream)[0]

    def _is_ignored(self, name: str) -> bool:
        """The flat side of a ReLU stops it too."""
        return all(self._keeps({name: self._cut_off[name]}, size) for size in (_HUGE, -_HUGE))

    def _keeps(self, masks: Masks, filler: float) -> bool:
        dependence = self._dependence
        changes = {name: dependence.tensors[name].masked_fill(mask, filler) for name, mask in masks.items()}
        unchanged = dependence.unchanged(dependence.outputs(changes), dependence.own_outputs)
        return all((unchanged[key] | ~mask).all() for key, mask in self.watched.items())


def _is_one_end(mask: Tensor) -> bool:
    """Whether it is just the first or the last position along a dimension, as a recurrence's first gate is.

    A formula may have no use for that, but it holds data unless some length or index says otherwise.
    """
    for dim, length in enumerate(mask.shape):
        is_whole_slice = length > 2 and int(mask.sum()) == mask.numel() // length
        if is_whole_slice and (mask.select(dim, 0).all() or mask.select(dim, -1).all()):
            return True
    return False


def _computed(dependence: Dependence) -> dict[OutputKey, Tensor]:
    """All elements, but for those of an overwritten input that stay as they are, such as a cache's other slots."""
    watched = {}
    for key, out in dependence.expected.forward.items():
        watched[key] = torch.ones_like(out, dtype=torch.bool)
        name = key.path.removeprefix(RETURNED)
        if name in dependence.sample.signature.mutable and dependence.tensors[name].shape == out.shape:
            watched[key] = out != dependence.tensors[name]
    return watched
