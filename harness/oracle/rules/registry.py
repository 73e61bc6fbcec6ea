"""Which rule bounds which op."""

import functools
from collections.abc import Callable

from ..call import Call, Errors
from ..private import Op

Rule = Callable[[Call], Errors]
RULES: dict[str, Rule] = {}
# The rules of ops that never round.
EXACT: set[Rule] = set()


def rule(names: str, *, exact: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule for aten ops, named with spaces between them. `name.overload` comes before `name`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        if exact:
            EXACT.add(function)
        return function

    return register


@functools.cache
def rule_for(op: Op) -> Rule | None:
    return RULES.get(f"{op.name}.{op.overload or 'default'}") or RULES.get(op.name)
