"""One launch of a kernel on CPU tensors: its arguments, and its programs one after another."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from ..patching import patched
from . import folds
from .builder import Builder, numpy_dtype
from .program import KERNELS, Program, as_jit
from .record import Interpretation

# The interpreter patches the modules that a function's globals name.
_NAMING_ALL = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


class FailedStaticAssert(AssertionError):
    """An autotuner passes over a config for this, and for no other mistake."""


def launch(kernel: Any, args: tuple[Any, ...], keywords: dict[str, Any], record: Interpretation) -> None:
    jit, grid = as_jit(kernel), keywords.pop("grid")
    for hook in kernel.pre_run_hooks:
        hook(*args, **keywords)
    # The other keywords, such as `num_warps`, are for the compiler.
    bound = jit.signature.bind(*args, **{name: keywords[name] for name in keywords if name in jit.arg_names})
    bound.apply_defaults()
    sizes = [*map(int, grid(dict(bound.arguments)) if callable(grid) else grid), 1, 1][:3]
    builder = Builder(record)
    semantic = TritonSemantic(builder)
    program = Program(semantic)
    record.version = triton.__version__
    record.has_launched |= record.is_subject
    # A GPU overflows and divides by zero in silence, and masked lanes do so routinely.
    with _language_patched(builder, semantic, program), np.errstate(all="ignore"):
        for parameter in jit.params:
            if not parameter.is_constexpr:
                given = bound.arguments[parameter.name]
                bound.arguments[parameter.name] = _argument(given, parameter.annotation_type, semantic)
        function, positional, named = program.function(kernel), bound.args, bound.kwargs
        builder.set_grid_dim(*sizes)
        for z, y, x in itertools.product(*map(range, reversed(sizes))):
            builder.set_grid_idx(x, y, z)
            function(*positional, **named)
    record.most_steps = max(record.most_steps, program.steps)


def _argument(value: Any, annotation: str, semantic: Any) -> Any:
    """A number has the type of its annotation, and a float without one is fp32."""
    if isinstance(value, tuple):
        items = [_argument(item, "", semantic) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, int | float) and annotation and not annotation.startswith("*"):
        return semantic.scalar_constant(value, tl.str_to_ty(annotation, None))
    if isinstance(value, bool | float):
        return semantic.scalar_constant(value, tl.int1 if isinstance(value, bool) else tl.float32)
    return interpreter._implicit_cvt(value)


@contextmanager
def _language_patched(builder: Builder, semantic: Any, program: Program) -> Iterator[None]:
    def call(kernel: Any, /, *args: Any, **keywords: Any) -> Any:
        return program.function(kernel)(*args, **keywords)

    def as_method(kernel: Any, owner: object, kind: object = None) -> Any:
        """For `x.sum()`."""
        return kernel if owner is None else partial(call, kernel, owner)

    with ExitStack() as stack:
        ours = {"interpreter_builder": builder, "interpreter_semantic": semantic, "_get_np_dtype": numpy_dtype}
        stack.enter_context(patched(interpreter, **ours))
        stack.callback(interpreter._patch_lang(_NAMING_ALL).restore)
        trees = {"reduce": partial(folds.reduce, program), "associative_scan": partial(folds.scan, program)}
        for module in (tl, tl.core):
            stack.enter_context(patched(module, static_assert=_static_assert, **trees))
        stack.enter_context(patched(tl.tensor, **{name: _method(tree) for name, tree in trees.items()}))
        for kind in KERNELS:
            stack.enter_context(patched(kind, __call__=call, __get__=as_method))
        # Triton 3.6's does not work under NumPy 2.4.
        stack.enter_context(patched(tl.tensor, __index__=lambda tensor: int(tensor.handle.data.item())))
        yield


def _static_assert(cond: Any, msg: str = "") -> None:
    """It has the parameters of `tl.static_assert`."""
    if not cond:
        raise FailedStaticAssert(msg)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: function(*args, **keywords)
