import csv

import pytest

from lit_rlhf._patches.csv import rows_with_cells_of


@pytest.fixture(autouse=True)
def limit_of_four():
    before = csv.field_size_limit(4)
    yield
    csv.field_size_limit(before)


def test_the_cell_limit_is_raised_only_while_a_row_is_parsed():
    rows = rows_with_cells_of(8, csv.reader(["a" * 8, "", "a" * 9]))
    assert next(rows) == ["a" * 8]
    assert csv.field_size_limit() == 4
    assert next(rows) == []
    with pytest.raises(csv.Error, match="field limit"):  # By this phrase, the table reader tells it from a stray quote.
        next(rows)
    assert csv.field_size_limit() == 4


def test_the_cell_limit_is_never_lowered():
    assert list(rows_with_cells_of(2, csv.reader(["a" * 4]))) == [["a" * 4]]
