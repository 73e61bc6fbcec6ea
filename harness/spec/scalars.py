"""What an unquoted YAML value means: YAML 1.2, plus the Python spellings that people type."""

import math
import re
from typing import Any

from .expressions import ExpressionError, evaluate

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


class YesOrNo(str):
    """An unquoted `yes`, `no`, `on` or `off`: a boolean in YAML 1.1 and text in 1.2."""


def read_scalar(text: str) -> Any:
    """The value of an unquoted scalar. Raises ValueError for a number that cannot mean what was intended."""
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
        return tuple(item[1:-1] if re.fullmatch(r"'.*'|\".*\"", item) else read_scalar(item) for item in items)
    if _ARITHMETIC.fullmatch(number) and re.search(r"[0-9].*[-+*/].*[0-9]", number):
        try:
            return evaluate(number, {})
        except ExpressionError as error:
            raise ValueError(f"{error}; quote it if it is text") from None
    return text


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
