"""The `Conversation`, which every data schema is read into and every stage renders from.

This module also writes conversations as plain text, and handles their images. In a message's text, an image is
represented by a *mark*: its digest between two characters that no other text holds. Marks pass through chat templates
and truncation like any text, and become the model's own image tokens just before the text is tokenised.
"""

import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import LazyImage, Placed
from lit_rlhf.formats.rows import is_dialogue
from lit_rlhf.models.processor import Processor
from lit_rlhf.types import Message, Sample, Turns

PLACEHOLDER = "<image>"  # It stands for an image in data files, and in what people and rewards are shown.
_MARK_EDGE = "\ufdd1"  # This is a noncharacter, which Unicode leaves to programs.
_MARK = re.compile(f"({_MARK_EDGE}[0-9a-f]{{32}}{_MARK_EDGE})")
_SPEAKERS = {"user": "Human", "assistant": "Assistant"}
_MESSAGES_AS_TEXT = re.compile(
    r"""(?s)\[\s*\{(?=.*?['"](role|from)['"]:)(?=.*?['"](content|value)['"]:).*\}\s*\]\s*$"""
)

Images = Mapping[str, LazyImage]  # It maps each mark to its image.
Content = TypeVar("Content", bound=str | Sequence[Message])


class Conversation(list[Message]):
    """Turns in OpenAI's form, and the tools on offer. It is a list, because rewards get it as their `prompts`.

    Every turn has a `role`, and its text as `content`. Where they apply, it also has:

    - `reasoning_content`: what the assistant thought before it answered.
    - `tool_calls`: each has a `function` with a `name` and, as a dict, its `arguments`.
    - `tool_call_id` and `name`: in a tool's turn, the call that it answers.
    - `weight`: 0 for an assistant's turn that is read and not trained.

    Attributes:
        tools: One dict for each tool, which has the tool's JSON schema under `function`.
    """

    def __init__(self, turns: Iterable[Message] = (), tools: Sequence[dict] = ()) -> None:
        super().__init__(turns)
        self.tools = list(tools)

    @classmethod
    def of(cls, prompt: str | Sequence[Message], tools: Sequence[dict] = ()) -> "Conversation":
        """Return a prompt as a new conversation. A text becomes a user's turn, and `tools` replace the prompt's own."""
        tools = tools or getattr(prompt, "tools", ())
        if isinstance(prompt, str):
            return cls([{"role": "user", "content": prompt}], tools)
        return cls(prompt, tools)

    def with_turns(self, turns: Iterable[Message]) -> "Conversation":
        """Return a conversation with these turns and the same tools."""
        return Conversation(turns, self.tools)


class Transcript(list[Message]):
    """The messages that follow the prompt of a multi-turn episode, as rewards get them.

    Attributes:
        text: The last turn as it was sampled, which is what a reward of text reads.
    """

    def __init__(self, turns: Iterable[Message] = (), text: str = "") -> None:
        super().__init__(turns)
        self.text = text


def reply_of(text: str) -> list[Message]:
    """Return a text as a list of one turn of the assistant."""
    return [{"role": "assistant", "content": text}]


def is_trained(turn: Message) -> bool:
    """Return whether a turn counts in the loss: it is the assistant's, is not empty, and has a weight other than 0."""
    is_filled = turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn
    return bool(turn["role"] == "assistant" and is_filled and turn.get("weight", 1))


def is_plain(turns: Sequence[Message]) -> bool:
    """Return whether this is a single turn, without tool calls or reasoning."""
    return len(turns) == 1 and "tool_calls" not in turns[0] and "reasoning_content" not in turns[0]


def unquoted_messages(value: object) -> object:
    """Return the messages that a table's cell spells as JSON, and any other value as it is."""
    if not (isinstance(value, str) and value.startswith("[") and _MESSAGES_AS_TEXT.match(value)):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise UsageError(
            f"{value[:40]!r} is a list of messages that is not valid JSON, as pandas writes one in a CSV file. Save "
            "the data as JSON Lines or Parquet."
        ) from None
    if is_dialogue(parsed):
        return parsed
    return value


def as_text(turn: Message) -> str:
    """Return a turn as text for a model without a chat template. Reasoning and calls get the most common tags."""
    text = turn.get("content") or ""
    if not isinstance(text, str):
        text = "".join(part.get("text", "") for part in text)
    for call in turn.get("tool_calls") or ():
        if text:
            text += "\n"
        function = json.dumps(call.get("function", call), ensure_ascii=False)
        text += f"<tool_call>\n{function}\n</tool_call>"
    if turn.get("reasoning_content"):
        text = f"<think>\n{turn['reasoning_content']}\n</think>\n\n{text}"
    return text


def transcript(turns: Sequence[Message]) -> str:
    """Return several turns as one text. Each turn after the first starts with its speaker, such as "Human:"."""
    if not turns:
        return ""
    paragraphs = [as_text(turns[0])]
    for turn in turns[1:]:
        speaker = _SPEAKERS.get(turn["role"], turn["role"].title())
        paragraphs.append(f"{speaker}: {as_text(turn)}")
    return "\n\n".join(paragraphs)


def shown(sample: Sample) -> str:
    """Return a completion for people to read. A multi-turn episode shows each turn's role, and why it ended."""
    turns = sample.turns
    if turns is None:
        return sample.text
    ending = f"[ended: {turns.ended}] {turns.fault}".strip()
    if turns.branches is not None:
        return _joined_lines([*_shown_branches(turns), f"[result] {turns.result or sample.text}", ending])
    messages = list(turns.messages)
    if turns.last_reply:
        role = "tool" if messages[-1].get("tool_calls") else "user"
        messages.append({"role": role, "content": turns.last_reply})
    return _joined_lines([*map(_with_role, messages), ending])


