"""The settings of a run, as the command line, pytest and `harness.run` all give them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .spec import vocabulary
from .spec.errors import CaseError, Problem, show
from .spec.fields import listed

_UNITS = {"": 2**30, "b": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


@dataclass(frozen=True)
class Options:
    dtype: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    backend: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    depth: str = "standard"
    seed: int = 0
    strict: bool = False
    timeout: float = 120.0
    threads: int = 1
    isolate: bool = True
    max_memory: int = 4 * 2**30
    shard: tuple[int, int] | None = None  # which, from 1, and of how many


def parse_options(**given: Any) -> Options:
    """Options from loose values, where None means the default. Raises CaseError."""
    values, problems = {}, []
    # Spelled like devices, these are easily given as such.
    if sets := [word for word in _words(given.get("device") or ()) if word.lower() in vocabulary.BACKENDS]:
        given["device"] = ["cpu" if word in sets and ":" in word else word for word in _words(given["device"])]
        given["backend"] = [*_words(given.get("backend") or ()), *(word for word in sets if ":" in word)]
    for name, value in given.items():
        try:
            if value is not None:
                values[name] = _PARSERS[name](value)
        except ValueError as error:
            problems.append(Problem(str(error), (f"--{name.replace('_', '-')}",)))
    if problems:
        raise CaseError(problems)
    return Options(**values)


def _words(value: Any) -> list[str]:
    return [word for item in listed(value) for word in str(item).split(",")]


def _devices(value: Any) -> tuple[str, ...]:
    return vocabulary.distinct_devices(map(vocabulary.device, _words(value)))


def _positive(kind: type[int] | type[float]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if not kind(value) > 0:
            raise ValueError(f"must be above 0, got {value}")
        return kind(value)

    return parse


def _bytes(value: Any) -> int:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*(?:e-?[0-9]{1,2})?) ?(?:([kmgt])i?b?|(b))?", str(value).strip().lower())
    if match is None:
        raise ValueError(f"expected a size such as 16GiB or 512MiB, got {show(value)}")
    return int(float(match[1]) * _UNITS[match[2] or match[3] or ""])


def _shard(value: Any) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", str(value).strip())
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"expected i/n with i from 1 to n, as in 1/4, got {show(value)}")
    return int(match[1]), int(match[2])


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda value: tuple(dict.fromkeys(map(vocabulary.float_dtype, _words(value)))),
    "device": _devices,
    "backend": lambda value: tuple(dict.fromkeys(map(vocabulary.backend, _words(value)))),
    "require": _devices,
    "shard": _shard,
    "depth": lambda value: vocabulary.one_of("depth", value, vocabulary.DEPTHS),
    "seed": int,
    "strict": bool,
    "timeout": _positive(float),
    "threads": _positive(int),
    "isolate": bool,
    "max_memory": _bytes,
}
