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


class Wrapper(Optimizer):
    """An `Optimizer` whose groups, state and defaults are those of `optimizer`, so that schedulers work on it."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__} wraps an optimizer, not a {type(optimizer).__name__}")
        # Optimizer.__init__ would make groups of its own; restoring a state sets up only the hooks.
        self.__setstate__({"optimizer": optimizer})

    optimizer: Optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.optimizer.defaults = defaults

    def __getstate__(self) -> dict[str, Any]:
        """Without hooks, as in torch, and without the `step` that a scheduler has bound to this very object."""
        return {name: value for name, value in vars(self).items() if name != "step" and not name.startswith(_HOOKS)}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
