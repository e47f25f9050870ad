"""Prompts and completions are strings or message lists; most rewards want their text."""

from collections.abc import Sequence

from lit_rlhf.reading.conversation import Transcript, transcript
from lit_rlhf.types import Message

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
