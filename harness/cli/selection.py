"""Which cases and checks a command line means, by its paths, the project's pytest settings and `-k`."""

import ast
import configparser
import re
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import CaseError, Problem, show
from ..plan.check import CaseCheck
from ..plan.planning import plan_all
from ..results.result import Result
from ..spec import load
from ..spec.case import display_path, source_file
from ..spec.options import Options

# In pytest's order of precedence. The first four count even when they have no pytest section.
_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def case_paths(given: Sequence[Path] | None) -> list[Path]:
    if paths := given or configured_paths("harness_cases"):
        return [load.absolute(path) for path in paths]
    return [load.absolute("cases") if Path("cases").is_dir() else load.shipped_registry()]


def configured_paths(option: str) -> list[Path]:
    """A list of paths from the pytest settings of the current folder, or of the nearest one above it."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        for name in _FILES:
            if (folder / name).is_file() and (settings := _settings(folder / name)) is not None:
                value = settings.get(option, [])
                return [folder / path for path in (shlex.split(value) if isinstance(value, str) else value)]
    return []


def _settings(path: Path) -> Mapping[str, Any] | None:
    section: Mapping[str, Any] | None
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.name == "pyproject.toml":
            section = tomllib.loads(text).get("tool", {}).get("pytest")
            section = section and section.get("ini_options", section)
        elif path.suffix == ".toml":
            section = tomllib.loads(text).get("pytest")
        else:
            parser = configparser.ConfigParser(interpolation=None, strict=False)
            parser.read_string(text)
            title = "tool:pytest" if path.name == "setup.cfg" else "pytest"
            section = parser[title] if parser.has_section(title) else None
    except (OSError, ValueError, configparser.Error) as error:
        raise CaseError([Problem(f"cannot read this file: {error}", file=display_path(path))]) from None
    return {} if section is None and path.name in _FILES[:4] else section


def selected_checks(paths: Sequence[Path] | None, options: Options, keyword: str | None) -> list[CaseCheck]:
    """Those of all shards."""
    cases = load.load(case_paths(paths), options.max_memory)
    return matching(plan_all(cases, options), keyword)


def matching(checks: Sequence[CaseCheck], keyword: str | None) -> list[CaseCheck]:
    matches = _matcher(keyword or "")
    return [check for check in checks if matches(_keywords(check))]


def matching_results(results: Sequence[Result], keyword: str | None) -> list[Result]:
    """By their ids, since stored results have no tags."""
    matches = _matcher(keyword or "")
    chosen = [result for result in results if matches([result.id.lower()])]
    if results and not chosen:
        raise CaseError([Problem(f"no check of this run matches {show(keyword)}", ("-k",))])
    return chosen


def _keywords(check: CaseCheck) -> list[str]:
    file = source_file(check.case)
    return [name.lower() for name in (check.id, *check.case.tags, file.name if file else "")]


def _matcher(expression: str) -> Callable[[list[str]], bool]:
    """pytest's `-k`, which has no public interface: substrings joined by `and`, `or`, `not` and parentheses."""
    if not expression.strip():
        return lambda names: True
    tokens = re.findall(r"[()]|[^()\s]+", expression)
    source = " ".join(token if token in ("(", ")", "and", "or", "not") else f"w{at}" for at, token in enumerate(tokens))

    def holds(node: ast.expr, names: list[str]) -> bool:
        match node:
            case ast.Name(id=word) if re.fullmatch(r"[\w:+\-.\[\]\\/]+", token := tokens[int(word[1:])]):
                return any(token.lower() in name for name in names)
            case ast.UnaryOp(operand=operand):
                return not holds(operand, names)
            case ast.BoolOp(op=op, values=terms):
                truths = [holds(term, names) for term in terms]
                return all(truths) if isinstance(op, ast.And) else any(truths)
        raise SyntaxError

    try:
        tree = ast.parse(source, mode="eval").body
        holds(tree, [])
    except SyntaxError:
        message = f"cannot read {show(expression)}; join words with and, or, not and parentheses"
        raise CaseError([Problem(message, ("-k",))]) from None
    return lambda names: holds(tree, names)
