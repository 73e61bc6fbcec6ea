"""JAX's unstack with the positional axis that its reference and Paddle's take."""

from typing import Any

import jax.numpy as jnp


def jax_unstack(x: Any, axis: int) -> Any:
    return jnp.unstack(x, axis=axis)
