"""Reads dialogues, in the forms that data sets use, as the turns of a `Conversation`, and splits them."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import groupby

from lit_rlhf.chat.messages import ROLES, parse_message
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.text import cell_text
from lit_rlhf.formats.rows import is_dialogue
from lit_rlhf.types import Message

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def parse_messages(value: object, ignore: Collection[str] = ()) -> list[Message]:
    """Return the turns of a list of messages, such as OpenAI's or ShareGPT's. A table's cell may hold it as JSON."""
    turns: list[Message] = []
    for number, message in enumerate(_as_message_list(value), 1):
        try:
            parsed = parse_message(message, ignore)
        except UsageError as error:
            raise UsageError(f"message {number} {error}") from None
        if turns and _continues(turns[-1], parsed[0]):
            parsed = [_merged([turns.pop(), *parsed])]
        turns += parsed
    if any("tool_call_id" in turn for turn in turns):
        return _with_results_in_order(turns)
    return turns


def _as_message_list(value: object) -> list | tuple:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise UsageError(f"expected a list of messages, not the text {value[:40]!r}.") from None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise UsageError(f"expected text or a list of messages, not {type(value).__name__} {str(value)[:40]}.")
    return value


def _continues(earlier: Message, later: Message) -> bool:
    """Return whether two messages are pieces of one turn of the assistant.

    ShareGPT writes what the assistant says, and each call that it then makes, as messages of their own. OpenAI's
    Responses API does the same with reasoning.
    """
    if not _can_merge(earlier, later):
        return False
    later_only_calls = "tool_calls" in later and not later["content"]
    earlier_only_reasons = "tool_calls" not in earlier and not earlier["content"]
    return later_only_calls or earlier_only_reasons


def _can_merge(earlier: Message, later: Message) -> bool:
    """Return whether both turns are the assistant's, and either both or neither are trained."""
    if earlier["role"] != "assistant" or later["role"] != "assistant":
        return False
    return bool(earlier.get("weight", 1)) == bool(later.get("weight", 1))


def _merged(turns: list[Message]) -> Message:
    """Return one turn that has the text, reasoning and tool calls of all of these."""
    if len(turns) == 1:
        return turns[0]
    merged: Message = {}
    calls = []
    for turn in turns:
        merged.update(turn)
        calls.extend(turn.get("tool_calls", ()))
    merged["content"] = "\n\n".join(turn["content"] for turn in turns if turn["content"])
    reasoning = "\n\n".join(turn["reasoning_content"] for turn in turns if "reasoning_content" in turn)
    if reasoning:
        merged["reasoning_content"] = reasoning
    if calls:
        merged["tool_calls"] = calls
    return merged


def _with_results_in_order(turns: list[Message]) -> list[Message]:
    """Return the turns with tool results in the order of their calls. Most chat templates print no ids to match."""
    ordered: list[Message] = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result and ordered:
            ordered += _sorted_by_call(list(group), caller=ordered[-1])
        else:
            ordered += group
    return ordered


def _sorted_by_call(results: list[Message], caller: Message) -> list[Message]:
    """Return the results in the order of the caller's tool calls, or as they are if one names none of those calls."""
    call_ids = [call.get("id") for call in caller.get("tool_calls", ())]
    if not all("tool_call_id" in result and result["tool_call_id"] in call_ids for result in results):
        return results
    return sorted(results, key=lambda result: call_ids.index(result["tool_call_id"]))


def as_dialogue(value: object) -> object:
    """Return the messages of a dialogue that is written as JSON or as a transcript, and any other value as it is."""
    if is_transcript(value) and "\n\nAssistant:" in str(value):
        return parse_transcript(str(value))
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if is_dialogue(parsed):
                return parsed
    return value


def is_transcript(text: object) -> bool:
    """Return whether this is a text that starts with "Human:" or "Assistant:"."""
    return isinstance(text, str) and _SPEAKER.match(text) is not None


def parse_transcript(text: str) -> list[Message]:
    """Return the turns of a text in which each starts with "Human:" or "Assistant:", as in hh-rlhf."""
    _, *pieces = _SPEAKER.split(text)
    messages: list[Message] = []
    for speaker, content in zip(pieces[::2], pieces[1::2], strict=True):
        role = ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:
            # A reply that quotes its own marker is one turn, and chat templates insist that roles alternate.
            messages[-1]["content"] += f"\n\n{speaker}:{content}"
        else:
            messages.append({"role": role, "content": content})
    return [{**message, "content": message["content"].strip()} for message in messages]


def parse_history(value: object, ignore: Collection[str]) -> list[Message] | None:
    """Return the turns of a `history` column that holds messages or question-reply pairs, and otherwise None."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # A table's cell holds a list as JSON.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if is_dialogue(value):
        return parse_messages(value, ignore)
    if not isinstance(value, list | tuple):
        return None
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        return None
    turns = []
    for question, reply in value:
        turns.append({"role": "user", "content": cell_text(question)})
        turns.append({"role": "assistant", "content": cell_text(reply)})
    return turns


def split_reply(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """Return the turns before the assistant's final reply, and that reply, merged into one turn.

    The reply is None if the last turn is not the assistant's.
    """
    start = len(messages)
    while start > 0 and _can_merge(messages[start - 1], messages[-1]):
        if "tool_calls" in messages[start - 1] and any(later["content"] for later in messages[start:]):
            break  # In a merged turn, the later text would stand before the call.
        start -= 1
    if start == len(messages):
        return messages[:start], None
    return messages[:start], _merged(messages[start:])


def up_to_last_reply(turns: list[Message]) -> list[Message]:
    """Return a dialogue without what follows the assistant's last turn, from which there is nothing to learn."""
    reply_indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    if not reply_indices:
        return turns
    return turns[: reply_indices[-1] + 1]


def shared_start(dialogues: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Return the turns with which all dialogues begin, and the rest of each. Each rest keeps at least one turn."""
    first = dialogues[0]
    shared = 0
    while all(shared < len(dialogue) - 1 and dialogue[shared] == first[shared] for dialogue in dialogues):
        shared += 1
    return first[:shared], [dialogue[shared:] for dialogue in dialogues]


def text_of(prompt: str | list[Message]) -> str:
    """Return a prompt's text. The texts of messages are joined, without their roles."""
    if isinstance(prompt, str):
        return prompt
    return "".join([message["content"] for message in prompt])


def is_an_episode(turns: list[Message]) -> bool:
    """Return whether the turns start and end with the assistant, and only tools speak in between."""
    roles = [turn["role"] for turn in turns]
    return roles[0] == roles[-1] == "assistant" and set(roles) <= {"assistant", "tool"}
