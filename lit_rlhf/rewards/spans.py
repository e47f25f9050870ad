"""From positions in a completion's text to the tokens that were sampled."""

import bisect
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lit_rlhf.core.errors import require
from lit_rlhf.core.text import decode, last_ids
from lit_rlhf.types import Sample, Tokenizer


def align_spans(
    text: str, token_offsets: Sequence[tuple[int, int]], spans: Iterable[float | tuple[int, int, float]]
) -> list[float]:
    """One float per token, from scores for parts of a completion. Each lands on the token that finishes its part.

    Args:
        text: The completion's entry of the keyword `completion_texts`.
        token_offsets: Its entry of the keyword `token_offsets`.
        spans: Either `(start, end, score)` for `text[start:end]`, or one score for each word of `text.split()`.
    """
    given: list[Any] = list(spans)
    if not all(isinstance(span, list | tuple) for span in given):
        words = list(re.finditer(r"\S+", text))
        require(len(given) == len(words), f"Got {len(given)} scores for the {len(words)} words of {text!r:.200}.")
        given = [(*word.span(), score) for word, score in zip(words, given, strict=True)]
    ends = [end for _, end in token_offsets]
    rewards = [0.0] * len(ends)
    for start, end, score in given:
        require(0 <= start <= end <= len(text), f"The span ({start}, {end}) is outside a text of length {len(text)}.")
        if rewards:
            rewards[min(bisect.bisect_left(ends, end), len(ends) - 1)] += float(score)
    return rewards


def token_offsets(tokenizer: Tokenizer, sample: Sample) -> list[tuple[int, int]]:
    """The characters of `sample.text` that each sampled token finishes. Empty for special tokens and leading bytes.

    They come from decoding, since encoding the text again may give other tokens than those sampled.
    """
    text = sample.text
    start = sample.turns.last_start if sample.turns else 0  # `text` is the last turn, and earlier ones have none of it
    offsets = [(0, 0)] * start
    piece_start = end = 0 if start else len(sample.prompt.prefill)
    # Tokens are decoded after the last finished piece: alone they may lose a space, and all from the start is slow.
    context, pending = last_ids(tokenizer, sample.episode.ids[:start] or sample.prompt.ids), []
    for token in sample.episode.ids[start:]:
        pending.append(token)
        before, joined = decode(tokenizer, context), decode(tokenizer, context + pending)
        piece = joined[len(before) :] if joined.startswith(before) else decode(tokenizer, pending)
        matched = next(size for size in range(len(piece), -1, -1) if text.startswith(piece[:size], piece_start))
        offsets.append((end, max(end, piece_start + matched)))
        end = offsets[-1][1]
        if piece and matched == len(piece) and not piece.endswith("\ufffd"):
            piece_start, context, pending = piece_start + matched, pending, []
    return offsets
