"""The inputs of each trial: those of `get_inputs`, and others that a candidate cannot have been fitted to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...subjects.settings import seed_global_generators


class Variation(NamedTuple):
    words: str  # they say where a candidate is wrong
    scale: float | None = None  # of normal values that take the place of those that `get_inputs` draws
    has_other_weights: bool = False


GIVEN, OTHER_WEIGHTS = "given", "weights"
VARIATIONS = {
    GIVEN: Variation("on the inputs of get_inputs"),
    "again": Variation("on a second draw of get_inputs"),
    "signed": Variation("on inputs of both signs", scale=1.0),
    "large": Variation("on large inputs", scale=40.0),
    "small": Variation("on small inputs", scale=0.01),
    OTHER_WEIGHTS: Variation("with other weights", has_other_weights=True),
}
_UNIFORM, _NORMAL = ("rand", "rand_like"), ("randn", "randn_like")
_WITH_PARAMETERS = ("uniform_", "normal_", "normal")


class _Redrawing(TorchFunctionMode):
    """Replaces random values as they are drawn, so that a mask, a symmetry or a softmax made from them stays one.

    It has a generator of its own, since `get_inputs` may seed torch's.
    """

    def __init__(self, generator: torch.Generator, scale: float | None) -> None:
        super().__init__()
        self._generator, self._scale = generator, scale
        self.has_drawn = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name not in (*_UNIFORM, *_NORMAL, *(() if self._scale is None else _WITH_PARAMETERS)):
            return result
        draw = torch.rand if name in _UNIFORM and self._scale is None else torch.randn
        dtype = result.dtype if draw is torch.rand else torch.promote_types(result.dtype, torch.float32)
        values = draw(result.shape, generator=self._generator, dtype=dtype, device="cpu")
        result.detach().copy_(values if self._scale is None else values.mul_(self._scale))
        self.has_drawn = True
        return result


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """With each tensor changed, in lists too."""
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def drawn(get_inputs: Callable[[], Any], seed: int, device: str) -> list[Any]:
    seed_global_generators(seed, device)
    inputs = get_inputs()
    inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not tensors_in(inputs):
        raise TypeError("get_inputs must return a list that holds a tensor")
    return inputs


def redrawn(get_inputs: Callable[[], Any], seed: int, device: str, scale: float | None) -> list[Any]:
    generator = torch.Generator().manual_seed(seed)
    with _Redrawing(generator, scale) as redrawing:
        inputs = drawn(get_inputs, seed, device)
    if redrawing.has_drawn and scale is None:
        return inputs
    if redrawing.has_drawn:
        # Indices that were made from uniform values would be out of their range.
        others = iter(tensors_in(drawn(get_inputs, seed, device)))
        return list(mapped(inputs, lambda new: (next(others), new)[new.is_floating_point()]))
    if scale is None and not all(map(torch.equal, tensors_in(inputs), tensors_in(drawn(get_inputs, seed + 1, device)))):
        return inputs

    def disturbed(values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        noise = torch.randn(values.shape, generator=generator, device="cpu").to(values.device)
        return (values * (1 + noise.tanh() / 4 if scale is None else scale * noise)).to(values.dtype)

    return list(mapped(inputs, disturbed))
