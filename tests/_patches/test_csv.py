import csv

import pytest

from lit_rlhf._patches.csv import allow_csv_cells_of


def test_the_cell_limit_is_raised_and_never_lowered():
    before = csv.field_size_limit(4)
    try:
        allow_csv_cells_of(8)
        allow_csv_cells_of(2)
        assert list(csv.reader(["a" * 8])) == [["a" * 8]]
        with pytest.raises(csv.Error, match="field limit"):  # how the table reader tells this from a stray quote
            list(csv.reader(["a" * 9]))
    finally:
        csv.field_size_limit(before)
