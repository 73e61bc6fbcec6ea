"""YAML text to plain data that remembers its line numbers.

The tree is built from the parser's events, so that the limits apply before anything large exists, and so that a
tuple which the parser has cut at its commas can be joined again.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from ..errors import CaseError, KeyPath, Problem, show
from .text import read_scalar, refuse_thousands

MAX_NESTING = 32
MAX_NODES = 100_000
# Values under these keys are prose or names, so `2.10` and `1/2` stay as they were typed.
_TEXT_KEYS = frozenset({"description", "reason", "link", "tags", "torch", "file", "match"})
_DATA_KEYS = frozenset({"args", "init", "sweep", "variants", "params", "expect", "state"})
_STANDARD_TAG = "tag:yaml.org,2002:"


@dataclass(slots=True)
class Node:
    """A value, with the node of each of its items. A mapping's item has the line of its key."""

    value: Any
    line: int
    items: dict[str | int, "Node"] = field(default_factory=dict)
    size: int = 1
    height: int = 0

    def line_of(self, path: KeyPath) -> int:
        """The line of the deepest part of `path` that the file spells out."""
        node = self
        for key in path:
            node = node.items.get(key, node)
        return node.line


def parse(text: str) -> tuple[Node, list[Problem]]:
    """The document, and the problems that did not stop the reading. Others raise CaseError."""
    # The parser would need many seconds to get as far as this many items.
    if re.sub(r"""#.*|"[^"\n]*"|'[^'\n]*'""", "", text).count(",") > MAX_NODES:
        raise CaseError([Problem(f"this file has over {MAX_NODES:,} nodes; keep tensors in .npy files", line=1)])
    reader = _Reader(YAML(typ="safe", pure=True).parse(text))
    try:
        return reader.document(), reader.problems
    except CaseError as error:
        fatal = error.problems
    except MarkedYAMLError as error:
        fatal = [_syntax_problem(error, text)]
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        fatal = [Problem(f"character U+{error.character:04X} is not allowed in YAML", line=line)]
    except (YAMLError, AssertionError, OverflowError, ValueError) as error:
        fatal = [Problem(f"not valid YAML: {error}", line=1)]
    raise CaseError([*reader.problems, *fatal])


def _syntax_problem(error: MarkedYAMLError, text: str) -> Problem:
    mark = error.problem_mark or error.context_mark
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f", {error.context} that starts on line {error.context_mark.line + 1}"
    if "mapping values are not allowed" in message:
        message += "; check the indentation, put a space after each key's colon, and quote text that holds ': '"
    line = mark.line + 1 if mark else 1
    before = text.split("\n")[: line - 1]
    if before and (tight := re.fullmatch(r"\s*(\w+):\S.*", before[-1])):
        return Problem(f"put a space after '{tight[1]}:'", line=line - 1)
    return Problem(message, line=line)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _is_plain(event: Any) -> bool:
    return isinstance(event, events.ScalarEvent) and not event.style and event.tag is None


