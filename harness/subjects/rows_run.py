"""A run of an op's subject at full size, of which only some rows are judged."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..inputs.rows import Rows, positions, take_rows
from ..inputs.sample import Sample
from ..plan.check import OutputKey, output_key
from .op_run import Forward, OpRun


class RowsRun(OpRun):
    """It returns only those rows, and takes an upstream gradient only for them."""

    def __init__(self, whole: Sample, rows: Rows, device: str, judged_on: str, forward: Forward, junk: int = 0) -> None:
        # The caller's strides need not hold an upstream gradient that is zero in most rows.
        whole = replace(whole, upstream=replace(whole.upstream, own_layouts={}))
        super().__init__(whole, device, judged_on, forward, junk)
        self._rows, self._indices = rows, rows.indices.to(judged_on)
        self._is_nonfinite = torch.zeros(rows.cut.length, dtype=torch.bool, device=judged_on)

    def backward(self, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        padded = dict(upstream)
        for name, values in upstream.items():
            key, cut = output_key(name), self._rows.cut
            if (dim := cut.dim_of(key)) is None:
                continue
            if self._rows.repeats_upstream:
                padded[name] = cut.of_result(key, values, torch.arange(cut.length) % len(self._indices))
            else:
                at = positions(self._indices, cut.width_of(key))
                padded[name] = values.new_zeros(self._live[name].shape).index_copy_(dim, at, values)
        return super().backward(padded)

    def nonfinite_row(self) -> int | None:
        """Another row that has a NaN or an infinity in what was returned. If it can, one that is not to be judged."""
        others = self._is_nonfinite.index_fill(0, self._indices, False)
        unjudged = others.index_fill(0, self._rows.chosen.to(self._judged_on), False)
        for found in (unjudged, others):
            if found.any():
                return int(found.byte().argmax())
        return None

    def _fetched(self, key: OutputKey, tensor: Tensor) -> Tensor:
        cut = self._rows.cut
        if (dim := cut.dim_of(key)) is None:
            return super()._fetched(key, tensor)
        width = cut.width_of(key)
        length = cut.length * width
        if tensor.dim() <= dim or tensor.shape[dim] != length:
            raise ValueError(f"{key} has shape {list(tensor.shape)}, where dimension {dim} should be {length} long")
        tensor = tensor.detach()
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
            self._is_nonfinite |= ~_finite_rows(tensor, dim).view(-1, width).all(1).to(self._judged_on)
        return take_rows(tensor, dim, self._indices, width).to(self._judged_on)


def _finite_rows(tensor: Tensor, dim: int) -> Tensor:
    """By each row's extremes, which takes no copy of the tensor."""
    others = [other for other in range(tensor.dim()) if other != dim]
    if not others:
        return tensor.isfinite()
    return tensor.amax(others).isfinite() & tensor.amin(others).isfinite()
