"""What the built-in datasets share."""

import itertools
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


def draw(total: int, split: str, size: int | None, seed: int, identity: Callable[[int], object]) -> list[int]:
    """Distinct numbers below `total`. An item's `identity` alone decides whether it is held out, whatever the seed.

    The test has the held-out items that the validation, at its default size, leaves.
    """
    require_choice("split", split, SPLITS)
    if size is not None:
        require_count("size", size)
    wanted = size or _DEFAULT_SIZES[split]
    held_out = split != "train"
    spare = 2 * _HELD_OUT_ONE_IN if held_out else 2
    candidates = random.Random(derive_seed(seed, split)).sample(range(total), min(total, spare * wanted + 1000))
    own = (number for number in candidates if (derive_seed(str(identity(number))) % _HELD_OUT_ONE_IN == 0) == held_out)
    if split == "test":
        tuned_on = {str(identity(number)) for number in draw(total, "validation", None, seed, identity)}
        own = (number for number in own if str(identity(number)) not in tuned_on)
    drawn = list(itertools.islice(own, wanted))
    require(len(drawn) >= (size or 1), f"`size` is {size}, but these settings give only {len(drawn)} {split} rows.")
    return drawn
