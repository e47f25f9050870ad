"""Film reviews, for steering a small model's sentiment."""

from collections import defaultdict
from importlib import resources
from typing import Any, Literal

from lit_rlhf.core.errors import require, require_choice
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.formats.rows import error_at
from lit_rlhf.formats.sources import Source
from lit_rlhf.reading.records import Records
from lit_rlhf.reading.schemas import Columns
from lit_rlhf.tasks.rows import SPLITS, Rows, Split

_HELD_OUT = 64
_MOST_WORDS = 25


class ReviewOpenings(Rows[str]):
    """A few hundred short, model-written openings of film reviews that could go on either way.

    Args:
        split: `validation` and `test` are 64 openings each, which no other split has.
    """

    def __init__(self, split: Split = "train") -> None:
        require_choice("split", split, SPLITS)
        name = "review_openings_test.txt" if split == "test" else "review_openings.txt"
        lines = resources.files("lit_rlhf.tasks").joinpath(name).read_text("utf-8").splitlines()
        lines.sort(key=derive_seed)  # the files are ordered by subject
        self._rows = lines[_HELD_OUT:] if split == "train" else lines[:_HELD_OUT]


class RatedReviews(Rows[dict[str, Any]]):
    """Sentences that people rated, as a preference: of two that start with the same word, the positive one is chosen.

    Sentences of over 25 words, and those without a partner, are not used.

    Args:
        split: `validation` and `test` are an eighth of the pairs each. No two splits share a sentence, of any kind.
        kind: `pairs` are rows of `prompt`, which is the first word, `chosen` and `rejected`. `labelled` has each of
            their sentences as `prompt`, `completion` and a true or false `label`; `demonstrations`, as a bare `text`.
        source: A file or hub id whose first two columns are a sentence and its label, 1 for positive and 0 for
            negative. By default, the Stanford Sentiment Treebank (Socher et al. 2013).
    """

    def __init__(
        self,
        split: Split = "train",
        *,
        kind: Literal["pairs", "labelled", "demonstrations"] = "pairs",
        source: str = "SetFit/sst2",
    ) -> None:
        require_choice("split", split, SPLITS)
        require_choice("kind", kind, ("pairs", "labelled", "demonstrations"))
        self._rows = []
        for word, chosen, rejected in _pairs(source):
            if {0: "validation", 1: "test"}.get(derive_seed(word, chosen) % 8, "train") == split:
                both = {chosen: True, rejected: False}
                rows: dict[str, list[dict[str, Any]]] = {
                    "pairs": [{"prompt": word, "chosen": chosen, "rejected": rejected}],
                    "labelled": [{"prompt": word, "completion": rest, "label": label} for rest, label in both.items()],
                    "demonstrations": [{"text": word + rest} for rest in both],
                }
                self._rows += rows[kind]
        require(self._rows, f"{source} has too few sentences that start alike to give a pair for the {split} split.")


def _pairs(source: str) -> list[tuple[str, str, str]]:
    """A first word, and what follows it in a positive sentence and in a negative one."""
    labels = {}
    for location, _, record in Records(Source(source), "train", Columns(0, 1, purpose="labels")):
        label = str(record.label if record.label_index is None else record.label_index)
        if label not in ("0", "1"):
            raise error_at(location, f"the label must be 0 or 1, not {record.label!r}.")
        labels[str(record.prompt)] = label
    endings: dict[str, dict[str, list[str]]] = defaultdict(lambda: {"0": [], "1": []})
    for sentence, label in labels.items():
        word, *rest = sentence.split()
        if 0 < len(rest) < _MOST_WORDS:
            endings[word][label].append(" " + " ".join(rest))
    return [(word, *pair) for word, each in endings.items() for pair in zip(each["1"], each["0"], strict=False)]
