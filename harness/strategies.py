"""The Hypothesis strategies of `harness hunt`, for your own tests."""

from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from .backends.placed import Placed
from .inputs import layouts, search
from .inputs.search import sizes
from .oracle.formats import torch_dtype
from .spec import vocabulary

__all__ = ["sizes", "tensors"]


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: Sequence[int | st.SearchStrategy[int]],
    dtype: object = torch.float32,
    *,
    contiguous: bool = False,
    extreme: bool = False,
) -> Tensor:
    """CPU tensors of many scales and layouts. `extreme` adds the ends of the dtype's range, NaN and infinity."""
    lengths = tuple(size if isinstance(size, int) else draw(size) for size in shape)
    values = draw(search.floats(lengths, torch_dtype(vocabulary.float_dtype(dtype)), extreme=extreme))
    values, layout = layouts.fitted(values, "contiguous" if contiguous else draw(st.sampled_from(vocabulary.LAYOUTS)))
    return values if layout is None else Placed(values, layout, "cpu").tensor
