"""Rewards for a completion's format: its tags, its length and how much it repeats itself."""

import re
from collections.abc import Sequence

from lit_rlhf.core.errors import require, require_count
from lit_rlhf.rewards.calling import Content, text_of


class ThinkFormatReward:
    """Scores 1 for one `<think>` block with something in it, followed by a reply, and otherwise 0.

    The prompt may open the block.

    Args:
        answer_tag: The reply must be one `<answer>` block and nothing else.
    """

    fails_empty_text = True
    is_rule_based = True

    def __init__(self, *, answer_tag: bool = False) -> None:
        if answer_tag:
            self._pattern = r"\s*<think>(.*)</think>\s*<answer>(.*)</answer>\s*"
            self._tags = ["<think>", "</think>", "<answer>", "</answer>"]
        else:
            self._pattern = r"\s*<think>(.*)</think>(.*)"
            self._tags = ["<think>", "</think>"]

    def __call__(
        self, *, completions: Sequence[Content], opens_reasoning: Sequence[bool] | None = None, **_: object
    ) -> list[float]:
        opens_reasoning = opens_reasoning or [False] * len(completions)
        scores = []
        for completion, opened in zip(completions, opens_reasoning, strict=True):
            text = text_of(completion)
            if opened:
                text = "<think>" + text
            scores.append(float(self._has_format(text)))
        return scores

    def _has_format(self, text: str) -> bool:
        if any(text.count(tag) != 1 for tag in self._tags):
            return False
        match = re.fullmatch(self._pattern, text, re.DOTALL)
        return match is not None and all(part.strip() for part in match.groups())


class LengthReward:
    """Scores 0 up to `free_tokens`, and then falls linearly to -1 at `max_tokens` and beyond.

    This is the soft overlong punishment of DAPO (Yu et al., 2025), with `free_tokens` = L_max - L_cache.

    Args:
        max_tokens: The length that scores -1, usually the sampler's `max_new_tokens`.
        free_tokens: The longest completion that scores 0.
    """

    is_rule_based = True

    def __init__(self, max_tokens: int, *, free_tokens: int = 0) -> None:
        require_count("max_tokens", max_tokens)
        require_count("free_tokens", free_tokens, minimum=0)
        require(free_tokens < max_tokens, f"`free_tokens` ({free_tokens}) must be below `max_tokens` ({max_tokens}).")
        self._free = free_tokens
        self._ramp = max_tokens - free_tokens

    def __call__(self, *, completion_ids: Sequence[Sequence[int]], **_: object) -> list[float]:
        return [self._score(len(ids)) for ids in completion_ids]

    def _score(self, length: int) -> float:
        unclipped = (self._free - length) / self._ramp
        return max(-1.0, min(0.0, unclipped))


class RepetitionReward:
    """Scores minus the fraction of a completion's word n-grams that occurred earlier in it: from 0 to almost -1.

    Args:
        words: The n of the n-grams. Words are split at white space, and case is ignored.
    """

    is_rule_based = True

    def __init__(self, *, words: int = 3) -> None:
        require_count("words", words)
        self._words = words

    def __call__(self, *, completions: Sequence[Content], **_: object) -> list[float]:
        return [self._score(text_of(completion)) for completion in completions]

    def _score(self, text: str) -> float:
        words = text.casefold().split()
        ngrams = [tuple(words[start : start + self._words]) for start in range(len(words) - self._words + 1)]
        if not ngrams:
            return 0.0
        return len(set(ngrams)) / len(ngrams) - 1
