"""Everything that the oracle needs from torch's private interfaces, so that an upgrade is mended in one place."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Function = Callable[..., Any]
GROUPED_MM = torch._grouped_mm
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(frozen=True, eq=False)
class Op:
    """What the oracle needs to know about one overload of a dispatcher op."""

    run: Function
    namespace: str
    name: str
    overload: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]  # the parameters that it writes to
    returns: int
    is_view: bool
    is_pointwise: bool
    is_random: bool
    shows_values: bool  # as a Python number, or in the shape of its result
    expansion: Function | None  # torch's own definition of it in other ops
    decomposition: Function | None  # an equivalent formula, which the real kernel need not follow

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}


class OpMode(TorchDispatchMode):
    """Sees every op that torch runs, below autograd. Inside `handle` the mode is off until it is entered again."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def dispatched(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For an op that comes from torch. Others may be handed straight to `handle`."""
        return self.handle(op, args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatched(describe(func), args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps every call in a guard that imports torch._dynamo, which takes seconds.
        return False


@functools.cache
def describe(func: Any) -> Op:
    schema = func._schema
    namespace, _, name = schema.name.partition("::")
    written = tuple(arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write)
    aliases = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    expansion = getattr(func, "impl_aten", None)
    is_dispatched = torch._C._dispatch_has_kernel(func.name())
    if expansion is None and is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
        expansion = functools.partial(func._op_dk, _COMPOSITE)
    return Op(
        run=func,
        namespace=namespace,
        name=name if namespace == "aten" else schema.name,
        overload=schema.overload_name,
        parameters=tuple(arg.name for arg in schema.arguments),
        defaults={arg.name: arg.default_value for arg in schema.arguments if arg.has_default_value()},
        written=written,
        returns=len(schema.returns),
        is_view=aliases or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", "resize_", "set_"),
        is_pointwise=torch.Tag.pointwise in func.tags,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        shows_values=torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags,
        expansion=expansion,
        decomposition=decomposition_table.get(func),
    )


def aten(name: str, overload: str | None = None) -> Function:
    """The aten op of that name. Unless an overload is named, it picks one from the arguments."""
    packet: Function = getattr(torch.ops.aten, name)
    return packet if overload is None else getattr(packet, overload)


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, in the kernel that `torch.compile` uses on the CPU."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return result


@functools.cache
def functional_form(op: Op) -> Op | None:
    """The op that returns what `op` writes in place or into its `out` arguments."""
    packet = getattr(getattr(torch.ops, op.namespace), op.name.rpartition("::")[2].removesuffix("_"), None)
    if packet is None:
        return None

    def signature(other: Op, without: tuple[str, ...] = ()) -> list[str]:
        return [str(arg.type) for arg in other.run._schema.arguments if arg.name not in without]  # type: ignore[attr-defined]

    wanted = signature(op, () if op.name.endswith("_") else op.written)
    candidates = (describe(getattr(packet, overload)) for overload in packet.overloads())
    return next((other for other in candidates if not other.written and signature(other) == wanted), None)


def signatures(name: str) -> Iterator[list[str]]:
    """The required parameters of every overload of an aten op."""
    if (packet := getattr(torch.ops.aten, name, None)) is None:
        return
    for overload in packet.overloads():
        arguments = getattr(packet, overload)._schema.arguments
        if not any(arg.is_out for arg in arguments):
            yield [arg.name for arg in arguments if not arg.has_default_value()]


@contextmanager
def unobserved() -> Iterator[None]:
    """Ops that run inside this context are hidden from every mode."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def outside_modes() -> Iterator[None]:
    """Inside, no dispatch mode of the caller's sees an op. A tensor subclass still does."""
    with _disable_current_modes():
        yield


@contextmanager
def below_autograd() -> Iterator[None]:
    """Inside, ops run as they do in `OpMode.handle`: without autograd, autocast or any mode of the caller's."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


@contextmanager
def custom_functions_through(handle: Callable[[Function, tuple[Any, Any]], Any]) -> Iterator[None]:
    """In this thread, each `apply` of a custom autograd function goes to `handle`, with its arguments.

    Before torch 2.14 the public method passes through its base class, so an alias that was bound earlier is caught too.
    """
    public: Any = torch.autograd.Function
    own, thread = vars(public)["apply"], threading.get_ident()
    in_python = inspect.isfunction(getattr(own, "__func__", None))
    base = public.__base__ if in_python else public

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        def original(*args: Any, **kwargs: Any) -> Any:
            return (super(base, kind).apply if in_python else own.__get__(None, kind))(*args, **kwargs)

        original.__name__ = kind.__name__
        return handle(original, (args, kwargs)) if threading.get_ident() == thread else original(*args, **kwargs)

    base.apply = classmethod(apply)
    try:
        yield
    finally:
        if in_python:
            del base.apply
        else:
            base.apply = own


def has_custom_backward(outputs: Iterable[Tensor], besides: tuple[type, ...]) -> bool:
    """Whether any step of their backward is not torch's own, and so might write to a tensor that it saved."""
    for node in steps_of_backward(outputs):
        if not issubclass(getattr(node, "_forward_cls", besides[0]), besides) or "CppNode" in node.name():
            return True
    return False


def steps_of_backward(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """The nodes of their graph. That of a leaf holds it as its `variable`."""
    waiting, seen = [out.grad_fn for out in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]


def unfused(func: Function) -> Function:
    """For FlexAttention, which a dispatch mode cannot look into, torch's own formula. Any other is left as it is."""
    if not (isinstance(func, HigherOrderOperator) and func.name() == "flex_attention"):
        return func
    formula: Function = sys.modules[type(func).__module__].math_attention
    return formula


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# Where a gradient goes: in which backward, to which step of the graph, and as which of that step's arguments.
Edge = tuple[int, object, int]


class Edges(NamedTuple):
    inward: Edge  # of a step's first argument
    onward: Edge  # of its first result


def edges_of_step(name: str) -> Edges | None:
    """Of the step that a backward is taking. None if that has another name, or is to be differentiated in turn."""
    step: Any = torch._C._current_autograd_node()
    if step is None or step.name() != name or torch.is_grad_enabled():
        return None
    backward = torch._C._current_graph_task_id()
    following, position = step.next_functions[0]
    return Edges((backward, step, 0), (backward, following, position))


def write_count(tensor: Tensor) -> int:
    """Rises each time the tensor is changed in place."""
    return tensor._version


def uncompiled() -> AbstractContextManager[object]:
    """For code that is being watched. Dynamo would trace the watcher, and might never compile that code again."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
