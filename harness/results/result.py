"""`harness.Result`: the stored fields of a check, and their message."""

from .message import describe
from .records import ResultFields


class Result(ResultFields):
    """What one check found. `str(result)` is the failure message."""

    def __str__(self) -> str:
        return describe(self)
