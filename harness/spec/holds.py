"""The `holds` of an input: a built-in structure, such as `cu_seqlens` or a mask, in place of a `make` function."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from pydantic import model_validator

from ..errors import unknown
from . import fields
from .fields import Model, key


class _Kind(NamedTuple):
    dtype: str | None  # the default. None is the tested one
    options: tuple[str, ...] = ()
    least: int = 0  # the default of `min`
    needs: str = ""  # what its key is given, if a word alone does not do


_KINDS = {
    "cu_seqlens": _Kind("int32", ("min", "max"), needs="the number of tokens"),
    "counts": _Kind("int64", ("min", "max"), needs="their sum"),
    "lengths": _Kind("int64", ("min",), least=1, needs="the longest"),
    "block_table": _Kind("int32", ("shared",), needs="the number of blocks"),
    "targets": _Kind("int64", ("min", "ignore_index"), least=1, needs="the number of classes"),
    "mask": _Kind("bool", ("min",)),
    "probabilities": _Kind(None),
    "permutation": _Kind("int64"),
}
_WORDS: dict[str, Any] = {"mask": "keep", "probabilities": "any", "permutation": True}


class Extent(NamedTuple):
    """The sizes of a `Holds` at one point."""

    size: int  # what the kind's key gives
    least: int
    most: int


class Holds(Model):
    """One structure, with its options. It lies along the last dimension."""

    shorthand = fields.word_schema(_WORDS)

    cu_seqlens: fields.Length | None = key(None, "Offsets that rise from 0 to this number of tokens")
    counts: fields.Length | None = key(None, "Whole numbers with this sum, such as the tokens of each expert")
    lengths: fields.Length | None = key(None, "Lengths up to this one")
    block_table: fields.Length | None = key(None, "Distinct blocks out of this many")
    targets: fields.Length | None = key(None, "Classes out of this many, some of them ignore_index")
    mask: Literal["keep", "hide", "additive"] | None = key(None, "True keeps; True hides; or 0 keeps and -inf hides")
    probabilities: Literal["any", "positive"] | None = key(None, "Rows that sum to 1, with or without zeros")
    permutation: Literal[True] | None = key(None, "Each position once")
    min: fields.Length | None = key(None, "The least length or count, or the fewest that are kept")
    max: fields.Length | None = key(None, "The greatest length or count")
    ignore_index: int = key(-100, "What an ignored target is")
    shared: bool = key(False, "Whether rows of a block table may share blocks")

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value not in _KINDS:
            raise ValueError(unknown("structure", value, _KINDS))
        if value not in _WORDS:
            raise ValueError(f"give {_KINDS[value].needs} too, as in holds: {{{value}: N}}")
        return {value: _WORDS[value]}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, name) is not None for name in _KINDS) != 1:
            raise ValueError(f"give one of {', '.join(_KINDS)}")
        if misplaced := sorted(self.model_fields_set - {*_KINDS, *_KINDS[self.kind].options}):
            raise ValueError(f"{self.kind} takes no {misplaced[0]}")
        return self

    @property
    def kind(self) -> str:
        return next(name for name in _KINDS if getattr(self, name) is not None)

    @property
    def dtype(self) -> str | None:
        """Unless the input gives its own. None is the tested one."""
        return None if self.mask == "additive" else _KINDS[self.kind].dtype

    @property
    def sizes(self) -> tuple[int | str, int | str, int | str]:
        """Those of its `Extent`, as the case writes them."""
        size = getattr(self, self.kind) if _KINDS[self.kind].needs else 0
        return size, _KINDS[self.kind].least if self.min is None else self.min, size if self.max is None else self.max

    def fits(self, shape: Sequence[int], extent: Extent) -> bool:
        """Whether a tensor of that shape can hold it."""
        size, least, most = extent
        width, elements = (shape[-1] if shape else 1), math.prod(shape)
        match self.kind:
            case "cu_seqlens" | "counts":
                parts = width - (self.kind == "cu_seqlens")
                return parts >= 0 and parts * least <= size <= parts * most
            case "lengths":
                return least <= size
            case "block_table":
                return (width if self.shared else elements) <= size
            case "targets":
                return least <= elements and size > (0 <= self.ignore_index < size)
            case "mask":
                return least <= width
        return True
