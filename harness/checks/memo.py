"""Verdicts that need not be reached again: another layout, or another upstream gradient, mostly gives the same bits."""

from dataclasses import replace

from torch import Tensor

from ..oracle.expectation import Expectation
from ..oracle.findings import Findings
from ..oracle.records import Verdict
from ..plan import is_within
from .compare import Observed
from .repeats import same_bits


class Memo:
    def __init__(self) -> None:
        # These stand for their expectation, whose memory must not be held.
        self._findings: Findings | None = None
        self._passed: dict[str, tuple[Tensor, Verdict]] = {}

    def turn_to(self, expected: Expectation | None, *, same_forward: bool) -> None:
        if (findings := None if expected is None else expected.findings) is not self._findings:
            self._findings = findings
            self._passed = {n: v for n, v in self._passed.items() if same_forward and not is_within(n, "grad")}

    def recall(self, seen: Observed) -> Verdict | None:
        """Without its bias, which counts once."""
        got, verdict = self._passed.get(seen.name, (None, None))
        return replace(verdict, bias=None) if verdict and got is not None and same_bits(got, seen.got) else None

    def note(self, seen: Observed, verdict: Verdict) -> None:
        if not verdict.misses and seen.on_cpu is None:
            self._passed[seen.name] = seen.got, verdict
