"""CUDA's math library, computed in float64. The builder rounds each result once."""

import math
from collections.abc import Callable

import numpy as np
import torch

from .floats import Array

Function = Callable[..., Array]


def _of_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Function:
    return lambda x: function(torch.from_numpy(x)).numpy()


def _half_away(x: Array) -> Array:
    whole = np.trunc(x)
    near: Array = whole + np.copysign(np.abs(x - whole) >= 0.5, x)
    return near


_SAME_NAME = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot floor ceil trunc rint fabs abs "
    "fmod copysign isnan isinf signbit"
)
_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _of_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "normcdf": _of_torch(lambda x: torch.special.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": _of_torch(torch.special.ndtri),
    "lgamma": _of_torch(torch.special.gammaln),
    "cyl_bessel_i0": _of_torch(torch.special.i0),
    "cyl_bessel_i1": _of_torch(torch.special.i1),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("nearbyint", "llrint", "float2int_rn"), np.rint),
    **dict.fromkeys(("round", "llround"), _half_away),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, exponent: np.ldexp(x, exponent.astype(np.int32))),
    **dict.fromkeys(("div_rn", "divide"), np.divide),
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    "float2int_rz": np.trunc,
    "exp10": lambda x: 10.0**x,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
}


def function_named(symbol: str) -> Function:
    """A symbol may have the letter of its type at either end, as `__nv_tanhf` and `__nv_dadd_rn` do."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    for spelling in (name, name[:-1], name[1:], name[1:-1]):
        is_only_the_type = set(name.replace(spelling, "", 1)) <= {"f", "d"}
        if spelling in _FUNCTIONS and is_only_the_type:
            return _FUNCTIONS[spelling]
    raise NotImplementedError(f"a kernel that calls libdevice's {symbol} cannot be interpreted")
