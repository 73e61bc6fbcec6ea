"""The members of the ensemble. Each runs the reference, and errs in its steps as a correct kernel might.

They come in pairs, which make the same errors with opposite signs.
"""

import math
import random
import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..numerics.formats import Array, Format
from ..numerics.pieces import pieces_of
from . import private
from .call import Call, Errors, tensors_in
from .decompositions import decomposition
from .findings import Observer
from .partial_sums import PartialSum
from .private import Op
from .roundoff import Roundoff
from .rules import Rule, movement, ordering, resampling
from .rules.registry import EXACT, rule_for
from .tracker import Args, Kwargs, Tracker

_BY_ROWS = re.compile("softmax|layer_norm|rms_norm")


class Emulator(Tracker):
    """`opposite` is the first run of its pair."""

    magnified = 1.0  # how many times too large its errors are

    def __init__(self, roundoff: Roundoff, scalar_slack: float, seed: int, opposite: "Emulator | None") -> None:
        super().__init__(roundoff, Observer(), scalar_slack)
        self._seed, self._opposite = seed, opposite
        self.is_faithful = True  # unless an op has steps that it cannot see, such as a rounded coordinate


class Rounder(Emulator):
    """Rounds each step to 16 bits. Its magnified errors reach every decision that could fall the other way."""

    magnified = 3.0

    def __init__(self, roundoff: Roundoff, scalar_slack: float, seed: int, opposite: Emulator | None) -> None:
        super().__init__(roundoff, scalar_slack, seed, opposite)
        self._rng = random.Random(seed)
        self.errors: list[NDArray[np.int8]] = []  # of each step, in 254ths of an ulp

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        rule = rule_for(op)
        result = op.run(*args, **kwargs)
        outputs = tensors_in(result)
        if rule in (ordering.selection, ordering.windowed_selection) and not kwargs.get("stable"):
            self._break_ties(op, args, kwargs, outputs[-1])
        if self.marker is not None and op.name == "clone" and result.dtype == torch.float64:
            self._round(result, self.marker)
        operands = tensors_in([*args, *kwargs.values()])
        if outputs and (addition := self._addition(op, kwargs, operands, outputs[0])) is not None:
            values = result.detach().numpy()
            for rounding in addition.needless:
                values -= rounding
            self._sums.keep(result, PartialSum(addition.terms, self._change_by_rounding(result)))
            return result
        if rule in EXACT or not any(out.dtype == torch.float64 for out in outputs):
            return result
        if (bias := _bias_of(op, args, kwargs, outputs[0])) is not None:
            self._round_without(outputs[0], bias)
        formula = None if rule or op.written or op in self._decomposing else decomposition(op)
        is_opaque = rule is None and decomposition(op) is None and not op.is_pointwise
        if is_opaque or (rule is not None and rule.__module__ == resampling.__name__):
            self.is_faithful = False
        stepwise = NotImplemented if formula is None else self._decompose(op, formula, args, kwargs)
        mirrors = [] if stepwise is NotImplemented else tensors_in(stepwise)
        for position, out in enumerate(outputs):
            if len(mirrors) == len(outputs) and mirrors[position].numel() == out.numel():
                out.copy_(mirrors[position].reshape(out.shape))
            elif out.dtype == torch.float64:
                self._round(out, self.roundoff.tested)
        return result

    def _break_ties(self, op: Op, args: Args, kwargs: Kwargs, indices: Tensor) -> None:
        """A kernel may pick any of several equal values, so the two runs of a pair pick different ones."""
        source = args[0].detach()
        if source.dtype != torch.float64 or private.in_backward():
            return
        noise = torch.rand(source.shape, generator=torch.Generator().manual_seed(self._seed), dtype=torch.float64)
        nudge = noise * (source.abs().clamp(max=1e300) * 2.0**-40 + 1e-300)
        nudged = source + nudge if self._opposite is None else source - nudge
        indices.copy_(tensors_in(op.run(nudged, *args[1:], **kwargs))[-1])

    def _round_without(self, out: Tensor, bias: Tensor) -> None:
        """A kernel may store a product before it adds the bias. Where the two cancel, that can flip a ReLU."""
        values = out.detach().numpy()
        values += self._change_by_rounding(out.detach() - bias.detach())

    def _change_by_rounding(self, out: Tensor) -> Array:
        """Rounds `out` to the tested dtype, and gives what that added to it."""
        change = np.empty_like(out.detach().numpy())
        self._round(out, self.roundoff.tested, change)
        return change

    def _round(self, out: Tensor, fmt: Format, change: Array | None = None) -> None:
        """On a randomly stretched grid, each pair errs in its own way, and equal values alike."""
        # Through NumPy, so that autograd sees no write.
        values = out.detach().numpy()
        stretch = 2 ** self._rng.random()
        step = len(self.errors)
        earlier = self._opposite.errors[step : step + 1] if isinstance(self._opposite, Rounder) else []
        # The shapes differ once a decision has sent, say, a token to another expert.
        is_mirror = bool(earlier) and earlier[0].shape == values.shape
        errors = np.asarray(-earlier[0]) if is_mirror else np.empty_like(values, np.int8)
        self.errors.append(errors)
        arrays = (values, errors) if change is None else (values, errors, change)
        for piece, error, *moved in pieces_of(*arrays):
            places = piece * (1 / stretch)
            gaps = fmt.ulp(places, stretch)
            if not is_mirror:
                np.divide(piece, gaps, out=places)
                np.subtract(np.rint(places), places, out=places)
                places *= 254
                error[:] = places
                if not -fmt.max <= piece.min() <= piece.max() <= fmt.max:
                    error[~(np.abs(piece) <= fmt.max)] = 0
            gaps *= error
            gaps *= self.magnified / 254
            piece += gaps
            if moved:
                moved[0][:] = gaps


