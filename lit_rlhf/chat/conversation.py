"""A conversation, which every schema is read into and every stage renders from, and the marks of its images."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage, Placed
from lit_rlhf.models.processor import Processor
from lit_rlhf.types import Message, Sample


class Conversation(list[Message]):
    """Turns in OpenAI's form, and the tools on offer. It is a list, because rewards get it as their `prompts`.

    Every turn has a `role`, and its text as `content`. Where they apply, it also has:

    - `reasoning_content`: what the assistant thought before it answered.
    - `tool_calls`: each a `function` with a `name` and, as a dict, its `arguments`.
    - `tool_call_id` and `name`: in a tool's turn, the call that it answers.
    - `weight`: 0 for an assistant's turn that is read and not trained.

    Attributes:
        tools: The JSON schema of each, under `function`.
    """

    def __init__(self, turns: Iterable[Message] = (), tools: Sequence[dict] = ()) -> None:
        super().__init__(turns)
        self.tools = list(tools)

    @classmethod
    def of(cls, prompt: str | Sequence[Message], tools: Sequence[dict] = ()) -> "Conversation":
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return cls(turns, tools or getattr(prompt, "tools", ()))

    def with_turns(self, turns: Iterable[Message]) -> "Conversation":
        return Conversation(turns, self.tools)


class Transcript(list[Message]):
    """The messages that follow the prompt of an episode with turns, as rewards get them.

    Attributes:
        text: The last turn as it was sampled, which is what a reward of text reads.
    """

    def __init__(self, turns: Iterable[Message] = (), text: str = "") -> None:
        super().__init__(turns)
        self.text = text


def reply_of(text: str) -> list[Message]:
    return [{"role": "assistant", "content": text}]


def is_trained(turn: Message) -> bool:
    says = turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn
    return bool(turn["role"] == "assistant" and says and turn.get("weight", 1))


def is_plain(turns: Sequence[Message]) -> bool:
    """Whether this is one turn of text alone."""
    return len(turns) == 1 and not turns[0].keys() & {"tool_calls", "reasoning_content"}


def as_text(turn: Message) -> str:
    """For a model that has no chat template: reasoning and calls stand in the tags that most models use."""
    content = turn.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.get("tool_calls") or ()]
    text = "\n".join([*[text] * bool(text or not calls), *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)])
    return f"<think>\n{turn['reasoning_content']}\n</think>\n\n{text}" if turn.get("reasoning_content") else text


def transcript(turns: Sequence[Message]) -> str:
    """Several turns as text, with the roles named after the first."""
    speakers = {"user": "Human", "assistant": "Assistant"}
    later = (f"{speakers.get(turn['role'], turn['role'].title())}: {as_text(turn)}" for turn in turns[1:])
    return "\n\n".join([*map(as_text, turns[:1]), *later])


def shown(sample: Sample) -> str:
    """A completion for people. An episode with turns has each under its role, and at the end why it ended."""
    if (turns := sample.turns) is None:
        return sample.text
    messages = list(turns.messages)
    if turns.last_reply:
        role = "tool" if messages[-1].get("tool_calls") else "user"
        messages.append({"role": role, "content": turns.last_reply})
    return _with_roles(messages, f"[ended: {turns.ended}] {turns.fault}".strip())


def shown_prompt(sample: Sample) -> str:
    """Of an episode with turns, the messages alone: the tools' schemas would bury them."""
    return _with_roles(Conversation.of(sample.prompt.content)) if sample.turns else sample.prompt.text


def _with_roles(messages: Sequence[Message], *last: str) -> str:
    lines = [f"[{' '.join(filter(None, (turn['role'], turn.get('name'))))}] {as_text(turn)}" for turn in messages]
    text = "\n".join([*lines, *last])
    return text.encode(errors="backslashreplace").decode()  # JSON can spell half a character


PLACEHOLDER = "<image>"  # in data files, and in what people and rewards are shown
_EDGE = "\ufdd1"  # a noncharacter, which Unicode leaves to programs
_MARK = re.compile(f"({_EDGE}[0-9a-f]{{32}}{_EDGE})")

Images = Mapping[str, LazyImage]  # by mark
Content = TypeVar("Content", bound=str | Sequence[Message])


def mark_of(image: LazyImage) -> str:
    return f"{_EDGE}{image.digest}{_EDGE}"


def marks_in(text: str | None) -> list[str]:
    return _MARK.findall(text) if text and _EDGE in text else []


def unmarked(text: str) -> str:
    """Someone else's text, in which nothing can pass for a mark."""
    return text.replace(_EDGE, "\ufffd")


def with_placeholders(content: Content, placeholder: str = PLACEHOLDER) -> Content:
    if isinstance(content, str):
        return _MARK.sub(lambda _: placeholder, content)  # type: ignore[return-value]
    turns = (turn | {"content": with_placeholders(turn["content"], placeholder)} for turn in content)
    return Conversation.of(content).with_turns(turns)  # type: ignore[return-value]


def with_marks(text: str, marks: Sequence[str], placeholder: str) -> str:
    """A formatted text, with each of the model's placeholders turned back into its mark."""
    first, *others = text.split(placeholder)
    require(
        len(others) == len(marks),
        f"there are {len(marks)} image(s), but the formatted prompt holds {placeholder} {len(others)} time(s). Take "
        "it out of the text, or use a `chat_template` that writes it once for each image.",
    )
    return first + "".join(mark + piece for mark, piece in zip(marks, others, strict=True))


def as_parts(text: str) -> list[dict[str, str]]:
    pieces = enumerate(_MARK.split(text))
    return [{"type": "image"} if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]


def sliced(text: str, kept: slice) -> str:
    """Those of its characters, and all of its images."""
    (start, stop, _), pieces, done = kept.indices(len(text)), _MARK.split(text), 0
    for at, piece in enumerate(pieces):
        pieces[at] = piece if at % 2 else piece[max(0, start - done) : max(0, stop - done)]
        done += len(piece)
    return "".join(pieces)


def expanded(text: str, images: Images, processor: Processor | None) -> str:
    """With the model's own tokens for each image."""
    if not (images and processor):
        return text
    return _MARK.sub(lambda mark: processor.expansion(images[mark[0]]).text if mark[0] in images else mark[0], text)


def placed(text: str, ids: list[int], images: Images, processor: Processor | None) -> Placed:
    """In the `ids` of the `expanded` text."""
    shown = [images[mark] for mark in marks_in(text) if mark in images]
    return processor.place(ids, shown) if shown and processor else ()
