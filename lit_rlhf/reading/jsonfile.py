"""JSON and JSON Lines, a record at a time, so that a large array never stands in memory whole."""

import json
import re
from collections.abc import Collection
from typing import IO, Any

from lit_rlhf.reading.dialogues import is_dialogue
from lit_rlhf.reading.rows import MAX_NESTING, MAX_RECORD_CHARS, Place, Rows, error_at, plain_name, too_deep, too_large
from lit_rlhf.reading.textfile import TextFile

_CHUNK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "instances", "prompts", "questions"}


def read_json(file: TextFile, *, lines: bool, names: Collection[str]) -> Rows:
    """The records of an array, or of values that follow one another: files of either kind go by both suffixes."""
    with file.open() as stream:
        scanner = _Scanner(file, stream)
        while opening := scanner.peek():
            if opening == "[" and not lines:
                yield from scanner.array()
                continue
            yield from scanner.plain_lines()
            if not scanner.peek():
                return
            place, value = scanner.value()
            records = _unwrap(value, names)
            if records is None:
                yield place, value
            else:
                yield from (((f"{place[0]}, line {place[2]}", "record", n), row) for n, row in enumerate(records, 1))


def _unwrap(value: Any, names: Collection[str]) -> list[Any] | None:
    """The records inside a value that only holds them, such as `{"version": 1, "data": [...]}`."""
    if isinstance(value, dict) and not _WRAPPERS.isdisjoint(value):
        lists = [key for key, item in value.items() if isinstance(item, list)]
        is_row = any(plain_name(key) in names for key in value)
        value = value[lists[0]] if len(lists) == 1 and lists[0] in _WRAPPERS and not is_row else None
    return value if isinstance(value, list) and not is_dialogue(value) else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} stands twice in one object")
            seen.add(key)
    return found


def _nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)


class _Scanner:
    def __init__(self, file: TextFile, stream: IO[str]) -> None:
        self.stream, self.name = stream, str(file.path)
        self.text, self.at, self.line = "", 0, 1
        self.decode = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False).raw_decode

    @property
    def place(self) -> Place:
        return self.name, "line", self.line

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def plain_lines(self) -> Rows:
        """The objects at hand that each fill a line and need no closer look. `value` takes twice as long over them."""
        text, decode = self.text, self.decode
        while text.startswith("{", self.at) and (end := text.find("\n", self.at)) > 0:
            line = text[self.at : end]
            try:
                value, size = decode(line)
            except (ValueError, RecursionError):
                return
            nested = ("[" in line or line.find("{", 1) > 0) and line.count("[") + line.count("{") > MAX_NESTING
            if size < len(line) or size > MAX_RECORD_CHARS or nested or not _WRAPPERS.isdisjoint(value):
                return
            yield (self.name, "line", self.line), value
            self.at, self.line = end + 1, self.line + 1

    def array(self) -> Rows:
        self.at += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() not in (",", "]"):
                raise error_at(self.place, "not valid JSON: expected a comma or the array's closing bracket.")
            self.at += self.text[self.at] == ","
        self.at += 1

    def value(self) -> tuple[Place, Any]:
        place = self.place
        value, end = self._decode()
        if end - self.at > MAX_RECORD_CHARS:
            raise too_large(place)
        if end - self.at > 2 * MAX_NESTING:
            brackets = self.text.count("[", self.at, end) + self.text.count("{", self.at, end)
            if brackets > MAX_NESTING and _nests_too_deep(value):
                raise too_deep(place)
        self._advance(end)
        return place, value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self.decode(self.text, self.at)
                if end + 2 < len(self.text) or not self._read_more():  # a number may go on in the next chunk
                    return value, end
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > MAX_RECORD_CHARS:
                    raise too_large(self.place) from None
                if not (cut_short and self._read_more()):
                    line = self.line + self.text.count("\n", self.at, error.pos)
                    near = self.text[error.pos : error.pos + 20]
                    cause = f"{error.msg.removesuffix(' at')} at line {line}, near {near!r}"
                    raise error_at(self.place, f"the record that starts here is not valid JSON: {cause}.") from None
            except RecursionError:
                raise too_deep(self.place) from None
            except UnicodeError:
                raise
            except ValueError as error:
                raise error_at(self.place, f"{error}.") from None

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        more = self.stream.read(max(_CHUNK, len(self.text) - self.at))  # doubling keeps a long record linear
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
