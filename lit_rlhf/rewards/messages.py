"""The text of a prompt or a completion, and of a completion's reasoning and answer, as rewards read them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lit_rlhf.chat.conversation import Transcript, transcript
from lit_rlhf.types import Message, Prompt

Content = str | Sequence[Message]


def content_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def text_of(completion: Content) -> str:
    """What the policy wrote. Of an episode with turns, that is the last."""
    if isinstance(completion, str):
        return completion
    if isinstance(completion, Transcript):
        return completion.text
    return "\n".join(content_of(message) for message in completion if message.get("role", "assistant") == "assistant")


def prompt_text(prompt: Content) -> str:
    """A dialogue as text for a model with no chat template: all its turns, with the roles named after the first."""
    return prompt if isinstance(prompt, str) else transcript(prompt)


# Most models' tags; then Mistral's, Gemma 4's and gpt-oss's.
OPENING_TAG = re.compile(r"<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>")
CLOSING_TAG = re.compile(r"</think>|\[/THINK\]|<channel\|>|(?:assistant)?<\|channel\|>final<\|message\|>")


class Parts(NamedTuple):
    reasoning: str
    answer: str


def opens_reasoning(prompt: Prompt) -> bool:
    """Whether a completion's text starts inside a block. A tag in the prefill is part of that text, and not this."""
    ending = prompt.text.removesuffix(prompt.prefill).rstrip()[-100:]
    return any(tag.end() == len(ending) for tag in OPENING_TAG.finditer(ending))


def split_reasoning(text: str, opened: bool = False) -> Parts:
    """The answer is what follows the last closed block. Nothing inside a block that never closes is an answer."""
    *closed, rest = CLOSING_TAG.split(text)
    answer, *unclosed = OPENING_TAG.split(f"<think>{rest}" if opened and not closed else rest)
    blocks = [OPENING_TAG.split(block, maxsplit=1)[-1].strip() for block in (*closed, *unclosed)]
    return Parts("\n\n".join(filter(None, blocks)), answer.strip())
