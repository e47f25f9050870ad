"""From a record to the text and the ids that the policy reads, within the limit on their length."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from lit_rlhf.chat import conversation as marks
from lit_rlhf.chat.conversation import Conversation, Images, as_text
from lit_rlhf.chat.dialogues import text_of
from lit_rlhf.chat.escaping import Escaper, as_written, encode_escaped
from lit_rlhf.chat.template import PARALLEL_CALLS, STRUCTURE, WITH_TOOLS, ChatTemplate
from lit_rlhf.chat.turns import TurnFormat
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import renewed
from lit_rlhf.core.text import LONG_TEXT, overflowing_start
from lit_rlhf.formats.rows import listing
from lit_rlhf.formats.templates import fill, placeholders
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import TASK_COLUMN, has_prompt
from lit_rlhf.types import Message, Prompt, Tokenizer


@dataclass(frozen=True, kw_only=True)
class TaskPrompt(Prompt):
    """Its `content` is the conversation as the chat template got it, with the tools on offer."""

    record: Record = field(repr=False, compare=False)
    turn_format: TurnFormat = field(repr=False, compare=False)
    format: Callable[[Record], Prompt | None] = field(repr=False, compare=False)  # within the limit on its length

    @property
    def task(self) -> str:
        return self.record.task or ""

    @property
    def conversation(self) -> Conversation:
        assert isinstance(self.content, Conversation)
        return self.content

    @property
    def row(self) -> dict[str, Any]:
        """What `reset` may ask for."""
        own = {key: self.columns[key] for key in (*self.record.columns, "ground_truth") if key in self.columns}
        named = {key: value for key, value in own.items() if isinstance(key, str)}
        return {key: value for key, value in named.items() if key != TASK_COLUMN or not self.task} | {
            "prompt": own.get("prompt", self.content)
        }

    def opened(self, opening: str, separator: str, images: Images) -> Prompt:
        """With the environment's text at the end of the user's last turn."""
        turns, prompt = Conversation.of(self.record.prompt), self
        if opening:
            asked = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
            turns.append(
                {"role": "user", "content": asked + separator * bool(asked) + self.turn_format.escape(opening)}
            )
            prompt = self.format(replace(self.record, prompt=turns, images={**self.record.images, **images}))  # type: ignore[assignment]
            require(prompt, "with its text, the prompt is too long.")
        require(has_prompt(turns), "it returned no text, and the row has no prompt.")
        content = prompt.conversation.with_turns(t | {"content": as_written(t["content"])} for t in prompt.conversation)
        plain: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(Prompt)}
        plain["images"] = renewed(prompt.images)
        return replace(Prompt(**plain), ids=prompt.ids, text=prompt.text, prefill=prompt.prefill, content=content)


_OF_TOOLS = ("tools", "tool_calls", PARALLEL_CALLS, "tool turns")
_THINK = "<think>"
_BOOKKEEPING = {  # fields of a message that say nothing to a model
    *("id", "message_id", "parent_id", "name", "index", "type", "status", "model", "lang", "language", "is_error"),
    *("timestamp", "time", "created", "created_at", "metadata", "usage", "finish_reason", "cache_control"),
    *("annotations", "signature", "logprobs"),
}


@dataclass(frozen=True)
class Formatter:
    tokenizer: Tokenizer
    system_prompt: str = ""
    prefill: str = ""
    chat: bool | None = None
    chat_template: str = ""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()
    processor: Processor | None = None

    def uses_chat(self, record: Record) -> bool:
        if self.chat is not None or self.chat_template or record.task is not None:
            return self.chat is not False
        if record.template is None and isinstance(record.prompt, list):
            return True
        return bool(self.system_prompt or record.system or record.is_request) and self._can_chat()

    def _can_chat(self) -> bool:
        has_template = self.chat_template or getattr(self.tokenizer, "chat_template", True)
        return bool(has_template) and hasattr(self.tokenizer, "apply_chat_template")

    def messages(self, record: Record) -> Conversation:
        """The prompt as turns, without its template. A system message of the row's own wins over `system_prompt`."""
        turns = Conversation.of(record.prompt, record.tools)
        system = record.system or self.system_prompt
        if system and not (turns and turns[0]["role"] in ("system", "developer")):
            turns.insert(0, {"role": "system", "content": system})
        return turns

    def content(self, record: Record) -> str | list[Message]:
        """What rewards get. Its type follows the data and not the tokenizer, so a change of model breaks no reward."""
        if record.task is not None:
            return self.conversation(record)
        return record.prompt if isinstance(record.prompt, str) else self.messages(record)

    def text(self, record: Record) -> str:
        """Return the formatted prompt, without the prefill. What messages say is escaped, and images are marks."""
        if self.uses_chat(record):
            return self.template.render(self.conversation(record), to_continue=True)
        parts = []
        for turn in self.messages(self._escaped(record)):
            if turn["role"] in ("system", "developer"):
                parts.append(turn["content"] + "\n\n")
            elif turn["role"] == "assistant":
                parts.append(separator(parts[-1] if parts else "", as_text(turn)) + as_text(turn) + "\n")
            elif turn["role"] == "tool":
                parts.append(turn["content"] + "\n" if record.template else turn["content"])
            else:
                parts.append(_apply_template(record, turn["content"]))
        text = "".join(parts)
        if not (record.images and self.processor):
            return text
        spelled = marks.with_placeholders(text, self.processor.spelling)
        return marks.with_marks(spelled, marks.marks_in(text), self.processor.placeholder)

    def _escaped(self, record: Record) -> Record:
        """Escape the messages of a prompt in a raw format. A plain string may be templated already, and stays."""
        if isinstance(record.prompt, str):
            return record
        turns = [self.escaper.message(turn) for turn in record.prompt]
        if own_tokens := self.escaper.count(record.filled_template):
            turns[-1] = record.prompt[-1]
            require(
                self.escaper.count(turns[-1]["content"]) == own_tokens,
                "the row spells a control token, which cannot be told from those of the `template`. Use a template "
                "that names only {prompt}.",
            )
        return replace(record, prompt=turns)

    @cached_property
    def escaper(self) -> Escaper:
        return self.template.escaper if self._can_chat() else Escaper(self.tokenizer, "")

    @cached_property
    def end_of_turn_ids(self) -> frozenset[int]:
        """The tokens with which the chat template ends a reply, whether or not it is applied."""
        return self.template.stop_ids() if self._can_chat() else frozenset()

    @cached_property
    def template(self) -> ChatTemplate:
        require(
            self._can_chat(),
            f"the tokenizer has no chat template. Set `chat_template`, which may be {WITH_TOOLS}, or for single turns "
            "a plain `template` such as 'Human: {prompt}\\nAssistant:'.",
        )
        return ChatTemplate(self.tokenizer, self.chat_template, self.chat_template_kwargs, self.processor)

    @cached_property
    def turn_format(self) -> TurnFormat:
        return TurnFormat(self.tokenizer, self.template)

    def conversation(self, record: Record) -> Conversation:
        """What the chat template gets: `messages`, with the user's last turn in any `template`."""
        turns = self.messages(record)
        asked = [index for index, turn in enumerate(turns) if turn["role"] != "tool" and "tool_calls" not in turn]
        if record.template is not None and asked:
            turns[asked[-1]] = {**turns[asked[-1]], "content": _apply_template(record, turns[asked[-1]]["content"])}
        return turns

    def losses(self, record: Record, reply: Message | None = None) -> list[str]:
        """Raise if the model would not see a part of this prompt or reply. Return the bookkeeping fields left out."""
        has_system = record.system or self.system_prompt
        if isinstance(record.prompt, str) and not (record.tools or has_system or len(reply or ()) > 2):
            return []
        turns = self.messages(record)
        if self.uses_chat(record):
            lost = self.template.losses(turns, reply)
        else:
            fields = (key for turn in [*turns, reply or {}] for key in turn if key not in STRUCTURE)
            lost = [*["tools"] * bool(turns.tools), *dict.fromkeys(fields)]
        lost = [name for name in lost if name not in self.ignore]
        if needed := [name for name in lost if name not in _BOOKKEEPING]:
            raise UsageError(describe_losses(needed))
        return lost

    def stop_ids(self) -> frozenset[int]:
        """The chat template's ends of turn, if all prompts are in it."""
        return self.template.stop_ids() if (self.chat or self.chat_template) and self._can_chat() else frozenset()

    def ids(self, record: Record, text: str) -> list[int]:
        # A chat template writes the special tokens that its model was trained with, and no others belong there.
        text = marks.expanded(text, record.images, self.processor)
        return encode_escaped(self.tokenizer, text, opens_sequence=not self.uses_chat(record))

    def prompt(self, record: Record) -> Prompt:
        prompt = self.marked_prompt(record)
        prompt = replace(prompt, text=as_written(prompt.text), prefill=as_written(prompt.prefill))
        if not record.images:
            return prompt
        return replace(
            prompt, text=marks.with_placeholders(prompt.text), content=marks.with_placeholders(prompt.content)
        )

    def marked_prompt(self, record: Record) -> Prompt:
        """Return the prompt with texts that are still escaped, and still say which image stands where."""
        text = self.text(record)
        prefill = self.escaper.text(record.prefill, "assistant") if record.prefill else self.prefill
        if prefill.strip() and self.uses_chat(record) and text.rstrip().endswith(prefill.strip()):
            prefill = text[text.rindex(prefill.strip()) :]  # reasoning models' templates open <think> themselves
        elif prefill.lstrip().startswith(_THINK) and self.uses_chat(record) and text.rstrip().endswith(_THINK):
            prefill = text[text.rindex(_THINK) :] + (rest := prefill.lstrip().removeprefix(_THINK).lstrip("\n"))
            text += rest
        else:
            text += prefill
        columns = dict(record.columns)
        if record.ground_truth is not None:
            columns["ground_truth"] = record.ground_truth
        ids = self.ids(record, text)
        images = marks.placed(text, ids, record.images, self.processor)
        return Prompt(ids=ids, text=text, content=self.content(record), columns=columns, prefill=prefill, images=images)

    def overflows(self, record: Record, limit: int) -> bool:
        """A quick test for a prompt that is far over the limit. False does not mean that it fits."""
        return overflowing_start(self.tokenizer, as_written(self.text(record)), limit) is not None

    def cut(self, record: Record, limit: int) -> Record:
        """The record truncated from the left, by exchanges, then characters. Templates, calls and images stay whole."""
        prompt = record.prompt
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = turns[:1] if len(turns) > 1 and turns[0]["role"] in ("system", "developer") else []
        starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"] or [len(system)]

        def shortened(start: int, longest: int | None = None) -> Record:
            kept = [
                turn | {"content": marks.sliced(turn["content"], slice(-longest, None))}
                if longest and (not at or turn["role"] == "tool")
                else turn
                for at, turn in enumerate(turns[start:])
            ]
            return replace(record, prompt=kept[0]["content"] if isinstance(prompt, str) else [*system, *kept])

        def fits(candidate: Record) -> bool:
            return not self.overflows(candidate, limit) and len(self.prompt(candidate).ids) <= limit

        whole = bisect_left(starts, True, key=lambda turn: fits(shortened(turn)))
        if whole < len(starts):
            return shortened(starts[whole])
        last, *later = turns[starts[-1] :]  # of the question and the tools' results, the longest are cut first
        size = max(len(turn["content"]) for turn in [last, *(turn for turn in later if turn["role"] == "tool")])
        tail = size if size < LONG_TEXT else 4 * limit + 1  # of a very long text, search the end alone
        while tail < size and fits(shortened(starts[-1], tail)):
            tail *= 2
        character = bisect_left(
            range(size), True, max(0, size - tail), key=lambda at: fits(shortened(starts[-1], size - at))
        )
        require(
            character < size,
            f"the prompt cannot be cut to {limit} tokens: its templates, system prompt, images and prefill fill them. "
            "Raise `max_prompt_tokens` or lower `max_new_tokens`.",
        )
        return shortened(starts[-1], size - character)


