"""A `Case` to its `Check`s, with stable ids and seeds. Planning never looks at the hardware."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .options import Options
from .spec import vocabulary
from .spec.case import Case, subject_key
from .spec.parts import EVERY_DTYPE, Intermediates, Output, Tolerance, Variant

_UNNAMED = Variant()
_DERIVED = Tolerance()
_PLAIN_OUTPUT = Output()


def is_within(name: str, scope: str) -> bool:
    """Whether the output `name` is `scope` or a part of it, as `grad.x.0` is of `grad.x` and of `grad`."""
    return name == scope or name.startswith(f"{scope}.")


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
        return self.overrides.backend or self.case.backend

    @property
    def intermediates(self) -> Intermediates:
        return self.overrides.intermediates or self.case.intermediates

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
    if case.dtypes is None:
        dtypes = options.dtype or vocabulary.DEFAULT_DTYPES
    else:
        dtypes = tuple(dtype for dtype in dict.fromkeys(case.dtypes) if dtype in (options.dtype or case.dtypes))
    devices = options.device or case.devices or (*vocabulary.DEFAULT_DEVICES, *options.require)
    by_type = {vocabulary.device_type(device): device for device in devices}
    return [
        Check(case, variant, dtype, device, comparison, options.depth, options.seed, options.max_memory)
        for variant in case.variants or [None]
        for dtype in dtypes
        for device in by_type.values()
        for comparison in (("precision",) if device == "cpu" else vocabulary.COMPARISONS)
    ]
