"""A dense reward for long, varied text."""

from collections.abc import Sequence

from lit_rlhf.rewards import align_spans


def word_reward(
    completion_texts: Sequence[str], token_offsets: Sequence[Sequence[tuple[int, int]]], **_: object
) -> list[list[float]]:
    """Score each word, on the word's last token.

    A score is 0.1, plus 0.1 if the completion has over 10 words, minus 0.3 if the word came before, plus 0.2 while
    over 80% of the words so far are distinct. Words are split at white space and compared exactly.
    """
    pairs = zip(completion_texts, token_offsets, strict=True)
    return [align_spans(text, offsets, _word_scores(text.split())) for text, offsets in pairs]


def _word_scores(words: list[str]) -> list[float]:
    scores = []
    seen: set[str] = set()
    for count, word in enumerate(words, start=1):
        score = 0.1
        if len(words) > 10:
            score += 0.1
        if word in seen:
            score -= 0.3
        seen.add(word)
        if len(seen) / count > 0.8:
            score += 0.2
        scores.append(score)
    return scores
