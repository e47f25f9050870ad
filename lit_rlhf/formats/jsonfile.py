"""Reads JSON and JSON Lines, one record at a time.

The standard library parses JSON Lines, and ijson streams any other layout. ijson reads only strict JSON. A file with
more than that, such as the NaN that Python writes, or with a mistake, is read whole by the standard library, whose
errors name the line.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.text import decode_json, depth_of, dict_with_unique_keys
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
# An object may hold the list of all records under one of these keys.
_CONTAINER_KEYS = {"data", "rows", "records", "items", "examples", "instances", "prompts", "questions"}
_START_EVENTS = ("start_map", "start_array")
_END_EVENTS = ("end_map", "end_array")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_LONE_SURROGATE = re.compile(r"(?s)\\u[dD][89abAB]..(?=[^\\]|.{4})(?!\\u[dD][c-fC-F])")

_Events = Iterator[tuple[str, Any]]  # ijson gives the name of each event and its value.


def read_json(file: TextFile, *, lines: bool, names: Collection[str]) -> Rows:
    """Yield the records of an array, or of values that follow one another. Either layout may have either suffix.

    Args:
        file: The file to read.
        lines: Whether the suffix says that it is JSON Lines.
        names: The known column names. An object that has one is a record, and not a container of records.
    """
    is_array = _first_character(file) == "[" and not lines
    is_json_lines = not is_array and _first_line_is_a_value(file)
    values = _json_lines(file) if is_json_lines else _document(file, flatten=not lines)
    for location, value in values:
        if is_array or (type(value) is dict and _CONTAINER_KEYS.isdisjoint(value)):
            yield location, value
            continue
        records = _records_inside(value, names)
        if records is None:
            yield location, value
            continue
        container = describe(location)
        for number, record in enumerate(records, 1):
            yield (container, "record", number), record


def _first_character(file: TextFile) -> str:
    """Return the first character that is not white space, or "" if there is none."""
    for chunk in file.chunks():
        match = _NOT_SPACE.search(chunk)
        if match:
            return match[0]
    return ""


def _first_line_is_a_value(file: TextFile) -> bool:
    """Return whether the first line that is not blank holds a whole JSON value, as in JSON Lines."""
    filled_lines = filter(None, map(str.strip, file.lines()))
    try:
        decode_json(next(filled_lines, "{}"))
    except json.JSONDecodeError:
        return False
    except (ValueError, RecursionError):
        pass  # The error is reported, with its location, when the line is read again.
    return True


def _records_inside(value: object, names: Collection[str]) -> list[object] | None:
    """Return the records inside a value that only holds them, such as `{"version": 1, "data": [...]}`, or else None."""
    if isinstance(value, dict):
        list_keys = [key for key, item in value.items() if isinstance(item, list)]
        is_record = any(normalize_name(key) in names for key in value)
        if is_record or len(list_keys) != 1 or list_keys[0] not in _CONTAINER_KEYS:
            return None
        value = value[list_keys[0]]
    if not isinstance(value, list) or is_dialogue(value):
        return None
    return value


def _json_lines(file: TextFile) -> Rows:
    """Yield the values on each line. A line may hold several."""
    name = str(file.path)
    for number, line in enumerate(file.lines(), 1):
        rest = line.strip()
        while rest:
            location = (name, "line", number)
            value, end = _parse(rest, 0, location, MAX_NESTING)
            yield location, value
            rest = rest[end:].lstrip("\ufeff \t")


def _parse(text: str, start: int, location: Location, max_nesting: int) -> tuple[Any, int]:
    """Return the value at `start` and the position at which it ends. `location` is that of the text's first line."""
    try:
        value, end = decode_json(text, start)
    except json.JSONDecodeError as error:
        raise _syntax_error(error, location) from None
    except ValueError as error:
        raise error_at(location, f"{error}.") from None
    except RecursionError:
        raise too_deep(location) from None
    is_nested = "[" in text or text.find("{", start + 1) > 0  # This is far quicker than counting, and most are flat.
    if is_nested:
        brackets = text.count("[", start, end) + text.count("{", start, end)
        if brackets > max_nesting and depth_of(value) > max_nesting:
            raise too_deep(location)
    return value, end


