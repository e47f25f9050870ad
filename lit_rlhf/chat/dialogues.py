"""Dialogues in the forms that data sets use, as the turns of a `Conversation`."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import groupby

from lit_rlhf.chat.messages import ROLES, parse_message
from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import is_dialogue
from lit_rlhf.formats.templates import cell_text
from lit_rlhf.types import Message

_SPELLED_MESSAGES = re.compile(
    r"""(?s)\[\s*\{(?=.*?['"](role|from)['"]:)(?=.*?['"](content|value)['"]:).*\}\s*\]\s*$"""
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def parse_messages(value: object, ignore: Collection[str] = ()) -> list[Message]:
    """OpenAI's or ShareGPT's turns; in a table's cell, the same as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise UsageError(f"expected a list of messages, not the text {value[:40]!r}.") from None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise UsageError(f"expected text or a list of messages, not {type(value).__name__} {str(value)[:40]}.")
    turns: list[Message] = []
    for number, message in enumerate(value, 1):
        try:
            parsed = parse_message(message, ignore)
        except UsageError as error:
            raise UsageError(f"message {number} {error}") from None
        # ShareGPT writes what the assistant says and each call that it then makes as turns of their own.
        # The Responses API does the same with reasoning.
        is_call = "tool_calls" in parsed[0] and not parsed[0]["content"]
        if turns and _go_together(turns[-1], parsed[0]) and (is_call or _only_reasons(turns[-1])):
            parsed = [_joined([turns.pop(), *parsed])]
        turns += parsed
    return _results_in_order(turns) if any("tool_call_id" in turn for turn in turns) else turns


def _go_together(earlier: Message, later: Message) -> bool:
    return earlier["role"] == later["role"] == "assistant" and bool(earlier.get("weight", 1)) == bool(
        later.get("weight", 1)
    )


def _only_reasons(turn: Message) -> bool:
    return not turn["content"] and "tool_calls" not in turn


def _results_in_order(turns: list[Message]) -> list[Message]:
    """Most templates print no ids, so a result is known by its place."""
    ordered: list[Message] = []
    for is_result, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        group, ids = list(run), [call.get("id") for call in ordered[-1].get("tool_calls", ())] if ordered else []
        if is_result and all(turn.get("tool_call_id", 0) in ids for turn in group):
            group.sort(key=lambda turn, ids=ids: ids.index(turn["tool_call_id"]))  # type: ignore[misc]
        ordered += group
    return ordered


def _joined(turns: list[Message]) -> Message:
    if len(turns) == 1:
        return turns[0]
    texts = [turn["content"] for turn in turns if turn["content"]]
    thoughts = [turn["reasoning_content"] for turn in turns if "reasoning_content" in turn]
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    joined = {key: value for turn in turns for key, value in turn.items()} | {"content": "\n\n".join(texts)}
    return joined | {
        key: value for key, value in (("reasoning_content", "\n\n".join(thoughts)), ("tool_calls", calls)) if value
    }


def as_dialogue(value: object) -> object:
    """A dialogue that is written as text, in JSON or as a transcript, as its messages. Anything else as it is."""
    if is_transcript(value) and "\n\nAssistant:" in str(value):
        return parse_transcript(str(value))
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return parsed if is_dialogue(parsed := json.loads(value)) else value
    return value


def unquoted_messages(value: object) -> object:
    """Return the messages that a table's cell spells as JSON, and any other value as it is."""
    if not (isinstance(value, str) and value.startswith("[") and _SPELLED_MESSAGES.match(value)):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise UsageError(
            f"{value[:40]!r} is a list of messages that is not valid JSON, as pandas writes one in a CSV file. Save "
            "the data as JSON Lines or Parquet."
        ) from None
    return parsed if is_dialogue(parsed) else value


def is_transcript(text: object) -> bool:
    return isinstance(text, str) and _SPEAKER.match(text) is not None


def parse_transcript(text: str) -> list[Message]:
    """hh-rlhf's `Human:` and `Assistant:` turns."""
    _, *parts = _SPEAKER.split(text)
    messages: list[Message] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        role = ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:
            # A reply that quotes its own marker is one turn, and chat templates insist that roles alternate.
            messages[-1]["content"] += f"\n\n{speaker}:{said}"
        else:
            messages.append({"role": role, "content": said})
    return [{**message, "content": message["content"].strip()} for message in messages]


def split_reply(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """The turns before the assistant's final reply, and that reply; None if the last turn is not the assistant's."""
    end = len(messages)
    while end and _go_together(messages[end - 1], messages[-1]):
        if "tool_calls" in messages[end - 1] and any(later["content"] for later in messages[end:]):
            break  # in one turn, the text would stand before the call
        end -= 1
    return messages[:end], _joined(messages[end:]) if end < len(messages) else None


def parse_history(value: object, ignore: Collection[str]) -> list[Message] | None:
    """Return the turns of a `history` column that holds messages or question-reply pairs, and otherwise None."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # a table's cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if is_dialogue(value):
        return parse_messages(value, ignore)
    if not isinstance(value, list | tuple) or not all(
        isinstance(each, list | tuple) and len(each) == 2 for each in value
    ):
        return None
    return [
        {"role": role, "content": cell_text(said)}
        for exchange in value
        for role, said in zip(("user", "assistant"), exchange, strict=True)
    ]


def up_to_last_reply(turns: list[Message]) -> list[Message]:
    """Return a dialogue without what follows the assistant's last turn, from which there is nothing to learn."""
    replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    return turns[: replies[-1] + 1] if replies else turns


def text_of(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else "".join([message["content"] for message in prompt])


def is_an_episode(turns: list[Message]) -> bool:
    roles = [turn["role"] for turn in turns]
    return roles[0] == roles[-1] == "assistant" and set(roles) <= {"assistant", "tool"}


def shared_start(dialogues: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """The turns that all begin with, short of any one's last, and the rest of each."""
    first, end = dialogues[0], 0
    while all(end < len(each) - 1 and each[end] == first[end] for each in dialogues):
        end += 1
    return first[:end], [each[end:] for each in dialogues]
