"""An op's reference on one sample: its outputs and gradients in float64, with their bounds."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.sample import Sample
from ...inputs.undefined import Undefined
from ...numerics.formats import Format, torch_dtype
from ...numerics.pieces import Extent
from ...numerics.spacing import flat
from ...oracle import private
from ...oracle.casts import Casts, find_casts, results_cast_up
from ...oracle.contraction import Contracted
from ...oracle.draws import GivenDraws
from ...oracle.expectation import Expectation, Forward, float64_by_default
from ...oracle.gradients import attach, before_backward, wide_upstream
from ...oracle.roundoff import LOW_WITHOUT_UNDERFLOW, OPERANDS
from ...oracle.sizes import LARGEST, extremes
from ...oracle.tracing import Tracer, on
from ...plan.check import Check, OutputKey, gradient_key, output_key
from ...subjects.backends import load_backend
from ...subjects.devices import device_type, is_fatal, is_out_of_memory
from ...subjects.op_run import RETURNED, gradients
from .calling import Op
from .losses import of_all_rows
from .pairing import Paired

_MOST_FOR_MEDIAN = 2**14
# A running sum over a chunk gathers those of many terms.
_ROUNDOFFS_OF_A_SCAN = 4
# Of its rms. A gradient may be far smaller than the outputs just because its input is large.
_MOST_OF_A_GRADIENT = 1e-3


class Outcome(NamedTuple):
    """Of one call of a reference, by name."""

    results: dict[str, Tensor]
    mutated: dict[str, Tensor]  # the new values of the inputs that the op may overwrite
    optional: set[str]  # those of both that a subject need not return


class Ties(NamedTuple):
    """Where a decision may fall either way, in a sample's rows or in others like them, and change a result by much."""

    in_forward: bool = False
    in_backward: bool = False

    def may_change(self, key: OutputKey) -> bool:
        return self.in_backward if key.is_gradient else self.in_forward


