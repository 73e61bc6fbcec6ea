"""A `Case` to its `Check`s, with stable ids and seeds. Planning never looks at the hardware."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .options import Options
from .results import Environment, Result
from .spec import vocabulary
from .spec.case import Case, subject_key
from .spec.parts import EVERY_DTYPE, Intermediates, Output, Tolerance, Variant

_UNNAMED = Variant()
_DERIVED = Tolerance()
_PLAIN_OUTPUT = Output()
_TORCH_NAMES = ("torch.", "torch:", "F.", "nn.", "harness.")


def is_within(name: str, scope: str) -> bool:
    """Whether the output `name` is `scope` or a part of it, as `grad.x.0` is of `grad.x` and of `grad`."""
    return name == scope or name.startswith(f"{scope}.")


@dataclass(frozen=True)
class Recorded:
    """What stands in for a subject that ran elsewhere."""

    tape: Path
    environment: Environment
    result: Result  # as it was judged there


@dataclass(frozen=True)
class Check:
    """One pytest item: a case's variant in one dtype, on one device, under one comparison."""

    case: Case
    variant: str | None
    dtype: str
    device: str
    comparison: str
    depth: str = "standard"
    seed: int = 0
    max_memory: int = Options.max_memory
    run_backend: str | None = None  # the run's, in place of the case's
    record_to: Path | None = None
    recorded: Recorded | None = None
    replays: Path | None = None  # a saved failure, whose inputs take the place of the case's
    mutant: str | None = None  # a fault to plant in the subject
    hunts: float | None = None  # for so many seconds
    probes: bool = False  # it only looks whether it could run

    @property
    def id(self) -> str:
        backend = None if self.backend == "eager" else self.backend
        parts = [self.variant, backend, self.dtype, vocabulary.device_type(self.device)]
        suffix = "-vs-cpu" if self.comparison == "device" else ""
        return f"{self.case.name}[{'-'.join(filter(None, parts))}{suffix}]"

    @property
    def labels(self) -> dict[str, Any]:
        """The fields by which a result names its check."""
        names = ("id", "variant", "backend", "dtype", "device", "comparison")
        return {"case": self.case.name, **{name: getattr(self, name) for name in names}}

    @property
    def family(self) -> tuple[str, str]:
        """Checks of one family have the same samples, and mostly the same reference."""
        return self.case.name, self.dtype

    @property
    def tf32(self) -> bool:
        return "tf32" in (self.intermediates.forward, self.intermediates.backward)

    @property
    def overrides(self) -> Variant:
        return _UNNAMED if self.variant is None else self.case.variants[self.variant]

    @property
    def kind(self) -> str:
        return subject_key(self.case) or "op"

    @property
    def subject(self) -> Any:
        own = getattr(self.overrides, self.kind)
        return getattr(self.case, self.kind) if own is None else own

    @property
    def reference(self) -> Any:
        """The case's reference; else the case's own subject, so that all its variants meet the same one."""
        if self.case.reference is not None:
            return self.case.reference.rule
        shared = getattr(self.case, self.kind)
        return self.subject if shared is None else shared

    @property
    def backend(self) -> str:
        return self.run_backend or self.overrides.backend or self.case.backend

    @property
    def traits(self) -> vocabulary.Backend:
        return vocabulary.traits(self.backend)

    @property
    def runs_on(self) -> str:
        """The device that this machine needs. Beside a recording, only the CPU runs."""
        return self.device if self.recorded is None else "cpu"

    @property
    def runs_with(self) -> str:
        """The backend that this machine needs. Beside a recording, the CPU runs its usual kernels."""
        return "eager" if self.recorded is not None and self.traits.instruction_set else self.backend

    @property
    def reference_backend(self) -> str:
        """References are torch code, except for another framework's subject that is its own."""
        backend = self.backend if self.reference == self.subject else self.case.backend
        return backend if self.case.reference is None and vocabulary.traits(backend).framework else "eager"

    @property
    def intermediates(self) -> Intermediates:
        stated = self.overrides.intermediates or self.case.intermediates
        if self.backend != "autocast":
            return stated
        # To round between ops is what autocast is for, and every gradient passes through the 16-bit dtype.
        return Intermediates(forward=stated.forward if "forward" in stated.model_fields_set else "low", backward="low")

    def shortcuts(self, *, backward: bool = False) -> dict[str, bool]:
        """Which of a GPU's shortcuts the promise admits. A gradient is never more exact than the forward."""
        forward = self.intermediates.forward
        return {"tf32": self.tf32 if backward else forward == "tf32", "low": forward == "low"}

    @property
    def stochastic(self) -> bool:
        return (self.overrides.rounding or self.case.rounding) == "stochastic"

    def output(self, name: str) -> Output:
        """The settings of the narrowest entry in `outputs` that covers `name`."""
        scopes = [scope for scope in self.case.outputs if is_within(name, scope)]
        return self.case.outputs[max(scopes, key=len)] if scopes else _PLAIN_OUTPUT

    def tolerance(self, output: str) -> Tolerance:
        for tolerances in (self.output(output).tolerance, self.overrides.tolerance or {}, self.case.tolerance):
            if found := tolerances.get(self.dtype) or tolerances.get(EVERY_DTYPE):
                return found
        return _DERIVED

    def sample_seed(self, *coordinates: object) -> list[int]:
        """A seed from the case name, the run's seed and `coordinates`; variant, dtype and device play no part."""
        text = json.dumps([self.case.name, self.seed, coordinates], sort_keys=True, default=_without_address)
        digest = hashlib.sha256(text.encode()).digest()
        return [int.from_bytes(digest[start : start + 4], "little") for start in range(0, 16, 4)]