def _shown_branches(turns: Turns) -> list[str]:
    """Return the lines of an agent's branches in the order of time, each without the start that it has in common."""
    assert turns.branches is not None
    in_time = [branch for _, branch in sorted(zip(turns.arrival, turns.branches, strict=True))]
    lines = []
    for index, branch in enumerate(in_time):
        heading = f"[branch {index + 1} of {len(in_time)}]"
        if branch["role"]:
            heading += f" as {branch['role']}"
        starts = [_common_start(branch["messages"][:-1], earlier["messages"]) for earlier in in_time[:index]]
        shared = max(starts, default=0)
        if shared:
            heading += f" after the first {shared} message(s) of branch {starts.index(shared) + 1}"
        if len(in_time) > 1 or branch["role"]:
            lines.append(heading)
        lines += map(_with_role, branch["messages"][shared:])
    return lines


def _common_start(some: Sequence[Message], others: Sequence[Message]) -> int:
    """Return how many messages two conversations start with alike."""
    return sum(takewhile(bool, map(operator.eq, some, others)))


def prompt_for_display(sample: Sample) -> str:
    """Return a prompt for people to read. A multi-turn episode shows only its messages, not the tools' schemas."""
    if not sample.turns:
        return sample.prompt.text
    return _joined_lines(map(_with_role, Conversation.of(sample.prompt.content)))


def _with_role(turn: Message) -> str:
    """Return a turn as text that starts with its role and any name, as in "[tool search] ..."."""
    label = " ".join(filter(None, (turn["role"], turn.get("name"))))
    return f"[{label}] {as_text(turn)}"


def _joined_lines(lines: Iterable[str]) -> str:
    """Join lines into a text that can be written as UTF-8. A call's JSON may spell half of a surrogate pair."""
    return "\n".join(lines).encode(errors="backslashreplace").decode()


def mark_of(image: LazyImage) -> str:
    """Return the mark that represents this image in a text."""
    return f"{_MARK_EDGE}{image.digest}{_MARK_EDGE}"


def marks_in(text: str | None) -> list[str]:
    """Return the image marks in a text, in order."""
    if not text or _MARK_EDGE not in text:
        return []
    return _MARK.findall(text)


def unmarked(text: str) -> str:
    """Return a text from outside, such as a tool's result, changed so that nothing in it can pass for a mark."""
    return text.replace(_MARK_EDGE, "\ufffd")


def with_placeholders(content: Content, placeholder: str = PLACEHOLDER) -> Content:
    """Return a text or a conversation with the placeholder in place of each image mark."""
    if isinstance(content, str):
        return _MARK.sub(lambda _: placeholder, content)  # type: ignore[return-value]
    turns = (turn | {"content": with_placeholders(turn["content"], placeholder)} for turn in content)
    return Conversation.of(content).with_turns(turns)  # type: ignore[return-value]


def with_marks(text: str, marks: Sequence[str], placeholder: str) -> str:
    """Return a formatted text with each of the model's image placeholders turned back into its mark."""
    first_piece, *later_pieces = text.split(placeholder)
    require(
        len(later_pieces) == len(marks),
        f"there are {len(marks)} image(s), but the formatted prompt holds {placeholder} {len(later_pieces)} time(s). "
        "Take it out of the text, or use a `chat_template` that writes it once for each image.",
    )
    return first_piece + "".join(mark + piece for mark, piece in zip(marks, later_pieces, strict=True))


def as_parts(text: str) -> list[dict[str, str]]:
    """Return a text with marks as the list of text parts and image parts that chat templates take."""
    parts = []
    for piece in _MARK.split(text):
        if _MARK.fullmatch(piece):
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def sliced(text: str, kept: slice) -> str:
    """Return the characters of a text that the slice selects, together with all of its image marks."""
    start, stop, _ = kept.indices(len(text))
    pieces = []
    offset = 0
    for piece in _MARK.split(text):
        if _MARK.fullmatch(piece):
            pieces.append(piece)
        else:
            pieces.append(piece[max(0, start - offset) : max(0, stop - offset)])
        offset += len(piece)
    return "".join(pieces)


def expanded(text: str, images: Images, processor: Processor | None) -> str:
    """Return the text with the model's own image tokens in place of each mark."""
    if not images or not processor:
        return text

    def expansion(match: re.Match[str]) -> str:
        mark = match[0]
        if mark not in images:
            return mark
        return processor.expansion(images[mark]).text

    return _MARK.sub(expansion, text)


def placed(text: str, ids: list[int], images: Images, processor: Processor | None) -> Placed:
    """Return where the images of a text lie in `ids`, which are the tokens of the `expanded` text."""
    images_in_text = [images[mark] for mark in marks_in(text) if mark in images]
    if not images_in_text or not processor:
        return ()
    return processor.place(ids, images_in_text)


def as_example(sample: Sample, image_as_text: Callable[[LazyImage], str] = LazyImage.data_url) -> dict[str, Any]:
    """Return a sample as a row that SFT reads. An image is given by its path, or by `image_as_text` if it has none."""
    row: dict[str, Any] = {"prompt": sample.prompt.content, "completion": sample.text, "reward": sample.score.total}
    if sample.episode.truncated:
        row["truncated"] = True
    if sample.branches is not None:
        row["branches"] = sample.branches
    elif sample.turns:
        row["completion"] = sample.turns.messages
        if sample.turns.tools:
            row["tools"] = sample.turns.tools
    images = []
    for placed in sample.images:
        if isinstance(placed.image.source, Path):
            images.append(str(placed.image.source))
        else:
            images.append(image_as_text(placed.image))
    if images:
        row["images"] = images
    return row
