"""JAX. Its arrays have no strides and cannot be written to."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ...spec.vocabulary import device_type
from .framework import Flat, Framework, Pullback

# Or the first worker takes three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _array(tensor: Tensor) -> Any:
    array = jax.dlpack.from_dlpack(tensor.detach().clone(memory_format=torch.contiguous_format))
    if tensor.dtype == torch.int64 and array.dtype.itemsize < 8 and not torch.equal(tensor, tensor.int().long()):
        raise OverflowError("an integer input does not fit int32, which JAX narrows it to")
    return array


def _tensor(array: Any) -> Tensor:
    return from_dlpack(jax.block_until_ready(array)).clone()


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and bool(jnp.issubdtype(leaf.dtype, jnp.floating))


class Jax(Framework):
    def obstacle(self) -> str | None:
        kind = device_type(self.device)
        usable = kind == "cpu" or (kind == "cuda" and jax.default_backend() == "gpu")
        return None if usable else f"this build of JAX has no {kind} device"

    @contextmanager
    def _precision(self, leaves: Sequence[Any]) -> Iterator[None]:
        """JAX narrows float64 unless told not to. That also changes its default dtypes, so it is done only here."""
        is_wide = any(isinstance(leaf, Tensor) and leaf.dtype == torch.float64 for leaf in leaves)
        # On a GPU it defaults to TF32, which must follow the promise as torch's does.
        matmul = "tensorfloat32" if torch.backends.cuda.matmul.allow_tf32 else "highest"
        with jax.enable_x64(is_wide or jax.config.read("jax_enable_x64")), jax.default_matmul_precision(matmul):
            yield

    def run(self, function: Flat, leaves: Sequence[Any], wanted: Sequence[bool]) -> tuple[list[Any], Pullback]:
        # Only arrays may leave a function that is being differentiated.
        others: list[Any] = []

        def differentiable(chosen: dict[int, Any]) -> tuple[dict[int, Any], dict[int, Any]]:
            others[:] = function([chosen.get(at, array) for at, array in enumerate(arrays)])
            found = {at: leaf for at, leaf in enumerate(others) if isinstance(leaf, jax.Array)}
            return {at: leaf for at, leaf in found.items() if _is_float(leaf)}, found

        with self._precision(leaves):
            arrays = [_array(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            if chosen := {at: array for at, array in enumerate(arrays) if wanted[at]}:
                floats, vjp, found = jax.vjp(differentiable, chosen, has_aux=True)
            else:
                floats, found = differentiable({})
            outputs = [_tensor(found[at]) if at in found else leaf for at, leaf in enumerate(others)]

        def pullback(upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
            with self._precision(leaves):
                (grads,) = vjp(
                    {at: _array(grad) for at, grad in enumerate(upstream) if at in floats and grad is not None}
                )
                return [_tensor(grads[at]) if at in grads else None for at in range(len(leaves))]

        return outputs, pullback
