"""Finds stop strings without decoding every sequence at every step."""

from collections.abc import Sequence
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from lit_rlhf.text import character_start, decode, spelling
from lit_rlhf.types import Tokenizer


class _MayEnd(dict[int, bool]):
    """Whether a stop string could end within a token, which is true of very few."""

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._endings = tuple(text[start:] for text in strings for start in range(len(text)))

    def __missing__(self, token: int) -> bool:
        if not isinstance(self._tokenizer, PreTrainedTokenizerBase):  # who knows what it writes between tokens
            return self.setdefault(token, True)
        alone = spelling(self._tokenizer, token)
        in_context = (alone, f" {alone}", alone.removeprefix("##"))  # after SentencePiece's or WordPiece's joining
        is_fragment = "\ufffd" in alone  # of a character
        found = any(text.startswith(self._endings) or any(map(text.__contains__, self._strings)) for text in in_context)
        return self.setdefault(token, is_fragment or found)


class StopStrings:
    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._longest = max(len(text.encode()) + 2 for text in strings)  # in tokens, of one byte at worst
        self.may_end = _MayEnd(tokenizer, strings)

    def found_at_end(self, ids: list[int], start: int) -> bool:
        """Within `ids[start:]`."""
        start = max(start, character_start(self._tokenizer, ids, len(ids) - self._longest))
        tail = decode(self._tokenizer, ids[start:], keep_special=True)
        return any(text in tail for text in self._strings)


_kept = lru_cache(maxsize=2)(StopStrings)  # training's and validation's, so that later rounds know their tokens


def stop_strings(tokenizer: Tokenizer, strings: Sequence[str]) -> StopStrings:
    return (_kept if isinstance(tokenizer, PreTrainedTokenizerBase) else StopStrings)(tokenizer, tuple(strings))
