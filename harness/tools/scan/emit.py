"""A model's distinct ops, as a case file."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module
from torch.overrides import resolve_name

from ...errors import CaseError, Problem
from ...numerics.formats import dtype_name
from ...reports.files import prepare_folder
from ...results.run import replace_file
from ...spec.case import display_path
from ...spec.text import as_yaml
from . import trees
from .sites import Arguments, function_name

FILE = "scanned.yaml"
_IN_PLACE = re.compile(r"(?<=[a-z0-9])_$|(?<=\.__)i(?=(add|sub|mul|truediv|pow)__)")


class _Unwritable(Exception):
    pass


class Emitter:
    def __init__(self, model: Module, folder: Path, dtype: torch.dtype, *, tensors: bool, backward: bool) -> None:
        if (folder / FILE).exists():
            raise CaseError([Problem(f"{display_path(folder / FILE)} exists; remove it first", ("--emit-cases",))])
        try:
            prepare_folder(folder)
        except CaseError as error:
            raise CaseError(replace(problem, path=("--emit-cases",)) for problem in error.problems) from None
        self._model, self._folder, self._dtype, self._tensors, self._backward = model, folder, dtype, tensors, backward
        self._cases: dict[str, dict[str, Any]] = {}
        self._seen: set[str] = set()
        self._counts: Counter[str] = Counter()
        self.left_out: dict[str, None] = {}

    def add(self, function: Callable[..., Any], arguments: Arguments) -> None:
        name, op = function_name(function), resolve_name(function)
        signature = repr((op, trees.mapped(lambda tensor: (tuple(tensor.shape), tensor.dtype), arguments)))
        if signature in self._seen:
            return
        self._seen.add(signature)
        args, kwargs = arguments
        if "dropout" in name:
            return
        inputs: dict[str, Tensor] = {}
        keywords = {key: value for key, value in kwargs.items() if isinstance(value, Tensor) and key != "out"}
        others = {key: value for key, value in kwargs.items() if key not in (*keywords, "inplace", "out")}
        try:
            call, plain = _written(args, inputs), {key: _written(value, None) for key, value in others.items()}
        except _Unwritable:
            op = None
        if op is None or not call:
            self.left_out[name] = None
            return
        self._counts[name] += 1
        case = f"scanned_{name}_{self._counts[name]}"
        specs = {key: self._input(case, key, tensor) for key, tensor in (inputs | keywords).items()}
        specs |= {key: {**specs[key], "keyword": True} for key in keywords}
        keys = {"op": _IN_PLACE.sub("", op), "inputs": specs, "call": call, **({"args": plain} if plain else {})}
        # At real shapes, every suite and layout would take hours.
        effort = {"values": ["normal"], "layouts": "contiguous", "backward": self._backward}
        asked = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
        keys |= {"outputs": {"out": {"dtype": dtype_name(asked[0])}}} if asked else {}
        # As much as the scan itself allows.
        keys |= {"intermediates": "low"} if self._dtype.itemsize == 2 else {}
        self._cases[case] = keys | {"dtypes": dtype_name(self._dtype)} | effort

    def _input(self, case: str, key: str, tensor: Tensor) -> dict[str, Any]:
        """Indices, masks and running statistics have a domain that drawn values would leave, so they are stored."""
        is_fixed = not tensor.is_floating_point() or any(tensor is buffer for buffer in self._model.buffers())
        is_fixed = is_fixed or bool((tensor <= torch.finfo(tensor.dtype).min).any())
        spec: dict[str, Any] = {"shape": list(tensor.shape)}
        if is_fixed or self._tensors:
            spec["file"] = f"{case}.{key}.safetensors"
            save_file({key: tensor.detach().cpu().contiguous().clone()}, self._folder / spec["file"])
        if tensor.is_floating_point():
            spec |= {"dtype": dtype_name(tensor.dtype)} if tensor.dtype != self._dtype else {}
            spec |= {"grad": False} if is_fixed else {}
        return spec

    def write(self) -> None:
        replace_file(self._folder / FILE, as_yaml(self._cases))


def _written(value: Any, inputs: dict[str, Tensor] | None) -> Any:
    """As YAML says it. Each tensor joins `inputs`, and its name stands in for it."""
    if isinstance(value, Tensor) and inputs is not None and not value.is_complex():
        inputs[name := f"x{len(inputs)}"] = value
        return name
    if isinstance(value, list | tuple):
        return [_written(item, inputs) for item in value]
    if isinstance(value, torch.dtype) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise _Unwritable
