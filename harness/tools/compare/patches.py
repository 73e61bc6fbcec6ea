"""Notices a candidate that replaces a function of torch or of the harness."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

import torch

_PACKAGE = __name__.partition(".")[0]
_OF_TORCH = ("torch", "torch.nn.functional", "torch.testing", "torch.autograd", "torch.cuda", "torch.func", "time")
_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    os.path.dirname(torch.__file__),
)


def _namespaces() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        is_ours = name.partition(".")[0] == _PACKAGE
        if is_ours or name in _OF_TORCH:
            yield name, module
        if is_ours or name.startswith("torch.nn.modules."):
            classes = [value for value in vars(module).values() if isinstance(value, type)]
            yield from ((f"{name}.{kind.__name__}", kind) for kind in classes if kind.__module__ == name)
    yield "torch.Tensor", torch.Tensor


class Functions:
    """As they are before the candidate is imported."""

    def __init__(self) -> None:
        self._before = []
        for name, owner in _namespaces():
            known = {key: value for key, value in vars(owner).items() if callable(value)}
            if owner is torch.Tensor:
                # It inherits most of its methods.
                known = {key: vars(owner).get(key) for key in dir(owner) if callable(getattr(owner, key, None))}
            self._before.append((name, owner, known))

    def replaced(self) -> list[str]:
        """Installed libraries patch torch for their own ends, as Dynamo does, and are let be."""
        found = []
        for name, owner, before in self._before:
            for key, old in before.items():
                new = vars(owner).get(key)
                if new is not old and (name.startswith(_PACKAGE) or not _is_a_librarys(new)):
                    found.append(f"{name}.{key}")
        return found


def _is_a_librarys(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(_INSTALLED)
