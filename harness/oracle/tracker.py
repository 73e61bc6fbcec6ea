"""Follows the reference op by op, keeps it in float64, and gives every tensor its error."""

import math
import re
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import CPU, Format, is_narrow
from ..spec.quantisation import Quantisation
from . import (
    decompositions,
    gates,
    indices,
    large_results,
    narrow_steps,
    private,
    recurrences,
    segment_sums,
    slices,
    tiling,
    widening,
)
from .call import Call, Errors, map_tensors, tensors_in
from .closed_forms import FORMULAS, closed_errors
from .counts import Counts
from .findings import Observer
from .mirrors import errors_of_mirror
from .observing import MATMULS, joins_results, observe
from .opaque import sampled_bound
from .partial_sums import Addition, PartialSum, PartialSums
from .private import Function, Op
from .roundoff import Roundoff, rounding_to
from .row_sums import RowSums
from .rules import Rule, decisions, linear, movement, pointwise
from .rules.registry import rule_for
from .shadow import Shadow, place
from .stored_products import StoredProducts
from .wholes import Wholes

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# These update their running statistics without saying so in their schema.
_RUNNING_STATISTICS = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")
_FACTORISATION = re.compile(r"_?linalg_(?!vector_norm|cross|matrix_exp)|cholesky|triangular_solve|geqrf|ormqr")
_COSTLY = (pointwise.addition, pointwise.product, pointwise.quotient, pointwise.root, pointwise.library_function)
# Their errors are at least a roundoff of each value.
_ROUNDING = (*_COSTLY, linear.matmul, linear.reduction)
_AROUND_GATES = recurrences.OPS | segment_sums.OPS
# A bound allows so many of an error's standard deviations.
_MOST_DEVIATIONS = 16
_MOST_NEEDLESS_BYTES = 2**15
_ADD = private.describe(torch.ops.aten.add.Tensor)
# Views between real and complex numbers, which the reference has written for float32.
_AS_PAIRS = {(torch.float64, torch.complex64): torch.complex128, (torch.complex128, torch.float32): torch.float64}


