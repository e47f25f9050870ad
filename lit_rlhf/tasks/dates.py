"""Rewriting a date in the format that a prefix names: a task for a character-level model trained from scratch."""

import datetime
from collections.abc import Sequence
from typing import Any, Literal

from lit_rlhf.core.errors import require_choice
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.tasks.rows import Rows, Split, draw

_PATTERNS = {"dot": "%Y.%m.%d", "slash": "%Y/%m/%d", "abbr": "%d/%m/%Y"}
_FIRST = datetime.date(1000, 1, 1)
_DAYS = (datetime.date.max - _FIRST).days + 1


class Dates(Rows[dict[str, Any]]):
    """Prompts such as `dot: 2222年02月22日=`, whose answer is `2222.02.22`, or `2222/02/22` for `slash:`
    and `22/02/2222` for `abbr:`.

    Args:
        split: `validation` and `test` have no date of `train`, of any kind. `test` has none of the default
            `validation` either.
        kind: `prompts` are rows of `prompt`, `answer` and `label`, the index of the format in `Dates.FORMATS`.
            `demonstrations` are rows of `prompt` and a `completion` whose format is random, whatever the prefix.
            `labelled` are rows of a rewritten date as `text` and its `label`, for training the classifier.
        size: Rows. The default is 4,096 for `train` and 256 for the others.
        seed: Chooses the rows and their order.
    """

    FORMATS = tuple(_PATTERNS)
    ALPHABET = "".join(sorted(set("0123456789./: =年月日").union(*_PATTERNS)))  # for a character-level tokenizer

    def __init__(
        self,
        split: Split = "train",
        *,
        kind: Literal["prompts", "demonstrations", "labelled"] = "prompts",
        size: int | None = None,
        seed: int = 0,
    ) -> None:
        require_choice("kind", kind, ("prompts", "demonstrations", "labelled"))
        self._rows = []
        for index, day in enumerate(draw(_DAYS, split, size, derive_seed(seed, kind), identity=int)):
            date = _FIRST + datetime.timedelta(day)
            written = [date.strftime(pattern) for pattern in _PATTERNS.values()]
            label, unrelated = index % len(written), derive_seed(seed, day, "format") % len(written)
            prompt = f"{self.FORMATS[label]}: {date.year}年{date.month:02}月{date.day:02}日="
            rows: dict[str, dict[str, Any]] = {
                "prompts": {"prompt": prompt, "answer": written[label], "label": label},
                "demonstrations": {"prompt": prompt, "completion": written[unrelated]},
                "labelled": {"text": written[label], "label": label},
            }
            self._rows.append(rows[kind])


def exact_match(completion_texts: Sequence[str], ground_truth: Sequence[object], **_: object) -> list[float | None]:
    """1 if the completion is the ground truth and nothing else, white space at its ends aside."""
    pairs = zip(completion_texts, ground_truth, strict=True)
    return [None if truth is None else float(text.strip() == str(truth).strip()) for text, truth in pairs]
