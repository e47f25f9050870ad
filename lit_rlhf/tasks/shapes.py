"""Pictures of coloured shapes, to be counted."""

import random
from collections.abc import Sequence
from typing import Any

import PIL.Image
from PIL import ImageDraw
from torch.utils.data import Dataset

from lit_rlhf.core.errors import require, require_choice, require_count
from lit_rlhf.core.seeds import derive_seed, permutation
from lit_rlhf.tasks.rows import SPLITS, Split

_COLOURS = ("red", "green", "blue", "orange")
# A picture is a square grid, with at most one shape in each cell.
_CELLS_PER_SIDE = 4
_CELL_COUNT = _CELLS_PER_SIDE**2
_CELL_PIXELS = 64


class Shapes(Dataset[dict[str, Any]]):
    """Each row asks how many shapes its picture holds. Pictures are drawn when they are read.

    Args:
        split: Each split has pictures of its own.
        size: The number of rows.
        most: The largest answer. The answers from 1 to this are equally common.
        shuffled: Give each row another row's picture, as a control: nothing can then be learnt from looking.
        seed: Chooses the pictures.
    """

    def __init__(
        self, split: Split = "train", *, size: int = 512, most: int = 6, shuffled: bool = False, seed: int = 0
    ) -> None:
        require_choice("split", split, SPLITS)
        require_count("size", size)
        require_count("most", most)
        require(most <= _CELL_COUNT, f"`most` may be {_CELL_COUNT} at most, or the shapes would not fit.")
        self._seed = seed
        self._split = split
        self._most = most
        self._picture_indices: Sequence[int] = range(size)
        if shuffled:
            self._picture_indices = permutation(size, seed, split).tolist()

    def __len__(self) -> int:
        return len(self._picture_indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "question": "How many shapes are there? Answer with a number.",
            "image": self._draw_picture(self._picture_indices[index]),
            "answer": str(self._shape_count(index)),
        }

    def _shape_count(self, index: int) -> int:
        return 1 + index % self._most

    def _draw_picture(self, index: int) -> PIL.Image.Image:
        rng = random.Random(derive_seed(self._seed, self._split, index))
        side = _CELLS_PER_SIDE * _CELL_PIXELS
        picture = PIL.Image.new("RGB", (side, side), "white")
        pen = ImageDraw.Draw(picture)
        for cell in rng.sample(range(_CELL_COUNT), self._shape_count(index)):
            column, row = divmod(cell, _CELLS_PER_SIDE)
            x = (column + 0.5) * _CELL_PIXELS + rng.randint(-6, 6)
            y = (row + 0.5) * _CELL_PIXELS + rng.randint(-6, 6)
            radius = rng.randint(16, 22)
            draw_shape = rng.choice([pen.ellipse, pen.rectangle])
            draw_shape((x - radius, y - radius, x + radius, y + radius), fill=rng.choice(_COLOURS))
        return picture
