"""Reads CSV and TSV files as spreadsheets save them. Every cell stays text.

The delimiter and the header are found from the first rows. Cells whose text may not be what the spreadsheet meant are
refused: numbers in a local format, the errors of formulas, and a last row of totals.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from lit_rlhf._patches.csv import rows_with_cells_of
from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import MAX_RECORD_CHARS, ReadStats, Rows, error_at, listing, normalize_name, too_large
from lit_rlhf.formats.textfile import TextFile

_HEAD_ROWS = 30  # The header is looked for in this many rows.
_MAX_NAME_CHARS = 100
_MAX_FULL_TITLE_ROWS = 3  # A title can fill the table's width, as "Exported,2024-05-01" does above two columns.
_NO_DELIMITER = "\x1f"  # No text holds this character, so it splits nothing in a table of one column.
_SINGLE_COLUMN_HEADERS = ("prompt", "question", "problem", "instruction")

_MAX_NUMBER_CHARS = 32
_FORMULA_ERROR = re.compile(r"#[¡¿]?[^\W\d_a-z][^\Wa-z]*(?:/0)?[!?]|#N/?[ABDV]|#{4,}|Err:5\d\d")
_TOTAL = re.compile(r"(?i)(?:grand |sub)?(?:totals?|totale|totaal|sum|summe|gesamt\w*|suma|razem|итого|合计|合計):?")
_FIGURE = re.compile(r"[\W\d]+")
_CURRENCY = r"[$€£¥]?\s?"
_UNIT = r"(?:\s?[^\d.,]{1,4})?"  # It also matches a percent sign or a currency.
# The groups are the sign and currency, the integer part, the fraction with its comma, and the unit.
_WITH_DECIMAL_COMMA = re.compile(
    rf"(\s*[-+−]?{_CURRENCY})([1-9]\d{{0,2}}(?:[.\s]\d{{3}})+|\d+)(,\d+(?:[eE][-+]?\d+)?)?({_UNIT}\s*)"
)
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 3.600 is 3600 in German, and 3.6 in English.
_ONLY_WITH_DECIMAL_COMMA = re.compile(r"[1-9]\d{0,2}(?:[.\xa0\u202f]\d{3})+,\d+")
_GROUPED_BY_POINTS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3}){2,}")

_NumberedRow = tuple[int, list[str]]  # It holds the line on which a row starts, and the row's cells.
_Head = list[_NumberedRow]  # These are the first rows of a file that are not blank.


class _QuoteError(UsageError):
    """A quote is stray or never closed. The file may still be readable in another dialect."""


@dataclass(frozen=True)
class _Dialect:
    """How a file separates and quotes its cells."""

    delimiter: str
    is_quoted: bool = True
    has_space_after_delimiter: bool = False

    def read(self, file: TextFile) -> Iterator[_NumberedRow]:
        """Yield the cells of each row, with the line on which the row starts."""
        reader = csv.reader(
            file.lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.has_space_after_delimiter,
            strict=True,
        )
        line = 1
        try:
            for cells in rows_with_cells_of(MAX_RECORD_CHARS, reader):
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(file.location(line)) from None
            cause = f'a quote is stray or never closed ({error}). Quote the whole cell, and write a quote in it as "".'
            raise _QuoteError(error_at(file.location(line), cause)) from None


class _Header(NamedTuple):
    """A table's header, and the dialect in which it was found. In a file without a header, `line` is 0."""

    dialect: _Dialect
    line: int
    cells: list[str]


def read_delimited(
    file: TextFile, stats: ReadStats, *, tabs: bool, names: Collection[str], by_position: bool, decimal: str | None
) -> Rows:
    """Yield the rows under the header, which is the row that holds the most of the known column `names`.

    With `tabs`, a tab is the likeliest delimiter. With `by_position`, the file may lack a header, and its columns are
    then `column_0`, `column_1` and so on.
    """
    delimiters = "\t,;|" if tabs else ",;\t|"
    heads = {delimiter: _head(file, delimiter) for delimiter in delimiters}
    header = _find_header(heads, names, first_row_only=by_position) or _numbered_header(heads)
    head = heads[header.dialect.delimiter]
    if not header.line and header.cells and not by_position:
        raise _no_known_column(file, head, width=len(header.cells))
    dialect = _dialect_of_body(file, header)
    columns = _column_names(file, header)
    _require_only_titles_above(file, head, header)

    columns_in_use = {column for column in columns if by_position or normalize_name(column) in names}
    builder = _RowBuilder(header.cells, columns, columns_in_use, dialect.delimiter, decimal)
    is_fenced = any(line < header.line and cells[0].startswith("```") for line, cells in heads[","])
    yield from _read_body(file, dialect, header, builder, stats, is_fenced=is_fenced)


