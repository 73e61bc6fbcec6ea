"""The dtypes that an op's output may have: those of its inputs, or one that the op itself chooses."""

from dataclasses import replace

import torch
from torch import Tensor

from ...inputs.sample import Sample
from ...numerics.formats import dtype_name, has_fractions, torch_dtype
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ..common.compare import Observed, identical
from ..common.execute import Context
from .reference import OpExpectation, OpReference


class OutputDtypes:
    """What the op chooses is what its reference returns when that runs in the tested dtype."""

    def __init__(self, context: Context, reference: OpReference) -> None:
        self._context, self._check, self._reference = context, context.check, reference

    def allowed(self, sample: Sample, expected: OpExpectation, key: OutputKey, got: Tensor) -> list[torch.dtype]:
        """If empty, any."""
        usual = self._of_inputs(sample)
        if key.is_gradient or self._check.output(key).dtype or not has_fractions(got):
            return usual
        asked = self._reference.dtype_argument(sample)
        if asked not in (None, got.dtype) and asked == self._chosen(expected, key):
            return [asked]
        is_narrower = got.dtype.to_real().itemsize < torch_dtype(self._check.float_dtype).itemsize
        if not usual and is_narrower and got.dtype != asked:
            self._context.builder.note(f"{key} is {dtype_name(got.dtype)}, and was judged in that dtype")
        if not usual or got.dtype in usual:
            return usual
        # Another framework widens by its own rules of promotion, and seldom on purpose.
        if self._check.traits.framework and self._reference.is_the_subject and got.dim():
            return usual
        if got.dtype != (chosen := self._chosen(expected, key)):
            if asked is not None or self._reference.is_the_subject or not _is_statistic(got, sample, expected):
                return usual
            other = "" if chosen is None else f", though the reference's is {dtype_name(chosen)}"
            self._context.builder.note(f"{key} is fp32, as is usual for a loss or a statistic{other}")
            return [got.dtype]
        # A loss in fp32, and a spectrum, are too usual for a note.
        is_surprising = is_narrower or (got.dim() and not got.is_complex())
        if self._reference.is_the_subject and is_surprising and got.dtype != asked:
            self._context.builder.note(f"{key} is {dtype_name(got.dtype)}, which was taken to be the op's own choice")
        return [got.dtype]

    def _of_inputs(self, sample: Sample) -> list[torch.dtype]:
        dtypes = [tensor.dtype for tensor in sample.tensors.values() if has_fractions(tensor)]
        dtypes += [dtype.to_real() for dtype in dtypes if dtype.is_complex]
        if self._check.traits.mixes_precision:
            dtypes.append(torch.float32)
        return list(dict.fromkeys([torch_dtype(self._check.float_dtype), *dtypes] if dtypes else []))

    def _chosen(self, expected: OpExpectation, key: OutputKey) -> torch.dtype | None:
        with self._context.stages.running(Actor.REFERENCE):
            eager = expected.eager_forward.get(key)
        return None if eager is None else eager.dtype


def _is_statistic(got: Tensor, sample: Sample, expected: OpExpectation) -> bool:
    """A loss, or a figure for each row of another output, such as a logsumexp. Fused kernels keep those in fp32."""
    outputs = list(expected.forward.values())
    is_loss = got.dim() <= 1 and got.numel() == 1
    is_by_row = any(got.numel() == out.shape[:-1].numel() < out.numel() for out in outputs)
    # The output of one step of a recurrence has a number for each row of its state, too.
    is_like_input = any(one.shape == got.shape and one.dtype == expected.dtype for one in sample.tensors.values())
    is_reduced = is_loss or (is_by_row and not is_like_input) or got.dim() < outputs[0].dim()
    return is_reduced and got.dtype == torch.float32 and expected.dtype.itemsize == 2


def as_computed(seen: Observed, expected: OpExpectation) -> Observed:
    """An output that is cast up from 16 bits at the very end, as logits often are, is judged in those 16 bits."""
    got, dtype = seen.got, expected.dtype
    if seen.output.is_gradient or not got.is_floating_point() or dtype.itemsize != 2 or got.itemsize <= 2:
        return seen
    sides = [side for side in (got, seen.on_cpu) if side is not None]
    if not all(identical(side.to(dtype).to(side.dtype), side) for side in sides) or seen.output not in expected.cast_up:
        return seen
    return replace(seen, got=got.to(dtype), on_cpu=None if seen.on_cpu is None else seen.on_cpu.to(dtype))
