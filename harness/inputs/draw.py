"""The tensors of one input, from its description in the case."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import MT19937, RandomState
from numpy.random.bit_generator import ISeedSequence
from torch import Tensor

from ..errors import CaseError, Problem
from ..numerics.formats import Array, Format, dtype_name, flat_array, rounded_tensor, torch_dtype
from ..numerics.packing import VALUES
from ..numerics.scaling import LEAST_SCALE, Blocks
from ..spec import grid, resolve
from ..spec.expressions import substitute
from ..spec.fields import leaves
from ..spec.layouts import Shape
from ..spec.parts import Input
from ..spec.quantisation import Quantisation
from ..spec.suites import SUITES, FormatRange, Request
from . import structures
from .quantised import encoded
from .sample import Value
from .whole_numbers import whole_numbers


class _NoEntropy(ISeedSequence):
    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        # NumPy copies them one by one, which is much quicker from a list.
        return [0] * n_words


def stream(seed: Sequence[int]) -> RandomState:
    """`RandomState(seed)`, which spends most of its time on a first state that the seed then replaces."""
    rng = RandomState(MT19937(_NoEntropy()))  # type: ignore[arg-type]
    rng.seed(list(seed))
    return rng


def takes_suite(spec: Input) -> bool:
    """Whether the input holds floats that come from a value suite."""
    if spec.quantisation is not None:
        return False
    is_drawn = not spec.fixed and spec.make is None and spec.holds is None and spec.integers is None
    return is_drawn and (spec.dtype is None or torch_dtype(spec.dtype).is_floating_point)


def request_for(rng: RandomState, shape: Shape, dtype: torch.dtype, part: int = 0, first: bool = True) -> Request:
    fmt = Format.of(dtype)
    return Request(rng, shape, FormatRange(fmt.tiny, fmt.max, fmt.bits), part, first)


def drawn(
    spec: Input,
    names: Mapping[str, Any],
    folder: Path,
    dtype: torch.dtype,
    rng: RandomState,
    suite: str = "normal",
    part: int = 0,
    first: bool = True,
) -> Value:
    """Floats are rounded once, to the input's own dtype or else to `dtype`."""
    if (how := spec.quantisation) is not None:
        return encoded(_unquantised(spec, how, names, folder, rng, suite, part), how, dtype)
    own = None if spec.dtype is None else torch_dtype(spec.dtype)
    if spec.fixed:
        return _fixed(spec, names, folder, own, dtype)
    if spec.holds is not None:
        return next(structured(spec, names, dtype, rng))[1]
    shape = tuple(grid.shape_of(spec.shape or (), names))

    def one() -> Tensor:
        if spec.make is not None:
            return converted(_made(resolve.target(spec.make, folder), shape, names, rng), own, dtype)
        if own is not None and own.is_complex:
            # Libraries disagree on products of complex infinities, and no bound is known near them.
            floats_of = SUITES["normal" if SUITES[suite].special else suite].floats
            real, imaginary = (floats_of(request_for(rng, shape, own, 0, first)) for _ in range(2))
            return torch.from_numpy(np.asarray(real + 1j * imaginary)).to(own)
        if not takes_suite(spec):
            low, high = grid.integer_range(spec.integers or (0, 2), names)
            values = integers(rng, shape, low, high, SUITES[suite].integers)
            return rounded_tensor(values, own or torch.int64)
        if not (own or dtype).is_floating_point:
            return whole_numbers(suite, rng, shape, dtype, part, substitute(spec.range, names))
        request = request_for(rng, shape, own or dtype, part, first)
        floats = np.asarray(SUITES[suite].floats(request))
        if Format.of(own or dtype).is_scale:
            # A scale has no zero. A cast would give its least value, which is subnormal in fp32 and may be flushed.
            floats = np.where(floats == 0, 1.0, np.maximum(np.abs(floats), LEAST_SCALE))
        if spec.range is not None:
            floats = in_range(floats, request, Format.of(own or dtype), *substitute(spec.range, names))
        return rounded_tensor(floats, own or dtype)

    return one() if spec.count is None else [one() for _ in range(grid.size_of(spec.count, names))]


def _unquantised(
    spec: Input, how: Quantisation, names: Mapping[str, Any], folder: Path, rng: RandomState, suite: str, part: int
) -> Tensor:
    """The values of a packed or block-scaled input, before they are quantised."""
    keys: dict[str, Any] = {"dtype": "fp32", "block": None, "scale": None}
    is_free = not (spec.fixed or spec.make or spec.range or spec.integers)
    if is_free and not how.block and how.elements != "e2m1":
        keys["integers"] = (min(VALUES[how.elements]), max(VALUES[how.elements]) + 1)
    values = drawn(spec.model_copy(update=keys), names, folder, torch.float32, rng, suite, part)
    assert isinstance(values, Tensor)
    if is_free and how.block:
        # Most blocks would have the same power of two, and a kernel that reads another block's scale would pass.
        blocks = Blocks(how.block, values.shape)
        return values * blocks.spread(torch.from_numpy(0.5 ** rng.randint(0, 3, blocks.counts)))
    # So that ordinary values reach fp4's largest.
    return 3 * values if is_free and how.elements == "e2m1" else values


def structured(
    spec: Input, names: Mapping[str, Any], dtype: torch.dtype, rng: RandomState
) -> Iterator[tuple[str, Tensor]]:
    """What the input `holds`, if anything: the usual draw, and then each edge case with the words for it."""
    if spec.holds is None:
        return
    shape = tuple(grid.shape_of(spec.shape or (), names))
    for edge, values in structures.draws(spec.holds, shape, grid.extent_of(spec.holds, names), rng):
        tensor = rounded_tensor(values, dtype if spec.dtype is None else torch_dtype(spec.dtype))
        if values.dtype.kind == "i" and not np.array_equal(tensor.long().numpy(), values):
            raise ValueError(f"{spec.dtype} cannot hold {spec.holds.kind} from {values.min()} to {values.max()}")
        yield edge, tensor


