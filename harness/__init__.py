"""Is this op or optimizer as accurate as its dtype allows, on this device?"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import optim, strategies
    from .api.cases import run
    from .api.tensors import assert_accurate, check, check_optimizer
    from .errors import CaseError
    from .optim.identity import check_parameters
    from .oracle.marker import low
    from .results.result import Result
    from .spec.case import Case
    from .subjects.interpreter.session import interpret_triton
    from .tools.scan import scan

__all__ = [
    "Case",
    "CaseError",
    "Result",
    "assert_accurate",
    "check",
    "check_optimizer",
    "check_parameters",
    "interpret_triton",
    "low",
    "optim",
    "run",
    "scan",
    "strategies",
]

# Python prefers this package to a project's own `harness` folder that has no `__init__.py`. Keep its modules reachable.
__path__ = pkgutil.extend_path(__path__, __name__)

# Names load on first use, so that the command line and pytest's collection never import torch.
_HOMES = {
    "Case": ".spec.case",
    "CaseError": ".errors",
    "Result": ".results.result",
    "assert_accurate": ".api.tensors",
    "check": ".api.tensors",
    "check_optimizer": ".api.tensors",
    "check_parameters": ".optim.identity",
    "interpret_triton": ".subjects.interpreter.session",
    "low": ".oracle.marker",
    "run": ".api.cases",
    "scan": ".tools.scan",
}


def __getattr__(name: str) -> Any:
    if name in ("optim", "strategies"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
