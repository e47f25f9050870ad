"""Text to token ids and back, for transformers' tokenizers and users' own alike."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.types import Tokenizer

_TAG = re.compile(
    r"(?i)[<\[][^\s<>\[\]]{0,16}(?:think|tool|channel)[^\s<>\[\]]{0,16}[>\]]|<\|message\|>|\[ARGS\]|</?answer>"
)
_LATER_BYTE = re.compile(r"<0x[89AB][0-9A-F]>")  # of a character in UTF-8
LONG_TEXT = 50_000  # characters
_SPARE_TOKENS = 64  # more than a cut through a word can add


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of `text`, with no special token added."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    return list(tokenizer.encode(text))


def encode_start(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a text that opens a sequence: with one BOS if the tokenizer adds one, and never a closing EOS."""
    ids = encode(tokenizer, text)
    opening = opening_ids(tokenizer)
    return ids if ids[: len(opening)] == opening else opening + ids


def overflowing_start(tokenizer: Tokenizer, text: str, limit: int) -> str | None:
    """Of a very long text, a start that already has over `limit` tokens. Tokenising it all would take seconds."""
    size = 8 * (limit + _SPARE_TOKENS)
    while len(text) > max(2 * size, LONG_TEXT):
        if len(encode(tokenizer, text[:size])) > limit + _SPARE_TOKENS:
            return text[:size]
        size *= 4
    return None


def opening_ids(tokenizer: Tokenizer | PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that the tokenizer puts before any text."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return []
    probe = tokenizer("a", return_special_tokens_mask=True)
    added = probe["special_tokens_mask"]
    return list(probe["input_ids"][: added.index(0)]) if 0 in added else []


def decode(tokenizer: Tokenizer, ids: Sequence[int], *, keep_special: bool = False) -> str:
    """Without special tokens, but for the tags of reasoning and tool calls, which rewards need to see."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        spell = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        whole = str(spell(list(ids), skip_special_tokens=False))
        if keep_special:
            return whole
        plain = str(spell(list(ids), skip_special_tokens=True))
        if len(_TAG.findall(whole)) == len(_TAG.findall(plain)):
            return plain
        hidden = {token for token in set(ids) if not spell([token], skip_special_tokens=True)}
        hidden -= {token for token in hidden if _TAG.fullmatch(tag := str(spell([token]))) or not tag}
        return str(spell([token for token in ids if token not in hidden], skip_special_tokens=False))
    eos = getattr(tokenizer, "eos_token_id", None)
    return tokenizer.decode([token for token in ids if keep_special or token != eos])


def spelling(tokenizer: Tokenizer, token: int) -> str:
    return decode(tokenizer, [token], keep_special=True)


def is_special(tokenizer: Tokenizer, token: int, *, tags: bool = True) -> bool:
    """`tags` counts those of reasoning and tool calls too."""
    if token == getattr(tokenizer, "unk_token_id", None) != tokenizer.eos_token_id or not spelling(tokenizer, token):
        return False
    if tags and isinstance(tokenizer, PreTrainedTokenizerBase):
        return not tokenizer.decode([token], skip_special_tokens=True)
    return not decode(tokenizer, [token])


def is_tag(text: str) -> bool:
    """Whether it spells a tag of reasoning or of tool calls."""
    return bool(_TAG.fullmatch(text))


def character_start(tokenizer: Tokenizer, ids: Sequence[int], index: int) -> int:
    """Back from `index` to where a character begins. SentencePiece garbles a run of bytes that starts within one."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        while 0 < index < len(ids) and _LATER_BYTE.fullmatch(str(tokenizer.convert_ids_to_tokens(ids[index]))):
            index -= 1
    return max(index, 0)


def last_ids(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """Enough of them that what follows decodes as it does after them all."""
    return list(ids[character_start(tokenizer, ids, len(ids) - 4) :])


def decode_completion(tokenizer: Tokenizer, prompt_ids: Sequence[int], ids: Sequence[int]) -> str:
    """A completion's text as it reads after its prompt: SentencePiece drops a leading space when decoding alone."""
    before = last_ids(tokenizer, prompt_ids)
    context, joined = decode(tokenizer, before), decode(tokenizer, [*before, *ids])
    return joined[len(context) :] if joined.startswith(context) else decode(tokenizer, ids)


def printable(text: str) -> str:
    """For a terminal: line breaks, escape codes and other control characters are shown, and not obeyed."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """The same, but line breaks are obeyed."""
    return "\n".join(map(printable, text.split("\n")))


def for_display(message: str, settings: Mapping[str, object] | None = None) -> str:
    """Return an error's message without secrets and escape codes. It may quote a request, or what a model wrote."""
    return printable_lines(without_secrets(message, settings))
