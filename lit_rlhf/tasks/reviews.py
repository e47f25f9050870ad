"""Openings of film reviews, for steering a small model's sentiment."""

from importlib import resources

from lit_rlhf.errors import require_choice
from lit_rlhf.seeds import derive_seed
from lit_rlhf.tasks.rows import SPLITS, Rows, Split

_HELD_OUT = 64


class ReviewOpenings(Rows[str]):
    """A few hundred short, model-written openings of film reviews that could go on either way.

    Args:
        split: `validation` is 64 openings that `train` does not have.
    """

    def __init__(self, split: Split = "train") -> None:
        require_choice("split", split, SPLITS)
        lines = resources.files("lit_rlhf.tasks").joinpath("review_openings.txt").read_text("utf-8").splitlines()
        lines.sort(key=derive_seed)  # the file is ordered by subject
        self._rows = lines[_HELD_OUT:] if split == "train" else lines[:_HELD_OUT]
