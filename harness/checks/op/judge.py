"""Judges an op's outputs on one sample, and runs the fp32 control beside them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...inputs.sample import GIVEN, Sample
from ...numerics.formats import dtype_name, has_fractions
from ...numerics.spacing import flat
from ...oracle.findings import Tie
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ...results.opening import NO_BACKWARD
from ...results.records import IN_SMALLER_CALL
from ...spec import grid
from ...verdict import ratios
from ...verdict.ceiling import under_ceiling
from ...verdict.heat import SomeRows
from ...verdict.misses import Miss, index_of
from ...verdict.records import Verdict
from ..common import compare
from ..common.compare import Observed, same_bits
from ..common.execute import Context
from ..result.faults import Fault, StageError
from . import roundings
from .fresh import FreshSamples
from .hidden_errors import why_in_doubt, why_too_far
from .metrics import is_right_anyway
from .needless_nan import NeedlessNan
from .output_dtypes import OutputDtypes, as_computed
from .overflow import Overflow, Overflows
from .quantised import QuantisedJudge, noise_of_fp8
from .reference import OpExpectation, OpReference
from .saturation import with_saturation
from .subject import OpSubject, Outputs
from .underflow import underflows
from .vanishing import is_surely_zero

_IF_EXTRA = "if the reference leaves that result out on purpose, name the results, as in outputs: [out, weights]"
_AS_IN_EAGER = (
    "the reference gives these very values when torch runs it in {dtype}, so the cause may be one of torch's own "
    "kernels"
)
_OF_A_GRADIENT = "; for example, layer_norm on the CPU sums the gradients of its weight and bias in 16 bits"


class NearlyClear(TooLarge):
    """There is no room to settle a doubt, which is of a kind that correct kernels often raise."""


@dataclass(frozen=True)
class Comparand:
    """What there is to compare on one sample."""

    sample: Sample
    expected: OpExpectation
    is_new: bool  # no earlier sample had these values
    outputs: Outputs  # the subject's, to which its gradients are added
    on_cpu: Outputs | None = None
    has_backward: bool = True  # any of the subject's outputs has a gradient

    def observed(self, key: OutputKey, control: Tensor | None = None) -> Observed:
        return Observed(key, key, self.outputs[key], None if self.on_cpu is None else self.on_cpu[key], control)


class OpJudge:
    def __init__(self, context: Context, subject: OpSubject, reference: OpReference) -> None:
        self.reference, self._is_own = reference, reference.is_the_subject
        self._fresh = FreshSamples(context, subject, reference)
        self._check, self._builder, self._running = context.check, context.builder, context.stages.running
        self._subject, self._has_control = subject, context.has_control
        self._nan = NeedlessNan(context, subject)
        self._dtypes = OutputDtypes(context, reference)
        self._overflows = Overflows(context, is_own_reference=self._is_own)
        # What the reference's steps allowed at an ordinary size. A loop of one step, say, no longer shows them.
        self._of_block: roundings.Rounding | None = None
        self._has_wide_scores: dict[OutputKey, bool] = {}
        self._quantised = QuantisedJudge(context.check, context.builder)
        # Another layout, or another upstream gradient, mostly gives the same bits, and so the same verdict.
        self._judged: dict[OutputKey, tuple[Tensor, Verdict]] = {}
        # Of the latest sample: each verdict, with the expectation or the twin that it rests on.
        self._made: list[tuple[OutputKey, Verdict, OpExpectation]] = []
        self._latest: OpExpectation | None = None

    def forget(self, *, keep_forward: bool) -> None:
        """The next sample has another expectation."""
        if self._builder.end_sample() and self._latest is not None:
            for key, verdict, expected in self._made:
                if verdict.details is not None:
                    verdict.details.release(expected, key)
            self._latest.release()
        self._made, self._latest = [], None
        self._fresh.forget()
        self._nan.forget()
        self._judged = {key: kept for key, kept in self._judged.items() if keep_forward and not key.is_gradient}

    def well_formed(self, found: Comparand, keys: Iterable[OutputKey]) -> list[OutputKey]:
        """Those that exist on every side, with the right dtype and shape. The others fail."""
        return [key for key in keys if self._builder.admit(key, self._flaw(found, key))]

    def _flaw(self, found: Comparand, key: OutputKey) -> Fault | None:
        sides = {
            Actor.SUBJECT: found.outputs,
            Actor.SUBJECT_ON_CPU: found.on_cpu,
            Actor.REFERENCE: found.expected.outputs,
        }
        for actor, outputs in sides.items():
            if outputs is not None and key not in outputs:
                others = ", ".join(map(str, list(outputs)[:8])) or "none"
                hint = _IF_EXTRA if actor is Actor.REFERENCE and key.path.rpartition(".")[2].isdecimal() else ""
                return Fault("shape", key, f"the {actor} has no output {key}; it has {others}", hint=hint)
        if self._quantised.knows_form_of(key):
            return self._quantised.flaw(key, found.outputs[key], found.expected.outputs[key])
        dtypes = self._dtypes.allowed(found.sample, found.expected, key, found.outputs[key])
        return compare.flaw(self._check, found.observed(key), found.expected.outputs[key], dtypes)

    def judge(self, found: Comparand, keys: Sequence[OutputKey]) -> Overflow | None:
        """Outputs that overflow as eager torch does get no verdict here."""
        self._latest = found.expected
        # Before the wider bounds add to the memory. A later sample of the same inputs needs it only to explain a miss.
        control = self._run_control(found) if found.is_new and not found.sample.repeats_forward else None
        with self._running(Actor.REFERENCE):
            keys = self._after_quantised(found, keys)
            recalled = {key: verdict for key in keys if (verdict := self._recall(key, found.outputs[key]))}
            verdicts = {}
            for key in keys:
                verdicts[key] = recalled.get(key) or self._assess(found, key)
                # Nothing excuses a miss on typical values.
                if verdicts[key].misses and found.sample.where.typical and self._builder.fails_for_any_fault:
                    self._fresh.stop()
            failing = [key for key in keys if verdicts[key].misses]
            excused = self._overflows.shared_with_eager(found.sample, found.expected, found.outputs, failing)
        for key in excused.outputs if excused else ():
            del verdicts[key]
        if control is None:
            has_new_miss = any(verdict.misses and key not in recalled for key, verdict in verdicts.items())
            control = self._run_control(found) if has_new_miss else {}
        with self._running(Actor.REFERENCE):
            elements = sum(tensor.numel() for tensor in found.sample.tensors.values())
            self._builder.make_room(found.expected, elements, is_whole=found.sample.rows is None)
            for key, verdict in verdicts.items():
                # The control of a repeated forward has been judged too.
                self._add(found, key, verdict, None if found.is_new and key in recalled else control.get(key))
                if found.on_cpu is None:
                    self._judged[key] = found.outputs[key], verdict
        self._builder.add_findings(found.expected)
        return excused

    def _after_quantised(self, found: Comparand, keys: Sequence[OutputKey]) -> list[OutputKey]:
        """Judges the quantised ones, and gives the others."""
        if not (own := list(filter(self._quantised.judges, keys))):
            return list(keys)
        verdicts = {key: verdict for key in own if (verdict := self._recall(key, found.outputs[key]))}
        where, expected = found.sample.where, found.expected
        if len(verdicts) < len(own):
            verdicts = self._quantised.verdicts(own, found.outputs, found.on_cpu, expected, where)
        for key, verdict in verdicts.items():
            measures_noise = found.is_new and where.typical and not verdict.is_repeat
            judgement = self._quantised.judgement(key, verdict, found.outputs, expected, measures_noise=measures_noise)
            judgement = replace(judgement, faults=[_located(fault, key, found) for fault in judgement.faults])
            self._builder.add(judgement)
            if not verdict.misses and found.on_cpu is None:
                self._judged[key] = found.outputs[key], verdict
        return [key for key in keys if key not in own]

    def judge_alone(self, found: Comparand, keys: Iterable[OutputKey]) -> None:
        """Without the control."""
        with self._running(Actor.REFERENCE):
            for key in self._after_quantised(found, self.well_formed(found, keys)):
                self._add(found, key, self._assess(found, key), None)

    def has_passed(self, key: OutputKey, got: Tensor) -> bool:
        """Whether that output of the latest sample passed with these very bits."""
        verdict = self._recall(key, got)
        return verdict is not None and not verdict.misses

    def fault_in(self, found: Comparand, key: OutputKey) -> Fault | None:
        """The worst, if there is one. The result's figures stay as they are."""
        with self._running(Actor.REFERENCE):
            if (flaw := self._flaw(found, key)) is not None:
                return flaw
            if self._quantised.judges(key):
                verdicts = self._quantised.verdicts([key], found.outputs, None, found.expected, found.sample.where)
                key, misses = next(((part, one.misses) for part, one in verdicts.items() if one.misses), (key, []))
            else:
                misses = self._assess(found, key).misses
        if not misses:
            return None
        return _located(Fault(**vars(misses[0]), output=key), key, found)

    def _add(self, found: Comparand, key: OutputKey, verdict: Verdict, control: Tensor | None) -> None:
        sample, expected = found.sample, found.expected
        seen = self._nan.excused(sample, expected, found.observed(key, control))
        judgement = compare.judgement(self._check, sample.where, seen, expected, verdict)
        judgement.hints.extend(self._hints(found, key, verdict))
        if sample.where.typical and not verdict.misses:
            self._look_for_hidden_errors(found, seen, verdict)
        if found.is_new and sample.where.typical:
            judgement = replace(judgement, powers=noise_of_fp8(seen.got, expected.outputs[key]))
        if judgement.faults:
            judgement = replace(judgement, faults=_explained(judgement.faults, seen, found, verdict))
        if (rows := sample.rows) is not None and (dim := rows.cut.dim_of(key)) is not None:
            some = SomeRows(dim, rows.cut.span_of(key), rows.cut.positions(key, rows.indices))
            judgement = replace(judgement, rows=some)
        if not verdict.misses and self._builder.wants_resolution(key, verdict):
            promise = roundings.widest_promise(self._check, key, expected, is_own_reference=self._is_own)
            resolution = partial(compare.resolution_of, self._check, seen, expected, verdict, promise)
            judgement = replace(judgement, resolution=resolution, replays=expected.replays_at(promise))
        if (telling := _telling(seen, found, verdict)) is not None:
            judgement = replace(judgement, telling=telling)
        if not verdict.misses and verdict.level != "explicit" and underflows(key, seen.got.dtype, expected):
            judgement = replace(judgement, underflows=True)
        elif is_surely_zero(verdict, key, expected):
            judgement = replace(judgement, is_surely_zero=True)
        self._builder.add(judgement)

    def _hints(self, found: Comparand, key: OutputKey, verdict: Verdict) -> Iterator[str]:
        if not verdict.misses:
            if key in self._fresh.left_in_doubt:
                yield f"{key} may be a little off too; that is followed up once the rest passes"
            return
        shared = [layout.shared for layout in found.sample.layouts.values() if layout and len(layout.shared) > 1]
        if shared and found.sample.signature.mutable:
            yield f"{' and '.join(shared[0])} share memory; the reference got a copy of each"
        if not self._is_own and _is_as_in_eager(found, key):
            example = _OF_A_GRADIENT if key.is_gradient and verdict.misses[0].kind == "accuracy" else ""
            yield _AS_IN_EAGER.format(dtype=self._check.dtype) + example

    def _look_for_hidden_errors(self, found: Comparand, seen: Observed, verdict: Verdict) -> None:
        if doubt := why_in_doubt(seen, found.expected, verdict, partial(self._run_control, found)):
            self._builder.cannot_pass(doubt)
        if doubt := why_too_far(seen, found.expected, verdict):
            self._builder.cannot_pass(doubt)

    def _recall(self, key: OutputKey, got: Tensor) -> Verdict | None:
        if key in self._judged and same_bits(self._judged[key][0], got):
            return replace(self._judged[key][1], is_repeat=True)
        return None

    def _assess(self, found: Comparand, key: OutputKey) -> Verdict:
        sample, seen, settings = found.sample, found.observed(key), self._check.output(key)
        if settings.indexes is None and (tie := self._tie_behind(key, found.expected)) is not None:
            return judge_indices(seen.got, tie.indices if seen.on_cpu is None else seen.on_cpu, tie.source, tie.dim)
        if settings.indexes is None:
            bias = found.is_new and sample.where.typical and (key.is_gradient or not sample.repeats_forward)
            bias = bias and not found.expected.has_picked_jumps
            seen = as_computed(self._nan.excused(sample, found.expected, seen), found.expected)
            return self._assess_values(found, seen, bias)
        want = found.expected.outputs[key] if seen.on_cpu is None else seen.on_cpu
        dim = found.expected.findings.selected_dim
        if settings.dim is not None:
            dim = grid.size_of(settings.dim, sample.names, signed=True)
        if dim is None and want.numel() > 1:
            dim = -1
        return judge_indices(seen.got, want, sample.tensors[settings.indexes], dim)

    def _tie_behind(self, key: OutputKey, expected: OpExpectation) -> Tie | None:
        """If that output is its indices. No bound can say which of them a kernel may give."""
        tie, want = expected.findings.tie, expected.outputs[key]
        if tie is None or has_fractions(want) or not self._check.tolerance(key).derived:
            return None
        return tie if want.long().equal(tie.indices.to(want.device)) else None

    def _assess_values(self, found: Comparand, seen: Observed, bias: bool) -> Verdict:
        if found.sample.where.ordinary and self._of_block is None:
            self._of_block = roundings.in_any_step(found.expected, is_own_reference=self._is_own)
        expected = found.expected
        verdict, rounding = self._with_roundings(found, expected, seen, bias)
        if found.expected.is_rough and verdict.is_nearly_clear:
            if not found.expected.affords_ensemble:
                raise NearlyClear
            expected = found.expected.closer
            verdict, rounding = self._with_roundings(found, expected, seen, bias)
        if found.expected.is_rough and not verdict.is_clear_pass:
            expected = found.expected.thorough_for(verdict.level)
            verdict, rounding = self._with_roundings(found, expected, seen, bias)
        if found.expected is self._latest:
            self._made.append((seen.output, verdict, expected))
        verdict = self._under_ceiling(verdict, found, seen)
        if rounding is not None and not verdict.misses:
            self._builder.allow_rounding(seen.output, rounding.where)
            self._overflows.has_rounded |= found.sample.where.typical
        return verdict

    def _under_ceiling(self, verdict: Verdict, found: Comparand, seen: Observed) -> Verdict:
        """An encoded input has no plain form in which eager torch could take it."""
        key, expected, where = seen.output, found.expected, found.sample.where
        if expected.has_encoded:
            return verdict
        if where.ordinary and where.values != GIVEN and key not in self._has_wide_scores:
            self._has_wide_scores[key] = roundings.has_wide_scores(self._check, seen.got, key, expected)
        noise = expected.noise_of_any_size(key) if expected.needs_ceiling else 0.0
        in_fp32 = self._has_wide_scores.get(key, False)
        return under_ceiling(
            verdict, key, expected, lambda: expected.eager_outputs.get(key), noise=noise, in_fp32=in_fp32
        )

    def _with_roundings(
        self, found: Comparand, expected: OpExpectation, seen: Observed, bias: bool
    ) -> tuple[Verdict, roundings.Rounding | None]:
        """The verdict, and the rounding that it had to allow in order to pass."""
        key, where = seen.output, found.sample.where
        fresh = partial(self._fresh.evidence, found.sample, expected, key, list(found.outputs))
        verdict = compare.assess(self._check, where, seen, expected, bias=bias, fresh=fresh)
        if not verdict.misses or expected.dtype.itemsize != 2 or not roundings.is_fp32_by_default(self._check, key):
            return verdict, None
        under = partial(compare.assess, self._check, where, seen, expected, bias=bias, fresh=fresh)
        if self._of_block is not None:
            allowed = under(promise="low")
            return allowed, None if allowed.misses else self._of_block
        if verdict.grade == "low":
            for rounding in roundings.usual_roundings(seen.got, key, expected, is_own_reference=self._is_own):
                allowed = under(promise=rounding.promise)
                if not allowed.misses:
                    return allowed, rounding
                if rounding.promise == "low":
                    return allowed, None
                verdict = allowed if allowed.misses[0].pooled else replace(allowed, grade="low")
        elif (usual := roundings.in_any_kernel(expected, is_own_reference=self._is_own)) is not None:
            # Its miss of the fp32 bound, which no kernel is held to here, would overstate the fault.
            allowed = under(promise=usual.promise)
            verdict = allowed if allowed.misses else verdict
        return verdict, None

    def _run_control(self, found: Comparand) -> Outputs:
        sample, upstream = found.sample, found.expected.upstream
        # An encoded tensor has no fp32 form.
        if not self._has_control or sample.rows is not None or sample.chance is not None or sample.encoded:
            return {}
        # A factory has no input to widen, and would only run in 16 bits again.
        if all(tensor.element_size() != 2 for tensor in found.sample.tensors.values()):
            return {}
        try:
            with self._running(Actor.CONTROL):
                run = self._subject.start_control(found.sample)
                return run.outputs | run.backward(upstream) if upstream else run.outputs
        except StageError as error:
            if found.sample.where.is_contiguous:
                self._has_control = False
                self._builder.note(f"it could not be run in fp32 too: {error.summary}")
            return {}