def describe_losses(names: list[str]) -> str:
    """Return the message for a row with parts that the model would not see."""
    if names == [PARALLEL_CALLS]:
        return (
            f"the row comes with `{PARALLEL_CALLS}`, for which the model's template has no place. Set `chat_template` "
            f"to {WITH_TOOLS}, or write one call in each turn."
        )
    way_in = "Use a `chat_template` that has"
    if any(name in _OF_TOOLS for name in names):
        way_in = f"Set `chat_template` to {WITH_TOOLS} or another that has"
    elif "reasoning" in names:
        way_in = "Turn thinking on in `chat_template_kwargs`, write it in <think> tags, or use a template that has"
    listed = ", ".join(f"`{name}`" for name in names)
    return (
        f"the row comes with {listed}, for which the model's template has no place. {way_in} one. To train "
        f"without it, add {listing(names)} to `ignore`."
    )


def describe_bookkeeping(name: str) -> str:
    """Return the cause under which rows with such a field are counted."""
    return f"with the field `{name}` in a message, which the model does not read"


def separator(before: str, after: str) -> str:
    """The space between a plain-text prompt and its reply, unless either has one."""
    return " " if before[-1:].strip() and after[:1].strip() else ""


def _apply_template(record: Record, text: str) -> str:
    return text if record.template is None else fill(record.template, lambda _: text)


