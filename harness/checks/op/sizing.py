"""How much work a case's reference has at some sizes, found without computing it."""

import torch
from torch import Tensor

from ...inputs.draw import takes_suite
from ...inputs.sample import assemble
from ...inputs.schedule import ModuleAt, as_given
from ...inputs.where import Where
from ...numerics.formats import torch_dtype
from ...oracle.sizing import largest_tensor
from ...spec import grid
from ...spec.case import Case
from .reference import OpReference

# Keeps a module that was built without values from being reused for a real sample.
_SIZING = {"sizing only": True}


def work_at(case: Case, reference: OpReference, module_at: ModuleAt, point: grid.Point) -> tuple[int, bool]:
    """The size of the largest tensor that the reference takes or makes at `point`, and whether it ran to its end."""
    values: dict[str, Tensor | list[Tensor]] = {}
    for name, spec in case.inputs.items():
        is_float = takes_suite(spec) or (spec.integers is None and spec.dtype is None)
        dtype = torch.float64 if is_float else torch_dtype(spec.dtype or "int64")
        shape = grid.shape_of(spec.shape, point.names) if spec.shape is not None else ()
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        values[name] = tensor if spec.count is None else [tensor] * grid.size_of(spec.count, point.names)

    def run() -> None:
        names = {**point.names, **_SIZING}
        with torch.device("meta"):
            module = module_at(names)
            reference.module(names)
        sample = assemble(case, Where(), names, as_given(case.inputs, values), module, _on_meta)
        reference(sample, sample.tensors)

    elements, completed = largest_tensor(run)
    return max([elements, *grid.input_elements(case, point.names)]), completed


def _on_meta(name: str, tensor: Tensor, is_parameter: bool) -> Tensor:
    return tensor.to("meta", torch.float64 if tensor.is_floating_point() else tensor.dtype)
