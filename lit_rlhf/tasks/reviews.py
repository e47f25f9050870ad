"""Film reviews, for steering a small model's sentiment."""

from collections import defaultdict
from importlib import resources
from typing import Any, Literal

from lit_rlhf.core.errors import require, require_choice
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.formats.rows import error_at
from lit_rlhf.formats.sources import Source
from lit_rlhf.reading.columns import Columns
from lit_rlhf.reading.records import Records
from lit_rlhf.tasks.rows import SPLITS, Rows, Split, split_of

_HELD_OUT_OPENINGS = 64
_MAX_WORDS = 25


class ReviewOpenings(Rows[str]):
    """A few hundred short, model-written openings of film reviews that could go on either way.

    Args:
        split: `validation` and `test` are 64 openings each, which no other split has.
    """

    def __init__(self, split: Split = "train") -> None:
        require_choice("split", split, SPLITS)
        name = "review_openings_test.txt" if split == "test" else "review_openings.txt"
        lines = resources.files("lit_rlhf.tasks").joinpath(name).read_text("utf-8").splitlines()
        lines.sort(key=derive_seed)  # This shuffles them, since the files are ordered by subject.
        if split == "train":
            self._rows = lines[_HELD_OUT_OPENINGS:]
        else:
            self._rows = lines[:_HELD_OUT_OPENINGS]


class RatedReviews(Rows[dict[str, Any]]):
    """Sentences that people rated, as a preference: of two that start with the same word, the positive one is chosen.

    Sentences of over 25 words, and those without a partner, are not used.

    Args:
        split: `validation` and `test` are an eighth of the pairs each. No two splits share a sentence, of any kind.
        kind: `pairs` are rows of `prompt`, which is the first word, `chosen` and `rejected`. `labelled` has each of
            their sentences as `prompt`, `completion` and a true or false `label`. `demonstrations` has each as a bare
            `text`.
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
        for word, chosen, rejected in _preference_pairs(source):
            if split_of(derive_seed(word, chosen), one_in=8) == split:
                self._rows += _rows_for_pair(kind, word, chosen, rejected)
        require(self._rows, f"{source} has too few sentences that start alike to give a pair for the {split} split.")


def _rows_for_pair(kind: str, word: str, chosen: str, rejected: str) -> list[dict[str, Any]]:
    if kind == "pairs":
        return [{"prompt": word, "chosen": chosen, "rejected": rejected}]
    labels = {chosen: True, rejected: False}
    if kind == "labelled":
        return [{"prompt": word, "completion": ending, "label": label} for ending, label in labels.items()]
    return [{"text": word + ending} for ending in labels]


def _preference_pairs(source: str) -> list[tuple[str, str, str]]:
    """Return triples of a first word, its ending in a positive sentence, and its ending in a negative one."""
    endings_by_word: dict[str, dict[str, list[str]]] = defaultdict(lambda: {"0": [], "1": []})
    for sentence, label in _read_labels(source).items():
        word, *rest = sentence.split()
        if 0 < len(rest) < _MAX_WORDS:
            endings_by_word[word][label].append(" " + " ".join(rest))
    pairs = []
    for word, endings in endings_by_word.items():
        for positive, negative in zip(endings["1"], endings["0"], strict=False):
            pairs.append((word, positive, negative))
    return pairs


def _read_labels(source: str) -> dict[str, str]:
    """Return the label of each distinct sentence, as "0" or "1"."""
    labels = {}
    for location, _, record in Records(Source(source), "train", Columns(0, 1, purpose="labels")):
        label = str(record.label)
        if record.label_index is not None:
            label = str(record.label_index)
        if label not in ("0", "1"):
            raise error_at(location, f"the label must be 0 or 1, not {record.label!r}.")
        labels[str(record.prompt)] = label
    return labels
