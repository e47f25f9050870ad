"""Rewriting a date in the format that a prefix names: a task for a character-level model trained from scratch."""

import datetime
from collections.abc import Sequence
from typing import Any, Literal

from lit_rlhf.core.errors import require_choice
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.tasks.rows import Rows, Split, draw_items

_PATTERNS = {"dot": "%Y.%m.%d", "slash": "%Y/%m/%d", "abbr": "%d/%m/%Y"}
_FIRST_DATE = datetime.date(1000, 1, 1)
_DAY_COUNT = (datetime.date.max - _FIRST_DATE).days + 1


class Dates(Rows[dict[str, Any]]):
    """Prompts such as `dot: 2222年02月22日=`, whose answer is `2222.02.22`.

    With the prefix `slash:` the answer is `2222/02/22`, and with `abbr:` it is `22/02/2222`.

    Args:
        split: `validation` and `test` have no date of `train`, of any kind. `test` has none of the default
            `validation` either.
        kind: `prompts` are rows of `prompt`, `answer` and `label`, the index of the format in `Dates.FORMATS`.
            `demonstrations` are rows of `prompt` and a `completion` whose format is random, whatever the prefix.
            `labelled` are rows of a rewritten date as `text` and its `label`, for training the classifier.
        size: The number of rows. The default is 4,096 for `train` and 256 for the others.
        seed: Chooses the rows and their order.
    """

    FORMATS = tuple(_PATTERNS)
    # A character-level tokenizer needs these characters.
    ALPHABET = "".join(sorted(set("0123456789./: =年月日" + "".join(FORMATS))))

    def __init__(
        self,
        split: Split = "train",
        *,
        kind: Literal["prompts", "demonstrations", "labelled"] = "prompts",
        size: int | None = None,
        seed: int = 0,
    ) -> None:
        require_choice("kind", kind, ("prompts", "demonstrations", "labelled"))
        days = draw_items(_DAY_COUNT, split, size, derive_seed(seed, kind), split_key=int)
        self._rows = []
        for index, day in enumerate(days):
            date = _FIRST_DATE + datetime.timedelta(day)
            rewritten = [date.strftime(pattern) for pattern in _PATTERNS.values()]
            label = index % len(rewritten)
            prompt = f"{self.FORMATS[label]}: {date.year}年{date.month:02}月{date.day:02}日="
            if kind == "prompts":
                self._rows.append({"prompt": prompt, "answer": rewritten[label], "label": label})
            elif kind == "demonstrations":
                random_label = derive_seed(seed, day, "format") % len(rewritten)
                self._rows.append({"prompt": prompt, "completion": rewritten[random_label]})
            else:
                self._rows.append({"text": rewritten[label], "label": label})


def exact_match(completion_texts: Sequence[str], ground_truth: Sequence[object], **_: object) -> list[float | None]:
    """Score 1 if the completion is the ground truth and nothing else, apart from white space at its ends."""
    scores: list[float | None] = []
    for text, truth in zip(completion_texts, ground_truth, strict=True):
        if truth is None:
            scores.append(None)
        else:
            scores.append(float(text.strip() == str(truth).strip()))
    return scores
