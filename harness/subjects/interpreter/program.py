"""What a rewritten kernel calls while it runs."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import InterpretedFunction

from .source import PROGRAM, rewritten

KERNELS = (triton.JITFunction, InterpretedFunction)


class BranchOnBlock(TypeError):
    """An `if` has a block for its condition."""


class Program:
    """One lasts for a launch."""

    def __init__(self, semantic: Any) -> None:
        self._semantic = semantic
        self._functions: dict[object, Callable[..., Any]] = {}
        self.steps = 0

    def function(self, kernel: Any) -> Callable[..., Any]:
        """It gets a copy of its module's names, which stay as they are."""
        plain = kernel.fn
        if plain not in self._functions:
            jit = as_jit(kernel)
            skipped = next(index for index, line in enumerate(jit.raw_src) if line.lstrip().startswith("def "))
            code = rewritten(jit.src, plain.__code__.co_filename, jit.starting_line_number + skipped)
            names = {**jit.get_capture_scope(), PROGRAM: self}
            function = types.FunctionType(code, names, plain.__name__, plain.__defaults__)
            function.__kwdefaults__ = plain.__kwdefaults__
            self._functions[plain] = function
        return self._functions[plain]

    def callee(self, function: Any) -> Any:
        self.steps += 1
        function = function.value if isinstance(function, tl.constexpr) else function
        if isinstance(function, KERNELS):
            return self.function(function)
        if function is min or function is max:
            return functools.partial(_extreme, function)
        if getattr(function, "__module__", None) == libdevice.__name__:
            # These are empty, and the compiler puts those of its target in their place.
            function = getattr(cuda_libdevice, function.__name__)
        if tl.core.is_builtin(function):
            # The interpreter has patched `tl`, but not what was taken out of it before.
            return functools.partial(function, _semantic=self._semantic)
        return function

    def assigned(self, value: Any) -> Any:
        """A number becomes an fp32 or an integer tensor."""
        if type(value) is tuple:
            return tuple(map(self.assigned, value))
        value = value.value if isinstance(value, tl.constexpr) else value
        return self._semantic.to_tensor(value) if isinstance(value, int | float) else value

    def counting(self, arg1: Any, arg2: Any = None, step: Any = None, *args: Any, **hints: Any) -> Iterator[tl.tensor]:
        """`range` and `tl.range`."""
        start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
        bounds = [self._semantic.to_tensor(bound) for bound in (start, stop, 1 if step is None else step)]
        dtype = functools.reduce(self._semantic.integer_promote_impl, [bound.dtype for bound in bounds])
        for index in range(*bounds):
            yield self._semantic.scalar_constant(index, dtype)

    def condition(self, value: Any) -> Any:
        if isinstance(value, tl.tensor) and value.handle.data.size > 1:
            raise BranchOnBlock("the condition of an `if` must be a scalar; for a block, use tl.where")
        return value

    def joined(self, is_and: bool, *operands: Callable[[], Any]) -> Any:
        """`and` and `or`. Only a constant cuts them short."""
        tensors = []
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) != is_and:
                return value
        join = self._semantic.logical_and if is_and else self._semantic.logical_or
        return functools.reduce(join, tensors) if tensors else value

    def negated(self, value: Any) -> Any:
        return value == 0 if isinstance(value, tl.tensor) else not value


def as_jit(kernel: Any) -> triton.JITFunction:
    """Only this class has a kernel's source and parameters."""
    return kernel if isinstance(kernel, triton.JITFunction) else _jit_of(kernel.fn)


_jit_of = functools.cache(triton.JITFunction)


def _extreme(builtin: Callable[..., Any], *values: Any, **keywords: Any) -> Any:
    """Python's `min` or `max`, which are elementwise on tensors."""
    if not any(isinstance(value, tl.tensor) for value in values):
        return builtin(*values, **keywords)
    return functools.reduce(functools.partial(tl.minimum if builtin is min else tl.maximum, **keywords), values)
