"""Gathers a check's verdicts and failures, sample by sample, and makes its `Result`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..backends.devices import is_fatal
from ..backends.kernels import is_missing_kernel
from ..inputs.sample import Where
from ..message import describe_sample, headline
from ..oracle import measures
from ..oracle.findings import NARROW
from ..oracle.symptoms import Symptoms
from ..plan import Check, is_within
from ..resolve import UnknownName
from ..results import Drift, Failure, Result, Status, plain
from ..spec.case import locate
from ..spec.errors import CaseError, Problem, unknown
from ..spec.validate import targets
from .known import KnownFailures
from .patterns import pattern
from .plots import describe_typical
from .stages import Progress, StageError
from .summary import Summary

# The later tensors of a long list share one summary.
_NAMED_ITEMS = 16


def _folded(output: str) -> str:
    return re.sub(r"\.(\d+)$", lambda item: item[0] if int(item[1]) < _NAMED_ITEMS else f".{_NAMED_ITEMS}+", output)


@dataclass
class _Group:
    """The failures of one kind in one output that the same `known` entry accepts, or that none does."""

    worst: Failure
    samples: dict[int, None] = field(default_factory=dict)
    places: list[dict[str, Any]] = field(default_factory=list)
    symptoms: list[Symptoms] = field(default_factory=list)


class Tally:
    def __init__(self, check: Check, progress: Progress | None = None) -> None:
        self.check = check
        self._progress = progress
        self.where = Where({})
        self.samples = 0
        self._has_outputs = False  # of the current sample
        self.drift: Drift | None = None
        self.on_failure: Callable[[], None] = lambda: None  # told of each one that no `known` entry accepts
        self._known = KnownFailures(check)
        self._names: set[str] = set()
        self._summaries: dict[str, Summary] = {}
        self._groups: dict[tuple[str, str, int | None], _Group] = {}
        self._ran: list[dict[str, Any]] = []
        self._sizes: dict[str, set[int]] = {}
        self._typical: list[Where] = []
        self._notes: dict[str, None] = {}
        self._hints: dict[str, None] = {}
        self._varying: dict[str, str] = {}
        self._missing_kernel: str | None = None
        self._cannot_fail: str | None = None
        self._answered = False

    def begin(self, where: Where, *, new_sample: bool = True) -> None:
        """Later verdicts and failures belong to `where`. An optimizer's step is one sample for all its parameters."""
        self.where, self._has_outputs = where, False
        self.samples += new_sample
        self._ran.append(plain(dict(where.coordinates)))
        self._typical += [where] * where.typical
        for name in where.free:
            self._sizes.setdefault(name, set()).add(where.coordinates["sizes"][name])

    @property
    def is_partner(self) -> bool:
        """Whether this is a parameter of another dtype, in a mixed group. It can fail, and stays out of the figures."""
        return "dtype" in self.where.coordinates

    def covers(self, output: str) -> None:
        self._known.ran(self._ran[-1], output)
        self._names.add(output)
        self._has_outputs = True

    def left_out(self, reason: str) -> None:
        """The current sample does not apply to the subject."""
        self.samples -= 1
        self.note(reason)

    def summary(self, output: str) -> Summary:
        self.covers(output)
        if self.is_partner:
            return Summary(output)
        name = _folded(output)
        if name not in self._summaries:
            self._summaries[name] = Summary(name)
        return self._summaries[name]

    def fail(self, kind: str, output: str | None, symptoms: Symptoms | None = None, **details: Any) -> bool:
        """Records a failure of the current sample, and says whether a `known` entry accepts it."""
        failure = Failure(**{"kind": kind, "output": output, "sample": self._ran[-1], **details})
        entry = self._known.accepting(failure)
        if entry is not None:
            accepted = self._known.entries[entry]
            failure = failure.model_copy(update={"known": accepted.reason, "link": accepted.link})
        group = self._groups.setdefault((_folded(output or ""), kind, entry), _Group(failure))
        if (failure.ratio or 0) > (group.worst.ratio or 0):
            group.worst = failure
        group.samples[self.samples] = None
        group.places.append(failure.sample)
        group.symptoms.append(symptoms or Symptoms())
        if len(group.places) == 1 and self._progress is not None:
            # A kernel that is wrong may well crash next, and what was found by then must not be lost.
            self._progress("found", self.result())
        if entry is None:
            self.on_failure()
        return entry is not None

    def fails_only_in(self, scenario: str) -> bool:
        return {place.get("scenario") for group in self._groups.values() for place in group.places} == {scenario}

    def lacks_kernel(self, error: StageError) -> bool:
        device = self.check.device if error.who == "subject" else "cpu"
        return error.who.startswith("subject") and is_missing_kernel(error.cause, self.check.dtype, device)

    def accepts(self, error: StageError) -> bool:
        """Whether the check can go on after an exception: it is a missing kernel, or a `known` entry accepts it."""
        if is_fatal(error.cause):
            return False
        if self.lacks_kernel(error):
            self.samples -= not self._has_outputs
            place = f"{self.check.dtype} on {self.check.device if error.who == 'subject' else 'cpu'}"
            self._missing_kernel = self._missing_kernel or f"no kernel for {place}: {error.summary}"
            return True
        detail = f"the {error.who} raised {error.summary}"
        is_known = self._known.accepting(Failure(kind="exception", sample=self._ran[-1])) is not None
        return is_known and self.fail("exception", None, detail=detail)

    def varies(self, output: str, difference: float) -> None:
        """Two runs on the current sample gave different values."""
        self._varying.setdefault(_folded(output), describe_sample(self._ran[-1]))
        if (summary := self._summaries.get(_folded(output))) is not None:
            summary.raise_to(nondeterminism=difference)

    def note(self, *texts: str) -> None:
        self._notes |= dict.fromkeys(texts)

    def hint(self, text: str) -> None:
        """A note that is shown only if the check fails."""
        if text:
            self._hints[text] = None

    def is_own_reference(self) -> None:
        check = self.check
        blind_to = "formula" if check.kind == "optimizer" else "formula or backward"
        self.note(f"the reference is the subject itself in float64, which cannot see a wrong {blind_to}")
        self.hint(
            "if one of its defaults depends on the dtype, as the eps of rms_norm and Adafactor do, give it in args"
        )
        is_plain = check.device == "cpu" and not check.case.examples and not check.tolerance("out").exact
        if check.dtype == "fp64" and is_plain:
            self._cannot_fail = "in fp64 on the CPU the subject is its own reference; give a reference or examples"

    def require_declared_outputs(self) -> None:
        """A name in the case that matches no output is a typo, and would leave its setting without effect."""
        names = sorted(self._names)
        if not names or self._groups:
            return
        for scope in self.check.case.outputs:
            if not any(is_within(name, scope) for name in names):
                raise CaseError([Problem(unknown("output", scope, names), ("outputs", scope))])
        for index, entry in self._known.entries.items():
            for scope in entry.output or ():
                if not any(is_within(name, scope) for name in (*names, *self.check.case.inputs, "grad", "upstream")):
                    self.note(f"known entry {index + 1} has an {unknown('output', scope, names)}")

    def answered(self) -> None:
        """Something other than an output's elements was judged, such as an exception that is wanted."""
        self._answered = True

    def judge_bias(self, output: str) -> None:
        summary = self._summaries[output]
        is_gradient = is_within(output, "grad")
        for bias in measures.biases(summary.biases, stochastic=self.check.stochastic, gradient=is_gradient):
            if abs(bias.mean) > bias.limit:
                summary.failed = True
                detail = f"{output} is biased by {bias.mean:+.2f} ulp on average (the limit is {bias.limit:.2f})"
                self.fail("bias", output, sample={}, ratio=abs(bias.mean) / bias.limit, detail=f"{detail}: {bias.way}")

    def judge_pool(self, output: str, way: str) -> None:
        summary = self._summaries[output]
        if not summary.failed and (excess := summary.pools.excess(way)) is not None:
            summary.failed, summary.grade = True, "outside"
            ratio = abs(excess.mean) / measures.MEAN_SHARE_LIMIT
            self.fail(
                "accuracy", output, sample=plain(excess.sample), ratio=ratio, detail=excess.detail(output), pooled=way
            )

    @property
    def outputs(self) -> list[str]:
        return list(self._summaries)

    def result(self, error: StageError | None = None) -> Result:
        failures = sorted(
            map(self._finished, self._groups.values()),
            key=lambda f: (bool(f.known), -(1e308 if f.ratio is None else f.ratio)),
        )
        status, kind, reason = self._status(failures) if error is None else self._error_status(error)
        notes = [*self._notes, *(self._hints if status in ("failed", "error") and kind != "case" else ())]
        failing = [summary for summary in self._summaries.values() if summary.failed]
        if status == "failed" and all(s.grade == "low" and s.ratios.get("fp32", 0) > 1 for s in failing) and failing:
            notes.append("it meets the bound for 16-bit intermediates; if those are intended, write intermediates: low")
        if self._missing_kernel and status in ("failed", "known"):
            notes.append(f"a part did not run: {self._missing_kernel}")
        if self._varying:
            names, place = ", ".join(self._varying), next(iter(self._varying.values()))
            notes.insert(0, f"the subject is nondeterministic: two runs on one input differ in {names} (on {place})")
        if status == "passed":
            reason = next((note for note in notes if note.startswith(NARROW)), "")
        return Result(
            **self.check.labels,
            status=status,
            kind=kind,
            reason=plain(reason),
            sample=error.sample if error and kind == "exception" else {},
            samples=self.samples,
            outputs=[summary.record() for summary in self._summaries.values()],
            failures=failures,
            drift=self.drift,
            sizes={name: sorted(sizes) for name, sizes in self._sizes.items()},
            typical=describe_typical(self._typical),
            notes=plain(notes),
            known=self._known.uses(),
            traceback=plain(error.trace) if error and kind == "exception" else "",
        )

    def _finished(self, group: _Group) -> Failure:
        is_of_samples = group.worst.sample and not group.worst.pooled
        found = pattern(group.places, self._ran, self._sizes, group.symptoms) if is_of_samples else ""
        return group.worst.model_copy(update={"samples": len(group.samples), "pattern": found})

    def _error_status(self, error: StageError) -> tuple[Status, str | None, str]:
        """Some mistakes in a case show only once torch is loaded, or the op has run."""
        case, cause = self.check.case, error.cause
        if isinstance(cause, UnknownName) and self.check.recorded is None:
            path = next((path for path, target in targets(case) if target == cause.target), ())
            return "error", "case", str(locate(case, Problem(str(cause), path)))
        if isinstance(cause, CaseError):
            return "error", "case", "; ".join(str(locate(case, problem)) for problem in cause.problems)
        # A GPU kernel need not have a twin for the CPU, and the CPU beside a recording is any machine's.
        is_optional = self.check.recorded is not None or "cpu" not in (case.devices or ("cpu",))
        if error.who == "subject on cpu" and is_optional and not self._summaries:
            return "skipped", "kernel", f"the subject does not run on the CPU: {error.summary}"
        return "error", "exception", error.reason

    def _status(self, failures: list[Failure]) -> tuple[Status, str | None, str]:
        if failures and failures[0].known is None:
            status: Status = "error" if failures[0].kind == "exception" else "failed"
            return status, failures[0].kind, headline(failures[0], self.samples)
        if failures:
            return "known", failures[0].kind, "; ".join(dict.fromkeys(str(failure.known) for failure in failures))
        summaries = self._summaries.values()
        if self._missing_kernel and not any(summary.elements for summary in summaries):
            return "skipped", "kernel", self._missing_kernel
        if self._missing_kernel:
            return "inconclusive", None, f"only a part was judged; for the rest there is {self._missing_kernel}"
        if self._cannot_fail:
            return "inconclusive", None, self._cannot_fail
        if vague := [summary for summary in summaries if not summary.conclusive]:
            names = ", ".join(summary.name for summary in vague)
            if "explicit" in vague[0].ratios:
                return "inconclusive", None, f"the tolerance is so wide that zeros would pass for {names}"
            cause = "its bound is too wide"
            if "low" in vague[0].ratios:
                cause = "it meets only the wide bound for 16-bit intermediates, so rely on the fp32 check"
            if vague[0].name == "param":
                cause = "the update is no larger than its bound and rounding, so a step that did nothing would pass"
            return "inconclusive", None, f"no ordinary sample could tell a wrong {names} from a right one: {cause}"
        is_judged = any(summary.elements or self.check.tolerance(summary.name).exact for summary in summaries)
        if not is_judged and not self._answered:
            return "inconclusive", None, "no output had an element to judge; if the op works in place, see mutates"
        return "passed", None, ""