def _is_as_in_eager(found: Comparand, key: OutputKey) -> bool:
    """Whether that output has the bits which the reference gives in 16 bits."""
    expected = found.expected
    if expected.dtype.itemsize != 2 or expected.has_encoded or not found.sample.where.typical:
        return False
    if found.on_cpu is not None or found.sample.rows is not None:
        return False
    eager = expected.eager_outputs.get(key)
    return eager is not None and same_bits(eager, found.outputs[key])


def _explained(faults: list[Fault], seen: Observed, found: Comparand, verdict: Verdict) -> list[Fault]:
    key = seen.output
    if verdict.misses and found.expected.findings.quantises_to and seen.on_cpu is None:
        faults = with_saturation(faults, seen.got, found.expected)
    if key.is_gradient and not found.has_backward:
        faults = [replace(fault, detail=f"{key} {NO_BACKWARD}") for fault in faults]
    return [_located(fault, key, found) for fault in faults]


def _telling(seen: Observed, found: Comparand, verdict: Verdict) -> int | None:
    """How many elements would expose a wrong answer, if those are not the verified ones."""
    if is_right_anyway(seen, found.expected, verdict):
        return verdict.elements
    has_passed = found.sample.where.ordinary and not verdict.misses
    if has_passed and verdict.details is not None and verdict.details.is_blind:
        return 0
    undefined = found.expected.undefined.mask(seen.output, seen.got)
    return None if undefined is None else max(0, verdict.verified - int(undefined.sum()))


