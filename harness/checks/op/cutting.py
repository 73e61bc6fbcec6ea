"""Finds the dimensions along which a sample's rows are independent, by running its reference on some of them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...inputs.choice import evenly, has_only_zeros_and_ones, labelled_rows
from ...inputs.rows import Cut
from ...inputs.sample import Sample
from ...numerics.formats import has_fractions
from ...numerics.pieces import are_alike
from ...oracle.plain import TooLarge
from ...plan.check import gradient_key, output_key
from .losses import relate
from .memory import PlainResult, run_plainly
from .reference import OpReference

_MOST_CANDIDATES = 64
_GROUPS = 3
# How many rows are tried: the first number that fits in memory. Few rule out most cuts quickly, and many show rows
# that meet only in a crowd, as tokens do at an expert's capacity.
_FEW = (12, _GROUPS)
_MANY = (1024, 256, 64)
_TOLERANCE, _TOLERANCE_OF_A_MEAN = 1e-9, 2e-6
_NUDGE = 2.0**-30
# Of the blocks that a sparse attention keeps or leaves out.
_BLOCKS = (16, 32, 64, 128, 256)

# An input's name, and one of its dimensions.
Place = tuple[str, int]


@dataclass(frozen=True)
class RowRunner:
    """Runs the reference on some rows of a sample."""

    reference: OpReference
    sample: Sample
    cut: Cut
    max_memory: int
    only: str | None = None  # the one output that counts
    masks_are_high: bool = True  # in all elements, if it has a dropout

    def run(self, rows: Tensor) -> PlainResult:
        result = self._run(rows).with_mutated()
        return result if self.only is None else result._replace(outputs={self.only: result.outputs[self.only]})

    @property
    def tolerance(self) -> float:
        """A mean may add an epsilon to its divisor, and then is one only to within what 16 bits cannot show."""
        has_16_bits = any(one.is_floating_point() and one.element_size() == 2 for one in self.sample.tensors.values())
        return _TOLERANCE_OF_A_MEAN if self.cut.losses and has_16_bits else _TOLERANCE

    def returned(self, rows: Tensor) -> dict[str, Tensor]:
        """Without the inputs that the op overwrites."""
        return self._run(rows).outputs

    def _run(self, rows: Tensor) -> PlainResult:
        part = replace(self.sample, tensors=self.cut.take(self.sample.tensors, rows))
        return run_plainly(self.reference, part, self.max_memory, may_fuse=True, masks_are_high=self.masks_are_high)

    def losses(self, rows: Tensor) -> dict[str, float]:
        outputs = replace(self, sample=self.sample.forward_only()).run(rows).outputs
        return {name: float(outputs[name]) for name in self.cut.losses}

    def counts(self, rows: Tensor) -> tuple[str, ...]:
        """Those of the losses that do not change at all if the floats change a little."""
        tensors = self.cut.take(self.sample.tensors, rows)
        for name, values in tensors.items():
            if values.is_floating_point() and values.element_size() > 1:
                tensors[name] = values.double() * (1 + _NUDGE) + _NUDGE
        nudged = replace(self, sample=replace(self.sample, tensors=tensors), cut=replace(self.cut, length=len(rows)))
        before = self.losses(rows)
        try:
            after = nudged.losses(torch.arange(len(rows)))
        except Exception:
            # A reference may insist that probabilities add up to one.
            return ()
        return tuple(name for name in before if before[name] == after[name])

    def kept_outputs(self, rows: Tensor) -> dict[str, int]:
        """Each output's dimension of rows, if these rows give alone what they give among all. Else nothing."""
        try:
            together, alone = self.returned(torch.arange(self.cut.length)), self.returned(rows)
        except (Exception, TooLarge):
            return {}
        is_alike = {n: out.dim() for n, out in together.items()} == {n: out.dim() for n, out in alone.items()}
        if not is_alike or (cut := _with_outputs(self.cut, together, alone)) is None:
            return {}
        for name, dim in cut.outputs.items():
            out = together[name]
            if out.shape[dim] != cut.length:
                return {}
            if not are_alike(alone[name], cut.of_result(output_key(name), out, rows), _TOLERANCE):
                return {}
        return dict(cut.outputs)


def if_independent(reference: OpReference, sample: Sample, candidate: Cut, max_memory: int) -> Cut | None:
    """The cut with its outputs, if the reference gives the same for some rows together as for groups of them."""
    cut = if_independent_among_few(reference, sample, candidate, max_memory)
    if cut is None or not _holds_in_a_crowd(RowRunner(reference, sample.forward_only(), cut, max_memory)):
        return None
    return cut


