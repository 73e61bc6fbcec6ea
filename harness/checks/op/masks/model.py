"""A random reference as a function of its masks, in float64 on the CPU and with no bounds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ....inputs.sample import Chance, Sample
from ....inputs.undefined import Undefined
from ....oracle.draws import DrawWatch
from ....oracle.plain import PlainRun
from ....oracle.tracing import plainly
from ....plan.check import Check, OutputKey
from ..reference import OpReference, Program
from ..subject import Outputs

# One for each of the reference's draws. True where the element is kept.
Masks = Sequence[Tensor]


class MaskedReference:
    """For samples that have the shapes and the arguments of `sample`. `returned` are the subject's outputs."""

    def __init__(self, check: Check, reference: OpReference, sample: Sample, returned: Sequence[OutputKey]) -> None:
        self._check, self._reference, self._sample, self._returned = check, reference, sample, returned
        watch = DrawWatch(notes_factors=True)
        with torch.random.fork_rng(devices=[]):
            outputs = self._run(replace(sample, chance=None), {}, watch)
        self.other_use, self._factors = watch.other_use, watch.factors
        self.shapes = [draw.shape for draw in watch.draws]
        self._chances = [min(max(draw.chance or 0.0, 0.0), 1.0) for draw in watch.draws]
        self.differentiable = {key: out.shape for key, out in outputs.items() if out.requires_grad}

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @cached_property
    def _keeps_high(self) -> list[bool]:
        """Code may draw what it keeps or what it drops. Dropping is what leaves zeros, in outputs or in gradients."""
        generator = torch.Generator().manual_seed(0)
        tensors = {name: redrawn(values, generator, positive=True) for name, values in self._sample.tensors.items()}
        floats = tuple(name for name, values in tensors.items() if values.is_floating_point())
        sample = replace(self._sample, tensors=tensors, signature=replace(self._sample.signature, gradients=floats))
        upstream = {}
        for key, out in self._run(self._given(sample, self.random(0.5)), {}).items():
            if out.requires_grad:
                upstream[key] = torch.randn(out.shape, generator=generator, dtype=torch.float64)
        found = []
        for site, shape in enumerate(self.shapes):
            nonzeros = []
            for is_high in (False, True):
                high = self.random(0.5)
                high[site] = torch.full(shape, is_high)
                results = self._run(self._given(sample, high), upstream).values()
                nonzeros.append(sum(int(out.count_nonzero()) for out in results if out.is_floating_point()))
            # The few elements of the other masks may all drop, and then nothing tells.
            found.append(nonzeros[1] >= nonzeros[0])
        return found

    @property
    def shares(self) -> list[float]:
        """The chance that each mask keeps an element."""
        return [chance if high else 1 - chance for chance, high in zip(self._chances, self._keeps_high, strict=True)]

    @property
    def lacks_scale(self) -> bool:
        """Whether it multiplies by no number after its first draw, nor by 1 / (1 - p) before."""
        scales = [1 / share for share in self.shares if 0 < share < 1]
        for draws, factor in self._factors:
            if (draws and factor != 1) or any(math.isclose(factor, scale, rel_tol=0.01) for scale in scales):
                return False
        return bool(scales)

    def turned(self, masks: Masks) -> list[Tensor]:
        """From which elements are kept to which are high, or back."""
        return [mask if high else ~mask for mask, high in zip(masks, self._keeps_high, strict=True)]

    def all(self, *, kept: bool) -> list[Tensor]:
        return [torch.full(shape, kept) for shape in self.shapes]

    def random(self, share: float | None = None, seed: int = 1) -> list[Tensor]:
        """That keep so much, by default as much as the reference does."""
        generator = torch.Generator().manual_seed(seed)
        shares = self.shares if share is None else [share] * len(self.shapes)
        drawn = [torch.rand(shape, generator=generator, dtype=torch.float32) for shape in self.shapes]
        return [values < limit for values, limit in zip(drawn, shares, strict=True)]

    def results(
        self, sample: Sample, masks: Masks, upstream: Mapping[OutputKey, Tensor], *, scales: bool = True
    ) -> Outputs:
        """The outputs, and the gradients if there is an `upstream`. Unless it `scales`, it lacks its 1 / (1 - p)."""
        unscaled = () if scales else tuple(share or 1.0 for share in self.shares)
        given = self._given(sample if upstream else sample.forward_only(), self.turned(masks), unscaled)
        return {key: out.detach() for key, out in self._run(given, upstream).items() if not out.is_complex()}

    def _given(self, sample: Sample, high: Masks, unscaled: tuple[float, ...] = ()) -> Sample:
        return replace(sample, chance=Chance(high=tuple(high), unscaled=unscaled))

    def _run(self, sample: Sample, upstream: Mapping[OutputKey, Tensor], watch: DrawWatch | None = None) -> Outputs:
        program = Program(self._reference, sample, self._returned, upstream, Undefined(self._check, sample))
        program.prepare()
        inputs = {}
        for name, values in sample.tensors.items():
            inputs[name] = values.to("cpu", torch.float64 if values.is_floating_point() else values.dtype, copy=True)
        with plainly(), PlainRun(2**62, torch.device("cpu")):
            if watch is None:
                return program(inputs)
            with watch:
                return program(inputs)


def redrawn(values: Tensor, generator: torch.Generator, *, positive: bool) -> Tensor:
    """Values near 1, which no activation hides if they are `positive`. A scalar may be a rate, so it stays."""
    if not values.is_floating_point() or not values.dim():
        return values
    sizes = torch.rand(values.shape, generator=generator, dtype=torch.float32) / 2 + 0.5
    if not positive:
        sizes *= torch.randint(2, values.shape, generator=generator) * 4 - 2
    return sizes.to(values.dtype)
