"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from lit_rlhf._patches.csv import allow_csv_cells_of
from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import MAX_RECORD_CHARS, ReadStats, Rows, error_at, listing, normalize_name, too_large
from lit_rlhf.formats.spreadsheets import CellReader, is_row_of_totals
from lit_rlhf.formats.textfile import TextFile

_HEAD_ROWS = 30  # how far down a header is looked for
_MOST_FULL_TITLE_ROWS = 3  # such as "Exported,2024-05-01" above a table of two columns
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False  # a space follows each delimiter

    def read(self, file: TextFile) -> Iterator[tuple[int, list[str]]]:
        """Each row with the line that it starts on."""
        allow_csv_cells_of(MAX_RECORD_CHARS)
        reader = csv.reader(
            file.lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(file.location(line)) from None
            cause = f'a quote is stray or never closed ({error}). Quote the whole cell, and write a quote in it as "".'
            raise _QuoteError(error_at(file.location(line), cause)) from None


class _QuoteError(UsageError):
    pass


def read_delimited(
    file: TextFile, stats: ReadStats, *, tabs: bool, names: Collection[str], by_position: bool, decimal: str | None
) -> Rows:
    """The rows under the header, which is the row that holds the most of `names`.

    With `by_position` the file may lack a header; its columns are then `column_0`, `column_1` and so on.
    """
    heads = {mark: _head(file, mark) for mark in ("\t,;|" if tabs else ",;\t|")}
    dialect, header_line, header = _find_header(heads, names, first_only=by_position) or _no_header(heads)
    if not header_line and not by_position and header:
        line, cells = next((row for row in heads[dialect.delimiter] if len(row[1]) == len(header)), (1, []))
        raise error_at(
            file.location(line),
            f"no column of {listing(cells)} is known to hold prompts. Set `prompt_column` to one of these names or, "
            "in a file without a header, to a position counted from 0.",
        )
    head = heads[dialect.delimiter]
    if len(header) == 1 and dialect.delimiter != "\t":
        dialect = replace(dialect, delimiter=_ONE_COLUMN)
    if dialect.delimiter == "\t":
        try:
            deque(dialect.read(file), maxlen=0)
        except _QuoteError:  # tab-separated files often use no quoting at all
            dialect = replace(dialect, quoted=False)
    columns = [cell.strip().strip('"') or f"column_{index}" for index, cell in enumerate(header)]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        cause = f"the header names {listing(twice)} more than once. Rename one of them."
        raise error_at(file.location(header_line), cause)
    name, all_named = str(file.path), all(header)
    fenced = any(line < header_line and cells[0].startswith("```") for line, cells in heads[","])
    _require_only_titles_above(file, head, header_line, _width(header))
    last_row: tuple[int, list[str]] = (0, [])
    in_use = {column for column in columns if by_position or normalize_name(column) in names}
    cell_reader = CellReader(dialect.delimiter, decimal, in_use)
    for line, cells in dialect.read(file):
        location = (name, "line", line)
        if not any(map(str.strip, cells)):
            stats.add("blank rows skipped", location)
        elif line < header_line:
            stats.add("rows above the header skipped", location)
        elif fenced and cells == ["```"]:
            stats.add("closing code fences skipped", location)
        elif line > header_line and cells == header:
            stats.add("repeated headers skipped", location)
        elif line > header_line:
            if len(cells) != len(columns) and (len(cells) < _width(header) or _width(cells) > len(columns)):
                hint = f"Quote a cell that holds {dialect.delimiter!r}, and remove rows that are not data."
                raise error_at(location, f"{len(cells)} cells where the table has {len(columns)} columns. {hint}")
            row = dict(zip(columns, cells, strict=False))
            if not all_named:  # spreadsheets save empty columns too
                row = {key: cell for (key, cell), title in zip(row.items(), header, strict=False) if title or cell}
            try:
                cell_reader.read(row)
            except UsageError as error:
                raise error_at(location, error) from None
            last_row = line, cells
            yield location, row
    if is_row_of_totals(last_row[1]):
        cause = "this looks like a row of totals. Delete it, or if it is data, move it above the last row."
        raise error_at(file.location(last_row[0]), cause)


def _require_only_titles_above(file: TextFile, head: list[tuple[int, list[str]]], header_line: int, width: int) -> None:
    """Refuse rows of data above the header, which would be skipped, and a title that would be read as data."""
    above = [line for line, cells in head if line < header_line and _width(cells) >= width > 1]
    if len(above) > _MOST_FULL_TITLE_ROWS:
        cause = f"this row would be skipped, since line {header_line} looks like the header. Put a header first."
        raise error_at(file.location(above[0]), cause)
    widths = [_width(cells) for _, cells in head]
    if not header_line and len(widths) > 2 and widths[0] == 1 < min(widths[1:]):
        raise error_at(file.location(head[0][0]), "this looks like a title. Delete it, or give the table a header.")


def is_table(file: TextFile, *, names: Collection[str], by_position: bool) -> bool:
    """Whether a text file is a table: Excel saves those as `.txt`, with tabs."""
    head = _head(file, "\t")
    if (
        head
        and len(head[0][1]) == 1
        and normalize_name(head[0][1][0]) in ("prompt", "question", "problem", "instruction")
    ):
        return True
    wide = [cells for _, cells in head if len(cells) > 1]
    return any(by_position or normalize_name(cell[:100]) in names for cells in wide for cell in cells)


def _head(file: TextFile, delimiter: str) -> list[tuple[int, list[str]]]:
    head: list[tuple[int, list[str]]] = []
    for quoted in (True, False):  # a wrong delimiter, or a row further down, may break the quoting
        filled = (row for row in _Dialect(delimiter, quoted).read(file) if any(map(str.strip, row[1])))
        with suppress(_QuoteError):
            head.extend(islice(filled, _HEAD_ROWS))
        if head:
            break
    return head


def _width(cells: list[str]) -> int:
    """The number of cells, not counting empty ones at the end."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _find_header(
    heads: dict[str, list[tuple[int, list[str]]]], names: Collection[str], *, first_only: bool
) -> tuple[_Dialect, int, list[str]] | None:
    best, found = (0, 0), None
    for delimiter, head in heads.items():
        for line, cells in head:
            known = {normalize_name(cell.strip(' "')) for cell in cells if len(cell) < 100}.intersection(names)
            if known and (len(known), _width(cells)) > best and (found is None or best[1] == 1 or line == found[1]):
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                best, found = (len(known), _width(cells)), (_Dialect(delimiter, spaced=spaced), line, cells)
            if first_only:
                break
    return found


def _no_header(heads: dict[str, list[tuple[int, list[str]]]]) -> tuple[_Dialect, int, list[str]]:
    """The delimiter that splits the most rows, and over half, to one width; and names for that many columns."""
    delimiter = next(iter(heads))
    most, width = 0, min(1, len(heads[delimiter]))
    for candidate, head in heads.items():
        for size, rows in Counter(len(cells) for _, cells in head).items():
            if size > 1 and rows > max(most, len(head) / 2):
                delimiter, most, width = candidate, rows, size
    return _Dialect(delimiter), 0, [f"column_{index}" for index in range(width)]
