"""Keeps the text of a message from becoming control tokens, where it spells one.

Escaping puts a break inside each such spelling. The text can then go through any template. `encode_escaped` tokenises
the pieces between the breaks one by one, so the tokens spell exactly what was written.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from lit_rlhf.core.text import encode, encode_start, is_tag
from lit_rlhf.types import Message, Tokenizer

_BREAK = "\udbff"  # half of a surrogate pair, which no valid text holds
_XML_TAG = re.compile(r"</?(\w+)>")
_TOKENIZERS_OWN_PAIRS = ("s", "img", "image")  # they enclose a sequence or an image
_JSON_STRING = re.compile(r'"(?:[^"\\]+|\\.)*+"')
_SHAPED_LIKE_A_TOKEN = re.compile(
    r"<(?=[|\uff5c]|[^\s<>]{1,64}>)|\[(?=\||/?[a-z]?[A-Z][A-Z_]{2}[^\s\]]{0,64}\]|e~\[)|\](?=~!?b[\[\]])|◁"
)
_OF_REASONING = re.compile(r"(?i)think|answer")
_OF_A_RESULT = re.compile(r"(?i)result|response|output")
_OF_A_CALL = re.compile(r"(?i)call|arg")


class Escaper:
    """Knows the control tokens of a tokenizer under a chat template.

    What a tool or an environment wrote keeps none of them. Other messages keep the tags that a writer uses on
    purpose: those of reasoning and of tool calls, and added pairs such as `<answer>` and `</answer>`.

    Args:
        tokenizer: Its added tokens are the candidates.
        template_source: The chat template. Qwen's and DeepSeek's use tokens that are not declared special.
        reserved: Further texts that no message may spell.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str, reserved: Collection[str] = ()) -> None:
        self._tokenizer: Any = tokenizer
        self._source = template_source
        self._reserved = reserved
        self._patterns: dict[str, re.Pattern] = {}

    def text(self, text: str, role: str = "tool") -> str:
        """Return the text of a message with this role, escaped."""
        if role not in self._patterns:
            escaped = [token for token in self._control_tokens if not self._keeps(token, role)]
            self._patterns[role] = _first_characters([*escaped, *self._reserved])
        return self._patterns[role].sub(_with_break, text)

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
        role = message["role"]
        return {key: self.values(value, "tool" if key == "tool_calls" else role) for key, value in message.items()}

    def count(self, text: str) -> int:
        """Return how many control tokens a user's message would have to escape."""
        return self.text(text, "user").count(_BREAK)

    @cached_property
    def _control_tokens(self) -> dict[str, bool]:
        """Map the spelling of each to whether it is declared special."""
        added = getattr(self._tokenizer, "added_tokens_decoder", {}).values()
        return {
            token.content: token.special
            for token in added
            if token.special or is_tag(token.content) or (token.content[0] in "<[" and token.content in self._source)
        }

    def _keeps(self, token: str, role: str) -> bool:
        if role == "tool":
            return False
        if not is_tag(token):
            return self._is_users_markup(token)
        if _OF_REASONING.search(token):
            return True
        if role == "assistant":
            return bool(_OF_A_CALL.search(token)) and not _OF_A_RESULT.search(token)
        return not self._control_tokens[token]  # instructions name them, as in "Put calls in <tool_call> tags."

    def _is_users_markup(self, token: str) -> bool:
        """Return whether this is one of a pair of tags for which neither the template nor the tokenizer has a use."""
        tag = _XML_TAG.fullmatch(token)
        if tag is None or tag[1] in _TOKENIZERS_OWN_PAIRS:
            return False
        return all(
            each in self._control_tokens and each not in self._source for each in (f"<{tag[1]}>", f"</{tag[1]}>")
        )


def _first_characters(spellings: Iterable[str]) -> re.Pattern:
    """Return a pattern that matches the first character of each of these texts."""
    endings = defaultdict(list)
    for spelling in spellings:
        if len(spelling) > 1:
            endings[spelling[0]].append(re.escape(spelling[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in endings.items()) or "(?!)")


def _with_break(first_character: re.Match) -> str:
    return first_character[0] + _BREAK


def escaped_json(text: str) -> str:
    """Escape JSON for a server whose tokenizer is unknown: in its strings, whatever has a control token's shape."""

    def escaped_string(string: re.Match[str]) -> str:
        return _SHAPED_LIKE_A_TOKEN.sub(lambda first: f"\\u{ord(first[0]):04x}", string[0])

    return _JSON_STRING.sub(escaped_string, text)


def as_written(text: str) -> str:
    return text.replace(_BREAK, "")


def encode_escaped(tokenizer: Tokenizer, text: str, *, opens_sequence: bool = False) -> list[int]:
    """Return the ids of a text with escaped parts. With `opens_sequence`, they have the tokenizer's BOS."""
    first, _, rest = text.partition(_BREAK)
    ids = encode_start(tokenizer, first) if opens_sequence else encode(tokenizer, first)
    return ids + encode_after(tokenizer, rest) if rest else ids


def encode_after(tokenizer: Tokenizer, text: str, context: str = "\n") -> list[int]:
    """Return the ids of a text that follows another. At the start of one, SentencePiece would add a space."""
    ids = []
    for piece in text.split(_BREAK):
        before = encode(tokenizer, context)
        joined = encode(tokenizer, context + piece)
        ids += joined[len(before) :] if joined[: len(before)] == before else encode(tokenizer, piece)
        context = "\n"
    return ids
