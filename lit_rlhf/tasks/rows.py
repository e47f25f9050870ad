"""The base class of the built-in datasets, and the ways in which they divide their rows into splits."""

import random
from collections.abc import Callable
from typing import Literal, TypeVar, get_args

from torch.utils.data import Dataset

from lit_rlhf.core.errors import require, require_choice, require_count
from lit_rlhf.core.seeds import derive_seed

Row = TypeVar("Row")
Split = Literal["train", "validation", "test"]
SPLITS = get_args(Split)
_DEFAULT_SIZES = {"train": 4096, "validation": 256, "test": 256}
_HELD_OUT_ONE_IN = 8


class Rows(Dataset[Row]):
    """A map-style dataset over a list."""

    _rows: list[Row]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]


def split_of(key: int, one_in: int) -> Split:
    """Return the split for a hashed key. Validation and test each get one key in `one_in`."""
    bucket = key % one_in
    if bucket == 0:
        return "validation"
    if bucket == 1:
        return "test"
    return "train"


def draw_items(total: int, split: str, size: int | None, seed: int, split_key: Callable[[int], object]) -> list[int]:
    """Choose the items of a split, and return their distinct indices below `total`.

    An item's `split_key` alone decides whether it is held out, whatever the seed. The test split has the held-out
    items that the validation split, at its default size, leaves.
    """
    require_choice("split", split, SPLITS)
    if size is not None:
        require_count("size", size)
    wanted = size or _DEFAULT_SIZES[split]
    wants_held_out = split != "train"
    validation_keys = set()
    if split == "test":
        validation_keys = {str(split_key(item)) for item in draw_items(total, "validation", None, seed, split_key)}

    # Some candidates belong to other splits, so draw more than are wanted.
    oversampling = 2 * _HELD_OUT_ONE_IN if wants_held_out else 2
    rng = random.Random(derive_seed(seed, split))
    candidates = rng.sample(range(total), min(total, oversampling * wanted + 1000))
    items = []
    for item in candidates:
        key = str(split_key(item))
        is_held_out = derive_seed(key) % _HELD_OUT_ONE_IN == 0
        if is_held_out == wants_held_out and key not in validation_keys:
            items.append(item)
            if len(items) == wanted:
                break
    require(len(items) >= (size or 1), f"`size` is {size}, but these settings give only {len(items)} {split} rows.")
    return items