def if_independent_among_few(reference: OpReference, sample: Sample, candidate: Cut, max_memory: int) -> Cut | None:
    """Many rows may still meet."""
    try:
        return _first_that_fits(RowRunner(reference, sample, candidate, max_memory), _FEW)
    except (Exception, TooLarge):
        # The inputs no longer fit each other, or even the fewest rows are too many.
        return None


def obstacle(reference: OpReference, sample: Sample, candidate: Cut, max_memory: int) -> list[str]:
    """The outputs, or else the gradients, whose rows are not independent, if those of the first output are."""
    runner = RowRunner(reference, sample.forward_only(), candidate, max_memory)

    def holds(**changes: Any) -> bool:
        return _first_that_fits(replace(runner, **changes), _FEW) is not None

    try:
        first, *others = runner.returned(torch.arange(min(candidate.length, _GROUPS)))
        if not holds(only=first):
            return []
        outputs = [name for name in others if not holds(only=name)]
        inputs = [name for name in sample.signature.gradients if name in candidate.inputs]
        return outputs or [f"grad.{name}" for name in inputs if not holds(sample=sample.with_gradients([name]))]
    except (Exception, TooLarge):
        return []


def likely_cuts(
    reference: OpReference,
    sample: Sample,
    outputs: Mapping[str, Tensor],
    max_memory: int,
    among: Sequence[Cut] | None = None,
) -> Iterator[Cut]:
    """Those at which the reference runs on two rows, and gives fewer of its `outputs`. The rows may still meet."""
    for candidate in candidates(sample) if among is None else among:
        if candidate.length <= 2:
            continue
        try:
            fewer = RowRunner(reference, sample.forward_only(), candidate, max_memory).run(torch.arange(2)).outputs
            cut = _with_outputs(candidate, outputs, fewer)
        except (Exception, TooLarge):
            continue
        if cut is not None and all(outputs[name].shape[dim] == cut.length for name, dim in cut.outputs.items()):
            yield cut


def cuttable_shapes(sample: Sample) -> dict[str, torch.Size]:
    """A module's parameters keep theirs."""
    return {name: tensor.shape for name, tensor in sample.tensors.items() if name not in sample.signature.state}


def places_of_blocks(sample: Sample, tokens: int) -> dict[Place, int]:
    """Where a mask may have an entry for each block of so many tokens. Each comes with the size of a block."""
    sizes = {math.ceil(tokens / size): size for size in _BLOCKS if size < tokens}
    found: dict[Place, int] = {}
    for name, shape in cuttable_shapes(sample).items():
        if len(shape) >= 2 and shape[-1] in sizes and _is_mask(sample.tensors[name]):
            last_two = (len(shape) - 2, len(shape) - 1)
            found |= {(name, dim): sizes[shape[dim]] for dim in last_two if shape[dim] in sizes}
    return found


def _is_mask(tensor: Tensor) -> bool:
    return not has_fractions(tensor) and has_only_zeros_and_ones(tensor)


def candidates(sample: Sample) -> list[Cut]:
    """A last dimension is seldom a batch, so those come last."""
    shapes = cuttable_shapes(sample)
    found = []
    for length in {size for shape in shapes.values() for size in shape if size > 1}:
        choices = []
        for name, shape in shapes.items():
            dims = [(name, dim) for dim, size in enumerate(shape) if size == length]
            choices.append([*dims, None])
        for choice in itertools.islice(itertools.product(*choices), _MOST_CANDIDATES):
            if any(choice):
                found.append(Cut(length, dict(filter(None, choice))))

    def order(cut: Cut) -> tuple[bool, int]:
        return any(0 < dim == len(shapes[name]) - 1 for name, dim in cut.inputs.items()), -cut.length

    return sorted(found, key=order)


def _first_that_fits(runner: RowRunner, counts: Sequence[int]) -> Cut | None:
    for count in counts[:-1]:
        try:
            return _tested(runner, count)
        except TooLarge:
            continue
    return _tested(runner, counts[-1])


def _holds_in_a_crowd(runner: RowRunner) -> bool:
    # A loss takes several runs for each row, and its rows are as long as a vocabulary.
    counts = _MANY[1:] if runner.cut.losses else _MANY
    try:
        return runner.cut.length <= _FEW[0] or _first_that_fits(runner, counts) is not None
    except TooLarge:
        return True
    except Exception:
        return False


