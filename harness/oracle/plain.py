"""Runs a reference with no bounds, and can count the elements that it keeps."""

import math
import weakref
from typing import Any

import numpy as np
import torch

from ..numerics.formats import CPU
from . import large_results
from .call import map_tensors, tensors_in
from .draws import same_everywhere
from .findings import Observer
from .private import Op
from .roundoff import Roundoff
from .rules.linear import MATRIX_PRODUCTS, shape_of_product
from .tracker import Args, Kwargs, Tracker

_FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_FACTORIES = ("zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty")
# The argument that is about as large as an op's results.
_AS_LARGE = {
    "native_layer_norm": "input",
    "_weight_norm_interface": "v",
    "nll_loss_forward": "target",
    "gather": "index",
    "copy": "self",
    "index_put": "self",
    "index_add": "self",
    "scatter": "self",
    "scatter_add": "self",
    _FUSED_ATTENTION: "query",
}


class TooLarge(BaseException):
    """Not an `Exception`, so that no reference can swallow it."""


class Unbounded(Tracker):
    """Of the `roundoff`, only the precision counts, and the tested dtype, whose neighbours `nextafter` gives."""

    def __init__(self, roundoff: Roundoff, device: torch.device = CPU) -> None:
        super().__init__(roundoff, Observer(), device=device)

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return large_results.run(op, args, kwargs)


class PlainRun(Unbounded):
    """Raises `TooLarge` in place of an op that would take the live elements beyond `limit`.

    Given `masks_are_high`, all elements of a dropout's mask are alike, so that runs on different rows can be compared.
    """

    def __init__(self, limit: int, device: torch.device = CPU, *, masks_are_high: bool | None = None) -> None:
        super().__init__(Roundoff.at("fp32", torch.float32), device)
        self._limit, self._masks_are_high = limit, masks_are_high
        self.has_masks = False  # it has replaced one
        self.live = 0
        self.peak = 0  # the most elements that were alive at one time, beside the inputs
        self.largest = 0  # of the tensors that it made
        self.made = 0  # the elements of all of those

    def handle(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.name != _FUSED_ATTENTION:
            return super().handle(op, args, kwargs)
        if args[1].shape[:-1] != args[2].shape[:-1]:
            # The search for rows tries such shapes, and torch would read and write outside the shorter tensor.
            raise ValueError("attention needs as many values as keys")
        # It is tagged as random, though it has no dropout.
        return self._compute(op, args, kwargs)

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self.live + self._foreseen(op, args, kwargs) > self._limit:
            raise TooLarge
        result = super()._compute(op, args, kwargs)
        for out in tensors_in(result):
            elements = out.numel() * (2 if out.is_complex() else 1)
            self.live += elements
            self.made += elements
            self.largest = max(self.largest, elements)
            weakref.finalize(out.untyped_storage(), self._release, elements)
        self.peak = max(self.peak, self.live)
        if self.live > self._limit:
            raise TooLarge
        return result

    def _random(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        is_high = self._masks_are_high
        if is_high is None or (result := same_everywhere(op, args, kwargs, is_high=is_high)) is None:
            return super()._random(op, args, kwargs)
        self.has_masks = True
        return result

    def _release(self, elements: int) -> None:
        self.live -= elements

    def _foreseen(self, op: Op, args: Args, kwargs: Kwargs) -> int:
        """The elements that the op is about to make, or 0 if they are sure to be few or depend on values."""
        operands = tensors_in([*args, *kwargs.values()])
        # No op makes more than an outer product does, unless its other arguments give the size.
        most = 1
        for operand in operands:
            most *= max(operand.numel(), 1)
        # The meta device would import torch's compiler, which takes seconds, so the commonest ops are spared it.
        if op.is_pointwise and operands:
            return math.prod(np.broadcast_shapes(*(operand.shape for operand in operands)))
        if op.name in MATRIX_PRODUCTS:
            return math.prod(shape_of_product(operands))
        if op.name in _AS_LARGE:
            return int(op.bind(args, kwargs)[_AS_LARGE[op.name]].numel())
        if op.name in ("cat", "stack"):
            return sum(operand.numel() for operand in operands)
        if op.name in _FACTORIES:
            return int(math.prod(op.bind(args, kwargs)["size"]))
        if op.name == "repeat":
            return int(args[0].numel() * math.prod(args[1]))
        if most <= self._limit and not {"size", "repeats"} & set(op.parameters):
            return 0
        on_meta = {name: map_tensors(lambda tensor: tensor.to("meta"), value) for name, value in kwargs.items()}
        if "device" in op.parameters:
            on_meta["device"] = torch.device("meta")
        try:
            result = op.run(*map_tensors(lambda tensor: tensor.to("meta"), args), **on_meta)
        except Exception:
            return 0
        return sum(out.numel() for out in tensors_in(result))
