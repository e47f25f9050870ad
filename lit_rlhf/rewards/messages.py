"""The text of a prompt or a completion, and of a completion's reasoning and answer, as rewards read them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lit_rlhf.chat.conversation import Transcript, transcript
from lit_rlhf.types import Message, Prompt

Content = str | Sequence[Message]

# These open and close a reasoning block. Most models use the first tag. The others are those of Mistral, Gemma 4 and
# gpt-oss.
OPENING_TAG = re.compile(r"<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>")
CLOSING_TAG = re.compile(r"</think>|\[/THINK\]|<channel\|>|(?:assistant)?<\|channel\|>final<\|message\|>")


class ReasoningAndAnswer(NamedTuple):
    """A completion's text, split into its reasoning blocks and what follows them."""

    reasoning: str
    answer: str


def content_of(message: Message) -> str:
    """Return the text of one message, whose content may be a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def text_of(completion: Content) -> str:
    """Return what the policy wrote. For an episode with several turns, that is the last turn."""
    if isinstance(completion, str):
        return completion
    if isinstance(completion, Transcript):
        return completion.text
    return "\n".join(content_of(message) for message in completion if message.get("role", "assistant") == "assistant")


def prompt_text(prompt: Content) -> str:
    """Return a dialogue as text, for a model without a chat template. Each turn after the first names its role."""
    if isinstance(prompt, str):
        return prompt
    return transcript(prompt)


def opens_reasoning(prompt: Prompt) -> bool:
    """Return whether the prompt opens a reasoning block, so that the completion's text starts inside it.

    A tag in the prefill does not count, because the prefill is part of the completion's text.
    """
    ending = prompt.text.removesuffix(prompt.prefill).rstrip()[-100:]
    return any(tag.end() == len(ending) for tag in OPENING_TAG.finditer(ending))


def split_reasoning(text: str, opened: bool = False) -> ReasoningAndAnswer:
    """Split a completion into its reasoning and its answer. `opened` says that the prompt opened a block.

    The answer is what follows the last closed block. Nothing inside a block that never closes is an answer.
    """
    *closed_blocks, rest = CLOSING_TAG.split(text)
    if opened and not closed_blocks:
        rest = "<think>" + rest
    answer, *unclosed_blocks = OPENING_TAG.split(rest)
    thoughts = []
    for block in closed_blocks + unclosed_blocks:
        thought = OPENING_TAG.split(block, maxsplit=1)[-1].strip()
        if thought:
            thoughts.append(thought)
    return ReasoningAndAnswer("\n\n".join(thoughts), answer.strip())