def _located(fault: Fault, key: OutputKey, found: Comparand) -> Fault:
    """In the subject's own call. Where only some rows were judged, nothing shows that a fault is confined to a tail."""
    if found.sample.cut_inputs:
        fault = replace(fault, setup={**fault.setup, IN_SMALLER_CALL: True})
    if found.sample.rows is None:
        return fault
    rows, shape = found.sample.rows, found.outputs[key].shape
    index = fault.index and rows.in_whole(key, fault.index, shape)
    if (worst := fault.symptoms.worst_slice) is not None:
        corner = [worst.position if dim == worst.dim else 0 for dim in range(len(shape))]
        worst = worst._replace(position=rows.in_whole(key, corner, shape)[worst.dim])
    return replace(fault, index=index, symptoms=replace(fault.symptoms, tails=(), worst_slice=worst))


def judge_indices(got: Tensor, want: Tensor, source: Tensor, dim: int | None) -> Verdict:
    """By the values that they select along `dim`, or among all if that is None, so that ties may break either way."""
    shape, dtype = tuple(got.shape), dtype_name(got.dtype)
    if dim is None or source.dim() == 0:
        source, got, want, dim = source.reshape(-1), got.reshape(-1), want.reshape(-1), 0
    elif got.dim() < source.dim():
        got, want = got.unsqueeze(dim), want.unsqueeze(dim)
    got, want = got.to(source.device).long(), want.to(source.device).long()
    last = source.shape[dim] - 1
    picked, right = (flat(source.gather(dim, index.clamp(0, last))) for index in (got, want))
    invalid = (got < 0) | (got > last) | (_repeats(got, dim) & ~_repeats(want, dim).any(dim, keepdim=True))
    wrong = ~ratios.same(picked, right) | invalid.flatten()
    result = Verdict(dtype, "exact", 0.0, "fp32", wrong.numel(), wrong.numel())
    if wrong.any():
        at = int(wrong.byte().argmax())
        miss = Miss(
            "accuracy", index_of(at, shape), float(got.flatten()[at]), float(want.flatten()[at]), None, math.inf
        )
        result.grade, result.ratio, result.misses = "outside", math.inf, [miss]
    return result


def _repeats(index: Tensor, dim: int) -> Tensor:
    """Where an index has already occurred in its slice."""
    ordered, order = index.sort(dim=dim, stable=True)
    repeated = torch.diff(ordered, dim=dim, prepend=ordered.narrow(dim, 0, min(1, index.shape[dim])) - 1) == 0
    return torch.zeros_like(repeated).scatter(dim, order, repeated)