class OpReference:
    def __init__(self, op: Op) -> None:
        self._caller, self.is_separate = op.reference(), op.has_reference
        self.is_the_subject, self._extras = op.is_own_reference, op.extras
        self._backend = load_backend(op.reference_backend, "fp64", "cpu")
        self.module, self.is_module = self._caller.module, self._caller.is_module
        self.dtype_argument = self._caller.dtype_argument

    def paired(self, sample: Sample) -> Paired | None:
        """None unless it is a module."""
        with float64_by_default():
            module = self.module(sample.names)
        return None if module is None else self._caller.paired(module, sample)

    def __call__(self, sample: Sample, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # One that turns autograd off must not do so for its next run.
        with private.uncompiled(), torch.set_grad_enabled(torch.is_grad_enabled()):
            return self._extras.of_reference(self._caller(sample, tensors, self._backend))

    def outcome(self, sample: Sample, inputs: Mapping[str, Tensor]) -> Outcome:
        mutable = sample.signature.mutable
        writes = [private.write_count(inputs[name]) for name in mutable]
        results = self(sample, inputs)
        # A reference that leaves the mutated inputs alone returns their new values instead.
        is_pure = writes == [private.write_count(inputs[name]) for name in mutable]
        stand_ins = dict(zip(mutable, results, strict=False)) if is_pure else {}
        # A batch norm writes to its running statistics without counting that.
        if any(results[result].shape != inputs[name].shape for name, result in stand_ins.items()):
            stand_ins = {}
        mutated = {}
        for name in mutable:
            mutated[name] = results[stand_ins[name]] if name in stand_ins else inputs[name]
            # The subject may return a copy of what it wrote, or a view of it.
            mutated[RETURNED + name] = results.get(RETURNED + name, mutated[name])
        return Outcome(results, mutated, {*stand_ins.values(), *(RETURNED + name for name in mutable)})


@dataclass
class Program:
    """Apart from its expectation, which a cycle of references would keep in memory until the next collection."""

    _reference: OpReference
    _sample: Sample
    _returned: Collection[OutputKey]
    _offered: Mapping[OutputKey, Tensor]
    _undefined: Undefined
    upstream: dict[OutputKey, Tensor] = field(default_factory=dict)

    def __call__(self, inputs: dict[str, Tensor]) -> dict[OutputKey, Tensor]:
        chance = self._sample.chance
        with GivenDraws(chance.high, chance.unscaled) if chance and chance.high else nullcontext():
            return self._run(inputs)

    def _run(self, inputs: dict[str, Tensor]) -> dict[OutputKey, Tensor]:
        signature = self._sample.signature
        leaves = {name: attach(inputs[name]) for name in signature.gradients}
        outputs = {output_key(name): out for name, out in self._forward(inputs).items()}
        offered = {
            key: out for key, out in outputs.items() if key in self._offered and is_alike(self._offered[key], out)
        }
        live = differentiable(offered, self._sample)
        self.upstream = {key: self._offered[key] for key in live}
        outputs = {key: self._undefined.cleared(key, out) for key, out in outputs.items()}
        live = {key: outputs[key] for key in live}
        if not live:
            return outputs
        # Those without a gradient first, since they may share memory with one that overflows.
        outputs = {key: out if key in live else out.detach().clone() for key, out in outputs.items()}
        outputs |= before_backward(live, {key: self._offered[key].dtype for key in live})
        grads = gradients(list(live.values()), leaves, wide_upstream(self._offered, live))
        by_key = {gradient_key(name, outputs): grad for name, grad in grads.items()}
        return outputs | {key: self._undefined.cleared(key, grad) for key, grad in by_key.items()}

    def forward_only(self, inputs: dict[str, Tensor]) -> dict[OutputKey, Tensor]:
        outputs = {output_key(name): out for name, out in self._forward(inputs).items()}
        return {key: self._undefined.cleared(key, out) for key, out in outputs.items()}

    def prepare(self) -> None:
        """The module is built ahead, or its random initial values would count as a part of the reference."""
        if self._reference.is_module:
            with float64_by_default():
                self._reference.module(self._sample.names)

    def _forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """What the reference returns, and the new values of the inputs that the op may overwrite."""
        results, mutated, optional = self._reference.outcome(self._sample, inputs)
        outputs = results | mutated
        if (rows := self._sample.rows) is not None:
            outputs |= {name: of_all_rows(outputs[name], loss, rows.cut.length) for name, loss in rows.losses.items()}
        for name in optional:
            if output_key(name) not in self._returned:
                del outputs[name]
        return outputs


def differentiable(outputs: Mapping[OutputKey, Tensor], sample: Sample) -> dict[OutputKey, Tensor]:
    """Of a reference. An input that it overwrites and returns counts once."""
    live: dict[OutputKey, Tensor] = {}
    for key, out in outputs.items():
        is_repeat = key.path in sample.signature.mutable and any(out is other for other in live.values())
        if out.requires_grad and not is_repeat:
            live[key] = out
    return live


def is_alike(first: Tensor, second: Tensor) -> bool:
    """Whether one upstream gradient would fit both. A subject's output may be malformed."""
    return first.shape == second.shape and first.is_complex() == second.is_complex()


class OpExpectation(Expectation[OutputKey]):
    """`returned` are the subject's outputs, and `upstream` has a gradient for each float one.

    `forward` is from the expectation of a sample that differs only in its upstream gradients. It may play the
    `steps_of` one whose sample differs only in its values.
    """

    def __init__(
        self,
        check: Check,
        reference: OpReference,
        sample: Sample,
        returned: Collection[OutputKey],
        upstream: Mapping[OutputKey, Tensor],
        *,
        rough: bool = False,
        device: str = "cpu",
        forward: Forward[OutputKey] | None = None,
        steps_of: "OpExpectation | None" = None,
    ) -> None:
        self._reference, self._sample, self._returned = reference, sample, returned
        # The lazy device would raise only once a value is read.
        self._subject_device = "cpu" if device_type(check.device) == "lazy" else check.device
        self.undefined = Undefined(check, sample)
        program = Program(reference, sample, returned, upstream, self.undefined)
        # For runs of the reference on other values, which need no bounds.
        self.unbounded_forward, self.prepare = program.forward_only, program.prepare
        super().__init__(
            program,
            sample.tensors,
            torch_dtype(check.float_dtype),
            special=sample.special,
            tf32=check.tf32,
            typical=sample.where.typical,
            textbook=check.settings.summation == "textbook",
            rough=rough,
            repeats=sample.repeats_slices,
            affords_ensemble=sample.affords_ensemble,
            device=device,
            prepare=program.prepare,
            keeps_forward=sample.shares_forward and sample.rows is None,
            forward=forward,
            steps_of=steps_of,
            upstream=upstream,
        )
        self.wraps_integers = check.is_integer
        self.has_picked_jumps = sample.rows is not None and sample.rows.are_picked and self.may_jump
        # For the outputs that the reference can differentiate.
        self.upstream = program.upstream if self._tracer.tape is None else dict(self._tracer.tape.upstream)

    @property
    def forward(self) -> dict[OutputKey, Tensor]:
        return {key: out for key, out in self.outputs.items() if not key.is_gradient}

    def for_sample(self, check: Check, sample: Sample) -> "OpExpectation":
        """For one that differs only in its values, and gets the same upstream gradients."""
        return OpExpectation(check, self._reference, sample, self._returned, self.upstream, device=str(self.device))

    def is_of(self, sample: Sample) -> bool:
        """Whether that sample has this one's very inputs."""
        return sample.tensors is self._sample.tensors

    @property
    def ties(self) -> Ties:
        findings, decided = self.findings, self._tracer.decided_keys
        if findings.selects_without_doubt:
            return Ties(in_forward=True, in_backward=True)
        if not self.may_jump:
            return Ties()
        if decided is None or not self.upstream:
            return Ties(in_forward=findings.decides_in_forward, in_backward=True)
        # An accuracy beside a loss has no part in any gradient.
        in_backward = any(key.is_gradient or key in self.upstream for key in decided)
        return Ties(in_forward=any(not key.is_gradient for key in decided), in_backward=in_backward)

    def _bounded_with(self, key: OutputKey, level: str) -> list[OutputKey]:
        """Gradients are seldom held to the bound of rounded operands, so the forward's leaves the backward out."""
        return list(self.forward) if level == OPERANDS and not key.is_gradient else super()._bounded_with(key, level)

    def _tracer_of(self, keys: list[OutputKey]) -> Tracer[OutputKey]:
        if any(key.is_gradient for key in keys):
            return self._tracer
        return self._tracer.with_program(Program(self._reference, self._sample, self._returned, {}, self.undefined))

    @property
    def has_separate_reference(self) -> bool:
        return self._reference.is_separate

    @property
    def may_round_terms(self) -> bool:
        """A kernel that may even round its state has no wide one, and must not get less room for that."""
        return not self._reference.is_the_subject and self.has_recurrence

    @property
    def has_encoded(self) -> bool:
        return bool(self._sample.encoded)

    @property
    def has_submodules(self) -> bool:
        if not self._reference.is_module:
            return False
        with float64_by_default():
            module = self._reference.module(self._sample.names)
        return module is not None and len(list(module.children())) > 1

    def eager(self, sample: Sample) -> dict[OutputKey, Tensor]:
        """The reference in the dtypes of `sample`, which has this one's shapes. Empty if it cannot run so.

        Only the CPU may have a kernel for it, and only the subject's device may have the constants that it reads.
        """
        other = "cpu" if self.device.type != "cpu" else self._subject_device
        for device in dict.fromkeys([self.device, torch.device(other)]):
            try:
                tensors = {name: tensor.to(device, copy=True) for name, tensor in sample.tensors.items()}
                with on(device):
                    outputs = Program(self._reference, sample, self._returned, self.upstream, self.undefined)(tensors)
            except Exception as error:
                if is_fatal(error) or (device.type != "cpu" and is_out_of_memory(error)):
                    raise
            else:
                return {key: out.detach().to(self.device) for key, out in outputs.items()}
        return {}

    @cached_property
    def eager_forward(self) -> dict[OutputKey, Tensor]:
        return self.eager(self._sample.forward_only())

    @cached_property
    def contracted_forwards(self) -> list[dict[OutputKey, Tensor]]:
        """Like `eager_forward`, with products fused into sums in both of the ways. Empty if it has no such sum."""
        forwards = []
        for prefers_second in (False, True):
            with Contracted(prefers_second=prefers_second) as mode:
                forwards.append(self.eager(self._sample.forward_only()))
            if not mode.has_fused:
                return []
        return forwards

    @cached_property
    def eager_outputs(self) -> dict[OutputKey, Tensor]:
        """With the gradients."""
        return self.eager(self._sample)

    @cached_property
    def cast_up(self) -> list[OutputKey]:
        return results_cast_up(lambda: self.eager(self._sample.forward_only()))

    @cached_property
    def casts(self) -> Casts:
        # In a subject that is its own reference, a cast in a loop is the very fault to find.
        is_separate = self._reference.is_separate
        # A reference of attention may round its scores, and a kernel still may not.
        with_steps = not self._reference.is_the_subject and not self.findings.is_attention
        return find_casts(lambda: self.eager(self._sample.forward_only()), in_loops=is_separate, with_steps=with_steps)

    @cached_property
    def _may_return_a_step(self) -> bool:
        sizes = [out.numel() for out in self.forward.values() if out.is_floating_point()]
        return self.dtype.itemsize == 2 and sizes.count(max(sizes, default=0)) > 1 and not self.findings.is_attention

    def _adjusted(self, level: str, bounds: dict[OutputKey, Tensor]) -> dict[OutputKey, Tensor]:
        """Where a gradient is zero by mathematics, another algorithm leaves the noise of a sum that cancels.

        So it may err there as much as it usually may elsewhere. If all of it is zero, the other outputs set the scale.
        """
        if self.findings.is_elementwise or self.findings.only_moves:
            return bounds
        adjusted = dict(bounds)
        is_block = self.is_deep or self.findings.has_outer_product
        cancels = self._has_odd_values and (self.is_deep or self.has_recurrence)
        for key, bound in bounds.items():
            if key.is_gradient and not extremes(bound)[0]:
                usual = _usual(bound)
                # At a length of 1, say. On an ordinary sample the input is unused, and zero is the only right answer.
                if not usual and is_block and not self._sample.where.ordinary:
                    usual = max(map(_usual, bounds.values()))
                adjusted[key] = bound.masked_fill((bound == 0) & (self.values[key] == 0), usual)
            if key.is_gradient and level in ("low", LOW_WITHOUT_UNDERFLOW) and cancels:
                adjusted[key] = torch.maximum(adjusted[key], self._cancelling_noise(key).to(bound.dtype))
            if key.is_gradient and self.dtype.itemsize <= 4 and (self.findings.has_outer_product or self.carries_state):
                adjusted[key] = adjusted[key].clamp(min=self._noise_of_fp32_terms(key))
            if level in ("low", OPERANDS) and self.has_recurrence:
                adjusted[key] = torch.maximum(adjusted[key], self._least_in_recurrence(key).to(bound.dtype))
        return adjusted

    def _noise_of_fp32_terms(self, key: OutputKey) -> float:
        """A scan's backward may take what a closed gate lets through as a difference of two terms of usual size."""
        own = self.extent(key).rms
        terms = max(own, self._largest_forward_rms() * self.upstream_rms)
        return min(
            _ROUNDOFFS_OF_A_SCAN * self._roundoff("fp32").u * terms,
            _MOST_OF_A_GRADIENT * own,
            LARGEST[self.bound_dtype],
        )

    def _least_in_recurrence(self, key: OutputKey) -> Tensor:
        """What another form of a recurrence may lose, though the reference's own steps lose less."""
        values = self.values[key]
        if key.is_gradient:
            # The last term's gradient may be a copy of the upstream one. A chunked kernel rounds it as any other.
            return values.abs().mul_(Format.of(self.dtype).eps).nan_to_num_(0.0, 0.0)
        # A kernel may take a closed gate as 1 less an open one, which leaves fp32's noise of the old state.
        return values.new_full((), self._roundoff("fp32").u * self.extent(key).rms if self._has_odd_values else 0.0)

    @property
    def _has_odd_values(self) -> bool:
        return not (self._typical or self.special)

    def noise_of_any_size(self, key: OutputKey) -> float:
        """What a sum that cancels may leave in a gradient, however small the gradient is."""
        return Format.of(self.dtype).eps * self._largest_forward_rms() if key.is_gradient else 0.0

    @cached_property
    def upstream_rms(self) -> float:
        """The largest."""
        return max((Extent.of(flat(values)).rms for values in self.upstream.values()), default=0.0)

    def _largest_forward_rms(self) -> float:
        return max(self.extent(key).rms for key in self.forward)

    def _cancelling_noise(self, key: OutputKey) -> Tensor:
        """A saturated gate's gradient is all but zero. A chunked kernel sums it from terms as large as its outputs."""
        eps, own = Format.of(self.dtype).eps, self.extent(key).rms
        terms = max(own, self._largest_forward_rms())
        is_nearly_zero = self.values[key].abs() <= eps * own
        usual = torch.full_like(self.values[key], max(eps * own, self._roundoff("fp32").u * terms))
        return usual.masked_fill_(is_nearly_zero, eps * terms)


def _usual(bound: Tensor) -> float:
    """The median of those that are neither zero nor infinite."""
    finite = bound[(bound > 0) & (bound < torch.inf)]
    return float(finite[:: finite.numel() // _MOST_FOR_MEDIAN | 1].quantile(0.5)) if finite.numel() else 0.0
