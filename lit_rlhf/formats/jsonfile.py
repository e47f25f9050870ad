"""JSON and JSON Lines, one record at a time.

The standard library parses JSON Lines, and ijson streams any other layout. ijson reads strict JSON only. A file with
more, such as the NaN that Python writes, or with a mistake, is read whole by the standard library, which names lines.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import ijson

from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    Location,
    Rows,
    describe,
    error_at,
    is_dialogue,
    normalize_name,
    too_deep,
    too_large,
)
from lit_rlhf.formats.textfile import CHUNK_BYTES, TextFile

_MAX_WHOLE_FILE_CHARS = 1_000_000_000
_WRAPPERS = {"data", "rows", "records", "items", "examples", "instances", "prompts", "questions"}
_OPENINGS = ("start_map", "start_array")  # among the events of ijson
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_HALF_A_CHARACTER = re.compile(r"(?s)\\u[dD][89abAB]..(?=[^\\]|.{4})(?!\\u[dD][c-fC-F])")  # ijson would alter it

_Events = Iterator[tuple[str, Any]]


def read_json(file: TextFile, *, lines: bool, names: Collection[str]) -> Rows:
    """Yield the records of an array, or of values that follow one another. Both kinds of file go by both suffixes."""
    opening = next(filter(None, map(_NOT_SPACE.search, file.chunks())), [""])[0]
    is_array = opening == "[" and not lines
    is_json_lines = not is_array and _first_line_is_a_value(file)
    for location, value in _json_lines(file) if is_json_lines else _document(file, flattens=not lines):
        if (
            (type(value) is dict and _WRAPPERS.isdisjoint(value))
            or is_array
            or (records := _unwrap(value, names)) is None
        ):
            yield location, value
        else:
            yield from (((describe(location), "record", number), row) for number, row in enumerate(records, 1))


def _unwrap(value: object, names: Collection[str]) -> list[object] | None:
    """Return the records inside a value that only holds them, such as `{"version": 1, "data": [...]}`."""
    if isinstance(value, dict):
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


decode_json = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False).raw_decode


def depth_of(value: object) -> int:
    """Return how many levels of lists and objects a value has."""
    depth = 0
    level = [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth


def _first_line_is_a_value(file: TextFile) -> bool:
    try:
        decode_json(next(filter(None, map(str.strip, file.lines())), "{}"))
    except json.JSONDecodeError:
        return False
    except (ValueError, RecursionError):  # reading the line again reports it
        pass
    return True


def _json_lines(file: TextFile) -> Rows:
    name = str(file.path)
    for number, line in enumerate(file.lines(), 1):
        rest = line.strip()
        while rest:
            location = (name, "line", number)
            value, end = _parse(rest, 0, location, MAX_NESTING)
            yield location, value
            rest = rest[end:].lstrip("\ufeff \t")


def _parse(text: str, start: int, location: Location, max_nesting: int) -> tuple[Any, int]:
    """Return the value at `start` and where it ends. `location` is that of the text's first line."""
    try:
        value, end = decode_json(text, start)
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')}, near {rest!r}" if rest else "it ends before its closing bracket"
        raise error_at((*location[:2], location[2] + error.lineno - 1), f"this is not valid JSON: {cause}.") from None
    except ValueError as error:
        raise error_at(location, f"{error}.") from None
    except RecursionError:
        raise too_deep(location) from None
    is_nested = "[" in text or text.find("{", start + 1) > 0  # far quicker than counting, and most rows are flat
    may_be_deep = is_nested and text.count("[", start, end) + text.count("{", start, end) > max_nesting
    if may_be_deep and depth_of(value) > max_nesting:
        raise too_deep(location)
    return value, end


def _document(file: TextFile, *, flattens: bool) -> Rows:
    """Yield the values of a file in any layout. With `flattens`, the items of an array stand for it."""
    stream = _RecordStream(file)
    try:
        yield from stream.records(flattens)
    except UsageError:
        raise
    except (ijson.JSONError, ValueError):
        yield from islice(_whole_document(file, flattens), stream.count, None)


def _whole_document(file: TextFile, flattens: bool) -> Rows:
    text = ""
    for chunk in file.chunks():
        text += chunk
        if len(text) > _MAX_WHOLE_FILE_CHARS:
            raise UsageError(f"{file.path} is not strict JSON, and is too large to read whole. Save it as JSON Lines.")
    end = count = 0
    while start := _NOT_SPACE.search(text, end):
        is_flattened = flattens and start[0] == "["
        value, end = _parse(text, start.start(), file.location(1), MAX_NESTING + is_flattened)
        for record in value if is_flattened else [value]:
            count += 1
            yield (str(file.path), "record", count), record


class _RecordStream:
    """Feeds a file to ijson, and builds records from its events within the limits on their size."""

    def __init__(self, file: TextFile) -> None:
        self.count = 0
        self._name = str(file.path)
        self._chunks = filter(None, file.chunks())
        self._chars_in_record = 0
        self._tail = ""

    @property
    def _location(self) -> Location:
        return self._name, "record", self.count + 1

    def read(self, size: int) -> bytes:
        if not size:  # ijson asks for nothing, to learn whether this gives bytes
            return b""
        if self._chars_in_record > MAX_RECORD_CHARS:
            raise too_large(self._location)
        chunk = next(self._chunks, "")
        self._chars_in_record += len(chunk)
        if _HALF_A_CHARACTER.search(self._tail + chunk):
            raise ValueError
        self._tail = (self._tail + chunk)[-10:]
        return chunk.encode()

    def records(self, flattens: bool) -> Rows:
        events = ijson.basic_parse(self, buf_size=CHUNK_BYTES, multiple_values=True, use_float=True)
        is_in_array = False
        for event, value in events:
            if flattens and event == ("end_array" if is_in_array else "start_array"):
                is_in_array = not is_in_array
                continue
            yield self._location, self._build(event, value, events, depth=1)
            self.count += 1
            self._chars_in_record = 0

    def _build(self, event: str, value: object, events: _Events, depth: int) -> object:
        if event not in _OPENINGS:
            return value
        if depth > MAX_NESTING:
            raise too_deep(self._location)
        is_object = event == "start_map"
        items: list[Any] = []
        for inner, item in events:
            if inner in ("end_map", "end_array"):
                break
            key = item
            if is_object:
                inner, item = next(events)
            if inner in _OPENINGS:
                item = self._build(inner, item, events, depth + 1)
            items.append((key, item) if is_object else item)
        try:
            return _unique_keys(items) if is_object else items
        except ValueError as error:
            raise error_at(self._location, f"{error}.") from None
