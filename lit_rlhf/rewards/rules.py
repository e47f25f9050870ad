"""Rewards for a completion's format: its tags, its length and how much it repeats itself."""

import re
from collections.abc import Sequence

from lit_rlhf.core.errors import require, require_count
from lit_rlhf.rewards.messages import Content, text_of


class ThinkFormatReward:
    """1 for one `<think>` block with something in it, followed by a reply; otherwise 0. The prompt may open it.

    Args:
        answer_tag: The reply must be one `<answer>` block and nothing else.
    """

    def __init__(self, *, answer_tag: bool = False) -> None:
        self._pattern = r"\s*<think>(.*)</think>" + (r"\s*<answer>(.*)</answer>\s*" if answer_tag else "(.*)")
        self._tags = ["<think>", "</think>", *(["<answer>", "</answer>"] if answer_tag else [])]

    def __call__(
        self, *, completions: Sequence[Content], opens_reasoning: Sequence[bool] | None = None, **_: object
    ) -> list[float]:
        rows = zip(completions, opens_reasoning or [False] * len(completions), strict=True)
        return [float(self._conforms("<think>" * opened + text_of(completion))) for completion, opened in rows]

    def _conforms(self, text: str) -> bool:
        match = all(text.count(tag) == 1 for tag in self._tags) and re.fullmatch(self._pattern, text, re.DOTALL)
        return bool(match and all(part.strip() for part in match.groups()))


class LengthReward:
    """0 up to `free_tokens`, then falling linearly to -1 at `max_tokens` and beyond.

    This is the soft overlong punishment of DAPO (Yu et al., 2025), with `free_tokens` = L_max - L_cache.

    Args:
        max_tokens: The length that scores -1, usually the sampler's `max_new_tokens`.
        free_tokens: The longest completion that scores 0.
    """

    def __init__(self, max_tokens: int, *, free_tokens: int = 0) -> None:
        require_count("max_tokens", max_tokens)
        require_count("free_tokens", free_tokens, minimum=0)
        require(free_tokens < max_tokens, f"`free_tokens` ({free_tokens}) must be below `max_tokens` ({max_tokens}).")
        self._free, self._ramp = free_tokens, max_tokens - free_tokens

    def __call__(self, *, completion_ids: Sequence[Sequence[int]], **_: object) -> list[float]:
        return [max(-1.0, min(0.0, (self._free - len(ids)) / self._ramp)) for ids in completion_ids]


class RepetitionReward:
    """Minus the share of a completion's word n-grams that occurred earlier in it, from 0 down to almost -1.

    Args:
        words: The n of the n-grams. Words are split at white space, and case is ignored.
    """

    def __init__(self, *, words: int = 3) -> None:
        require_count("words", words)
        self._words = words

    def __call__(self, *, completions: Sequence[Content], **_: object) -> list[float]:
        return [self._score(text_of(completion).casefold().split()) for completion in completions]

    def _score(self, words: list[str]) -> float:
        ngrams = [tuple(words[start : start + self._words]) for start in range(len(words) - self._words + 1)]
        return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0