def _without_address(value: object) -> str:
    return getattr(value, "__qualname__", None) or repr(value).partition(" at 0x")[0]


def is_deferred(case: Case, options: Options) -> bool:
    """Whether the case waits for a deeper run."""
    depths = list(vocabulary.DEPTHS)
    return depths.index(options.depth) < depths.index(case.min_depth)


def deferred(cases: Iterable[Case], options: Options) -> dict[str, str]:
    return {case.name: case.min_depth for case in cases if is_deferred(case, options)}


def plan(case: Case, options: Options) -> list[Check]:
    if is_deferred(case, options):
        return []
    checks = []
    for variant in case.variants or [None]:
        first = Check(case, variant, "fp32", "cpu", "precision", options.depth, options.seed, options.max_memory)
        for backend in _backends(first, options):
            checks += [
                replace(first, run_backend=backend, dtype=dtype, device=device, comparison=comparison)
                for dtype in _dtypes(first, backend, options)
                for device in _devices(case, backend, options)
                for comparison in (("precision",) if device == "cpu" else vocabulary.COMPARISONS)
            ]
    return checks


def running_order(checks: Sequence[Check]) -> list[int]:
    """Their positions, with each family together, so that one run of the reference can serve all of it."""
    first: dict[tuple[str, str], int] = {}
    ranks = [first.setdefault(check.family, position) for position, check in enumerate(checks)]
    return sorted(range(len(checks)), key=ranks.__getitem__)


def _backends(check: Check, options: Options) -> list[str]:
    """The run's backends that fit the subject: torch code is not given another framework's arrays, nor the reverse."""
    if not options.backend:
        return [check.backend]
    if check.traits.framework:
        return [check.backend] if check.backend in options.backend else []
    is_stated = check.overrides.backend is not None or "backend" in check.case.model_fields_set
    is_torch = is_stated or check.kind != "op" or str(check.subject).startswith(_TORCH_NAMES)
    return [name for name in options.backend if not (is_torch and vocabulary.traits(name).framework)]


def _dtypes(check: Check, backend: str, options: Options) -> list[str]:
    stated = check.case.dtypes
    if stated is not None:
        return [dtype for dtype in dict.fromkeys(stated) if dtype in (options.dtype or stated)]
    if options.dtype:
        return [dtype for dtype in options.dtype if check.kind != "optimizer" or dtype not in vocabulary.FP8_DTYPES]
    return [dtype for dtype in vocabulary.DEFAULT_DTYPES if backend != "autocast" or dtype != "fp32"]


def _devices(case: Case, backend: str, options: Options) -> list[str]:
    default = ("cpu",) if vocabulary.traits(backend).cpu_only else (*vocabulary.DEFAULT_DEVICES, *options.require)
    return list({vocabulary.device_type(name): name for name in options.device or case.devices or default}.values())
