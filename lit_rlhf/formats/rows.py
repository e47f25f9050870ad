"""What every reader gives: rows that know where they came from, and a count of those left out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from typing import Any

import numpy as np

from lit_rlhf.core.errors import UsageError

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 200

Row = dict[str, Any]
Location = tuple[str, str, int]  # such as ("train.csv", "line", 7); formatted only when a message needs it
Rows = Iterator[tuple[Location, Any]]
ClassNames = Mapping[str, Sequence[str]]  # by column, the name of each class of a `ClassLabel`


class AnnotatedRow(dict):
    """A row with what its source knows about it."""

    from_file: str | None = None  # a stream's rows have no location, and the paths of their images need one
    class_names: ClassNames | None = None


def with_class_names(row: Any, class_names: ClassNames) -> Any:
    if class_names and type(row) is dict:
        row = AnnotatedRow(row)
        row.class_names = class_names
    return row


def class_names_of(dataset: Any) -> ClassNames:
    """Return the names of the `ClassLabel` columns of a Hugging Face data set."""
    return {column: feature.names for column, feature in (dataset.features or {}).items() if hasattr(feature, "names")}


def describe(location: Location) -> str:
    return "{}, {} {}".format(*location)


def error_at(location: Location, cause: object) -> UsageError:
    return UsageError(f"{describe(location)}: {cause}")


def too_large(location: Location) -> UsageError:
    return error_at(location, f"a record may hold at most {MAX_RECORD_CHARS:,} characters.")


def too_deep(location: Location) -> UsageError:
    return error_at(location, f"a record may nest at most {MAX_NESTING} levels deep.")


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most)) or "none"


@lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    """A column's name without the case and spacing that spreadsheets give it."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def ignored_names(ignore: Iterable[str] | None) -> frozenset[str]:
    return frozenset([ignore] if isinstance(ignore, str) else ignore or ())


def is_array_of_objects(value: object) -> bool:
    """As pandas makes of a list in a Parquet file."""
    return isinstance(value, np.ndarray) and value.dtype == object


def without_padding(row: Any, depth: int = 0) -> Any:
    """Arrow gives a nested object the keys of all the others in its column, as None. A row keeps its own columns."""
    row = row.tolist() if is_array_of_objects(row) else row
    if type(row) is list and row and not isinstance(row[0], str | int | float):
        return [without_padding(item, depth + 1) for item in row]
    if type(row) is dict:
        return {key: without_padding(item, depth + 1) for key, item in row.items() if item is not None or not depth}
    return row


def stable(value: object) -> object:
    """Without what differs from one process or format to the next: addresses, a set's order, and absent fields."""
    if isinstance(value, Mapping):
        return sorted((str(key), stable(item)) for key, item in value.items() if item is not None)
    if isinstance(value, Set):
        return sorted(repr(stable(item)) for item in value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [stable(item) for item in value]
    return value if isinstance(value, str | bytes | int | float | None) else type(value).__name__


class ReadStats:
    """Counts the rows that were skipped, dropped or truncated, by cause, with the location of the first of each."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, Location] = {}
        self.remarks: list[str] = []
        self._sizes: dict[str, tuple[int, int]] = {}

    def add(self, cause: str, location: Location, characters: int | None = None) -> None:
        if characters is not None:
            least, most = self._sizes.get(cause, (characters, characters))
            self._sizes[cause] = min(least, characters), max(most, characters)
        self.counts[cause] += 1
        self.first.setdefault(cause, location)

    @property
    def num_dropped(self) -> int:
        """Rows that held data, as opposed to blank ones, titles and those that were only truncated."""
        return sum(count for cause, count in self.counts.items() if "dropped" in cause)

    def notes(self) -> list[str]:
        sizes = {cause: f", of {least:,} to {most:,} characters" for cause, (least, most) in self._sizes.items()}
        counted = [
            f"{count:,} {cause} (first: {describe(self.first[cause])}){sizes.get(cause, '')}"
            for cause, count in self.counts.items()
        ]
        return counted + self.remarks


def is_dialogue(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, Mapping):
        return False
    return {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys() or is_response_item(first)


_RESPONSE_ITEMS = ("function_call", "function_call_output", "reasoning")


def is_response_item(value: Mapping) -> bool:
    """Return whether this is an item of OpenAI's Responses API that has no role."""
    kind = value.get("type")
    return "role" not in value and isinstance(kind, str) and kind in _RESPONSE_ITEMS
