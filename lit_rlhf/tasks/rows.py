"""What the built-in datasets share."""

from typing import Literal, TypeVar

from torch.utils.data import Dataset

Row = TypeVar("Row")
Split = Literal["train", "validation"]
SPLITS = ("train", "validation")


class Rows(Dataset[Row]):
    """A map-style dataset over a list."""

    _rows: list[Row]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]
