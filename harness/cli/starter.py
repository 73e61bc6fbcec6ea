"""`harness new`: a first case for a subject, with inputs that it has been seen to accept."""

import itertools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import CaseError, Problem, show
from ..oracle import private
from ..spec import load, resolve
from ..spec.case import display_path
from ..spec.expressions import substitute
from ..spec.fields import NAME
from ..spec.sources import built_in_rules, split_target

_SIZES = {"B": 3, "D": 5, "N": 4}
_SHAPES = (("B", "D"), ("D",), ("D", "N"), ("N", "D"), ("B", "D", "N"), ("B", "N", "D"))
_USUAL_VALUES: dict[str, Any] = {"dim": -1, "axis": -1, "k": 1, "eps": 1e-5, "p": 2, "normalized_shape": ["$D"]}
_MOST_TRIALS = 300
_FOOTER = """\
  # reference: reference.py:{name}   # the same mathematics in plain torch; without it, the subject in float64
  # intermediates: low   # if it rounds to 16 bits between its steps
"""


def write_starter(subject: str, out: Path, name: str | None) -> str:
    """Writes the case, and returns what to tell the user. Raises CaseError."""
    name = name or re.sub(r"[^a-z0-9_]", "", re.split(r"[.:]", subject)[-1].lower()).strip("_") or "op"
    if not NAME.fullmatch(name):
        raise CaseError([Problem(f"the name {show(name)} may hold only A-Z, a-z, 0-9 and _", ("--name",))])
    path = load.absolute(out if out.suffix.lower() in load.SUFFIXES else out / f"{name}.yaml")
    file, attribute = split_target(subject)
    # A file may be named as the case will name it, or from here.
    base = path.parent if file is not None and not Path(file).exists() else Path.cwd()
    with (
        resolve.importing_from(base if file is None else (base / file).parent),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            target = resolve.target(subject, base)
        except Exception as error:
            raise CaseError([Problem(f"cannot load {subject}: {error}")]) from None
        key, lines, works = _describe(target)
    if file is not None:
        subject = f"{Path(os.path.relpath(base / file, path.parent)).as_posix()}:{attribute}"
    spelled = subject if re.fullmatch(r"[\w./:-]+", subject) else json.dumps(subject)
    text = "".join(f"  {line}\n" for line in (f"{key}: {spelled}", *lines))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as stream:
            stream.write(f"{name}:\n{text}{_FOOTER.format(name=name) if key != 'optimizer' else ''}")
    except OSError as error:
        cause = "it exists already; choose another with --out or --name" if path.exists() else error.strerror
        raise CaseError([Problem(f"cannot write {display_path(path)}: {cause}")]) from None
    advice = "run it with" if works else "its inputs are a guess that did not run, so edit them; then"
    return f"wrote {display_path(path)}; {advice}: harness run {display_path(path)}"


def _describe(target: Any) -> tuple[str, list[str], bool]:
    """The subject's key, the case's other lines, and whether the subject ran on them."""
    if isinstance(target, type) and issubclass(target, torch.optim.Optimizer):
        rule = target.__name__.lower()
        reference = (
            f"reference: {rule}" if rule in built_in_rules() else f"# reference: one of {', '.join(built_in_rules())}"
        )
        wraps = next(iter(resolve.parameters(target)), "") == "optimizer"
        args = "wraps: {optimizer: torch.optim.SGD, args: {lr: 0.1}}" if wraps else "args: {lr: 1e-3}"
        return "optimizer", [reference, args, "intermediates: low   # remove this if a step is computed in fp32"], True
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        init = dict.fromkeys(_required(target), "$D")
        lines, works = _call(lambda *args: target(**_filled(init))(*args), [_required(target.forward)[1:]])
        if init:
            lines.insert(0, f"init: {_flow(init)}")
        return "module", lines, works
    overloads = private.signatures(getattr(target, "__name__", ""))
    return "op", *_call(target, [_required(target)] if resolve.parameters(target) else sorted(overloads, key=len))


def _required(function: Callable[..., Any]) -> list[str]:
    return [one.name for one in resolve.positional(function) if one.default is one.empty]


def _filled(value: Any) -> Any:
    return substitute(value, _SIZES)


def _flow(value: Any) -> str:
    return json.dumps(value).replace('"', "")


def _guesses(parameters: list[str]) -> Iterator[tuple[dict[str, Any], list[Any]]]:
    """Inputs by name, and the positional arguments."""
    names = ["x" if name in ("self", "input") else name for name in parameters] or ["x"]
    tensors = [name for name in names if name not in _USUAL_VALUES]
    for shapes in itertools.islice(itertools.product(_SHAPES, repeat=len(tensors)), _MOST_TRIALS):
        pairs = zip(tensors, shapes, strict=True)
        inputs = {name: {"shape": shape, "count": 3} if name == "tensors" else shape for name, shape in pairs}
        yield inputs, [_USUAL_VALUES.get(name, name) for name in names]


def _call(function: Callable[..., Any], signatures: list[list[str]]) -> tuple[list[str], bool]:
    def tensor(spec: Any) -> Any:
        if isinstance(spec, dict):
            return [tensor(spec["shape"]) for _ in range(spec["count"])]
        return torch.rand([_SIZES[size] for size in spec])

    def runs(inputs: dict[str, Any], call: list[Any]) -> bool:
        try:
            function(*(tensor(inputs[item]) if isinstance(item, str) else _filled(item) for item in call))
        except Exception:
            return False
        return True

    guesses = [guess for parameters in signatures or [[]] for guess in _guesses(parameters)]
    working = next((guess for guess in guesses if runs(*guess)), None)
    inputs, call = working or guesses[0]
    lines = [f"inputs: {_flow(inputs)}   # a name in a shape gets the default sizes"]
    if call != list(inputs):
        lines.append(f"call: {_flow(call)}")
    return lines, working is not None
