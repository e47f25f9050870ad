"""Pictures of coloured shapes, to be counted."""

import random
from typing import Any

import PIL.Image
from PIL import ImageDraw
from torch.utils.data import Dataset

from lit_rlhf.core.errors import require, require_choice, require_count
from lit_rlhf.core.seeds import derive_seed, permutation
from lit_rlhf.tasks.rows import SPLITS, Split

_COLOURS = ("red", "green", "blue", "orange")
_CELLS, _CELL_PIXELS = 4, 64  # along a side


class Shapes(Dataset[dict[str, Any]]):
    """Each row asks how many shapes its picture holds. Pictures are drawn when they are read.

    Args:
        split: Each has pictures of its own.
        size: Rows.
        most: The largest answer. Those from 1 to this are equally common.
        shuffled: Give each row another row's picture, as a control: nothing can then be learnt from looking.
        seed: Chooses the pictures.
    """

    def __init__(
        self, split: Split = "train", *, size: int = 512, most: int = 6, shuffled: bool = False, seed: int = 0
    ) -> None:
        require_choice("split", split, SPLITS)
        require_count("size", size)
        require_count("most", most)
        require(most <= _CELLS**2, f"`most` may be {_CELLS**2} at most, or the shapes would not fit.")
        self._key, self._most = (seed, split), most
        self._pictures = permutation(size, seed, split).tolist() if shuffled else range(size)

    def __len__(self) -> int:
        return len(self._pictures)

    def __getitem__(self, index: int) -> dict[str, Any]:
        question = "How many shapes are there? Answer with a number."
        return {"question": question, "image": self._picture(self._pictures[index]), "answer": str(self._count(index))}

    def _count(self, index: int) -> int:
        return 1 + index % self._most

    def _picture(self, index: int) -> PIL.Image.Image:
        chance = random.Random(derive_seed(*self._key, index))
        pen = ImageDraw.Draw(picture := PIL.Image.new("RGB", (_CELLS * _CELL_PIXELS,) * 2, "white"))
        for cell in chance.sample(range(_CELLS**2), self._count(index)):
            x, y = ((each + 0.5) * _CELL_PIXELS + chance.randint(-6, 6) for each in divmod(cell, _CELLS))
            radius, draw = chance.randint(16, 22), chance.choice([pen.ellipse, pen.rectangle])
            draw((x - radius, y - radius, x + radius, y + radius), fill=chance.choice(_COLOURS))
        return picture