def is_table(file: TextFile, *, names: Collection[str], by_position: bool) -> bool:
    """Return whether a `.txt` file is a table. Excel saves tables under that suffix, with tabs between the cells."""
    rows = [cells for _, cells in _head(file, "\t")]
    if rows and len(rows[0]) == 1 and normalize_name(rows[0][0]) in _SINGLE_COLUMN_HEADERS:
        return True
    for cells in rows:
        has_known_name = any(normalize_name(cell[:_MAX_NAME_CHARS]) in names for cell in cells)
        if len(cells) > 1 and (by_position or has_known_name):
            return True
    return False


def _head(file: TextFile, delimiter: str) -> _Head:
    """Return the first rows that are not blank, as this delimiter splits them."""
    head: _Head = []
    for is_quoted in (True, False):  # A wrong delimiter, or a row further down, may break the quoting.
        rows = _Dialect(delimiter, is_quoted).read(file)
        filled_rows = ((line, cells) for line, cells in rows if any(map(str.strip, cells)))
        with suppress(_QuoteError):
            head.extend(islice(filled_rows, _HEAD_ROWS))
        if head:
            break
    return head


def _width(cells: list[str]) -> int:
    """Return the number of cells, not counting empty ones at the end."""
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _find_header(heads: dict[str, _Head], names: Collection[str], *, first_row_only: bool) -> _Header | None:
    """Return the row and delimiter that give the most known column names, or None if no row has any."""
    best = None
    best_score = (0, 0)
    for delimiter, head in heads.items():
        if first_row_only:
            head = head[:1]
        for line, cells in head:
            cell_names = {normalize_name(cell.strip(' "')) for cell in cells if len(cell) < _MAX_NAME_CHARS}
            known_names = cell_names.intersection(names)
            score = (len(known_names), _width(cells))
            if not known_names or score <= best_score:
                continue
            # Another line replaces the best one only if that has a single cell, and so may be a title.
            if best is None or best.line == line or _width(best.cells) == 1:
                has_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                best = _Header(_Dialect(delimiter, has_space_after_delimiter=has_spaces), line, cells)
                best_score = score
    return best


def _numbered_header(heads: dict[str, _Head]) -> _Header:
    """Make up a header for a file that has none.

    The delimiter is the one that splits the most rows, and over half of them, into the same number of cells.
    """
    best_delimiter = next(iter(heads))
    best_width = min(1, len(heads[best_delimiter]))  # An empty file has no columns.
    best_count = 0
    for delimiter, head in heads.items():
        for width, count in Counter(len(cells) for _, cells in head).items():
            if width > 1 and count > max(best_count, len(head) / 2):
                best_delimiter = delimiter
                best_width = width
                best_count = count
    return _Header(_Dialect(best_delimiter), 0, [f"column_{index}" for index in range(best_width)])


def _no_known_column(file: TextFile, head: _Head, width: int) -> UsageError:
    """Return the error for a table without a known header. It quotes the first row that has the table's width."""
    full_rows = ((line, cells) for line, cells in head if len(cells) == width)
    line, cells = next(full_rows, (1, []))
    return error_at(
        file.location(line),
        f"no column of {listing(cells)} is known to hold prompts. Set `prompt_column` to one of these names or, "
        "in a file without a header, to a position counted from 0.",
    )


def _dialect_of_body(file: TextFile, header: _Header) -> _Dialect:
    """Return the dialect in which to read the whole file, which may differ from the header's."""
    dialect = header.dialect
    if dialect.delimiter == "\t":
        try:
            deque(dialect.read(file), maxlen=0)  # This reads every row, and keeps none.
        except _QuoteError:  # Tab-separated files often use no quoting at all.
            return replace(dialect, is_quoted=False)
    elif len(header.cells) == 1:
        return replace(dialect, delimiter=_NO_DELIMITER)
    return dialect


def _column_names(file: TextFile, header: _Header) -> list[str]:
    """Return a name for each column, and refuse a header that repeats one."""
    columns = [cell.strip().strip('"') or f"column_{index}" for index, cell in enumerate(header.cells)]
    repeated = [name for name, count in Counter(columns).items() if count > 1]
    if repeated:
        cause = f"the header names {listing(repeated)} more than once. Rename one of them."
        raise error_at(file.location(header.line), cause)
    return columns


def _require_only_titles_above(file: TextFile, head: _Head, header: _Header) -> None:
    """Refuse rows of data above the header, which would be skipped, and a title that would be read as data."""
    width = _width(header.cells)
    full_lines_above = [line for line, cells in head if line < header.line and _width(cells) >= width]
    if width > 1 and len(full_lines_above) > _MAX_FULL_TITLE_ROWS:
        cause = f"this row would be skipped, since line {header.line} looks like the header. Put a header first."
        raise error_at(file.location(full_lines_above[0]), cause)
    widths = [_width(cells) for _, cells in head]
    if not header.line and len(widths) > 2 and widths[0] == 1 and min(widths[1:]) > 1:
        first_line, _ = head[0]
        raise error_at(file.location(first_line), "this looks like a title. Delete it, or give the table a header.")


