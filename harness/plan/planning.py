"""A `Case` to its checks: which there are, in which order they run, and on which machine."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..results.result import Result
from ..results.run import Shard
from ..spec import vocabulary
from ..spec.case import Case
from ..spec.options import Options
from ..spec.sources import digest, is_library_name
from ..spec.vocabulary import Comparison, device_type
from .check import CaseCheck


def plan(case: Case, options: Options) -> list[CaseCheck]:
    if not vocabulary.reaches(options.depth, case.min_depth):
        return []
    checks = []
    for variant in case.variants or [None]:
        stated = CaseCheck(case, "fp32", "cpu", "eager", seed=options.seed, variant=variant, depth=options.depth)
        for backend, devices in _devices_by_backend(stated, options).items():
            for dtype, device in itertools.product(_dtypes(stated, backend, options), devices):
                check = replace(stated, backend=backend, dtype=dtype, device=device)
                checks.append(check)
                if device != "cpu":
                    checks.append(replace(check, comparison=Comparison.DEVICE))
    return checks


def plan_all(cases: Iterable[Case], options: Options) -> list[CaseCheck]:
    return [check for case in cases for check in plan(case, options)]


def deferred(cases: Iterable[Case], options: Options) -> dict[str, str]:
    """The cases that wait for a deeper run, each with that depth."""
    return {case.name: case.min_depth for case in cases if not vocabulary.reaches(options.depth, case.min_depth)}


def families(checks: Sequence[CaseCheck]) -> list[list[int]]:
    """Their positions, by family. If a family runs together, one run of the reference can serve all of it."""
    positions: dict[tuple[str, str], list[int]] = {}
    for position, check in enumerate(checks):
        positions.setdefault(check.family, []).append(position)
    return list(positions.values())


def _devices_by_backend(check: CaseCheck, options: Options) -> dict[str, list[str]]:
    devices, instruction_sets = vocabulary.split_instruction_sets(options.device)
    if instruction_sets and options.backend:
        devices.insert(0, "cpu")
    found = {}
    for backend in _fitting(check, options.backend) if options.backend else [check.stated_backend]:
        chosen = devices if options.device else _default_devices(check.case, backend, options)
        # An id has no device index, so there is one device of each type.
        found[backend] = list({vocabulary.device_type(name): name for name in chosen}.values())
    for backend in _fitting(check, instruction_sets):
        if "cpu" not in found.setdefault(backend, []):
            found[backend].insert(0, "cpu")
    return found


def _default_devices(case: Case, backend: str, options: Options) -> Sequence[str]:
    if case.devices is not None:
        return case.devices
    return ["cpu"] if vocabulary.traits(backend).cpu_only else [*vocabulary.DEFAULT_DEVICES, *options.require]


def _fitting(check: CaseCheck, backends: Sequence[str]) -> list[str]:
    """Those that fit the subject: torch code is not given another framework's arrays, nor the reverse."""
    if vocabulary.traits(check.stated_backend).framework:
        return [name for name in backends if name == check.stated_backend]
    is_stated = check.overrides.backend is not None or "backend" in check.case.model_fields_set
    is_torch = is_stated or check.kind != "op" or is_library_name(check.subject)
    return [name for name in backends if not (is_torch and vocabulary.traits(name).framework)]


def _dtypes(check: CaseCheck, backend: str, options: Options) -> list[str]:
    stated = check.case.dtypes
    if stated is not None:
        return [dtype for dtype in dict.fromkeys(stated) if dtype in (options.dtype or stated)]
    if options.dtype:
        return [dtype for dtype in options.dtype if not check.is_optimizer or vocabulary.is_for_parameters(dtype)]
    is_mixed = vocabulary.traits(backend).mixes_precision
    return [dtype for dtype in vocabulary.DEFAULT_DTYPES if not (is_mixed and dtype == "fp32")]


def check_of(result: Result, case: Case, seed: int, depth: str) -> CaseCheck:
    """The check that gave a stored result."""
    comparison = Comparison(result.comparison)
    return CaseCheck(case, result.dtype, result.device, result.backend, comparison, seed, result.variant, depth)


def shard_of(checks: Sequence[CaseCheck], shard: tuple[int, int] | None) -> list[CaseCheck]:
    """Dealt in turn, one kind after another, so that no shard gets only the checks of a missing device."""
    if shard is None:
        return list(checks)
    dealt = sorted(
        checks, key=lambda check: (device_type(check.device) != "cpu", check.device, check.comparison, check.id)
    )
    own = {check.id for check in dealt[shard[0] - 1 :: shard[1]]}
    return [check for check in checks if check.id in own]


def describe_shard(checks: Sequence[CaseCheck], options: Options, keyword: str) -> Shard | None:
    """`checks` are those of all shards."""
    if options.shard is None:
        return None
    cases = sorted(map(digest, {check.case.name: check.case for check in checks}.values()))
    plan = json.dumps([sorted(check.id for check in checks), cases, keyword])
    return Shard(
        index=options.shard[0],
        count=options.shard[1],
        plan=hashlib.sha256(plan.encode()).hexdigest()[:16],
        strict=options.strict,
    )
