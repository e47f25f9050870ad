"""A dense reward for long, varied text."""

from collections.abc import Sequence

from lit_rlhf.rewards import align_spans


def word_reward(
    completion_texts: Sequence[str], token_offsets: Sequence[Sequence[tuple[int, int]]], **_: object
) -> list[list[float]]:
    """A score for each word, on the word's last token.

    It is 0.1, plus 0.1 if the completion has over 10 words, minus 0.3 if the word came before, plus 0.2 while over
    80% of the words so far are distinct. Words are split at white space and compared exactly.
    """
    pairs = zip(completion_texts, token_offsets, strict=True)
    return [align_spans(text, offsets, _word_scores(text.split())) for text, offsets in pairs]


def _word_scores(words: list[str]) -> list[float]:
    scores = []
    seen: set[str] = set()
    for count, word in enumerate(words, start=1):
        repeated = word in seen
        seen.add(word)
        scores.append(0.1 + 0.1 * (len(words) > 10) - 0.3 * repeated + 0.2 * (len(seen) / count > 0.8))
    return scores