def _tested(runner: RowRunner, count: int) -> Cut | None:
    """The cut with its outputs filled in, if so many rows are independent."""
    rows, groups = _rows_to_try(runner, count)
    together = runner.run(rows)
    cut = _with_outputs(runner.cut, together.outputs, runner.run(rows[groups[-1]]).outputs)
    if cut is None:
        return None
    widths = {name: together.outputs[name].shape[dim] // len(rows) for name, dim in cut.outputs.items()}
    cut = replace(cut, output_widths={name: width for name, width in widths.items() if width > 1})
    # The other rows are kept out of a summed gradient by an upstream gradient of zero, which a loss does not allow.
    if cut.losses and any(name not in cut.inputs for name in runner.sample.signature.gradients):
        return None
    # A mask keeps its high elements or its low ones. The other rows' masks are never known, so neither is their loss.
    if together.masks_are_high and (cut.losses or _tested(replace(runner, masks_are_high=False), count) is None):
        return None
    runner = replace(runner, cut=cut)
    related = relate([rows[group] for group in groups], runner.losses) if cut.losses else [{} for _ in groups]
    if related is None:
        return None
    for name, loss in related[0].items():
        if not math.isclose(loss.total, float(together.outputs[name].detach()), rel_tol=runner.tolerance):
            return None
    shares = [{name: loss.share for name, loss in losses.items()} for losses in related]
    has_more = bool(cut.outputs or runner.sample.signature.gradients)
    if has_more and not _groups_agree(runner, rows, together, groups, shares):
        return None
    return replace(cut, counts=runner.counts(rows)) if len(cut.losses) > 1 else cut


def _rows_to_try(runner: RowRunner, count: int) -> tuple[Tensor, list[Tensor]]:
    """About so many, and groups of positions among them. Each group gets some that count in a loss."""
    length, labelled = runner.cut.length, labelled_rows(runner.cut, runner.sample.tensors)
    if labelled is None or len(labelled) < _GROUPS:
        rows, ignored = evenly(length, count), torch.arange(0)
    else:
        others = runner.cut.other_rows(labelled)
        rows, ignored = labelled[evenly(len(labelled), count)], others[evenly(len(others), math.ceil(count / 4))]
    groups = [torch.arange(first, len(rows), _GROUPS) for first in range(min(_GROUPS, len(rows)))]
    # A second term of the loss may count the ignored rows too. That shows if only one group has them.
    groups[0] = torch.cat([groups[0], len(rows) + torch.arange(len(ignored))])
    return torch.cat([rows, ignored]), groups


def _with_outputs(cut: Cut, of_more: Mapping[str, Tensor], of_fewer: Mapping[str, Tensor]) -> Cut | None:
    """None unless each output is one number, or grows along one dimension."""
    dims, losses = {}, []
    for name, out in of_more.items():
        changed = [dim for dim in range(out.dim()) if out.shape[dim] != of_fewer[name].shape[dim]]
        if len(changed) == 1:
            dims[name] = changed[0]
        elif out.dim() == 0 and not out.is_complex():
            losses.append(name)
        else:
            return None
    return replace(cut, outputs=dims, losses=tuple(losses))


def _groups_agree(
    runner: RowRunner,
    rows: Tensor,
    together: PlainResult,
    groups: Sequence[Tensor],
    shares: Sequence[Mapping[str, float]],
) -> bool:
    """In their outputs and gradients. `groups` are positions in `rows`, and each has its share of each loss."""
    cut, generator = replace(runner.cut, length=len(rows)), torch.Generator().manual_seed(0)
    is_same = partial(are_alike, tolerance=runner.tolerance)
    for name, dim in cut.outputs.items():
        if together.outputs[name].shape[dim] != len(rows) * cut.output_widths.get(name, 1):
            return False

    def of_output(name: str, values: Tensor, group: Tensor) -> Tensor:
        return cut.of_result(output_key(name), values, group)

    upstream = {}
    for name, out in together.outputs.items():
        if out.requires_grad:
            upstream[name] = torch.randn(out.shape, dtype=out.dtype, generator=generator).to(out.device)
    grads = together.gradients(upstream)
    sums = {name: torch.zeros_like(grad) for name, grad in grads.items() if name not in cut.inputs}
    for group, share in zip(groups, shares, strict=True):
        alone = runner.run(rows[group])
        for name in cut.outputs:
            if not is_same(alone.outputs[name], of_output(name, together.outputs[name], group)):
                return False
        own_upstream = {}
        for name, values in upstream.items():
            own_upstream[name] = values * share[name] if name in share else of_output(name, values, group)
        for name, grad in alone.gradients(own_upstream).items():
            if name in sums:
                sums[name] += grad
            elif not is_same(grad, cut.of_result(gradient_key(name), grads[name], group)):
                return False
    return all(is_same(total, grads[name]) for name, total in sums.items())
