"""The parts of outputs that a case calls undefined. They count as zeros on every side, and get no upstream gradient."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CaseError, Problem, show, unknown
from ..numerics.formats import CPU
from ..plan.check import Check, OutputKey
from ..spec import resolve
from ..spec.case import Case, folder
from ..spec.expressions import substitute
from .sample import Sample


class Undefined:
    """The masks of one sample."""

    def __init__(self, check: Check, sample: Sample) -> None:
        self._check = check
        scopes = [scope for scope, entry in check.settings.outputs.items() if entry.undefined is not None]
        self._masks = {scope: self._made(scope, sample) for scope in scopes}

    def mask(self, key: OutputKey, like: Tensor) -> Tensor | None:
        """With the shape and the device of that output. None if all of it is defined."""
        scopes = [scope for scope in self._masks if key.is_named_by(scope)]
        if not scopes:
            return None
        scope = max(scopes, key=len)
        mask = self._masks[scope]
        try:
            return mask.to(like.device).expand(like.shape)
        except RuntimeError:
            message = f"a mask of shape {list(mask.shape)} does not broadcast to {key}, of shape {list(like.shape)}"
            raise _mistake(scope, message) from None

    def cleared(self, key: OutputKey, tensor: Tensor) -> Tensor:
        mask = self.mask(key, tensor)
        return tensor if mask is None else torch.where(mask, tensor.new_zeros(()), tensor)

    def cleared_where_it_fits(self, key: OutputKey, tensor: Tensor) -> Tensor:
        """For a subject's output, whose wrong shape is its own fault and not the mask's."""
        try:
            return self.cleared(key, tensor)
        except CaseError:
            return tensor

    def _made(self, scope: str, sample: Sample) -> Tensor:
        settings = self._check.settings
        home = folder(settings) if isinstance(settings, Case) else Path.cwd()
        function = resolve.target(settings.outputs[scope].undefined, home)
        offered: dict[str, Any] = dict(sample.names)
        if isinstance(settings, Case):
            offered |= substitute({**settings.args, **sample.args}, sample.names)
        offered |= sample.signature.inputs(sample.tensors)
        for name, parameter in resolve.parameters(function).items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if is_named and parameter.default is parameter.empty and name not in offered:
                raise _mistake(scope, f"the function takes an {unknown('input', name, offered)}")
        try:
            with next((tensor.device for tensor in sample.tensors.values()), CPU):
                mask = function(**{name: value for name, value in offered.items() if resolve.takes(function, name)})
        except Exception as error:
            raise _mistake(scope, f"the function raised {type(error).__name__}: {error}") from error
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            found = f"a tensor of {mask.dtype}" if isinstance(mask, Tensor) else show(mask)
            raise _mistake(scope, f"the function must return a tensor of booleans, not {found}")
        return mask


def _mistake(scope: str, message: str) -> CaseError:
    return CaseError([Problem(message, ("outputs", scope, "undefined"))])
