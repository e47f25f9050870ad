"""Dialogues in the forms that data sets use, as lists of `role` and `content`."""

import json
import re
from collections.abc import Mapping

from lit_rlhf.errors import UsageError
from lit_rlhf.reading.rows import listing
from lit_rlhf.types import Message

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def is_dialogue(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())


def parse_messages(value: object) -> list[Message]:
    """OpenAI's or ShareGPT's turns; in a table's cell, the same as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise UsageError(f"expected a list of messages, not the text {value[:40]!r}.") from None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise UsageError(f"expected text or a list of messages, not {type(value).__name__} {str(value)[:40]}.")
    return [_message(turn, number) for number, turn in enumerate(value, 1)]


def _message(turn: object, number: int) -> Message:
    if not isinstance(turn, Mapping):
        raise UsageError(f"message {number} is {str(turn)[:40]!r}, not an object with `role` and `content`.")
    speaker, said = ("role", "content") if "role" in turn else ("from", "value")
    if speaker not in turn or (turn.get(said) is None and not turn.get("tool_calls")):
        given = listing(key for key in turn if turn[key] is not None)
        raise UsageError(f"message {number} needs `role` and `content`, or `from` and `value`; it has only {given}.")
    role = _ROLES.get(str(turn[speaker]).strip().lower())
    if role is None:
        raise UsageError(f"message {number} has the role {turn[speaker]!r}; use system, user, assistant or tool.")
    message = {"role": role, "content": _text(turn.get(said), number)}
    if len(turn) > 2:  # Arrow gives every message the keys of all the others, as None
        message |= {key: item for key, item in turn.items() if key not in (speaker, said) and item is not None}
    return message


def _text(content: object, number: int) -> str:
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    raise UsageError(f"message {number} holds something other than text.")


def is_transcript(text: object) -> bool:
    return isinstance(text, str) and _SPEAKER.match(text) is not None


def parse_transcript(text: str) -> list[Message]:
    """hh-rlhf's `Human:` and `Assistant:` turns."""
    _, *parts = _SPEAKER.split(text)
    messages: list[Message] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        role = _ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:
            # A reply that quotes its own marker is one turn, and chat templates insist that roles alternate.
            messages[-1]["content"] += f"\n\n{speaker}:{said}"
        else:
            messages.append({"role": role, "content": said})
    return [{**message, "content": message["content"].strip()} for message in messages]


def split_reply(messages: list[Message]) -> tuple[list[Message], str | None]:
    """The turns before the assistant's final reply, and that reply; None if the last turn is not the assistant's."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end], "\n\n".join(turn["content"] for turn in messages[end:]) if end < len(messages) else None


def text_of(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else "".join([message["content"] for message in prompt])
