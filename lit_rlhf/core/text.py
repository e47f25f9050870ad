"""Helpers for text: to token ids and back, strict JSON, and safe printing.

The functions that take a tokenizer accept both transformers' tokenizers and a user's own.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.types import Tokenizer

LONG_TEXT = 50_000  # A text of more characters is worth cutting before it is tokenised.
_SPARE_TOKENS = 64  # A cut through a word adds fewer tokens than this.
_CONTEXT_TOKENS = 4  # This many tokens decide how the text that follows them decodes.
# It matches the tags that mark reasoning, tool calls and answers, such as `<think>` and `[TOOL_CALLS]`.
_TAG = re.compile(
    r"(?i)[<\[][^\s<>\[\]]{0,16}(?:think|tool|channel)[^\s<>\[\]]{0,16}[>\]]|<\|message\|>|\[ARGS\]|</?answer>"
)
# It matches control characters, those that reverse the direction of text, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
_CONTINUATION_BYTE = re.compile(r"<0x[89AB][0-9A-F]>")  # SentencePiece spells the later bytes of a character so.


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids of `text`, with no special token added."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    return list(tokenizer.encode(text))


def encode_start(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids of a text that opens a sequence: with one BOS if the tokenizer adds one, and no closing EOS."""
    ids = encode(tokenizer, text)
    opening = opening_ids(tokenizer)
    if ids[: len(opening)] == opening:
        return ids
    return opening + ids


def opening_ids(tokenizer: Tokenizer | PreTrainedTokenizerBase) -> list[int]:
    """Return the special tokens that the tokenizer puts before any text."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return []
    encoded = tokenizer("a", return_special_tokens_mask=True)
    special_mask = encoded["special_tokens_mask"]
    if 0 not in special_mask:
        return []
    return list(encoded["input_ids"][: special_mask.index(0)])


def overflowing_start(tokenizer: Tokenizer, text: str, limit: int) -> str | None:
    """Return a prefix of a very long text that already has over `limit` tokens, or None if there is no short one.

    Tokenising the whole of such a text would take seconds.
    """
    characters = 8 * (limit + _SPARE_TOKENS)
    while len(text) > max(2 * characters, LONG_TEXT):
        prefix = text[:characters]
        if len(encode(tokenizer, prefix)) > limit + _SPARE_TOKENS:
            return prefix
        characters *= 4
    return None


def decode(tokenizer: Tokenizer, ids: Sequence[int], *, keep_special: bool = False) -> str:
    """Return the text of these ids.

    Special tokens are left out unless `keep_special` is set. The tags of reasoning and tool calls always stay, because
    rewards need to see them.
    """
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        eos = getattr(tokenizer, "eos_token_id", None)
        return tokenizer.decode([token for token in ids if keep_special or token != eos])

    spell = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    with_special = str(spell(list(ids), skip_special_tokens=False))
    if keep_special:
        return with_special
    without_special = str(spell(list(ids), skip_special_tokens=True))
    if len(_TAG.findall(with_special)) == len(_TAG.findall(without_special)):
        return without_special

    # Some tags are special tokens, so the other special tokens have to be left out one by one.
    left_out = set()
    for token in set(ids):
        if not spell([token], skip_special_tokens=True):
            text = str(spell([token]))
            if text and not is_tag(text):
                left_out.add(token)
    return str(spell([token for token in ids if token not in left_out], skip_special_tokens=False))


def decode_completion(tokenizer: Tokenizer, prompt_ids: Sequence[int], ids: Sequence[int]) -> str:
    """Return a completion's text as it reads after its prompt. Decoded alone, SentencePiece drops a leading space."""
    context_ids = last_ids(tokenizer, prompt_ids)
    context = decode(tokenizer, context_ids)
    joined = decode(tokenizer, [*context_ids, *ids])
    if joined.startswith(context):
        return joined[len(context) :]
    return decode(tokenizer, ids)


def last_ids(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """Return the last few ids: enough that any later tokens decode as they would after all of the ids."""
    start = character_start(tokenizer, ids, len(ids) - _CONTEXT_TOKENS)
    return list(ids[start:])


def character_start(tokenizer: Tokenizer, ids: Sequence[int], index: int) -> int:
    """Return the nearest position, at or before `index`, at which a character begins.

    SentencePiece garbles a run of byte tokens that starts in the middle of a character.
    """
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        while 0 < index < len(ids) and _CONTINUATION_BYTE.fullmatch(str(tokenizer.convert_ids_to_tokens(ids[index]))):
            index -= 1
    return max(index, 0)


def spelling(tokenizer: Tokenizer, token: int) -> str:
    """Return the text of one token, even if it is a special token."""
    return decode(tokenizer, [token], keep_special=True)


def is_special(tokenizer: Tokenizer, token: int, *, tags: bool = True) -> bool:
    """Return whether this is a special token. With `tags=False`, the tags of reasoning and tool calls do not count."""
    is_unknown = token == getattr(tokenizer, "unk_token_id", None) and token != tokenizer.eos_token_id
    if is_unknown or not spelling(tokenizer, token):
        return False
    if tags and isinstance(tokenizer, PreTrainedTokenizerBase):
        return not tokenizer.decode([token], skip_special_tokens=True)
    return not decode(tokenizer, [token])


def is_tag(text: str) -> bool:
    """Return whether the text is a tag of reasoning or of tool calls, such as `<think>`."""
    return bool(_TAG.fullmatch(text))


def dict_with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return a JSON object's pairs as a dict. Raise a `ValueError` if a key is repeated, as one value would be lost."""
    result = dict(pairs)
    if len(result) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = next(key for key, count in counts.items() if count > 1)
        raise ValueError(f"the key {repeated!r} stands twice in one object")
    return result


# `decode_json(text, start)` returns the JSON value at `start` and the position at which it ends. It refuses a repeated
# key, and accepts raw tabs and line breaks in strings. Data files and tool calls are both read with it.
decode_json = json.JSONDecoder(object_pairs_hook=dict_with_unique_keys, strict=False).raw_decode


def depth_of(value: object) -> int:
    """Return how many levels of lists and objects a JSON value has."""
    depth = 0
    level: list[Any] = [value]
    while True:
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return depth
        depth += 1
        level = []
        for container in containers:
            if isinstance(container, dict):
                level.extend(container.values())
            else:
                level.extend(container)


def cell_text(value: object) -> str:
    """Return a value of a row as text. None and NaN, which mark a missing value, give an empty text."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value)


def printable(text: str) -> str:
    """Return the text with line breaks and other control characters spelled out, so that no terminal obeys them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """Return the text as `printable` does, but keep its line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def with_visible_controls(text: object) -> str:
    """Spell out the control characters that a browser would hide or obey. Line breaks and tabs stay."""
    return _CONTROL.sub(lambda match: printable(match[0]), str(text))


def without_addresses(text: str) -> str:
    """Return a text without the memory addresses that objects print, which differ from run to run."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def for_display(message: str, settings: Mapping[str, object] | None = None) -> str:
    """Return an error's message without secrets and escape codes. It may quote a request, or what a model wrote."""
    return printable_lines(without_secrets(message, settings))
