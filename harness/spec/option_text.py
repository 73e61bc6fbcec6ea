"""Options from what a user typed, and back to the words of a command line."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from ..errors import CaseError, Problem, show
from . import vocabulary
from .fields import listed
from .options import AUTOMATIC, FLAGS, Options

_UNITS = {"": 2**30, "b": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_options(**given: Any) -> Options:
    """Options from loose values, where None means the default. Raises CaseError."""
    return _parsed(given, lambda name: f"--{FLAGS[name].spelling}")


def parse_arguments(**given: Any) -> Options:
    """The same for a function's arguments, so a mistake names no flag."""
    return _parsed(given, lambda name: name)


def _parsed(given: dict[str, Any], spelling_of: Callable[[str], str]) -> Options:
    values, problems = {}, []
    for name, value in given.items():
        try:
            if value is not None:
                values[name] = _PARSERS[name](value)
        except ValueError as error:
            problems.append(Problem(str(error), (spelling_of(name),)))
    if problems:
        raise CaseError(problems)
    return Options(**values)


def spelled(options: Options, names: Iterable[str]) -> list[str]:
    """The words that give these options on a command line. Defaults and lists are left out."""
    words = []
    for name in names:
        flag, value = FLAGS[name], getattr(options, name)
        if value != flag.default:
            words.append(f"--{flag.spelling}")
            if flag.metavar is not None:
                words.append(as_typed(name, value))
    return words


def as_typed(name: str, value: Any) -> Any:
    """What `parse_options` reads as that value."""
    if name == "max_memory":
        return f"{value // 2**20}MiB" if value % 2**20 == 0 else f"{value}B"
    return value if isinstance(value, bool) else str(value).removesuffix(".0")


def _words(value: Any) -> list[str]:
    return [word for item in listed(value) for word in str(item).split(",")]


def _devices(value: Any) -> tuple[str, ...]:
    """With the instruction sets among them, which planning takes for the CPU with that backend."""
    devices, instruction_sets = vocabulary.split_instruction_sets([_bare(word) for word in _words(value)])
    return (*dict.fromkeys(instruction_sets), *vocabulary.distinct_devices(map(vocabulary.device, devices)))


def _reference_device(value: Any) -> str:
    return AUTOMATIC if _bare(str(value)) == AUTOMATIC else vocabulary.device(value)


def _bare(word: str) -> str:
    return word.strip().lower()


def _number(kind: type[int] | type[float], value: Any) -> Any:
    try:
        return kind(value)
    except (TypeError, ValueError):
        raise ValueError(f"expected a {'whole ' if kind is int else ''}number, got {show(value)}") from None


def _positive(kind: type[int] | type[float], value: Any) -> Any:
    if not _number(kind, value) > 0:
        raise ValueError(f"must be above 0, got {value}")
    return kind(value)


def _bytes(value: Any) -> int:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*(?:e-?[0-9]{1,2})?) ?(?:([kmgt])i?b?|(b))?", _bare(str(value)))
    if match is None:
        raise ValueError(f"expected a size such as 16GiB or 512MiB, got {show(value)}")
    return int(float(match[1]) * _UNITS[match[2] or match[3] or ""])


def _shard(value: Any) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", str(value).strip())
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"expected i/n with i from 1 to n, as in 1/4, got {show(value)}")
    return int(match[1]), int(match[2])


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda value: tuple(dict.fromkeys(map(vocabulary.tested_dtype, _words(value)))),
    "device": _devices,
    "backend": lambda value: tuple(dict.fromkeys(map(vocabulary.backend, _words(value)))),
    "require": lambda value: vocabulary.distinct_devices(map(vocabulary.device, _words(value))),
    "shard": _shard,
    "depth": lambda value: vocabulary.one_of("depth", value, vocabulary.DEPTHS),
    "seed": functools.partial(_number, int),
    "strict": bool,
    "timeout": functools.partial(_positive, float),
    "threads": functools.partial(_positive, int),
    "isolate": bool,
    "max_memory": _bytes,
    "reference_device": _reference_device,
}
