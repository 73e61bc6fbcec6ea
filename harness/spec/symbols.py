"""What a Python file defines, read from its source without running it."""

import ast
import functools
from pathlib import Path

_RULES = Path(__file__).parent.parent / "references" / "update_rules.py"


def split_target(target: str) -> tuple[str | None, str]:
    """The file and the attribute of `file.py:name`; for any other form, None and the whole."""
    source, _, attribute = target.rpartition(":")
    return (source, attribute) if source.endswith(".py") else (None, target)


def defined_names(path: Path) -> set[str] | None:
    """Every name that the file may bind, or None where only running it could tell. Raises SyntaxError."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(path.read_bytes(), filename=path.name)):
        match node:
            case ast.alias(name="*") | ast.FunctionDef(name="__getattr__"):
                return None
            case ast.Name(id="globals" | "vars" | "locals" | "exec" | "setattr"):
                return None
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names


@functools.cache
def built_in_rules() -> dict[str, list[str]]:
    """Each built-in update rule with its options: the functions that take `param`, `grad` and `state`."""
    functions = [node for node in ast.parse(_RULES.read_bytes()).body if isinstance(node, ast.FunctionDef)]
    return {
        function.name: [arg.arg for arg in function.args.kwonlyargs if arg.arg != "step"]
        for function in functions
        if [arg.arg for arg in function.args.args] == ["param", "grad", "state"] and function.name[0] != "_"
    }
