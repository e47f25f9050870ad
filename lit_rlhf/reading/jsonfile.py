"""JSON and JSON Lines, one record at a time, so that a large array is never in memory whole.

The standard library parses each record. The streaming parsers (ijson, json-stream) give no line numbers, and refuse or
change values that `json.dumps` writes: NaN, long integers or lone surrogates.
"""

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import IO

from lit_rlhf.reading.dialogues import is_dialogue
from lit_rlhf.reading.rows import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    Location,
    Rows,
    describe,
    error_at,
    normalize_name,
    too_deep,
    too_large,
)
from lit_rlhf.reading.textfile import TextFile

_CHUNK = 1 << 20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "instances", "prompts", "questions"}


def read_json(file: TextFile, *, lines: bool, names: Collection[str]) -> Rows:
    """The records of an array, or of values that follow one another: files of either kind go by both suffixes."""
    with file.open() as stream:
        scanner = _Scanner(str(file.path), stream)
        while opening := scanner.peek():
            if opening == "[" and not lines:
                yield from scanner.array()
                continue
            yield from scanner.plain_lines()
            if not scanner.peek():
                return
            location, value = scanner.value()
            if (records := _unwrap(value, names)) is None:
                yield location, value
            else:
                yield from (((describe(location), "record", n), row) for n, row in enumerate(records, 1))


def _unwrap(value: object, names: Collection[str]) -> list[object] | None:
    """The records inside a value that only holds them, such as `{"version": 1, "data": [...]}`."""
    if isinstance(value, dict) and not _WRAPPERS.isdisjoint(value):
        lists = [key for key, item in value.items() if isinstance(item, list)]
        is_row = any(normalize_name(key) in names for key in value)
        value = value[lists[0]] if len(lists) == 1 and lists[0] in _WRAPPERS and not is_row else None
    return value if isinstance(value, list) and not is_dialogue(value) else None


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found = dict(pairs)
    if len(found) < len(pairs):
        twice = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the key {twice!r} stands twice in one object")
    return found


def _may_be_deep(source: str) -> bool:
    nested = "[" in source or source.find("{", 1) > 0  # far quicker than counting, and most rows are flat
    return nested and source.count("[") + source.count("{") > MAX_NESTING


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if items is None else 1 + max(map(_depth, items), default=0)


class _Scanner:
    """A position in a stream, with the part of the text from there on that has been read."""

    def __init__(self, name: str, stream: IO[str]) -> None:
        self.name, self.stream = name, stream
        self.text, self.at, self.line = "", 0, 1
        self.decode = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False).raw_decode

    def peek(self) -> str:
        """Moves to the next character that is not white space, and returns it; empty at the end."""
        while True:
            found = _NOT_SPACE.search(self.text, self.at)
            end = found.start() if found else len(self.text)
            self.line, self.at = self.line + self.text.count("\n", self.at, end), end
            if found or not self._read_more():
                return found[0] if found else ""

    def plain_lines(self) -> Rows:
        """The fast path of JSON Lines: buffered objects that each fill a line and are well within the limits."""
        text, decode = self.text, self.decode
        while text.startswith("{", self.at) and (end := text.find("\n", self.at)) > 0:
            line = text[self.at : end]
            try:
                value, size = decode(line)
            except (ValueError, RecursionError):
                return
            if size < len(line) or size > MAX_RECORD_CHARS or _may_be_deep(line) or not _WRAPPERS.isdisjoint(value):
                return
            yield (self.name, "line", self.line), value
            self.at, self.line = end + 1, self.line + 1

    def array(self) -> Rows:
        self.at += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() not in (",", "]"):
                cause = "not valid JSON: expected a comma or the array's closing bracket."
                raise error_at((self.name, "line", self.line), cause)
            self.at += self.text[self.at] == ","
        self.at += 1

    def value(self) -> tuple[Location, object]:
        location = (self.name, "line", self.line)
        try:
            value, end = self._decode(location)
            source = self.text[self.at : end]
            if len(source) > MAX_RECORD_CHARS:
                raise too_large(location)
            if _may_be_deep(source) and _depth(value) > MAX_NESTING:
                raise too_deep(location)
        except RecursionError:
            raise too_deep(location) from None
        self.line, self.at = self.line + source.count("\n"), end
        return location, value

    def _decode(self, location: Location) -> tuple[object, int]:
        while True:
            try:
                value, end = self.decode(self.text, self.at)
            except json.JSONDecodeError as error:
                incomplete = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if incomplete and len(self.text) - self.at > MAX_RECORD_CHARS:
                    raise too_large(location) from None
                if not (incomplete and self._read_more()):
                    line = self.line + self.text.count("\n", self.at, error.pos)
                    near = self.text[error.pos : error.pos + 20]
                    cause = f"{error.msg.removesuffix(' at')} at line {line}, near {near!r}"
                    raise error_at(location, f"the record that starts here is not valid JSON: {cause}.") from None
            except ValueError as error:
                raise error_at(location, f"{error}.") from None
            else:
                if end + 2 < len(self.text) or not self._read_more():  # a number may go on in the next chunk
                    return value, end

    def _read_more(self) -> bool:
        more = self.stream.read(max(_CHUNK, len(self.text) - self.at))  # doubling keeps a long record linear
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
