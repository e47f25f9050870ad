"""Keeps a tool's text from becoming control tokens, where it spells one."""

import re
from functools import cached_property

from lit_rlhf.text import encode, is_tag
from lit_rlhf.types import Tokenizer

_BREAK = "\ufdd0"  # a noncharacter, which Unicode leaves to programs. No token spans one


class Untrusted:
    """`defuse` a text, render it in any template, and then `encode` the whole."""

    def __init__(self, tokenizer: Tokenizer, template_source: str, *marks: str) -> None:
        self._tokenizer, self._source, self._marks = tokenizer, template_source, marks

    @cached_property
    def _starts(self) -> re.Pattern:
        """The first character of each control token. Qwen's tags are tokens that are not declared special."""
        added = getattr(self._tokenizer, "added_tokens_decoder", {}).values()
        spellings = [
            token.content
            for token in added
            if token.special or is_tag(token.content) or (token.content[0] in "<[" and token.content in self._source)
        ]
        return re.compile(f"(?s)(?={'|'.join(map(re.escape, [*spellings, *self._marks]))}).")

    def defuse(self, text: str) -> str:
        return self._starts.sub(rf"\g<0>{_BREAK}", text.replace(_BREAK, "\ufffd"))


def as_written(text: str) -> str:
    return text.replace(_BREAK, "")


def pieces(text: str) -> list[str]:
    """To be encoded apart."""
    return text.split(_BREAK)


def encode_after(tokenizer: Tokenizer, text: str, context: str = "\n") -> list[int]:
    """The ids of a text that follows another. At the start of one, SentencePiece would add a space."""
    ids = []
    for piece in pieces(text):
        before, joined = encode(tokenizer, context), encode(tokenizer, context + piece)
        ids += joined[len(before) :] if joined[: len(before)] == before else encode(tokenizer, piece)
        context = "\n"
    return ids
