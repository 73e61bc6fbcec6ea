"""Which checks a command line means."""

import ast
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import CaseError, Problem, show
from ..plan.check import CaseCheck
from ..plan.planning import plan_all
from ..results.result import Result
from ..spec import load
from ..spec.case import source_file
from ..spec.options import Options
from .project import case_paths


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
