"""The results that a subject returns and its reference does not, such as the `lse` of an attention kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ...subjects.op_run import ONLY_RESULT
from ..result.faults import StartAgain


@dataclass
class Extras:
    """They are found on the first sample that has them, and left out from then on."""

    names: set[str] = field(default_factory=set)
    first: str | None = None  # the subject's name for its first result, if the reference returns only that

    def of_subject(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: result for name, result in results.items() if name not in self.names}

    def of_reference(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.first is not None and list(results) == [ONLY_RESULT]:
            return {self.first: results[ONLY_RESULT]}
        return results

    def look_for(self, got: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
        """Raises `StartAgain` if there are new ones. A result that the subject lacks is left for the judge to fail."""
        is_renamed = self.first is None and list(wanted) == [ONLY_RESULT] and bool(got) and ONLY_RESULT not in got
        if is_renamed:
            self.first = next(iter(got))
            extras = list(got)[1:]
        elif wanted and wanted.keys() <= got.keys():
            extras = [name for name in got if name not in wanted and not _may_be_a_piece(name, got[name], wanted)]
        else:
            return
        self.names.update(extras)
        if extras:
            raise StartAgain(f"the reference does not return {', '.join(extras)}, so that was not judged")
        if is_renamed:
            raise StartAgain


def _may_be_a_piece(name: str, result: Tensor, wanted: Mapping[str, Tensor]) -> bool:
    """A split that gives one piece too many is at fault, so an unnamed result that is like its neighbours stays."""
    parent, _, position = name.rpartition(".")
    neighbours = [tensor for other, tensor in wanted.items() if other.rpartition(".")[0] == parent]
    return position.isdecimal() and bool(neighbours) and all(tensor.dim() == result.dim() for tensor in neighbours)