def converted(tensor: Tensor, own: torch.dtype | None, dtype: torch.dtype) -> Tensor:
    """A private, contiguous copy in the input's `own` dtype. Without one, floats take `dtype` and others stay."""
    target = own or (dtype if tensor.is_floating_point() else tensor.dtype)
    if tensor.is_complex() and not target.is_complex:
        raise TypeError(f"its values are complex, which {dtype_name(target)} cannot hold")
    if not target.is_floating_point:
        return tensor.detach().cpu().to(target, memory_format=torch.contiguous_format, copy=True)
    return rounded_tensor(flat_array(tensor).reshape(tensor.shape), target)


def literal(data: Any, own: torch.dtype | None, dtype: torch.dtype) -> Tensor:
    """Whole numbers count as floats, unless the input's dtype says otherwise."""
    items = [item for _, item in leaves(data)]
    is_bool = bool(items) and all(isinstance(item, bool) for item in items)
    is_integer = own is not None and not (own.is_floating_point or own.is_complex)
    exact = torch.bool if is_bool else torch.int64 if is_integer else torch.float64
    return converted(torch.tensor(data, dtype=exact), own, dtype)


def _fixed(spec: Input, names: Mapping[str, Any], folder: Path, own: torch.dtype | None, dtype: torch.dtype) -> Value:
    if spec.file is None:
        data = substitute(spec.data, names)
        return literal(data, own, dtype) if spec.count is None else [literal(item, own, dtype) for item in data]
    tensor = converted(_stored(spec.file, folder), own, dtype)
    shape = list(tensor.shape[spec.count is not None :])
    if spec.shape is not None and shape != grid.shape_of(spec.shape, names):
        raise ValueError(f"{spec.file} has shape {shape}, not {grid.shape_of(spec.shape, names)}")
    return tensor if spec.count is None else [item.clone() for item in tensor]


def _stored(file: str, folder: Path) -> Tensor:
    if file.endswith(".npy"):
        try:
            array = np.load(folder / file, allow_pickle=False)
        except (EOFError, ValueError):
            raise CaseError([Problem(f"{file} is not a whole .npy file of numbers", ("inputs",))]) from None
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    from safetensors.torch import load_file

    path, suffix, key = file.rpartition(".safetensors")
    tensors = load_file(folder / (path + suffix))
    if key[1:] not in tensors and (key or len(tensors) != 1):
        raise ValueError(f"name one of the tensors {sorted(tensors)} in {path}{suffix}, as in {path}{suffix}:NAME")
    return tensors[key[1:]] if key else next(iter(tensors.values()))


def _made(make: Callable[..., Any], shape: Shape, names: Mapping[str, Any], rng: RandomState) -> Tensor:
    sizes = {name: value for name, value in names.items() if name not in ("shape", "rng") and resolve.takes(make, name)}
    with torch.random.fork_rng(devices=[]):
        # A function that draws from torch in place of `rng` is repeatable too.
        torch.default_generator.manual_seed(int(rng.randint(2**31)))
        made = make(shape, rng, **sizes)
    if not isinstance(made, Tensor | np.ndarray):
        raise TypeError(f"make must return a tensor, not {type(made).__name__}")
    return torch.as_tensor(made)


def parameter(shape: tuple[int, ...], dtype: torch.dtype, rng: RandomState) -> Tensor:
    """A module's parameter. Its own initial values would not do: ones and zeros hide faults.

    A matrix keeps activations near 1. A vector is positive, as scales and variances must be.
    """
    if len(shape) < 2:
        return rounded_tensor(np.asarray(rng.uniform(0.5, 1.5, shape)), dtype)
    return rounded_tensor(rng.standard_normal(shape) / math.sqrt(max(math.prod(shape[1:]), 1)), dtype)


def upstream(suite: str, shape: tuple[int, ...], dtype: torch.dtype, rng: RandomState) -> Tensor:
    return rounded_tensor(np.asarray(SUITES[suite].floats(request_for(rng, shape, dtype))), dtype)


def in_range(values: Array, request: Request, fmt: Format, low: float, high: float) -> Array:
    """`values` rounded to the format, with those outside [low, high] drawn again inside it."""
    if np.isfinite(low) and np.isfinite(high):
        again = request.uniform(low, high)
    else:
        distance = np.abs(np.where(np.isfinite(values), values, request.normal()))
        again = low + distance if np.isfinite(low) else high - distance if np.isfinite(high) else distance
    values = fmt.round(np.where((values >= low) & (values <= high), values, again))
    # Rounding may carry a value over an end, such as 1e-9 to 0, so the ends move inwards to values of the format.
    ends = np.clip([low, high], -fmt.max, fmt.max)
    gaps = fmt.ulp(ends)
    lowest, highest = np.ceil(ends[0] / gaps[0]) * gaps[0], np.floor(ends[1] / gaps[1]) * gaps[1]
    if lowest > highest:
        return values
    return np.where(values < low, lowest, np.where(values > high, highest, values))


def integers(rng: RandomState, shape: Shape, low: int, high: int, style: str) -> np.ndarray:
    """From `low` up to, but without, `high`."""
    if 0 in shape:
        return np.zeros(shape, dtype=np.int64)
    if style == "equal":
        return np.full(shape, rng.randint(low, high, dtype=np.int64))
    if style == "ends":
        return np.where(rng.randint(0, 2, shape, dtype=np.int64) == 0, low, high - 1)
    return np.asarray(rng.randint(low, high, shape, dtype=np.int64))
