"""The Hypothesis strategies of `harness hunt`, for your own tests."""

from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from ..inputs import search
from ..inputs.search import sizes
from ..numerics.formats import torch_dtype
from ..spec import vocabulary
from ..spec.layouts import LAYOUTS, fitted, layout_of
from ..subjects.guards import GuardedCopy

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
    name = "contiguous" if contiguous else draw(st.sampled_from(list(LAYOUTS)))
    layout = layout_of(name, lengths)
    return values if layout is None else GuardedCopy(fitted(values, name), layout, "cpu").tensor
