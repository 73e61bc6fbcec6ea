"""A subject in another framework, as a torch function whose backward is that framework's own autodiff."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...numerics.trees import flattened
from .base import Backend

# The leaves of the subject's arguments to the leaves of its result.
Flat = Callable[[Sequence[Any]], list[Any]]
# A gradient, or None, for each leaf of the result, to one for each leaf of the arguments.
Pullback = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class Framework(Backend):
    @abstractmethod
    def run(self, function: Flat, leaves: Sequence[Any], wanted: Sequence[bool]) -> tuple[list[Any], Pullback]:
        """Calls `function` with arrays in place of the tensors among `leaves`, and returns tensors in place of arrays.

        `wanted` marks the leaves whose gradients will be asked for.
        """

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        leaves, arguments = flattened((list(args), dict(kwargs)))
        results: list[Callable[[Sequence[Any]], Any]] = []

        def flat(arrays: Sequence[Any]) -> list[Any]:
            args, kwargs = arguments(arrays)
            returned, result = flattened(function(*args, **kwargs))
            results.append(result)
            return returned

        outputs = _Crossing.apply(functools.partial(self.run, flat), *leaves)  # type: ignore[no-untyped-call]
        return results[-1](outputs)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., tuple[list[Any], Pullback]], *leaves: Any) -> tuple[Any, ...]:
        detached = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        outputs, ctx.pullback = run(detached, ctx.needs_input_grad[1:])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.pullback(upstream)
