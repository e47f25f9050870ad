"""What every reader yields: rows with their locations, and statistics on the rows that were left out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from typing import Any

import numpy as np

from lit_rlhf.core.errors import UsageError

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 200
_RESPONSE_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")

Row = dict[str, Any]
Location = tuple[str, str, int]  # An example is ("train.csv", "line", 7). It is formatted only when a message needs it.
Rows = Iterator[tuple[Location, Any]]
ClassNames = Mapping[str, Sequence[str]]  # It maps each `ClassLabel` column to the names of its classes.


class ReadStats:
    """Counts the rows that were skipped, dropped or truncated, by cause.

    Attributes:
        counts: The number of rows for each cause.
        first: The location of the first row for each cause.
        remarks: Further notes for the user, which count nothing.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, Location] = {}
        self.remarks: list[str] = []
        self._length_ranges: dict[str, tuple[int, int]] = {}

    def add(self, cause: str, location: Location, characters: int | None = None) -> None:
        """Count one row. If its length in `characters` is given, the cause's note tells the range of lengths."""
        if characters is not None:
            shortest, longest = self._length_ranges.get(cause, (characters, characters))
            self._length_ranges[cause] = (min(shortest, characters), max(longest, characters))
        self.counts[cause] += 1
        self.first.setdefault(cause, location)

    def notes(self) -> list[str]:
        """Return a note for the user on each cause, followed by the remarks."""
        notes = []
        for cause, count in self.counts.items():
            note = f"{count:,} {cause} (first: {describe(self.first[cause])})"
            if cause in self._length_ranges:
                shortest, longest = self._length_ranges[cause]
                note += f", of {shortest:,} to {longest:,} characters"
            notes.append(note)
        return notes + self.remarks


class AnnotatedRow(dict):
    """A row together with what its source knows about it.

    Attributes:
        from_file: The file that a stream's row is from. Such a row has no location, but its images' paths need one.
        class_names: The names of the classes of its `ClassLabel` columns.
    """

    from_file: str | None = None
    class_names: ClassNames | None = None


def with_class_names(row: Any, class_names: ClassNames) -> Any:
    """Return the row as an `AnnotatedRow` that knows these class names, if there are any."""
    if class_names and type(row) is dict:
        row = AnnotatedRow(row)
        row.class_names = class_names
    return row


def class_names_of(dataset: Any) -> ClassNames:
    """Return the class names of the `ClassLabel` columns of a Hugging Face data set."""
    features = dataset.features or {}
    return {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}


def describe(location: Location) -> str:
    """Return a location as text, such as "train.csv, line 7"."""
    source, unit, number = location
    return f"{source}, {unit} {number}"


def error_at(location: Location, cause: object) -> UsageError:
    """Return an error whose message starts with the location."""
    return UsageError(f"{describe(location)}: {cause}")


def too_large(location: Location) -> UsageError:
    """Return the error for a record of over `MAX_RECORD_CHARS` characters."""
    return error_at(location, f"a record may hold at most {MAX_RECORD_CHARS:,} characters.")


def too_deep(location: Location) -> UsageError:
    """Return the error for a record that is nested over `MAX_NESTING` levels deep."""
    return error_at(location, f"a record may nest at most {MAX_NESTING} levels deep.")


def listing(names: Iterable[object], most: int = 12) -> str:
    """Return the first few names for a message, quoted and separated by commas."""
    quoted = [repr(str(name)[:40]) for name in names]
    if len(quoted) > most:
        quoted = [*quoted[:most], "..."]
    return ", ".join(quoted) or "none"


@lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    """Return a column's name in snake case, without the capitals and spaces that spreadsheets give it."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def ignored_names(ignore: Iterable[str] | None) -> frozenset[str]:
    """Return the names in the `ignore` option, which may be one name, several, or None."""
    if isinstance(ignore, str):
        return frozenset([ignore])
    return frozenset(ignore or ())


def is_array_of_objects(value: object) -> bool:
    """Return whether this is a NumPy array of objects, which is what pandas makes of a list in a Parquet file."""
    return isinstance(value, np.ndarray) and value.dtype == object


def without_padding(row: Any, depth: int = 0) -> Any:
    """Return a row without the keys that Arrow adds to its nested objects.

    Arrow gives a nested object the keys of all the others in its column, with None as their value. The row's own
    columns stay, even where they are None.
    """
    if is_array_of_objects(row):
        row = row.tolist()
    if type(row) is list and row and not isinstance(row[0], str | int | float):
        return [without_padding(item, depth + 1) for item in row]
    if type(row) is dict:
        return {key: without_padding(item, depth + 1) for key, item in row.items() if item is not None or depth == 0}
    return row


def stable(value: object) -> object:
    """Return a form of the value whose `repr` is the same in every process and for every file format.

    It leaves out memory addresses, the order of sets and keys, and fields that are None.
    """
    if isinstance(value, Mapping):
        return sorted((str(key), stable(item)) for key, item in value.items() if item is not None)
    if isinstance(value, Set):
        return sorted(repr(stable(item)) for item in value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [stable(item) for item in value]
    if isinstance(value, str | bytes | int | float | None):
        return value
    return type(value).__name__


def is_dialogue(value: object) -> bool:
    """Return whether this is a list of messages, to judge by its first item."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    if not isinstance(first, Mapping):
        return False
    return {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys() or is_response_item(first)


def is_response_item(value: Mapping) -> bool:
    """Return whether this is an item of OpenAI's Responses API that has no role."""
    item_type = value.get("type")
    return "role" not in value and isinstance(item_type, str) and item_type in _RESPONSE_ITEM_TYPES
