"""Keeping parameters and their masters in agreement when something else edits one of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .private import edits


class Sync:
    def __init__(self) -> None:
        self._edits: dict[Tensor, tuple[int, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies of tensors count their edits afresh.
        return Sync, ()

    def mark(self, masters: Mapping[Tensor, Tensor]) -> None:
        """Notes that the writes so far were the optimizer's own."""
        self._edits = {param: (edits(param), edits(master)) for param, master in masters.items()}

    @torch.no_grad()
    def reconcile(self, masters: Mapping[Tensor, Tensor]) -> None:
        """The parameter wins wherever its master does not round to it, unless only the master was edited."""
        ahead = {param for param, master in masters.items() if self._only_master_edited(param, master)}
        for param, master in masters.items():
            if param in ahead:
                param.copy_(master)
            else:
                # By value, so that edits through `.data` count and reloading the same weights keeps the low bits.
                master.copy_(torch.where(master.to(param.dtype) == param, master, param.to(master.dtype)))
        self.mark(masters)

    def _only_master_edited(self, param: Tensor, master: Tensor) -> bool:
        before = self._edits.get(param)
        return before is not None and before[0] == edits(param) and before[1] != edits(master)
