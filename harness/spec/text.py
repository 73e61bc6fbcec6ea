"""A case file's bytes to text that the YAML parser accepts, with the line numbers unchanged."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ..errors import CaseError, Problem

MAX_BYTES = 2**20
_QUOTED = r"""(?<!\w)("(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_ODD_SPACE = re.compile(_QUOTED + "|[\t\N{NO-BREAK SPACE}]")
_TIGHT_COLON = re.compile(_QUOTED + r"|(?<=\w):(?=[\[{])")


def read_text(path: Path) -> str:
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