def _read_body(
    file: TextFile, dialect: _Dialect, header: _Header, builder: "_RowBuilder", stats: ReadStats, *, is_fenced: bool
) -> Rows:
    """Yield the rows of data, and count the others. `is_fenced` says that the table is in a Markdown code fence."""
    name = str(file.path)
    _, header_line, header_cells = header
    last_line = 0
    last_cells: list[str] = []
    for line, cells in dialect.read(file):
        location = (name, "line", line)
        if not any(map(str.strip, cells)):
            stats.add("blank rows skipped", location)
        elif line < header_line:
            stats.add("rows above the header skipped", location)
        elif is_fenced and cells == ["```"]:
            stats.add("closing code fences skipped", location)
        elif line > header_line and cells == header_cells:
            stats.add("repeated headers skipped", location)
        elif line > header_line:
            try:
                row = builder.build(cells)
            except UsageError as error:
                raise error_at(location, error) from None
            last_line = line
            last_cells = cells
            yield location, row
    if _is_row_of_totals(last_cells):
        cause = "this looks like a row of totals. Delete it, or if it is data, move it above the last row."
        raise error_at(file.location(last_line), cause)


def _is_row_of_totals(cells: list[str]) -> bool:
    """Return whether a row starts with a word such as "Total", and otherwise holds only numbers."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if len(cells) < 2 or not filled:
        return False
    label, *figures = filled
    return bool(_TOTAL.fullmatch(label)) and all(_FIGURE.fullmatch(cell) for cell in figures)


class _RowBuilder:
    """Checks the cells of a table's rows, and turns them into dicts.

    Args:
        header_cells: The header as it is written in the file.
        columns: The name of each column.
        columns_in_use: The columns that hold prompts, answers and labels. A formula's error elsewhere does no harm.
        delimiter: The table's delimiter. Spreadsheets use semicolons where the decimal mark is a comma.
        decimal: The decimal mark, if the user has named it.
    """

    def __init__(
        self,
        header_cells: list[str],
        columns: list[str],
        columns_in_use: Collection[str],
        delimiter: str,
        decimal: str | None,
    ) -> None:
        self._columns = columns
        self._min_cells = _width(header_cells)
        self._unnamed_columns = {column for column, cell in zip(columns, header_cells, strict=True) if not cell}
        self._columns_in_use = columns_in_use
        self._delimiter = delimiter
        self._decimal = decimal

    def build(self, cells: list[str]) -> dict[str, str]:
        """Return the row, with a decimal point in its numbers. Raise if a cell is ambiguous or a formula's error."""
        if len(cells) != len(self._columns):
            self._require_only_empty_cells_differ(cells)
        row = dict(zip(self._columns, cells, strict=False))
        if self._unnamed_columns:  # Spreadsheets save empty columns too.
            row = {column: cell for column, cell in row.items() if cell or column not in self._unnamed_columns}
        for column, cell in row.items():
            if len(cell) > _MAX_NUMBER_CHARS or cell.isalnum():
                continue
            if column in self._columns_in_use and _FORMULA_ERROR.fullmatch(cell.strip()):
                raise UsageError(
                    f"the column {column!r} holds {cell}, which is the error of a spreadsheet's formula. Correct or "
                    "delete the row. If that is the intended text, save the data as JSON Lines."
                )
            if self._decimal != ".":
                number = _WITH_DECIMAL_COMMA.fullmatch(cell)
                if number:
                    row[column] = self._with_decimal_point(column, number)
        return row

    def _require_only_empty_cells_differ(self, cells: list[str]) -> None:
        """Refuse a row that lacks a named column, or that has text beyond the last column."""
        if len(cells) < self._min_cells or _width(cells) > len(self._columns):
            raise UsageError(
                f"{len(cells)} cells where the table has {len(self._columns)} columns. "
                f"Quote a cell that holds {self._delimiter!r}, and remove rows that are not data."
            )

    def _with_decimal_point(self, column: str, number: re.Match[str]) -> str:
        """Return a number with a decimal point. Raise if its value depends on a decimal mark that was not named."""
        prefix, integer_part, fraction, unit = number.groups("")
        if self._decimal == ",":
            return prefix + re.sub(r"\D", "", integer_part) + fraction.replace(",", ".") + unit
        digits = integer_part + fraction
        may_use_decimal_commas = self._delimiter == ";"
        is_ambiguous = may_use_decimal_commas and (
            _AMBIGUOUS_NUMBER.fullmatch(digits) or _GROUPED_BY_POINTS.fullmatch(digits)
        )
        if is_ambiguous or _ONLY_WITH_DECIMAL_COMMA.fullmatch(digits):
            raise UsageError(
                f"the number {number[0].strip()} in the column {column!r} depends on the file's decimal mark. Name it, "
                'as in Source(path, decimal=",") or Source(path, decimal=".").'
            )
        return number[0]
