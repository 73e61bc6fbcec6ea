"""What the project's pytest settings say about its cases."""

import configparser
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import CaseError, Problem
from ..spec import load
from ..spec.case import display_path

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
