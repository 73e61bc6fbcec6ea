"""What every optimizer that wraps another one needs."""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

_HOOKS = "_optimizer_"


def layers(optimizer: Any) -> Iterator[Any]:
    """`optimizer` and those inside it, outermost first. Other libraries' wrappers use the same attribute."""
    seen: set[int] = set()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


def _forwarded(name: str) -> Any:
    """A property that reads and writes the inner optimizer's attribute."""
    return property(
        lambda self: getattr(self.optimizer, name), lambda self, value: setattr(self.optimizer, name, value)
    )


class Wrapper(Optimizer):
    """An `Optimizer` whose groups, state and defaults are those of `optimizer`, so that schedulers work on it."""

    optimizer: Optimizer
    param_groups: list[dict[str, Any]] = _forwarded("param_groups")
    state: Any = _forwarded("state")
    defaults: dict[str, Any] = _forwarded("defaults")

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} wraps an optimizer, not a {type(optimizer).__name__}")
        # Optimizer.__init__ would make groups of its own; restoring a state sets up only the hooks.
        self.__setstate__({"optimizer": optimizer})

    def __getstate__(self) -> dict[str, Any]:
        """Without hooks, as in torch, and without the `step` that a scheduler has bound to this very object."""
        return {name: value for name, value in vars(self).items() if name != "step" and not name.startswith(_HOOKS)}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