def _syntax_error(error: json.JSONDecodeError, location: Location) -> UsageError:
    """Return the error for invalid JSON in a text that starts at `location`."""
    excerpt = error.doc[error.pos : error.pos + 20]
    cause = "it ends before its closing bracket"
    if excerpt:
        cause = f"{error.msg.removesuffix(' at')}, near {excerpt!r}"
    name, unit, first_line = location
    return error_at((name, unit, first_line + error.lineno - 1), f"this is not valid JSON: {cause}.")


def _document(file: TextFile, *, flatten: bool) -> Rows:
    """Yield the values of a file in any layout. With `flatten`, yield the items of a top-level array in its place."""
    import ijson

    stream = _RecordStream(file)
    try:
        yield from stream.records(flatten)
    except UsageError:
        raise
    except (ijson.JSONError, ValueError):
        yield from islice(_whole_document(file, flatten), stream.records_read, None)


def _whole_document(file: TextFile, flatten: bool) -> Rows:
    """Yield the same values as `_document`, with the standard library and the whole file in memory."""
    text = ""
    for chunk in file.chunks():
        text += chunk
        if len(text) > _MAX_WHOLE_FILE_CHARS:
            raise UsageError(f"{file.path} is not strict JSON, and is too large to read whole. Save it as JSON Lines.")
    number = 0
    opening = _NOT_SPACE.search(text)
    while opening:
        if flatten and opening[0] == "[":
            records, end = _parse(text, opening.start(), file.location(1), MAX_NESTING + 1)
        else:
            record, end = _parse(text, opening.start(), file.location(1), MAX_NESTING)
            records = [record]
        for record in records:
            number += 1
            yield (str(file.path), "record", number), record
        opening = _NOT_SPACE.search(text, end)


class _RecordStream:
    """Feeds a file to ijson, and builds records from its events within the limits on their size and depth."""

    def __init__(self, file: TextFile) -> None:
        self.records_read = 0
        self._name = str(file.path)
        self._chunks = filter(None, file.chunks())
        self._chars_in_record = 0
        self._tail = ""  # The end of the last chunk is kept, because an escape sequence may span two chunks.

    @property
    def _location(self) -> Location:
        return self._name, "record", self.records_read + 1

    def records(self, flatten: bool) -> Rows:
        """Yield the top-level values. With `flatten`, yield the items of a top-level array in its place."""
        import ijson

        events = ijson.basic_parse(self, buf_size=CHUNK_BYTES, multiple_values=True, use_float=True)
        is_in_array = False
        for event, value in events:
            if flatten and not is_in_array and event == "start_array":
                is_in_array = True
            elif is_in_array and event == "end_array":
                is_in_array = False
            else:
                yield self._location, self._build(event, value, events, depth=1)
                self.records_read += 1
                self._chars_in_record = 0

    def read(self, size: int) -> bytes:
        """Return the next chunk as UTF-8. ijson calls this method, as it would a file's."""
        if not size:  # ijson asks for nothing, to learn whether it gets bytes or text.
            return b""
        if self._chars_in_record > MAX_RECORD_CHARS:
            raise too_large(self._location)
        chunk = next(self._chunks, "")
        self._chars_in_record += len(chunk)
        with_tail = self._tail + chunk
        if _LONE_SURROGATE.search(with_tail):
            raise ValueError("ijson would alter half of a surrogate pair, so the standard library must read this.")
        self._tail = with_tail[-10:]
        return chunk.encode()

    def _build(self, event: str, value: object, events: _Events, depth: int) -> object:
        """Return the value that begins with this event, and consume the events up to its end."""
        if event not in _START_EVENTS:
            return value
        if depth > MAX_NESTING:
            raise too_deep(self._location)
        if event == "start_map":
            return self._build_object(events, depth)
        items = []
        for event, item in events:
            if event in _END_EVENTS:
                break
            if event in _START_EVENTS:
                item = self._build(event, item, events, depth + 1)
            items.append(item)
        return items

    def _build_object(self, events: _Events, depth: int) -> dict[str, object]:
        pairs = []
        for event, key in events:
            if event in _END_EVENTS:
                break
            event, item = next(events)
            if event in _START_EVENTS:
                item = self._build(event, item, events, depth + 1)
            pairs.append((key, item))
        try:
            return dict_with_unique_keys(pairs)
        except ValueError as error:
            raise error_at(self._location, f"{error}.") from None