_BOUNDARY_TOKENS = 4  # the most that tokenising across the boundary of a turn and its template adds


class _TokensPerWord(dict[str, int]):
    """The token count of each word. Tokenizers do not merge across spaces, so these add up to the tokens of a text."""

    def __init__(self, formatter: Formatter) -> None:
        self.formatter = formatter
        self.seen_once: set[str] = set()

    def __missing__(self, word: str) -> int:
        if word in self.seen_once and len(self) < 100_000:
            ids = encode_escaped(self.formatter.tokenizer, " " + self.formatter.escaper.text(word))
            return self.setdefault(word, max(1, len(ids)))
        if len(self.seen_once) > 200_000:
            self.seen_once.clear()
        if len(word) <= 24:
            self.seen_once.add(word)
        return len(word.encode()) + 1  # most numbers and names never come again, and are not worth tokenising


class LengthLimit:
    def __init__(self, formatter: Formatter, *, room: int | None, max_prompt_tokens: int | None, overlong: str) -> None:
        require(room is None or room > 0, "`max_new_tokens` leaves no room for a prompt in the model's context.")
        self.formatter, self.overlong, self.room = formatter, overlong, room
        self.max_tokens = min((bound for bound in (room, max_prompt_tokens) if bound is not None), default=None)
        self._tokens_per_word = _TokensPerWord(formatter)
        self._overheads: dict[tuple[object, ...], int] = {}

    def is_overlong(self, record: Record) -> bool:
        """Whether the prompt exceeds the limit. Raises if it does and `overlong` is "error"."""
        if record.images:
            return self._fitting(record) is None
        spare = (self.max_tokens or 0) - self._overhead(record)  # also tries the chat template on each kind of dialogue
        if self.max_tokens is None:
            return False
        is_text = isinstance(record.prompt, str) or all(len(turn) == 2 for turn in record.prompt)
        if is_text and not record.tools:
            copies = len(placeholders(record.template)) if record.template else 1
            text = text_of(record.prompt) * copies + record.prefill + record.system
            if len(text.encode()) <= spare:  # a token holds at least a byte
                return False
            if len(text) < 16 * spare and 1.1 * sum(map(self._tokens_per_word.__getitem__, text.split(" "))) <= spare:
                return False
        return self._fitting(record) is None

    def prompt(self, record: Record) -> Prompt | None:
        """The prompt, truncated if it has to be; None if it is to be dropped."""
        prompt = self._fitting(record)
        if prompt is None and self.overlong == "cut" and self.max_tokens is not None:
            prompt = self.formatter.prompt(self.formatter.cut(record, self.max_tokens))
        require(prompt is None or prompt.ids, "the prompt has no tokens.")
        if prompt is None or record.task is None:
            return prompt
        turns = self.formatter.turn_format
        if record.tools:
            turns.responses.require_calls()
        prompt = replace(prompt, source=record.task)
        return TaskPrompt(**vars(prompt), record=record, turn_format=turns, format=self.prompt)

    def _fitting(self, record: Record) -> Prompt | None:
        """The whole prompt, or None if it is too long. Raises if it is and `overlong` is "error"."""
        if self.max_tokens is None:
            return self.formatter.prompt(record)
        prompt = None if self.formatter.overflows(record, self.max_tokens) else self.formatter.prompt(record)
        if prompt and len(prompt.ids) <= self.max_tokens:
            return prompt
        if self.overlong == "error":
            cause = (
                "the model's context less `max_new_tokens`" if self.max_tokens == self.room else "`max_prompt_tokens`"
            )
            size = f"{len(prompt.ids):,} tokens" if prompt else f"{len(self.formatter.text(record)):,} characters"
            raise UsageError(
                f"the prompt has {size}, but {cause} allows {self.max_tokens:,}{'' if prompt else ' tokens'}. Set "
                "`overlong` to 'drop' or 'cut', or make room through `max_new_tokens` and `max_prompt_tokens`."
            )
        return None

    def _overhead(self, record: Record) -> int:
        """The tokens that templates add to a prompt with these turns."""
        prompt = record.prompt
        roles = None if isinstance(prompt, str) else tuple([turn["role"] for turn in prompt])
        key = (roles, record.template, record.is_request, bool(record.system))
        if key not in self._overheads:
            stub = "a" if isinstance(prompt, str) else [{**turn, "content": "a"} for turn in prompt]
            bare = replace(record, prompt=stub, prefill="", tools=(), system=record.system[:1], filled_template="")
            ids = self.formatter.prompt(bare).ids
            self._overheads[key] = len(ids) + _BOUNDARY_TOKENS * len(stub)
        return self._overheads[key]
