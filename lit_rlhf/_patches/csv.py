"""The csv module's limit on a cell's size, which can only be set for the whole process."""

import csv
from collections.abc import Iterator


def rows_with_cells_of(chars: int, reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Yield a CSV reader's rows, and allow cells of `chars` characters in them. A higher limit that is set holds.

    The default limit, 131,072 characters, is less than a long prompt. It is raised only while a row is parsed, because
    other code runs between two rows.
    """
    while True:
        limit = csv.field_size_limit()
        csv.field_size_limit(max(limit, chars))
        try:
            row = next(reader, None)
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        yield row
