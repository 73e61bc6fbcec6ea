"""The user's model, run in another precision with the same constants, and left as it was."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...numerics.memory import copied
from ...oracle import private
from ...oracle.call import map_tensors
from ...subjects.settings import default_device, seed_global_generators
from . import trees

# A module, and the name of one of its parameters, buffers or plain tensors.
Slot = tuple[Module, str]
_CONTAINERS = (dict, list, set, deque)
_TORCHS_OWN = frozenset(vars(Module()))


def slots(root: Module) -> dict[Slot, Tensor]:
    found: dict[Slot, Tensor] = {}
    for module in root.modules():
        own = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        own |= dict(module.named_parameters(recurse=False, remove_duplicate=False))
        own |= dict(module.named_buffers(recurse=False, remove_duplicate=False))
        found |= {(module, name): tensor for name, tensor in own.items()}
    return found


def put(values: Mapping[Slot, Tensor]) -> None:
    for (module, name), tensor in values.items():
        is_parameter = isinstance(getattr(module, name), Parameter) and not isinstance(tensor, Parameter)
        setattr(module, name, Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def _copied(value: Any, depth: int = 3) -> Any:
    """Containers, and the tensors in them other than parameters."""
    if isinstance(value, Tensor):
        return value if isinstance(value, Parameter) else value.clone()
    if not isinstance(value, _CONTAINERS):
        return value
    other = copy.copy(value)
    if depth and isinstance(other, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            other[key] = _copied(item, depth - 1)
    return other


def attributes(module: Module) -> dict[str, Any]:
    """A copy of its own, which a forward may change."""
    found = dict(vars(module))
    for name, value in found.items():
        if isinstance(value, _CONTAINERS):
            found[name] = value.copy() if name in _TORCHS_OWN else _copied(value)
    return found


@contextmanager
def holding(root: Module, values: Mapping[Slot, Tensor], earlier: dict[str, Any] | None = None) -> Iterator[None]:
    """The modules hold these tensors. Afterwards, every attribute is what it was, whatever a forward has set.

    A copy of the model would not do: a forward that was patched with a closure would go on running the original.
    `earlier` are `attributes` of the root to go back to.
    """
    saved = [(module, dict(vars(module))) for module in root.modules()]
    try:
        if earlier is not None:
            vars(root).clear()
            vars(root).update(earlier)
        for module, _ in saved:
            vars(module).update(attributes(module))
        put(values)
        yield
    finally:
        for module, own in saved:
            vars(module).clear()
            vars(module).update(own)


class Widening(private.OpMode):
    """Keeps a model in float64, though its code says `.float()`."""

    def handle(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def wide(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float64 if value.is_floating_point and value.itemsize > 1 else value
            return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, value)

        if op.is_view:
            return op.run(*args, **kwargs)
        first = 1 if op.written else 0
        return op.run(*args[:first], *map(wide, args[first:]), **{name: wide(value) for name, value in kwargs.items()})


class Subject:
    def __init__(
        self, model: Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dtype: torch.dtype, device: str
    ):
        self.model, self.low, self.device = model, dtype, device
        self.wide = torch.float32 if dtype.itemsize == 2 else torch.float64
        self._inputs, self._originals = (args, dict(kwargs)), slots(model)
        self._dtype, self._device = dtype, device

    def state(self, root: Module, dtype: torch.dtype, device: str, *, parameters: bool = True) -> dict[Slot, Tensor]:
        """Copies, as `root.to(device, dtype)` would make them from the user's own values. What is tied stays so."""
        made: dict[int, Tensor] = {}
        within, found = set(root.modules()), {}
        for (module, name), tensor in self._originals.items():
            if module not in within or (isinstance(tensor, Parameter) and not parameters):
                continue
            if id(tensor) not in made:
                is_plain = name in vars(module) and dtype != torch.float64
                own = dtype if tensor.is_floating_point() and not is_plain else tensor.dtype
                new = copied(tensor.detach(), device, own)
                made[id(tensor)] = Parameter(new, tensor.requires_grad) if isinstance(tensor, Parameter) else new
            found[module, name] = made[id(tensor)]
        return found

    def weights_in_fp32(self) -> dict[Tensor, Tensor]:
        """By each parameter that the model now holds: the user's own, if that is in fp32 and on the CPU."""
        found = {}
        for (module, name), own in self._originals.items():
            if type(own) is Parameter and own.dtype == torch.float32 and own.is_cpu:
                found[getattr(module, name)] = own.detach()
        return found

    @contextmanager
    def held_in(self, dtype: torch.dtype, device: str | None = None) -> Iterator[None]:
        """In evaluation mode, since dropout would make every run another one."""
        self._dtype, self._device = dtype, device or self.device
        with holding(self.model, self.state(self.model, dtype, self._device)):
            self.model.eval()
            yield

    def run(self, prepare: Callable[[], Any] = lambda: None, *, grad: bool = False) -> Any:
        """From fresh buffers and inputs. What `prepare` does to the modules lasts for this run."""
        dtype, device = self._dtype, self._device

        def placed(tensor: Tensor) -> Tensor:
            new = trees.cast(tensor.detach().to(device, copy=True), dtype)
            return new.requires_grad_().clone() if grad and new.is_floating_point() else new

        with torch.set_grad_enabled(grad), holding(self.model, self.state(self.model, dtype, device, parameters=False)):
            args, kwargs = trees.mapped(placed, self._inputs, into_objects=True)
            seed_global_generators(0, device)
            prepare()
            with default_device(device):
                return self.model(*args, **kwargs)


class SameEps(TorchFunctionMode):
    """In float64, `rms_norm` gets the default eps that it has in the low dtype.

    Under any such mode, torch's transformer modules also leave their fused path, so all runs take the same one.
    """

    def __init__(self, low: torch.dtype) -> None:
        super().__init__()
        # Versions differ on whether it is the eps of the dtype, or that of fp32.
        is_own = float(F.rms_norm(torch.full((1,), 2.0**-8, dtype=low), (1,))) < 0.5
        self._eps = torch.finfo(low if is_own else torch.float32).eps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.rms_norm and func is not torch.rms_norm:
            return func(*args, **(kwargs or {}))
        named = dict(zip(("input", "normalized_shape", "weight", "eps"), args, strict=False)) | (kwargs or {})
        if named.get("eps") is None and named["input"].dtype == torch.float64:
            named["eps"] = self._eps
        return func(**named)


@contextmanager
def limits_of(dtype: torch.dtype) -> Iterator[list[str]]:
    """A model's own code that asks `torch.finfo` about float64 is told of `dtype`. Gives the modules that asked."""
    real, asked = torch.finfo, []

    def finfo(*args: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if args != (torch.float64,) or caller.partition(".")[0] in ("torch", __name__.partition(".")[0]):
            return real(*args)
        asked.append(caller)
        return real(dtype)

    vars(torch)["finfo"] = finfo
    try:
        yield asked
    finally:
        vars(torch)["finfo"] = real
