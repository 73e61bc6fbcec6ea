"""A run of an op's subject at full size, of which only some rows are judged."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..inputs.rows import Rows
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
        self._kept: dict[str, tuple[OutputKey, Tensor]] = {}

    def backward(self, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return super().backward({name: self._for_all_rows(name, values) for name, values in upstream.items()})

    def trial_backward(self, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return super().trial_backward({name: self._for_all_rows(name, values) for name, values in upstream.items()})

    def _for_all_rows(self, name: str, values: Tensor) -> Tensor:
        key, rows, cut = output_key(name), self._rows, self._rows.cut
        if cut.dim_of(key) is None:
            return values
        if rows.repeats_upstream:
            return rows.repeated_for_all(key, values)
        return cut.put(key, values.new_zeros(self._live[name].shape), rows.indices, values)

    def results_of(self, indices: Tensor) -> dict[str, Tensor]:
        """Other rows of the outputs and gradients that it has returned, if every row had an upstream gradient."""
        cut = self._rows.cut
        return {name: cut.of_result(key, out, indices).to(self._judged_on) for name, (key, out) in self._kept.items()}

    def nonfinite_row(self) -> int | None:
        """Another row that has a NaN or an infinity in what was returned. If it can, one that is not to be judged."""
        others = self._is_nonfinite.index_fill(0, self._indices, False)
        unjudged = others.index_fill(0, self._rows.chosen.to(self._judged_on), False)
        for found in (unjudged, others):
            if found.any():
                return int(found.byte().argmax())
        return None

    def _fetched(self, key: OutputKey, tensor: Tensor) -> Tensor:
        cut, tensor = self._rows.cut, tensor.detach()
        self._require_rows(key, tensor)
        if not cut.separates(key) and self._rows.repeats_upstream:
            return super()._fetched(key, tensor)
        if not cut.separates(key):
            return super()._fetched(key, cut.of_result(key, tensor, self._rows.indices))
        is_small_float = tensor.is_floating_point() and tensor.element_size() == 1
        if tensor.is_floating_point() and not is_small_float and tensor.numel():
            self._is_nonfinite |= ~self._finite_rows(key, tensor).to(self._judged_on)
        if self._rows.repeats_upstream and not is_small_float and tensor.numel():
            self._kept[str(key)] = key, tensor
        return cut.of_result(key, tensor, self._rows.indices).to(self._judged_on)

    def _require_rows(self, key: OutputKey, tensor: Tensor) -> None:
        cut = self._rows.cut
        lengths: dict[int, int] = {}
        if (dim := cut.dim_of(key)) is not None:
            lengths[dim] = cut.span_of(key)
        if cut.batch is not None and (dim := cut.batch.dim_of(key)) is not None:
            lengths[dim] = cut.batch.length * lengths.get(dim, cut.batch.width_of(key))
        for dim, length in lengths.items():
            if tensor.dim() <= dim or tensor.shape[dim] != length:
                raise ValueError(f"{key} has shape {list(tensor.shape)}, where dimension {dim} should be {length} long")

    def _finite_rows(self, key: OutputKey, tensor: Tensor) -> Tensor:
        """By each row's extremes, which takes no copy of the tensor."""
        cut, found = self._rows.cut, []
        others = [dim for dim in range(tensor.dim()) if dim != cut.dim_of(key)]
        for first_row in range(0, cut.length, cut.inner.length):
            entry = cut.without_spare(key, cut.entry_of(key, tensor, first_row))
            found.append(entry.amax(others).isfinite() & entry.amin(others).isfinite() if others else entry.isfinite())
        return torch.cat(found).view(cut.length, -1).all(1)
