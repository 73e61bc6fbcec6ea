"""One launch of a kernel on CPU tensors: its arguments, its config, and its programs one after another."""

import itertools
import zlib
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
            stack.enter_context(patched(module, **trees))
        stack.enter_context(patched(tl.tensor, **{name: _method(tree) for name, tree in trees.items()}))
        for kind in KERNELS:
            stack.enter_context(patched(kind, __call__=call, __get__=as_method))
        # Triton 3.6's does not work under NumPy 2.4.
        stack.enter_context(patched(tl.tensor, __index__=lambda tensor: int(tensor.handle.data.item())))
        yield


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: function(*args, **keywords)


def launch_tuned(tuner: Any, args: tuple[Any, ...], keywords: dict[str, Any], record: Interpretation) -> None:
    """Times on a CPU say nothing, and a GPU may pick any config. So each value of the tuning key gets its own.

    The tuner's cache stays as it is, since it may serve a GPU later.
    """
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    arguments = tuner.nargs | keywords
    configs = list(tuner.prune_configs({**keywords, "warmup": False}) if len(tuner.configs) > 1 else tuner.configs)
    key = [value for name in tuner.keys if isinstance(value := arguments.get(name), int | float | str)]
    first = zlib.crc32(repr(key).encode()) % len(configs)
    waiting = configs[first:] + configs[:first]
    while waiting:
        config = tuner.best_config = waiting.pop(0)
        if config.pre_hook is not None:
            config.pre_hook(arguments | config.all_kwargs())
        try:
            tuner.fn.run(*args, **keywords, **config.all_kwargs(), warmup=False)
            break
        except AssertionError:
            # An autotuner passes over a config that fails a `tl.static_assert`.
            if not waiting:
                raise
    tuner.nargs = None
    if len(configs) > 1:
        settings = " ".join(f"{name}={value}" for name, value in config.kwargs.items())
        record.configs[f"{tuner.base_fn.__name__}({settings})"] = None
