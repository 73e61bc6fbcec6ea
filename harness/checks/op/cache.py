"""Keeps what one check has drawn and derived for the next ones of its family: other variants, devices and mutants."""

from collections.abc import Callable
from typing import Any

from ...inputs.sample import Sample, Value
from ...plan.check import CaseCheck
from ...spec.fields import listed
from ..common.compare import same_bits
from .memory import Footprints
from .reference import OpExpectation

# Once this is spent nothing is dropped, since each check asks in the same order, and would always come too late.
_BYTES = 2**28
# For each element of an output: its value and two bounds in float64, and the upstream gradient.
_PER_OUTPUT = 28


class ReferenceCache:
    """It lasts for one run, in which a name stands for one case."""

    def __init__(self) -> None:
        self._start_again(())

    def _start_again(self, owner: tuple[Any, ...]) -> None:
        self._owner, self._bytes = owner, 0
        self._kept: dict[str, tuple[Sample, OpExpectation]] = {}
        self._drawn: dict[str, Value] = {}
        self.footprints: Footprints = {}

    def open_for(self, check: CaseCheck, *, is_mutant: bool = False) -> "ReferenceCache | None":
        """None if no other check is likely to ask for the same."""
        owner = (*check.family, check.seed, check.depth, check.tf32, check.reference, check.reference_backend)
        if owner != self._owner:
            self._start_again(owner)
        has_kin = len(check.case.variants) > 1 or check.device != "cpu" or is_mutant
        return self if has_kin or self._kept else None

    def drawn(self, key: object, draw: Callable[[], Value]) -> Value:
        """The values of one input, which nothing may write to."""
        if (values := self._drawn.get(repr(key))) is not None:
            return values
        values = draw()
        if self._takes(sum(tensor.nbytes for tensor in listed(values))):
            self._drawn[repr(key)] = values
        return values

    def find(self, key: object, sample: Sample) -> OpExpectation | None:
        """The tensors are compared too, since a variant's module brings its own buffers."""
        earlier, expected = self._kept.get(repr(key), (None, None))
        if earlier is None or earlier.signature != sample.signature:
            return None
        return expected if all(map(same_bits, earlier.tensors.values(), sample.tensors.values())) else None

    def keep(self, key: object, sample: Sample, expected: OpExpectation) -> None:
        size = sum(tensor.nbytes for tensor in sample.tensors.values())
        size += _PER_OUTPUT * sum(values.numel() for values in expected.values.values())
        if self._takes(size):
            self._kept[repr(key)] = sample, expected

    def _takes(self, size: int) -> bool:
        """Whether there is room for so many bytes, which then count as spent."""
        has_room = self._bytes + size <= _BYTES
        self._bytes += size if has_room else 0
        return has_room