class _Reader:
    def __init__(self, stream: Iterator[Any]) -> None:
        self.problems: list[Problem] = []
        self._stream = stream
        self._pushed: list[Any] = []
        self._anchors: dict[str, Node] = {}
        self._nodes = 0

    def document(self) -> Node:
        root = Node(None, 1)
        while not isinstance(event := self._next(), events.StreamEndEvent):
            if isinstance(event, events.NodeEvent):
                node = self._node(event, (), flow=False)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    self.problems.append(Problem("a second YAML document starts here; remove '---'", line=node.line))
        return root

    def _next(self) -> Any:
        return self._pushed.pop() if self._pushed else next(self._stream)

    def _peek(self) -> Any:
        self._pushed.append(self._next())
        return self._pushed[-1]

    def _count(self, size: int, depth: int, path: KeyPath, line: int) -> None:
        self._nodes += size
        if depth > MAX_NESTING:
            raise CaseError([Problem(f"the nesting is over {MAX_NESTING} levels deep", path[:3], line=line)])
        if self._nodes > MAX_NODES:
            message = f"with its aliases expanded, this file has over {MAX_NODES:,} nodes"
            raise CaseError([Problem(message, path[:3], line=line)])

    def _node(self, event: Any, path: KeyPath, flow: bool) -> Node:
        line = _line(event)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"the alias *{event.anchor} has no complete anchor &{event.anchor} before it"
                raise CaseError([Problem(message, path, line=line)])
            node = self._anchors[event.anchor]
            self._count(node.size, len(path) + node.height, path, line)
            return node
        is_scalar = isinstance(event, events.ScalarEvent)
        self._count(1, len(path) + (not is_scalar), path, line)
        tag = str(event.tag or "").replace(_STANDARD_TAG, "!!")
        if tag not in ("", "!", "!!str", "!!int", "!!float", "!!bool", "!!null", "!!seq", "!!map"):
            self.problems.append(Problem(f"the tag {tag} is not allowed: a case file is plain data", path, line=line))
        if is_scalar:
            node = Node(self._scalar(event, tag, path, flow), line)
        else:
            is_list = isinstance(event, events.SequenceStartEvent)
            items = (self._sequence if is_list else self._mapping)(path, bool(event.flow_style))
            values = {key: item.value for key, item in items.items()}
            size = 1 + sum(item.size for item in items.values())
            height = 1 + max((item.height for item in items.values()), default=0)
            node = Node(list(values.values()) if is_list else values, line, items, size, height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, tag: str, path: KeyPath, flow: bool) -> Any:
        text = event.value
        if tag in ("!", "!!str") or (event.style and not tag):
            return text
        while flow and text.count("(") > text.count(")") and len(text) < 2000 and _is_plain(self._peek()):
            piece = self._next().value
            text += f", {piece}" if piece else ""
            # In a mapping, the parser took the piece for a key and gave it an empty value.
            if piece and _is_plain(self._peek()) and not self._peek().value:
                self._next()
        key = next((part for part in reversed(path) if isinstance(part, str)), None)
        if text and len(path) > 1 and key in _TEXT_KEYS and _DATA_KEYS.isdisjoint(path[1:]):
            return text
        try:
            if text.count("(") > text.count(")"):
                raise ValueError(f"{show(text)} has a '(' that is not closed; write a list in [ ], or quote text")
            value = read_scalar(text)
            return float(value) if tag == "!!float" else value
        except (TypeError, ValueError) as error:
            self.problems.append(Problem(str(error), path, line=_line(event)))
            return 0

    def _sequence(self, path: KeyPath, flow: bool) -> dict[str | int, Node]:
        items: dict[str | int, Node] = {}
        before = ""
        while not isinstance(event := self._next(), events.SequenceEndEvent):
            text = event.value if flow and _is_plain(event) else ""
            try:
                refuse_thousands(before, text)
            except ValueError as error:
                self.problems.append(Problem(str(error), path, line=_line(event)))
            before = text
            items[len(items)] = self._node(event, (*path, len(items)), flow)
        return items

    def _mapping(self, path: KeyPath, flow: bool) -> dict[str | int, Node]:
        items: dict[str | int, Node] = {}
        merged: dict[str | int, Node] = {}
        # Inputs are passed in order, so merged keys stand where their `<<` does.
        order: list[str | int] = []
        while not isinstance(event := self._next(), events.MappingEndEvent):
            line = _line(event)
            if not isinstance(event, events.ScalarEvent):
                raise CaseError([Problem("a key must be a word, not a list, a mapping or an alias", path, line=line)])
            key, value = event.value, self._next()
            if flow and _is_plain(event) and _is_plain(value) and not value.value:
                key, value.value = self._split_tight_pair(event, value, path)
            node = self._node(value, (*path, key), flow)
            if key == "<<" and _is_plain(event):
                merged = {**self._merge(node, path, line), **merged}
                order += merged
            elif key in items:
                message = f"duplicate key {show(key)}; it is also on line {items[key].line}"
                self.problems.append(Problem(message, (*path, key), line=line))
            else:
                items[key] = Node(node.value, line, node.items, node.size, node.height)
                order.append(key)
        return {key: items[key] if key in items else merged[key] for key in order}

    def _split_tight_pair(self, key: Any, value: Any, path: KeyPath) -> tuple[str, str]:
        """`{eps:1e-6}` reaches us as one key with no value."""
        name, colon, text = key.value.partition(":")
        if not colon and value.start_mark.index == key.end_mark.index:
            message = f"{show(name)} has no value; write 'key: value', and quote text that holds a comma"
            self.problems.append(Problem(message, (*path, name), line=_line(key)))
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            text, value.style = text[1:-1], text[0]
        return name.strip(), text

    def _merge(self, node: Node, path: KeyPath, line: int) -> dict[str | int, Node]:
        merged: dict[str | int, Node] = {}
        for source in node.items.values() if isinstance(node.value, list) else [node]:
            if isinstance(source.value, dict):
                merged = {**source.items, **merged}
            else:
                self.problems.append(Problem("'<<' merges a mapping, or a list of mappings", path, line=line))
        return merged