def _bias_of(op: Op, args: Args, kwargs: Kwargs, out: Tensor) -> Tensor | None:
    """What a matmul or a convolution adds to its product, in a shape that broadcasts."""
    bias: Tensor | None = None
    if op.name in ("addmm", "addmv", "baddbmm", "addbmm") and kwargs.get("beta", 1) == 1:
        bias = args[0]
    elif op.name == "convolution" and args[2] is not None:
        bias = args[2].reshape(-1, *[1] * (out.dim() - 2))
    return bias


class Shaker(Emulator):
    """Adds random noise of each op's own bound. It serves where the errors within an op count, as in fp32."""

    def __init__(self, roundoff: Roundoff, scalar_slack: float, seed: int, opposite: Emulator | None) -> None:
        super().__init__(roundoff, scalar_slack, seed, opposite)
        self._rng = np.random.default_rng(seed)

    def _keep(self, call: Call, out: Tensor, error: Tensor | None) -> None:
        is_complex = any(tensor.is_complex() for tensor in (*call.data, *call.outputs))
        if (self._decomposing and not is_complex) or not (out.is_floating_point() or out.is_complex()):
            self.shadow.put(out, error)
        elif error is not None:
            self._shake(out, error.numpy(force=True), by_rows=bool(_BY_ROWS.search(call.op.name)))

    def _shake(self, out: Tensor, bound: Array, *, by_rows: bool) -> None:
        # Through NumPy, so that autograd sees no write.
        values = (torch.view_as_real(out) if out.is_complex() else out).detach().numpy()
        shake = self._uniform(*values.shape)
        if by_rows and values.ndim:
            # A row shares the error of its sum, as a shift or as a factor, and a later sum does not average that out.
            shift, factor = self._uniform(2, *values.shape[:-1], 1)
            shake += (shift + factor * np.sign(values)) / 2
        if not math.isfinite(bound.max(initial=0.0)):
            bound = np.where(np.isinf(bound), np.nan, bound)
        shake *= bound[..., None] if out.is_complex() else bound
        values += shake

    def _uniform(self, *shape: int) -> Array:
        values = self._rng.uniform(-1.0, 1.0, shape)
        return values if self._opposite is None else np.negative(values, out=values)

    def _complex_errors(self, call: Call, rule: Rule | None) -> Errors:
        """Only the op's own roundoff. Its operands' noise shows how it magnifies errors."""
        if rule in (movement.factory, movement.moved, movement.cast):
            return []
        return [
            _complex_step(call, out) if out.is_floating_point() or out.is_complex() else None for out in call.outputs
        ]


def _complex_step(call: Call, out: Tensor) -> Tensor:
    roundoff, size = call.roundoff, out.abs().double()
    error = roundoff.local(size, 4)
    if call.op.is_pointwise or not out.numel():
        return error
    # A transform spreads its error evenly over its result.
    is_fft = call.op.name.startswith("_fft")
    dims = list(call.named["dim"]) if is_fft else list(range(out.dim()))
    longest = max((length for tensor in call.data for length in tensor.shape), default=1)
    steps = math.log2(2 * longest) if is_fft else 1 + math.sqrt(longest) / 2
    rms = size.square().mean(dims, keepdim=True).sqrt() if dims else size
    return error + (roundoff.u + roundoff.us) * steps * rms
