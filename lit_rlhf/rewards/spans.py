"""Maps positions in a completion's text to the tokens that were sampled, for per-token rewards."""

import bisect
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lit_rlhf.core.errors import require
from lit_rlhf.core.text import decode, last_ids
from lit_rlhf.types import Sample, Tokenizer

_INCOMPLETE_CHARACTER = "\ufffd"  # Tokenizers decode the leading bytes of a character to this.


def align_spans(
    text: str, token_offsets: Sequence[tuple[int, int]], spans: Iterable[float | tuple[int, int, float]]
) -> list[float]:
    """Turn scores for parts of a completion into one reward per token.

    Each score goes to the token that finishes its part.

    Args:
        text: The completion's entry of the keyword `completion_texts`.
        token_offsets: Its entry of the keyword `token_offsets`.
        spans: Either `(start, end, score)` for `text[start:end]`, or one score for each word of `text.split()`.
    """
    scored_spans: list[Any] = list(spans)
    if not all(isinstance(span, list | tuple) for span in scored_spans):
        scored_spans = _word_spans(text, scored_spans)
    token_ends = [end for _, end in token_offsets]
    rewards = [0.0] * len(token_ends)
    for start, end, score in scored_spans:
        require(0 <= start <= end <= len(text), f"The span ({start}, {end}) is outside a text of length {len(text)}.")
        if rewards:
            token_index = min(bisect.bisect_left(token_ends, end), len(token_ends) - 1)
            rewards[token_index] += float(score)
    return rewards


def _word_spans(text: str, scores: list[float]) -> list[tuple[int, int, float]]:
    words = list(re.finditer(r"\S+", text))
    require(len(scores) == len(words), f"Got {len(scores)} scores for the {len(words)} words of {text!r:.200}.")
    return [(word.start(), word.end(), score) for word, score in zip(words, scores, strict=True)]


def token_offsets(tokenizer: Tokenizer, sample: Sample) -> list[tuple[int, int]]:
    """Return the start and end of the characters in `sample.text` that each sampled token finishes.

    The range is empty for a special token, and for the leading bytes of a character. The offsets come from decoding,
    since encoding the text again may give other tokens than those that were sampled.
    """
    text = sample.text
    ids = sample.episode.ids
    # `text` is the last turn, so the tokens of earlier turns have none of it.
    turn_start = sample.turns.last_start if sample.turns else 0
    offsets = [(0, 0)] * turn_start
    end = len(sample.prompt.prefill) if turn_start == 0 else 0

    # A piece is a run of tokens that decodes to complete characters. Each is decoded after the piece before it: alone
    # it may lose a space, and decoding everything from the start is slow.
    previous_piece = last_ids(tokenizer, ids[:turn_start] or sample.prompt.ids)
    piece: list[int] = []
    piece_start = end
    for token in ids[turn_start:]:
        piece.append(token)
        piece_text = _decode_after(tokenizer, previous_piece, piece)
        matched = len(piece_text)
        while matched > 0 and not text.startswith(piece_text[:matched], piece_start):
            matched -= 1
        start = end
        end = max(end, piece_start + matched)
        offsets.append((start, end))
        if piece_text and matched == len(piece_text) and not piece_text.endswith(_INCOMPLETE_CHARACTER):
            piece_start += matched
            previous_piece = piece
            piece = []
    return offsets


def _decode_after(tokenizer: Tokenizer, context: list[int], ids: list[int]) -> str:
    """Return the text that `ids` add when they follow `context`."""
    context_text = decode(tokenizer, context)
    joined = decode(tokenizer, context + ids)
    if joined.startswith(context_text):
        return joined[len(context_text) :]
    return decode(tokenizer, ids)
