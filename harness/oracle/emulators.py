"""The members of the ensemble. Each runs the reference, and errs in its steps as a correct kernel might.

They come in pairs, which make the same errors with opposite signs.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.scaling import Elements, clipped_off, usual_scales
from ..spec.quantisation import Quantisation
from . import large_results, ties
from .blocks import matching_views
from .call import Call, Errors, map_tensors, tensors_in
from .decompositions import decomposition
from .findings import Observer
from .noise import Noise
from .partial_sums import PartialSum
from .private import Function, Op
from .rounding import Roundings
from .roundoff import Roundoff
from .rules import Rule, decisions, linear, movement, ordering, resampling, scattering
from .rules.registry import EXACT, rule_for
from .stepwise import STEPWISE
from .tipping import Tipping
from .tracker import Args, Kwargs, Tracker

_BY_ROWS = re.compile("softmax|layer_norm|rms_norm")
# Saturation is the same in every kernel that has it. The statistics allow twice the emulated error, so this covers it.
_CLIPPED_SHARE = 0.6


class Emulator(Tracker):
    """`opposite` is the first run of its pair. One that `is_alone` has no second."""

    magnified = 1.0  # how many times too large its errors are

    def __init__(
        self, roundoff: Roundoff, scalar_slack: float, seed: int, opposite: "Emulator | None", *, is_alone: bool = False
    ) -> None:
        super().__init__(roundoff, Observer(), scalar_slack)
        self._seed, self._opposite, self._noise = seed, opposite, Noise(seed)
        self._expects_decisions = False
        self._tipping: Tipping | None = None
        self.is_faithful = True  # unless an op has steps that it cannot see, such as a rounded coordinate
        # A real kernel may select what no emulated one does. A tensor spares the wait for a device.
        self.may_miss_choices: Tensor | bool = False
        self.may_miss_rows = False  # those choices may move other rows than its own do

    def expect_decisions(self, turn: int | None) -> None:
        """Call it for both runs of a pair. With a `turn`, the second takes some close ones the other way."""
        self._expects_decisions = True
        if turn is not None:
            first = None if self._opposite is None else self._opposite._tipping
            self._tipping = Tipping(self._eps, first, turn)

    @property
    def _eps(self) -> float:
        """Of a format whose roundings are as large as its errors."""
        raise NotImplementedError

    @property
    def _gain(self) -> float:
        """Of the noise that it adds."""
        return self.magnified if self._opposite is None else -self.magnified

    def saw_cancelling(self, gradient: Tensor) -> None:
        # Two kernels in three are fused ones, and the third follows autograd.
        if self._seed % 3 != 2:
            gradient.zero_()
            self._sums.forget([gradient])

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        result = self._with_errors(op, args, kwargs)
        if isinstance(result, Tensor) and not self._decomposing and self.in_backward():
            self._add_noise_of_row_sums(op, args, result)
        return result

    def _with_errors(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return super()._compute(op, args, kwargs)

    def _add_noise_of_row_sums(self, op: Op, args: Args, out: Tensor) -> None:
        if (missing := self._row_sums.missing_noise(op, args, out)) is None:
            return
        noise = missing.drawn(self._noise, self._eps).mul_(self._gain)
        if missing.factor is None:
            out.data.add_(noise)
        else:
            out.data.addcmul_(noise, missing.factor.detach())

    def _without_ties(self, source: Tensor, dim: int | None, crowded: Tensor | None = None) -> Tensor:
        return ties.without_ties(source, dim, self._seed, is_reversed=self._opposite is not None, crowded=crowded)

    def _add_noise(self, out: Tensor, deviation: Tensor) -> None:
        out.data.addcmul_(self._noise.standard(out.shape, out), deviation, value=self._gain)


class Rounder(Emulator):
    """Rounds each step to 16 bits. Its magnified errors reach every decision that could fall the other way."""

    magnified = 3.0

    def __init__(
        self, roundoff: Roundoff, scalar_slack: float, seed: int, opposite: Emulator | None, *, is_alone: bool = False
    ) -> None:
        super().__init__(roundoff, scalar_slack, seed, opposite)
        of_opposite = opposite._roundings if isinstance(opposite, Rounder) else None
        self._roundings: Roundings = Roundings(seed, self.magnified, of_opposite, is_alone=is_alone)

    @property
    def _eps(self) -> float:
        return self.roundoff.tested.eps

    def handle(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """A closed form may stand in for an op's expansion in a bound, but it has no steps to round."""
        if op.expansion is None:
            return super().handle(op, args, kwargs)
        with self:
            return op.expansion(*args, **kwargs)

    def stored(self, values: Tensor) -> Tensor:
        return self._rounded(values.clone()) if values.dtype == self.precision else values

    def _with_errors(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self.is_wide:
            result = op.run(*args, **kwargs)
            for out in tensors_in(result)[:1]:
                self._gate_noise(op, args, out)
            return result
        rule = rule_for(op)
        operands = tensors_in([*args, *kwargs.values()])
        formula = None if rule or op.written or op in self._decomposing else decomposition(op)
        if formula is not None and (result := self._by_steps_alone(op, formula, args, kwargs, operands)) is not None:
            return result
        result = large_results.run(op, args, kwargs)
        outputs = tensors_in(result)
        if self._keeps_count(op, operands, outputs):
            return result
        if self._expects_decisions and (op.shows_values or op.name in ("topk", "sort")):
            self._expect_moved_rows()
        if rule in (ordering.selection, ordering.windowed_selection):
            self._select_again(op, args, kwargs, outputs[-1])
        elif self._tipping is not None and op.name in decisions.COMPARISONS:
            self._tipping.tip_comparison(args, result)
        elif self._tipping is not None and op.name == "relu" and result.dtype == self.precision:
            self._tipping.tip_relu(args[0], result)
        if outputs and (noise := self._gate_noise(op, args, outputs[0])) is not None:
            self._add_noise(outputs[0], noise * self._eps)
        if self.marker is not None and op.name == "clone" and result.dtype == self.precision:
            self._round_marked(result.data, self.marker)
        if outputs and (addition := self._addition(op, kwargs, operands, outputs[0])) is not None:
            for rounding in addition.needless:
                result.data.sub_(rounding)
            self._sums.keep(result, PartialSum(addition.terms, self._change_by_rounding(result)))
            return result
        is_exact = rule in EXACT or scattering.only_picks(rule, args)
        if is_exact or not any(out.dtype == self.precision for out in outputs):
            return result
        if linear.adds_into(op, rule):
            return self._rounded_where_changed(result, args[0])
        if (product := linear.without_bias(op, args, kwargs, outputs[0])) is not None:
            # A kernel may store a product before it adds the bias. Where the two cancel, that can flip a ReLU.
            outputs[0].data.add_(self._change_by_rounding(product))
        is_opaque = rule is None and decomposition(op) is None and not op.is_pointwise
        is_opaque = is_opaque and not _is_triangular_system(op, args)
        if is_opaque or (rule is not None and rule.__module__ == resampling.__name__):
            self.is_faithful = False
        stepwise = NotImplemented if formula is None else self._decompose(op, formula, args, kwargs)
        mirrors = [] if stepwise is NotImplemented else tensors_in(stepwise)
        for position, out in enumerate(outputs):
            if len(mirrors) == len(outputs) and mirrors[position].numel() == out.numel():
                out.copy_(mirrors[position].reshape(out.shape))
            elif out.dtype == self.precision:
                self._rounded(out)
        return result

    def _round_marked(self, values: Tensor, marked: Format | Quantisation) -> None:
        if isinstance(marked, Format):
            self._roundings.apply(values, marked)
            return
        if marked.scale == "e8m0":
            share = _CLIPPED_SHARE * self.magnified
            values.add_(clipped_off(values, marked), alpha=share if self._opposite is None else -share)
        scales = usual_scales(values, marked)
        self._roundings.apply(values.div_(scales), Elements.named(marked.elements).fmt)
        values.mul_(scales)

    def _by_steps_alone(self, op: Op, formula: Function, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> Any:
        """None unless the results are sure to be contiguous. Then the op need not run, just to show their strides."""
        if not operands or not all(one.dtype == self.precision and one.dim() and one.numel() for one in operands):
            return None
        is_contiguous = all(one.is_contiguous() for one in operands)
        if op.name in STEPWISE and (is_contiguous or not op.is_pointwise):
            self._sums.forget(operands)
            return STEPWISE[op.name](self._rounded, *map_tensors(Tensor.contiguous, args), **kwargs)
        if not (op.is_pointwise and op.returns == 1 and is_contiguous):
            return None
        # The formula's additions are no part of a sum outside it.
        self._sums.forget(operands)
        if not isinstance(result := self._decompose(op, formula, args, kwargs), Tensor):
            return None
        self._sums.forget([result])
        is_own = all(result.untyped_storage() is not one.untyped_storage() for one in operands)
        return result.contiguous() if is_own else result.clone(memory_format=torch.contiguous_format)

    def _expect_moved_rows(self) -> None:
        self._roundings.errors.rows_may_move = True
        if self._tipping is not None:
            self._tipping.operands.rows_may_move = True

    def _select_again(self, op: Op, args: Args, kwargs: Kwargs, indices: Tensor) -> None:
        source = args[0].detach()
        if source.dtype != torch.float64 or self.in_backward():
            return
        dim = op.bind(args, kwargs).get("dim")
        may_tie = rule_for(op) is ordering.selection and source.numel() > 1 and indices.numel() > 0
        # One pair is enough to find that out.
        if self._seed == 1 and may_tie and not kwargs.get("stable"):
            self.may_miss_choices |= ties.crowded_rows(source, indices, dim).any()
        if self._tipping is not None:
            source = self._tipping.reordered(op, args, kwargs)
        elif kwargs.get("stable"):
            return
        if not kwargs.get("stable"):
            source = self._without_ties(source, dim)
        indices.copy_(tensors_in(op.run(source, *args[1:], **kwargs))[-1])

    def _rounded_where_changed(self, out: Tensor, before: Tensor) -> Tensor:
        """A loop over experts adds to a few rows at a time, and does not round the others again."""
        change = torch.empty_like(out)
        self._roundings.apply(out.detach().clone(), self.roundoff.tested, change)
        out.data.add_(change.masked_fill_(out == before, 0.0))
        return out

    def _change_by_rounding(self, out: Tensor) -> Tensor:
        """Rounds `out` to the tested dtype, and gives what that added to it."""
        change = torch.empty_like(out)
        self._roundings.apply(out.data, self.roundoff.tested, change)
        return change

    def _rounded(self, out: Tensor) -> Tensor:
        # Through `data`, so that autograd sees no write.
        self._roundings.apply(out.data, self.roundoff.tested)
        return out


def _is_triangular_system(op: Op, args: Args) -> bool:
    """A chunked delta rule solves one. Its kernels do that in fp32, and round only the result."""
    if op.name == "linalg_inv_ex":
        return not (args[0].triu(1).any() and args[0].tril(-1).any())
    return op.name in ("linalg_solve_triangular", "triangular_solve")


class Shaker(Emulator):
    """Adds random noise of each op's own bound. It serves where the errors within an op count, as in fp32."""

    @property
    def _eps(self) -> float:
        # Its noise fills a whole bound, and a rounding's only half an ulp.
        return 3 * (self.roundoff.u + self.roundoff.us)

    def _keep(self, call: Call, out: Tensor, error: Tensor | None) -> None:
        is_complex = any(tensor.is_complex() for tensor in (*call.data, *call.outputs))
        selects = out.dtype == torch.int64 and self._selects(call)
        # Where there are many ties, no run takes the same mix of choices as a kernel.
        self.may_miss_choices |= selects and self._seed > 0
        if selects and error is not None and self._breaks_ties(call, out, error):
            self.shadow.put(out, None)
        elif (self._decomposing and not is_complex) or not (out.is_floating_point() or out.is_complex()):
            self.shadow.put(out, error)
        elif error is not None:
            self._shake(out, error, by_rows=bool(_BY_ROWS.search(call.op.name)))

    def _selects(self, call: Call) -> bool:
        """Among floats, in a step of the forward."""
        is_selection = rule_for(call.op) in (ordering.selection, ordering.windowed_selection)
        return is_selection and call.args[0].dtype == torch.float64 and not (self._decomposing or call.backward)

    def _breaks_ties(self, call: Call, indices: Tensor, doubt: Tensor) -> bool:
        """If it can, it picks these anew. Left in doubt, they would leave every sum that follows without a bound.

        The first pair needs no margin for other choices, since it cannot fail a kernel alone.
        """
        source, dim = call.args[0], call.named.get("dim")
        if not call.exact([source, *call.addresses]) or source.isnan().any():
            return False
        crowded = None
        if rule_for(call.op) is ordering.selection:
            crowded = ties.crowded_rows(source.detach(), indices, dim)
            self.may_miss_rows |= self._seed > 0 and bool(crowded.any())
        # How many values tie in a window is not known. Zeros come from a ReLU, which gives none of them a gradient.
        elif self._seed and ((doubt > 0) & (call.out != 0)).any():
            return False
        indices.copy_(call.rerun(self=self._without_ties(source.detach(), dim, crowded))[-1])
        return True

    def _shake(self, out: Tensor, bound: Tensor, *, by_rows: bool) -> None:
        # Through `data`, so that autograd sees no write.
        values, bound = out.data, bound.expand(out.shape)
        if out.is_complex():
            values = torch.view_as_real(values)
            bound = bound.unsqueeze(-1).expand(values.shape)
        shared: list[Tensor] = []
        if by_rows and values.dim():
            # A row shares the error of its sum, as a shift or as a factor, and a later sum does not average that out.
            shared += self._noise.draw((2, *values.shape[:-1], 1), values.device).expand(2, *values.shape)
        for block, most, *of_row in matching_views(values, bound, *shared):
            shake = self._noise.draw(block.shape, block.device)
            if of_row:
                shift, factor = of_row
                shake.add_(shift, alpha=0.5).addcmul_(factor, block.sign().float(), value=0.5)
            # No number at all, since an infinity could give an ordinary one again.
            block.add_(most.nan_to_num(math.nan, math.nan).mul_(shake), alpha=1 if self._opposite is None else -1)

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
