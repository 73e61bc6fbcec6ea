"""How a mistake in a case is described: the place, the value and the fix."""

import difflib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass

KeyPath = tuple[str | int, ...]

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlevel = 3


@dataclass(frozen=True)
class Problem:
    """One mistake. `path` leads from the top of the file, or of the case, to the key at fault."""

    message: str
    path: KeyPath = ()
    file: str | None = None
    line: int | None = None

    def under(self, *prefix: str | int) -> "Problem":
        return Problem(self.message, (*prefix, *self.path), self.file, self.line)

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path).removeprefix(".")
        return ": ".join(part for part in (place, key, self.message) if part)


class CaseError(ValueError):
    """A case, a case file or an option is invalid. The message lists every problem, one to a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def show(value: object) -> str:
    """A repr that stays short however large the value is."""
    return _SHORT.repr(value)


def nearest(word: object, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {option.lower(): option for option in options}
    typed = str(word).lower()[:80]
    matches = difflib.get_close_matches(typed, by_lower_case, n=5, cutoff=cutoff)
    # Swapped letters are the likeliest slip, and difflib ranks a dropped letter nearer.
    best = min(matches, key=lambda match: sorted(match) != sorted(typed), default=None)
    return None if best is None else by_lower_case[best]


def unknown(what: str, word: object, options: Iterable[str]) -> str:
    """The message for a word that is not among `options`, with the nearest spelling or else the choices."""
    choices = list(options)
    message = f"unknown {what} {show(word)}"
    if match := nearest(word, choices):
        return f"{message}; did you mean {match!r}?"
    return f"{message}; choose from {', '.join(choices)}" if 0 < len(choices) <= 40 else message
