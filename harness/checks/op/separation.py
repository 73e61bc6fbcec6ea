"""Changes all that one corner of an output does not depend on. So nobody has to say which dimension is which."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...inputs.altered import unlike
from ...inputs.sample import Sample
from ...plan.check import Check, OutputKey
from ...spec.parts import Output
from .dependence import Dependence, Unknowable, irregular
from .subject import Outputs

# The first sees what leaks back from later positions, and the last what is carried over from earlier ones.
_CORNERS = ("first", "last")


@dataclass(frozen=True)
class Separation:
    corner: str
    sample: Sample
    changed: list[str]  # the inputs that have other values in some elements
    outputs: Outputs  # the reference's, on that sample
    kept: dict[OutputKey, Tensor]  # the elements of its float outputs that stay as they were


def separations(check: Check, dependence: Dependence) -> list[Separation]:
    """Raises `Unknowable`."""
    sample, forward = dependence.sample, dependence.expected.forward
    floats = [key for key, out in forward.items() if out.is_floating_point() and _stands_alone(check.output(key))]
    # A final state is often larger than the output, and depends on every token. It seldom comes first.
    main = next((key for key in floats if forward[key].numel() > 1), None)
    if main is None or not dependence.names:
        return []
    unread = dependence.unread({}, *({main: irregular(_corner(forward[main], corner))} for corner in _CORNERS))
    others: dict[str, Tensor] = {}
    found = []
    for corner, masks in zip(_CORNERS, unread, strict=True):
        changes = {}
        for name, mask in masks.items():
            if mask.any():
                values = sample.tensors[name]
                others[name] = others[name] if name in others else unlike(check, sample, name)
                changes[name] = torch.where(mask.to(values.device), others[name], values)
        if not changes:
            continue
        outputs = dependence.outputs(dependence.widened(changes))
        unchanged = dependence.unchanged(outputs, dependence.own_outputs)
        keeps_corner = bool(unchanged[main][_corner(unchanged[main], corner)].all())
        if dependence.precision != torch.float64 and not keeps_corner:
            # A gradient may have been zero only by its rounding.
            raise Unknowable
        if dependence.expected.may_select_others:
            # Tokens that compete for an expert depend on each other with no gradient. What is unchanged was lucky.
            if not keeps_corner:
                continue
            # So was what has not been chosen either time.
            unchanged = {key: mask & (outputs[key] != 0) for key, mask in unchanged.items()}
        if kept := {key: unchanged[key] for key in floats if unchanged[key].any()}:
            altered = replace(sample, tensors={**sample.tensors, **changes})
            found.append(Separation(corner, altered, list(changes), outputs, kept))
    return found


def _stands_alone(output: Output) -> bool:
    """A quantised element rightly changes with its block's scale."""
    return output.indexes is None and not output.quantisation


def _corner(like: Tensor, corner: str) -> Tensor:
    """Half of every dimension."""
    mask = torch.zeros_like(like, dtype=torch.bool)
    halves = [slice((size + 1) // 2) if corner == "first" else slice(size // 2, None) for size in like.shape]
    mask[tuple(halves)] = True
    return mask
