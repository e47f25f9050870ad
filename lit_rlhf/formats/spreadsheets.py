"""Cells whose text is not what the spreadsheet meant: local number formats, errors of formulas, and totals."""

import re
from collections.abc import Collection

from lit_rlhf.core.errors import UsageError, require

_LONGEST_NUMBER = 32  # characters
_FORMULA_ERROR = re.compile(r"#[¡¿]?[^\W\d_a-z][^\Wa-z]*(?:/0)?[!?]|#N/?[ABDV]|#{4,}|Err:5\d\d")
_TOTAL = re.compile(r"(?i)(?:grand |sub)?(?:totals?|totale|totaal|sum|summe|gesamt\w*|suma|razem|итого|合计|合計):?")
_FIGURE = re.compile(r"[\W\d]+")
_CURRENCY = r"[$€£¥]?\s?"
_SUFFIX = r"(?:\s?[^\d.,]{1,4})?"  # a unit, a percent sign or a currency
_WITH_DECIMAL_COMMA = re.compile(
    rf"(\s*[-+−]?{_CURRENCY})([1-9]\d{{0,2}}(?:[.\s]\d{{3}})+|\d+)(,\d+(?:[eE][-+]?\d+)?)?({_SUFFIX}\s*)"
)
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 3.600 is 3600 in German, and 3.6 in English
_ONLY_WITH_DECIMAL_COMMA = re.compile(r"[1-9]\d{0,2}(?:[.\xa0\u202f]\d{3})+,\d+")
_GROUPED_BY_POINTS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3}){2,}")


def is_row_of_totals(cells: list[str]) -> bool:
    """Return whether a row holds a word such as "Total", and otherwise only numbers."""
    label, *others = [cell.strip() for cell in cells if cell.strip()] or [""]
    return len(cells) > 1 and bool(_TOTAL.fullmatch(label)) and all(_FIGURE.fullmatch(cell) for cell in others)


class CellReader:
    """Checks the cells of a table's rows.

    Args:
        delimiter: Spreadsheets use semicolons where the decimal mark is a comma.
        decimal: The decimal mark, if the user has named it.
        columns_in_use: Those that hold prompts, answers and labels. A formula's error elsewhere does no harm.
    """

    def __init__(self, delimiter: str, decimal: str | None, columns_in_use: Collection[str]) -> None:
        self._may_use_decimal_commas = delimiter == ";"
        self._decimal = decimal
        self._columns_in_use = columns_in_use

    def read(self, row: dict[str, str]) -> None:
        """Rewrite the row's numbers with a decimal point, and raise if a cell is ambiguous or an error."""
        for column, cell in row.items():
            if len(cell) > _LONGEST_NUMBER or cell.isalnum():
                continue
            if column in self._columns_in_use and _FORMULA_ERROR.fullmatch(cell.strip()):
                raise UsageError(
                    f"the column {column!r} holds {cell}, which is the error of a spreadsheet's formula. Correct or "
                    "delete the row. If that is the intended text, save the data as JSON Lines."
                )
            if self._decimal != "." and (number := _WITH_DECIMAL_COMMA.fullmatch(cell)):
                row[column] = self._with_decimal_point(column, number)

    def _with_decimal_point(self, column: str, number: re.Match[str]) -> str:
        before, whole, fraction, after = number.groups("")
        if self._decimal == ",":
            return before + re.sub(r"\D", "", whole) + fraction.replace(",", ".") + after
        digits = whole + fraction
        is_unclear = self._may_use_decimal_commas and (
            _EITHER_WAY.fullmatch(digits) or _GROUPED_BY_POINTS.fullmatch(digits)
        )
        require(
            not (is_unclear or _ONLY_WITH_DECIMAL_COMMA.fullmatch(digits)),
            f"the number {number[0].strip()} in the column {column!r} depends on the file's decimal mark. Name it, as "
            'in Source(path, decimal=",") or Source(path, decimal=".").',
        )
        return number[0]
