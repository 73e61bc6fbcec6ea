"""Splits a run's checks among machines."""

import hashlib
import json
from collections.abc import Sequence

from ..results.result import Result
from ..results.run import Shard
from ..spec.digest import digest
from ..spec.options import Options
from ..spec.vocabulary import device_type
from .check import CaseCheck


def share(checks: Sequence[CaseCheck], shard: tuple[int, int] | None) -> list[CaseCheck]:
    """Dealt in turn, one kind after another, so that no shard gets only the checks of a missing device."""
    if shard is None:
        return list(checks)
    dealt = sorted(
        checks, key=lambda check: (device_type(check.device) != "cpu", check.device, check.comparison, check.id)
    )
    own = {check.id for check in dealt[shard[0] - 1 :: shard[1]]}
    return [check for check in checks if check.id in own]


def describe(checks: Sequence[CaseCheck], results: Sequence[Result], options: Options, keyword: str) -> Shard | None:
    """`checks` are those of all shards."""
    if options.shard is None:
        return None
    cases = sorted(map(digest, {check.case.name: check.case for check in checks}.values()))
    positions = {check.id: position for position, check in enumerate(checks)}
    plan = json.dumps([sorted(positions), cases, keyword])
    return Shard(
        index=options.shard[0],
        count=options.shard[1],
        plan=hashlib.sha256(plan.encode()).hexdigest()[:16],
        strict=options.strict,
        positions=[positions[result.id] for result in results],
    )