class Tracker(private.OpMode):
    def __init__(
        self, roundoff: Roundoff, observer: Observer, scalar_slack: float = 0.0, device: torch.device = CPU
    ) -> None:
        super().__init__()
        self.roundoff, self.precision, self.device = roundoff, roundoff.precision, device
        self.shadow = Shadow(roundoff.dtype)
        self.observer = observer
        self._wide_roundoff = roundoff.without_storage()
        self._scalar_slack = scalar_slack
        self._decomposing: list[Op] = []
        self._sums, self._gates, self._slices = PartialSums(), gates.Gates(), slices.Slices()
        self.recurrence, self._segments = recurrences.Recurrence(), segment_sums.SegmentSums()
        self._counts, self._wholes, self._products = Counts(), Wholes(), StoredProducts()
        self._row_sums = RowSums()
        # While set, a copy is `harness.low` and may round to this format.
        self.marker: Format | Quantisation | None = None
        self.plays_backward: bool | None = None  # set while a tape is played
        self.is_wide = False  # while set, no result is stored in 16 bits

    def in_backward(self) -> bool:
        return private.in_backward() if self.plays_backward is None else self.plays_backward

    def saw_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        """For a tracker that records, as the next is."""

    def saw_upstream(self, key: Hashable, given: Tensor, wide: Tensor) -> None:
        pass

    def saw_values_read(self, tensor: Tensor, *, is_copy: bool) -> None:
        """By the reference's code, in a copy or in the tensor's own memory."""

    def saw_cancelling(self, gradient: Tensor) -> None:
        """A step of a tape has given one that is zero by mathematics. For a tracker that emulates a kernel."""

    def override_error(self, tensor: Tensor, error: Tensor, source: Tensor | None = None) -> None:
        """For what the ops themselves do not show, as when the harness has made the tensor from a `source`."""
        self.shadow.put(tensor, error)

    def stored(self, values: Tensor) -> Tensor:
        """A recurrence's term, which a chunked kernel may round twice: itself, and its decay or its chunk's sum."""
        if not (self.roundoff.us or self.roundoff.stored_terms) or values.dtype != self.precision:
            return values
        copy, lost = values.clone(), rounding_to(self.roundoff.tested, self.shadow.size(values).values)
        self.shadow.put(copy, lost.add_(self.shadow.dense(values)))
        return copy

    def dispatched(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return self._slices.handle(self, op, args, kwargs)

    def handle(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if (expansion := expansion_of(op)) is not None:
            with self:
                return expansion(*args, **kwargs)
        if op.namespace == "prim" or op.name.startswith("sym_"):
            # It only asks a tensor subclass for its sizes, say, and an exception in there would end the process.
            return op.run(*args, **kwargs)
        if op.is_view:
            return self._view(op, args, kwargs)
        if op.name.startswith("_foreach_"):
            with self:
                return decompositions.each_tensor(op, args, kwargs)
        if op.name == "_to_copy" and is_narrow(dtype := kwargs.get("dtype")) and dtype.itemsize == 1:
            return self._quantised(args[0], dtype)
        if op.name == "nextafter" and op.overload != "out" and self.roundoff.tested in narrow_steps.DTYPES:
            return narrow_steps.neighbour(args[0], args[1], self.roundoff.tested, self.shadow)
        if op.is_random:
            return self._random(op, args, kwargs)
        if op.written and op.name not in _RUNNING_STATISTICS and (functional := private.functional_form(op)):
            return self._write(op, functional, args, kwargs)
        if op.name in indices.OPS and self.device.type != "cpu":
            indices.require_in_range(op, op.bind(args, kwargs))
        if not widening.must_change((*args, *kwargs.values()), self.precision, self.device):
            return self._compute(op, args, kwargs)
        kept = {id(tensor) for name in op.written for tensor in tensors_in(op.bind(args, kwargs).get(name))}
        args = tuple(self._widened(arg, kept) for arg in args)
        return self._compute(op, args, {name: self._widened(value, kept) for name, value in kwargs.items()})

    def add_to_slice(self, target: Tensor, part: Tensor) -> None:
        """In place. `target` is a slice of a gradient."""
        self._sums.forget([part])
        if target.any():
            added = self._compute(_ADD, (target, part), {})
            target.copy_(added)
            self.shadow.put(target, self.shadow.get(added))
        else:
            # Adding to zeros rounds nothing.
            target.add_(part)
            if (error := self.shadow.get(part)) is not None:
                self.shadow.put(target, error + self.shadow.dense(target))
        self.shadow.forget_size(target)

    def _widened(self, value: Any, kept: set[int]) -> Any:
        if isinstance(value, torch.dtype) and is_narrow(value) and not self._decomposing:
            self.observer.saw_narrow_cast(value)
        return widening.changed(value, self.precision, self.device, self.shadow, kept)

    def _quantised(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """A cast to fp8 is never a slip: it is what the op computes. So it is kept, and the result stays in float64."""
        result = narrow_steps.quantised(source, dtype, self.shadow)
        self.observer.saw_arithmetic()
        self.observer.saw_quantising(Format.of(dtype))
        return result

    def _view(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op.overload == "dtype" and (args[0].dtype, args[1]) in _AS_PAIRS:
            return op.run(args[0], _AS_PAIRS[args[0].dtype, args[1]])
        if op.overload == "dtype" and args[0].dtype == torch.float64 and args[1].itemsize != 8:
            raise TypeError("it reads the bits of a float, which has no meaning in float64")
        result = op.run(*args, **kwargs)
        if op.name == "lift_fresh" and result.is_floating_point():
            if is_narrow(result.dtype) and self.observer.findings.left_torch:
                self.observer.saw_narrow_values("its code outside torch")
            result = result.double()
            if self._scalar_slack:
                self.shadow.put(result, self.shadow.size(result).values * self._scalar_slack)
        return result

    def _write(self, op: Op, functional: Op, args: Args, kwargs: Kwargs) -> Any:
        targets = tensors_in([op.bind(args, kwargs)[name] for name in op.written])
        if copies_to_itself(op, args):
            return args[0]
        if op.name == "copy_" and args[0].untyped_storage().nbytes() > args[0].nbytes + _MOST_NEEDLESS_BYTES:
            # The functional form copies all the memory around a slice, which makes `out[:, t] = ...` quadratic.
            args = (args[0].new_zeros(args[0].shape), *args[1:])
        results = tensors_in(self.handle(functional, args, {k: v for k, v in kwargs.items() if k not in op.written}))
        for target, result in zip(targets, results, strict=True):
            if not op.name.endswith("_") and target.shape != result.shape:
                target.resize_(result.shape)
            error = self.shadow.get(result)
            if is_narrow(target.dtype) and target.dtype != self.precision:
                self.observer.saw_narrow_values("a tensor that it writes to")
                error = self.shadow.dense(result) + self.shadow.size(result).values * Format.of(target.dtype).eps
            target.copy_(result)
            self.shadow.put(target, error, is_rounded=self.shadow.is_rounded(result))
            self.shadow.forget_size(target)
            self._counts.overwritten(target, result)
            self._wholes.overwritten(target, result)
            self._sums.copied(result, target)
        if not op.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        operands = tensors_in([*args, *kwargs.values()])
        is_complex = False
        for tensor in operands:
            is_complex |= tensor.is_complex()
            if tensor.layout != torch.strided:
                raise TypeError("it uses sparse or nested tensors, whose errors cannot be followed")
        rule = rule_for(op)
        if "upsample" in op.name and "nearest" not in op.name:
            self.observer.saw_fixed_weights()
        formula = None if rule or is_complex or op in self._decomposing else decompositions.decomposition(op)
        is_inner = bool(self._decomposing) and op.name not in FORMULAS
        if formula is not None and (is_inner or op.written or op.name in _RUNNING_STATISTICS):
            # Inside another formula only the errors matter; and an op that writes must run just once.
            if (result := self._decompose(op, formula, args, kwargs)) is not NotImplemented:
                return result
            formula = None
        if op.written:
            return self._opaque_write(op, args, kwargs)

        result = large_results.run(op, args, kwargs)
        outputs = tensors_in(result)
        if not outputs:
            if op.name == "_local_scalar_dense" and isinstance(result, float) and result != 0:
                slack = 2 * float(self.shadow.dense(args[0])) / abs(result)
                self._scalar_slack = max(self._scalar_slack, slack)
            return result
        is_hyper = self.shadow.are_hyper(operands)
        roundoff = self._wide_roundoff if is_hyper or self.is_wide else self.roundoff
        within = self._decomposing[0].name if self._decomposing else ""
        call = Call(op, args, kwargs, outputs, self.shadow, roundoff, self._scalar_slack, self.in_backward(), within)
        if is_complex or any(out.is_complex() for out in outputs):
            self.observer.saw_complex()
            errors = self._complex_errors(call, rule)
        elif self._keeps_count(op, operands, outputs) and call.exact(operands):
            errors = []
        else:
            errors = self._tiled_errors(call, rule, formula) or self._errors(call, rule, formula, result)
            self._undo_spelling(call, operands, errors)
            self._wholes.follow(call)
        for position, out in enumerate(outputs):
            self._keep(call, out, errors[position] if position < len(errors) else None)
            if is_hyper:
                self.shadow.mark_hyper(out)
        observe(self.observer, call, rule, is_own_step=not is_hyper and formula is None)
        if self.recurrence.states and not call.backward:
            self.observer.saw_outer_product(reads_state=self.recurrence.reads_state)
        if self.marker is not None and not call.backward:
            self.observer.saw_marker(self.marker)
        return result

    def _keeps_count(self, op: Op, operands: list[Tensor], outputs: list[Tensor]) -> bool:
        """Whether an op that has just run is exact arithmetic on positions, lengths or ids."""
        return not (self._decomposing or self.in_backward()) and self._counts.follow(op, operands, outputs)

    def _keep(self, call: Call, out: Tensor, error: Tensor | None) -> None:
        self.shadow.put(out, error, is_rounded=rule_for(call.op) in _ROUNDING and out.is_floating_point())

    def _complex_errors(self, call: Call, rule: Rule | None) -> Errors:
        return [self.shadow.filled(out, math.inf) for out in call.outputs]

    def _undo_spelling(self, call: Call, operands: list[Tensor], errors: Errors) -> None:
        """The allowance follows the mathematics, where a reference can write the same thing in several ways."""
        if call.op.name in gates.OPS and call.out.is_floating_point():
            self._gates.follow(call, errors)
        if call.roundoff.stored_matmuls:
            self._products.follow(call, operands, errors)
        noise = self._gate_noise(call.op, call.args, call.out)
        if noise is not None and errors and errors[0] is not None:
            errors[0] += noise * (_MOST_DEVIATIONS * (call.roundoff.u + call.roundoff.us))
        if call.roundoff.us and call.backward and not self._decomposing:
            self._allow_for_row_sums(call, errors)
        addition = self._addition(call.op, call.kwargs, operands, call.out) if call.roundoff.us else None
        if addition is not None and errors and errors[0] is not None:
            for rounding in addition.needless:
                errors[0] -= rounding
            errors[0].clamp_(min=0)
            self._sums.keep(call.out, PartialSum(addition.terms, call.roundoff.storing(self.shadow.size(call.out))))

    def _allow_for_row_sums(self, call: Call, errors: Errors) -> None:
        noise = self._row_sums.missing_noise(call.op, call.args, call.out)
        if noise is not None and errors and errors[0] is not None:
            allowed = noise.deviation * (_MOST_DEVIATIONS * call.roundoff.tested.eps)
            errors[0] = errors[0] + (allowed if noise.factor is None else allowed * noise.factor).to(errors[0].dtype)

    def _gate_noise(self, op: Op, args: Args, out: Tensor) -> Tensor | None:
        """Looks for the gates of linear attention, and gives the noise that a step of their backward gains."""
        if op.name not in _AROUND_GATES or self._decomposing or out.dtype != self.precision:
            return None
        if self.in_backward():
            noise = self._segments.gate_noise(op, args, out)
            return self.recurrence.gate_noise(op, args) if noise is None else noise
        self.recurrence.follow(op, args, out)
        self._segments.follow(op, out)
        return None

    def _addition(self, op: Op, kwargs: Kwargs, operands: list[Tensor], out: Tensor) -> Addition | None:
        if self.marker is not None:
            self._sums.forget(operands)
        return self._sums.follow(op, kwargs.get("alpha", 1), operands, out)

    def _tiled_errors(self, call: Call, rule: Rule | None, formula: Function | None) -> Errors | None:
        def errors_of(tile: Call, steps: Function | None) -> Errors:
            return self._errors(tile, rule, steps, tile.outputs)

        if rule is linear.matmul and call.out.is_floating_point():
            return tiling.matmul_errors_in_tiles(call, lambda tile: errors_of(tile, None))
        return tiling.errors_in_tiles(call, formula, errors_of, self.observer) if formula or rule in _COSTLY else None

    def _errors(self, call: Call, rule: Rule | None, formula: Function | None, result: Any) -> Errors:
        if self.marker is not None and call.op.name == "clone":
            return [narrow_steps.marked_error(call.args[0], self.marker, self.shadow, self.roundoff)]
        if rule in MATMULS and not call.backward and self.observer.findings.matmuls < call.roundoff.stored_matmuls:
            return self._products.store(call, rule(call))
        if rule is not None and call.roundoff.stored_joins and joins_results(call):
            error = rule(call)[0]
            return [error if error is None else narrow_steps.kept_or_rounded(call.out, error, call.roundoff.tested)]
        if rule is not None:
            return self._wholes.errors_of_cast(call) or rule(call)
        if formula is not None and (errors := self._closed_errors(call)) is not None:
            return errors
        if formula is not None:
            mirror = self._decompose(call.op, formula, call.args, call.kwargs)
            if mirror is not NotImplemented and (errors := errors_of_mirror(result, mirror, self.shadow)) is not None:
                return errors
        if not call.exact(call.data):
            # Nothing is known of this op, so it may jump.
            self.observer.saw_decision()
        if not any(out.is_floating_point() for out in call.outputs):
            return decisions.discrete(call)
        if call.op.is_pointwise and len(call.outputs) == 1:
            return pointwise.library_function(call)
        return movement.misplaced(call, self._opaque(call.op, call.rerun, call.data, call.outputs))

    def _closed_errors(self, call: Call) -> Errors | None:
        # A product with a gate gets its slack only where each step is followed.
        if call.op.name not in FORMULAS or any(map(self._gates.is_gate, call.data)):
            return None
        return closed_errors(call, self.observer)

    def _decompose(self, op: Op, formula: Function, args: Args, kwargs: Kwargs) -> Any:
        self._decomposing.append(op)
        try:
            with self:
                return formula(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            # Formulas do not cover every argument. If the arguments are at fault, the op itself will say so.
            return NotImplemented
        finally:
            self._decomposing.pop()

    def _opaque(self, op: Op, run: Function, inputs: list[Tensor], outputs: list[Tensor]) -> Errors:
        self.observer.saw_opaque()
        if is_factorisation := bool(_FACTORISATION.match(op.name)):
            self.observer.saw_depth(6)
        else:
            self.observer.note(f"{op.name} has no error rule, so its bound is sampled and may be too small")
        errors, narrow = sampled_bound(run, inputs, outputs, self.shadow.wide, self.roundoff, normwise=is_factorisation)
        if narrow:
            self.observer.saw_narrow_values(op.name)
        return errors

    def _opaque_write(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """An op that writes to its arguments and has no functional form: it is sampled on copies, then run."""

        def run(change: Function) -> tuple[Any, list[Tensor]]:
            new_args = tuple(map_tensors(change, args))
            new_kwargs = {name: map_tensors(change, value) for name, value in kwargs.items()}
            result, named = op.run(*new_args, **new_kwargs), op.bind(new_args, new_kwargs)
            return result, tensors_in([result, *(named[name] for name in op.written)])

        operands = tensors_in([*args, *kwargs.values()])
        errors = self._opaque(op, lambda change: run(change)[1], operands, run(torch.clone)[1])
        result, outputs = run(lambda tensor: tensor)
        for out, error in zip(outputs, errors, strict=True):
            self.shadow.put(out, error)
            self.shadow.forget_size(out)
            self._counts.overwritten(out)
        return result

    def _random(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        self.observer.saw_random(op.name)
        result = op.run(*args, **kwargs)
        for out in tensors_in([result, *(op.bind(args, kwargs)[name] for name in op.written)]):
            self.shadow.put(out, self.shadow.filled(out, math.inf))
            self.shadow.forget_size(out)
            self._counts.overwritten(out)
        return result


def expansion_of(op: Op) -> Function | None:
    """torch's definition of it in other ops, if a tracker follows those in its place."""
    return None if op.name in FORMULAS else op.expansion


def copies_to_itself(op: Op, args: Args) -> bool:
    """As the last op of `out[i] += x` does."""
    if op.name != "copy_" or not isinstance(args[1], Tensor):
        return False
    return args[0].untyped_storage() is args[1].untyped_storage() and place(args[0]) == place(args[1])
