"""A small set of modules that meets a target when they stay in fp32. Every figure here is from a run."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from ...plan.check import is_within
from ...results.scan import Keep
from . import trees
from .subject import Subject, put

# Each try is a whole forward, so only a small set is thinned one module at a time.
_MOST_THINNED = 8


def _run_keeping(subject: Subject, names: Sequence[str], last: str) -> Any:
    """A kept module widens its inputs, and rounds its outputs again, unless no other module follows it."""

    def cast(dtype: torch.dtype, value: Any) -> Any:
        return trees.mapped(lambda tensor: trees.cast(tensor, dtype), value)

    def prepare() -> None:
        for name in names:
            module = subject.model.get_submodule(name)
            # The run puts back whatever is set here.
            put(subject.state(module, subject.wide, subject.device))
            module.register_forward_pre_hook(
                lambda _, *given: cast(subject.wide, given), with_kwargs=True, prepend=True
            )
            if not is_within(last, name):
                module.register_forward_hook(lambda _, __, output: cast(subject.low, output))

    return subject.run(prepare)


def _blocks(model: Module, leaves: Sequence[str]) -> list[str]:
    """For each leaf, the outermost item of a list of modules that holds it, or else itself."""
    lists = torch.nn.ModuleList | torch.nn.Sequential
    items = [
        ".".join(filter(None, (name, child)))
        for name, module in model.named_modules()
        if isinstance(module, lists)
        for child, item in module.named_children()
        if not isinstance(item, torch.nn.ModuleList)
    ]
    return list(dict.fromkeys(next((item for item in items if is_within(leaf, item)), leaf) for leaf in leaves))


def keep(
    subject: Subject,
    impacts: Mapping[str, float],
    leaves: Sequence[str],
    last: str,
    error_of: Callable[[Any], float],
    target: float,
) -> Keep:
    """`last` is the module that runs last. If no set of leaves will do, whole blocks are tried."""
    errors: dict[tuple[str, ...], float] = {}

    def meets(names: Sequence[str]) -> bool:
        if (key := tuple(names)) not in errors:
            try:
                errors[key] = error_of(_run_keeping(subject, names, last))
            except RuntimeError:
                # An op between the modules refuses the mixture of dtypes.
                errors[key] = math.inf
        return errors[key] <= target

    def weight(name: str) -> float:
        return sum(impact for layer, impact in impacts.items() if is_within(layer, name))

    with subject.held_in(subject.low):
        for candidates in dict.fromkeys((tuple(leaves), tuple(_blocks(subject.model, leaves)))):
            if (chosen := _smallest(sorted(candidates, key=weight, reverse=True), meets)) is not None:
                return Keep(target=target, modules=chosen, error=errors[tuple(chosen)], reached=True)
    best = min(errors, key=lambda names: (errors[names], len(names)))
    return Keep(target=target, modules=list(best), error=errors[best], reached=False)


def _smallest(ranked: list[str], meets: Callable[[Sequence[str]], bool]) -> list[str] | None:
    """The shortest run of leaders, by doubling and then halving, less those that it can do without."""
    counts = sorted({0, len(ranked), *(2**power for power in range(len(ranked).bit_length()))})
    if (enough := next((count for count in counts if meets(ranked[:count])), None)) is None:
        return None
    chosen = ranked[: bisect.bisect_left(range(enough), True, enough // 2, key=lambda count: meets(ranked[:count]))]
    if len(chosen) > _MOST_THINNED:
        return chosen
    for name in reversed(chosen[:-1]):
        if meets(fewer := [other for other in chosen if other != name]):
            chosen = fewer
    return chosen
