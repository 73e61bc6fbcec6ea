"""YAML text as people type it: its encoding, its spacing, and what an unquoted value means."""

import functools
import io
import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ..errors import CaseError, Problem
from .expressions import ExpressionError, evaluate

MAX_BYTES = 2**20
_QUOTED = r"""(?<!\w)("(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_ODD_SPACE = re.compile(_QUOTED + "|[\t\N{NO-BREAK SPACE}]")
_TIGHT_COLON = re.compile(_QUOTED + r"|(?<=\w):(?=[\[{])")

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL", "None")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_RADIX = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SPECIAL = re.compile(r"([-+]?)(?:\.|math\.|torch\.|np\.)?(inf|infinity|nan)", re.IGNORECASE)
_FLOAT_CALL = re.compile(r"""([-+]?)float\(['"]([-+]?\w+)['"]\)""")
_ARITHMETIC = re.compile(r"[-+*/ ()0-9.eE_]+")
_CARET = re.compile(r"[-+]?[0-9.]+ ?\^ ?[-+]?[0-9.]+")
_LONGEST_NUMBER = 400


def read_text(path: Path) -> str:
    """Text that the YAML parser accepts, with the line numbers unchanged."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CaseError([Problem(f"cannot read this file: {error.strerror}")]) from None
    if len(data) > MAX_BYTES:
        raise CaseError([Problem("this file is over 1 MiB; split it, and keep tensors in .npy files", line=1)])
    text = re.sub(r"\r\n?", "\n", _decode(data)).rstrip("\x1a")
    text = _ODD_SPACE.sub(lambda match: match[1] or " ", _expand_indents(text))
    return _TIGHT_COLON.sub(lambda match: match[1] or ": ", text)


def _decode(data: bytes) -> str:
    # JSON and YAML tell UTF-8, UTF-16 and UTF-32 apart in the same way. The YAML parser's own reader lacks UTF-32.
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")
    except UnicodeDecodeError as error:
        message = (
            f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}; save the file as UTF-8"
        )
        raise CaseError([Problem(message, line=error.object.count(b"\n", 0, error.start) + 1)]) from None


def _expand_indents(text: str) -> str:
    """Tabs as indentation are read unless other lines use spaces, where the nesting depends on the editor."""
    lines = text.split("\n")
    content = [(number, line) for number, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")]
    tabbed = [number for number, line in content if re.match(r" *\t", line)]
    spaced = [number for number, line in content if line.startswith(" ")]
    if tabbed and spaced:
        message = f"this line is indented with a tab, and line {spaced[0]} with spaces; use spaces throughout"
        raise CaseError([Problem(message, line=tabbed[0])])
    return re.sub(r"(?m)^\t+", lambda tabs: "    " * len(tabs[0]), text)


def as_yaml(cases: Mapping[str, Any]) -> str:
    """The text of a case file, with the keys in their order."""
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.width, writer.sort_base_mapping_type_on_output = 120, False  # type: ignore[assignment]
    # The writer knows no subclasses, such as NumPy's float, and would make an alias of a list that occurs twice.
    writer.dump(json.loads(json.dumps(cases)), text)
    return re.sub(r" +\n", "\n", text.getvalue())


class YesOrNo(str):
    """An unquoted `yes`, `no`, `on` or `off`: a boolean in YAML 1.1 and text in 1.2."""


@functools.lru_cache(maxsize=4096)
def read_scalar(text: str) -> Any:
    """YAML 1.2, plus Python's spellings. Raises ValueError for a number that cannot mean what was intended."""
    if text in _WORDS:
        return _WORDS[text]
    if text.lower() in ("yes", "no", "on", "off"):
        return YesOrNo(text)
    if len(text) > _LONGEST_NUMBER:
        return text
    number = text.replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(number):
        return int(number)
    if _RADIX.fullmatch(number):
        return int(number, 0)
    if _FLOAT.fullmatch(number):
        return float(number)
    if call := _FLOAT_CALL.fullmatch(number):
        number = call[1] + call[2]
    if special := _SPECIAL.fullmatch(number):
        return math.nan if special[2].lower() == "nan" else float(special[1] + "inf")
    if _CARET.fullmatch(number):
        raise ValueError(f"write {text} as {text.replace('^', '**')}")
    if re.fullmatch(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?", number):
        raise ValueError(f"{text} is ambiguous; write a number as {text.replace(',', '.')}, or a list in [ ]")
    if "," in number and all(_FLOAT.fullmatch(item.strip()) for item in number.split(",")):
        raise ValueError(f"write a list as [{text}]")
    if text.startswith(("\N{LEFT DOUBLE QUOTATION MARK}", "\N{LEFT SINGLE QUOTATION MARK}")):
        raise ValueError(f"{text} has typographic quotes; use straight ones")
    if (items := _tuple_items(text)) is not None:
        for before, item in itertools.pairwise(items):
            refuse_thousands(before, item)
        return tuple(item[1:-1] if re.fullmatch(r"'.*'|\".*\"", item) else read_scalar(item) for item in items)
    if _ARITHMETIC.fullmatch(number) and re.search(r"[0-9].*[-+*/].*[0-9]", number):
        try:
            return evaluate(number, {})
        except ExpressionError as error:
            raise ValueError(f"{error}; quote it if it is text") from None
    return text


def refuse_thousands(before: str, item: str) -> None:
    """Raises ValueError if two items of a list are one number, as in `[4,096]`, which YAML reads as 4 and 96."""
    if re.fullmatch(r"[-+]?[0-9]{1,3}", before) and re.fullmatch(r"0[0-9]{2}(\.[0-9]*)?", item):
        raise ValueError(f"{before},{item} would be read as two numbers; write {before}{item} or {before}_{item}")


def _tuple_items(text: str) -> list[str] | None:
    """The items of `(a, b)`, `(a,)` or `()`; None for anything else, such as `(a + b) * (c + d)`."""
    if not (text.startswith("(") and text.endswith(")")):
        return None
    items, depth = [""], 0
    for character in text[1:-1]:
        depth += (character in "([") - (character in ")]")
        if depth < 0:
            return None
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    if depth or (len(items) == 1 and items[0].strip()):
        return None
    return [item.strip() for item in items if item.strip()]
