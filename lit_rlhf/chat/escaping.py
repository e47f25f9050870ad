"""Escapes special tokens, so that the text of a message cannot become a control token by spelling one.

Escaping puts a break inside each such spelling. The text can then go through any chat template. `encode_escaped`
tokenises the pieces between the breaks one by one, so the tokens spell exactly what was written.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from lit_rlhf.core.text import encode, encode_start, is_tag
from lit_rlhf.types import Message, Tokenizer

_BREAK = "\udbff"  # This is half of a surrogate pair, which no valid text holds.
_NEVER_MATCHES = "(?!)"
_XML_TAG = re.compile(r"</?(\w+)>")
_TOKENIZER_TAG_NAMES = ("s", "img", "image")  # Tokenizers use these pairs to enclose a sequence or an image.
_JSON_STRING = re.compile(r'"(?:[^"\\]+|\\.)*+"')
# It matches the first character of anything that is shaped like the control tokens of well-known models.
_SHAPED_LIKE_A_TOKEN = re.compile(
    r"<(?=[|\uff5c]|[^\s<>]{1,64}>)|\[(?=\||/?[a-z]?[A-Z][A-Z_]{2}[^\s\]]{0,64}\]|e~\[)|\](?=~!?b[\[\]])|◁"
)
_REASONING_TAG = re.compile(r"(?i)think|answer")
_RESULT_TAG = re.compile(r"(?i)result|response|output")
_CALL_TAG = re.compile(r"(?i)call|arg")


class Escaper:
    """Escapes the control tokens of a tokenizer under a chat template.

    In what a tool or an environment wrote, all of them are escaped. Other messages keep the tags that a writer uses on
    purpose: those of reasoning and of tool calls, and added pairs such as `<answer>` and `</answer>`.

    Args:
        tokenizer: The control tokens are among its added tokens.
        template_source: The chat template. Qwen's and DeepSeek's use tokens that are not declared special.
        reserved: Further texts that no message may spell.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str, reserved: Collection[str] = ()) -> None:
        self._tokenizer: Any = tokenizer
        self._template_source = template_source
        self._reserved = reserved
        self._pattern_of_role: dict[str, re.Pattern] = {}

    def text(self, text: str, role: str = "tool") -> str:
        """Return the text of a message with this role, escaped."""
        if role not in self._pattern_of_role:
            forbidden = [token for token in self._control_tokens if not self._is_allowed(token, role)]
            self._pattern_of_role[role] = _first_characters([*forbidden, *self._reserved])
        return self._pattern_of_role[role].sub(_with_break, text)

    def values(self, value: Any, role: str = "tool") -> Any:
        """Return a copy of a JSON value in which every text is escaped."""
        if isinstance(value, str):
            return self.text(value, role)
        if isinstance(value, Mapping):
            return {self.values(key, role): self.values(item, role) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.values(item, role) for item in value]
        return value

    def message(self, message: Message) -> Message:
        """Return an escaped copy of a message. Its tool calls are escaped as strictly as a tool's result."""
        escaped = {}
        for key, value in message.items():
            if key == "tool_calls":
                escaped[key] = self.values(value, "tool")
            else:
                escaped[key] = self.values(value, message["role"])
        return escaped

    def count(self, text: str) -> int:
        """Return how many control tokens a user's message would have to escape."""
        return self.text(text, "user").count(_BREAK)

    @cached_property
    def _control_tokens(self) -> dict[str, bool]:
        """A map from the spelling of each control token to whether the tokenizer declares it special."""
        control_tokens = {}
        for token in getattr(self._tokenizer, "added_tokens_decoder", {}).values():
            if token.special or is_tag(token.content) or self._is_template_markup(token.content):
                control_tokens[token.content] = token.special
        return control_tokens

    def _is_template_markup(self, token: str) -> bool:
        return token.startswith(("<", "[")) and token in self._template_source

    def _is_allowed(self, token: str, role: str) -> bool:
        """Return whether a message with this role may hold this control token."""
        if role == "tool":
            return False
        if not is_tag(token):
            return self._is_users_markup(token)
        if _REASONING_TAG.search(token):
            return True
        if role == "assistant":
            return bool(_CALL_TAG.search(token)) and not _RESULT_TAG.search(token)
        # Instructions name the tags of tools, as in "Put calls in <tool_call> tags."
        is_declared_special = self._control_tokens[token]
        return not is_declared_special

    def _is_users_markup(self, token: str) -> bool:
        """Return whether this is one of a pair of tags for which neither the template nor the tokenizer has a use."""
        match = _XML_TAG.fullmatch(token)
        if match is None or match[1] in _TOKENIZER_TAG_NAMES:
            return False
        pair = (f"<{match[1]}>", f"</{match[1]}>")
        return all(tag in self._control_tokens and tag not in self._template_source for tag in pair)


def _first_characters(spellings: Iterable[str]) -> re.Pattern:
    """Return a pattern that matches the first character of each of these texts."""
    endings_by_first = defaultdict(list)
    for spelling in spellings:
        if len(spelling) > 1:
            endings_by_first[spelling[0]].append(re.escape(spelling[1:]))
    alternatives = [f"{re.escape(first)}(?={'|'.join(endings)})" for first, endings in endings_by_first.items()]
    return re.compile("|".join(alternatives) or _NEVER_MATCHES)


def _with_break(first_character: re.Match) -> str:
    return first_character[0] + _BREAK


def as_written(text: str) -> str:
    """Return an escaped text as it was before it was escaped."""
    return text.replace(_BREAK, "")


def encode_escaped(tokenizer: Tokenizer, text: str, *, opens_sequence: bool = False) -> list[int]:
    """Return the ids of a text with escaped parts. With `opens_sequence`, they start with the tokenizer's BOS."""
    first_piece, _, rest = text.partition(_BREAK)
    encode_first = encode_start if opens_sequence else encode
    ids = encode_first(tokenizer, first_piece)
    if rest:
        ids += encode_after(tokenizer, rest)
    return ids


def encode_after(tokenizer: Tokenizer, text: str, context: str = "\n") -> list[int]:
    """Return the ids of an escaped text that follows `context`. At the start of a text, SentencePiece adds a space."""
    ids = []
    for piece in text.split(_BREAK):
        context_ids = encode(tokenizer, context)
        joined_ids = encode(tokenizer, context + piece)
        if joined_ids[: len(context_ids)] == context_ids:
            ids += joined_ids[len(context_ids) :]
        else:  # A token spans the end of the context and the start of the piece.
            ids += encode(tokenizer, piece)
        context = "\n"
    return ids


def escaped_json(text: str) -> str:
    """Escape JSON for a server whose tokenizer is unknown.

    In its strings, whatever has the shape of a control token gets its first character written as a Unicode escape.
    """

    def unicode_escape(character: re.Match[str]) -> str:
        return f"\\u{ord(character[0]):04x}"

    def escaped_string(string: re.Match[str]) -> str:
        return _SHAPED_LIKE_A_TOKEN.sub(unicode_escape, string[0])

    return _JSON_STRING.sub(escaped_string, text)
