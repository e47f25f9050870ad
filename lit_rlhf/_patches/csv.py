"""The csv module's limit on a cell's size, which can only be set for the whole process."""

import csv


def allow_csv_cells_of(chars: int) -> None:
    """The default limit, 131,072 characters, is less than a long prompt. A higher one that is already set stays."""
    csv.field_size_limit(max(csv.field_size_limit(), chars))
