"""Turns a record into the text and the ids that the policy reads, within the limit on their length.

A `PromptFormat` holds the user's settings, and a `Formatter` applies them with one tokenizer. A `LengthLimit` says
what happens to a prompt or an example that is too long, and a `PromptTokeniser` applies it to prompts.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from lit_rlhf.chat.conversation import (
    Conversation,
    Images,
    as_text,
    expanded,
    marks_in,
    placed,
    sliced,
    with_marks,
    with_placeholders,
)
from lit_rlhf.chat.dialogues import text_of
from lit_rlhf.chat.escaping import Escaper, as_written, encode_escaped
from lit_rlhf.chat.template import KNOWN_FIELDS, PARALLEL_CALLS, WITH_TOOLS, ChatTemplate
from lit_rlhf.chat.turns import TurnFormat
from lit_rlhf.core.errors import UsageError, require, require_choice, require_count
from lit_rlhf.core.images import renewed
from lit_rlhf.core.text import LONG_TEXT, overflowing_start
from lit_rlhf.formats.prompt_template import fill, placeholders
from lit_rlhf.formats.rows import ignored_names, listing
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.columns import Columns
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import TASK_COLUMN, Dropped, DroppedForLength, has_prompt
from lit_rlhf.types import Message, Prompt, Tokenizer

_SYSTEM_ROLES = ("system", "developer")
_TOOL_PARTS = ("tools", "tool_calls", PARALLEL_CALLS, "tool turns")
_THINK = "<think>"
# These fields of a message say nothing to a model, so a template may leave them out.
_BOOKKEEPING = {
    "annotations",
    "cache_control",
    "created",
    "created_at",
    "finish_reason",
    "id",
    "index",
    "is_error",
    "lang",
    "language",
    "logprobs",
    "message_id",
    "metadata",
    "model",
    "name",
    "parent_id",
    "signature",
    "status",
    "time",
    "timestamp",
    "type",
    "usage",
}
_BOUNDARY_TOKENS = 4  # Tokenising across the boundary of a turn and its template adds at most this many tokens.
_MOST_COUNTED_WORDS = 100_000
_MOST_WORDS_SEEN_ONCE = 200_000
_LONGEST_COUNTED_WORD = 24


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """The settings that say how a row becomes a prompt. Each means what the data modules' option of its name does."""

    prompt_column: int | str | None = None
    answer_column: int | str | None = None
    template: str = ""
    system_prompt: str = ""
    prefill: str = ""
    chat: bool | None = None
    chat_template: str = ""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "PromptFormat":
        """Return the format that these options describe. A missing option, or None, stands for the default."""
        return cls(
            prompt_column=settings.get("prompt_column"),
            answer_column=settings.get("answer_column"),
            template=settings.get("template") or "",
            system_prompt=settings.get("system_prompt") or "",
            prefill=settings.get("prefill") or "",
            chat=settings.get("chat"),
            chat_template=settings.get("chat_template") or "",
            chat_template_kwargs=dict(settings.get("chat_template_kwargs") or {}),
            ignore=ignored_names(settings.get("ignore")),
        )

    def columns(
        self, processor: Processor | None = None, assign_task: Callable[[Record, str], Record] | None = None
    ) -> Columns:
        """Return the settings by which rows are read into records for this format."""
        require(
            assign_task is None or self.chat is not False,
            "Tools and environments need a chat template, and `chat` is false.",
        )
        return Columns(
            self.prompt_column,
            self.answer_column,
            self.template or None,
            ignore=self.ignore,
            assign_task=assign_task,
            processor=processor,
            is_chat_settled=self.chat is not None or bool(self.chat_template or self.system_prompt or assign_task),
        )


class Formatter:
    """Applies a `PromptFormat` to records, with one tokenizer and, for images, one processor."""

    def __init__(self, tokenizer: Tokenizer, prompt_format: PromptFormat, processor: Processor | None = None) -> None:
        self.tokenizer = tokenizer
        self.prompt_format = prompt_format
        self.processor = processor
        self.system_prompt = prompt_format.system_prompt
        self.prefill = prompt_format.prefill
        self.chat = prompt_format.chat
        self.chat_template = prompt_format.chat_template
        self.chat_template_kwargs = prompt_format.chat_template_kwargs
        self.ignore = prompt_format.ignore

    def prompt(self, record: Record) -> Prompt:
        """Return the record's prompt, with its texts as people and rewards are shown them."""
        prompt = self.marked_prompt(record)
        prompt = replace(prompt, text=as_written(prompt.text), prefill=as_written(prompt.prefill))
        if not record.images:
            return prompt
        return replace(prompt, text=with_placeholders(prompt.text), content=with_placeholders(prompt.content))

    def marked_prompt(self, record: Record) -> Prompt:
        """Return the prompt with texts that are still escaped, and still say which image stands where."""
        text, prefill = self._with_prefill(record, self.text(record))
        columns = dict(record.columns)
        if record.ground_truth is not None:
            columns["ground_truth"] = record.ground_truth
        ids = self.ids(record, text)
        images = placed(text, ids, record.images, self.processor)
        return Prompt(ids=ids, text=text, content=self.content(record), columns=columns, prefill=prefill, images=images)

    def text(self, record: Record) -> str:
        """Return the formatted prompt, without the prefill. Special tokens are escaped, and images are marks."""
        if self.uses_chat(record):
            return self.template.render(self.conversation(record), to_continue=True)
        text = self._raw_text(record)
        if not (record.images and self.processor):
            return text
        spelled = with_placeholders(text, self.processor.spelling)
        return with_marks(spelled, marks_in(text), self.processor.placeholder)

    def ids(self, record: Record, text: str) -> list[int]:
        """Return the ids of a formatted text that starts with the record's prompt."""
        text = expanded(text, record.images, self.processor)
        # A chat template writes the special tokens that its model was trained with, and no others belong there.
        return encode_escaped(self.tokenizer, text, opens_sequence=not self.uses_chat(record))

    def uses_chat(self, record: Record) -> bool:
        """Return whether the chat template applies to the record."""
        if self.chat is not None or self.chat_template or record.task is not None:
            return self.chat is not False
        if record.template is None and isinstance(record.prompt, list):
            return True
        return bool(self.system_prompt or record.system or record.is_request) and self.can_chat()

    def messages(self, record: Record) -> Conversation:
        """Return the prompt as turns, without its template. The row's own system message wins over `system_prompt`."""
        turns = Conversation.of(record.prompt, record.tools)
        system = record.system or self.system_prompt
        if system and not (turns and turns[0]["role"] in _SYSTEM_ROLES):
            turns.insert(0, {"role": "system", "content": system})
        return turns

    def conversation(self, record: Record) -> Conversation:
        """Return what the chat template gets: the `messages`, with the user's last turn inside any `template`."""
        turns = self.messages(record)
        if record.template is None:
            return turns
        for index in reversed(range(len(turns))):
            turn = turns[index]
            if turn["role"] != "tool" and "tool_calls" not in turn:
                turns[index] = {**turn, "content": _apply_template(record, turn["content"])}
                break
        return turns

    def content(self, record: Record) -> str | list[Message]:
        """Return the prompt as rewards get it.

        Its type follows the data and not the tokenizer, so a change of model breaks no reward.
        """
        if record.task is not None:
            return self.conversation(record)
        if isinstance(record.prompt, str):
            return record.prompt
        return self.messages(record)

    def check_nothing_lost(self, record: Record, reply: Message | None = None) -> list[str]:
        """Raise if the model would not see a part of this prompt or reply.

        Bookkeeping fields of messages may be left out. The result has a remark for the log on each of those.
        """
        has_system = record.system or self.system_prompt
        has_extra_fields = reply is not None and len(reply) > 2  # Every turn has a role and a content.
        if isinstance(record.prompt, str) and not (record.tools or has_system or has_extra_fields):
            return []
        lost = [name for name in self._lost_parts(record, reply) if name not in self.ignore]
        needed = [name for name in lost if name not in _BOOKKEEPING]
        if needed == ["tools"] and record.task is not None:
            raise UsageError(
                "the model's chat template has no place for the run's `tools`, so the policy would not know of them. "
                f"Set the data module's `chat_template` to {WITH_TOOLS}, or to another that shows tools."
            )
        if needed:
            raise UsageError(describe_lost_parts(needed))
        return [f"with the field `{name}` in a message, which the model does not read" for name in lost]

    def overflows(self, record: Record, limit: int) -> bool:
        """Quickly test for a prompt that is far over the limit. False does not mean that it fits."""
        return overflowing_start(self.tokenizer, as_written(self.text(record)), limit) is not None

    def cut(self, record: Record, limit: int) -> Record:
        """Return the record with its prompt truncated from the left to `limit` tokens.

        Whole exchanges go first, and then characters. Templates, tool calls and images stay whole.
        """
        return _Truncation(self, record, limit).longest_that_fits()

    def stop_ids(self) -> frozenset[int]:
        """Return the tokens with which the chat template ends a turn, if that template applies to every prompt."""
        if (self.chat or self.chat_template) and self.can_chat():
            return self.template.stop_ids()
        return frozenset()

    @cached_property
    def end_of_turn_ids(self) -> frozenset[int]:
        """The tokens with which the chat template ends a reply, whether or not it is applied."""
        if self.can_chat():
            return self.template.stop_ids()
        return frozenset()

    @cached_property
    def template(self) -> ChatTemplate:
        """The chat template. Asking for it raises if there is none."""
        require(
            self.can_chat(),
            f"the tokenizer has no chat template. Set `chat_template`, which may be {WITH_TOOLS}, or for single turns "
            "a plain `template` such as 'Human: {prompt}\\nAssistant:'.",
        )
        return ChatTemplate(self.tokenizer, self.chat_template, self.chat_template_kwargs, self.processor)

    @cached_property
    def escaper(self) -> Escaper:
        """Escapes the special tokens that the text of a message spells."""
        if self.can_chat():
            return self.template.escaper
        return Escaper(self.tokenizer, "")

    @cached_property
    def turn_format(self) -> TurnFormat:
        """Formats the turns that follow the prompt of an episode."""
        return TurnFormat(self.tokenizer, self.template)

    def can_chat(self) -> bool:
        has_template = self.chat_template or getattr(self.tokenizer, "chat_template", True)
        return bool(has_template) and hasattr(self.tokenizer, "apply_chat_template")

    def _lost_parts(self, record: Record, reply: Message | None) -> list[str]:
        """Return the names of the parts of the prompt and the reply for which the format has no place."""
        turns = self.messages(record)
        if self.uses_chat(record):
            return self.template.losses(turns, reply)
        extra_fields: list[str] = []
        for turn in [*turns, reply or {}]:
            extra_fields += [key for key in turn if key not in KNOWN_FIELDS and key not in extra_fields]
        if turns.tools:
            return ["tools", *extra_fields]
        return extra_fields

    def _with_prefill(self, record: Record, text: str) -> tuple[str, str]:
        """Return the text with the prefill at its end exactly once, and the prefill as it stands there."""
        prefill = self.prefill
        if record.prefill:
            prefill = self.escaper.text(record.prefill, "assistant")
        stripped = prefill.strip()
        if stripped and self.uses_chat(record):
            # The templates of reasoning models open <think> themselves.
            if text.rstrip().endswith(stripped):
                return text, text[text.rindex(stripped) :]
            if stripped.startswith(_THINK) and text.rstrip().endswith(_THINK):
                rest = prefill.lstrip().removeprefix(_THINK).lstrip("\n")
                return text + rest, text[text.rindex(_THINK) :] + rest
        return text + prefill, prefill

    def _raw_text(self, record: Record) -> str:
        """Return the prompt without a chat template. The `template` frames each of the user's turns."""
        parts: list[str] = []
        for turn in self.messages(self._escaped(record)):
            if turn["role"] in _SYSTEM_ROLES:
                parts.append(turn["content"] + "\n\n")
            elif turn["role"] == "assistant":
                previous = parts[-1] if parts else ""
                reply = as_text(turn)
                parts.append(separator(previous, reply) + reply + "\n")
            elif turn["role"] != "tool":
                parts.append(_apply_template(record, turn["content"]))
            elif record.template:
                parts.append(turn["content"] + "\n")
            else:
                parts.append(turn["content"])
        return "".join(parts)

    def _escaped(self, record: Record) -> Record:
        """Escape the messages of a prompt in a raw format. A plain string may be templated already, and stays."""
        if isinstance(record.prompt, str):
            return record
        turns = [self.escaper.message(turn) for turn in record.prompt]
        template_tokens = self.escaper.count(record.filled_template)
        if template_tokens:  # The last turn holds the template's own special tokens, which must not be escaped.
            turns[-1] = record.prompt[-1]
            require(
                self.escaper.count(turns[-1]["content"]) == template_tokens,
                "the row spells a control token, which cannot be told from those of the `template`. Use a template "
                "that names only {prompt}.",
            )
        return replace(record, prompt=turns)


@dataclass(frozen=True, kw_only=True)
class LengthLimit:
    """The most tokens in a prompt or an example, and what happens to a longer one.

    Attributes:
        max_tokens: The limit, or None if there is none.
        overlong: The option that says whether a longer one is an error, is dropped or is cut.
        subject: What messages call the thing that is measured.
        origin: What messages give as the reason for the limit.
        options: The options that messages suggest for making room.
    """

    max_tokens: int | None
    overlong: str
    subject: str
    origin: str
    options: str

    @classmethod
    def for_prompts(cls, room: int | None, max_prompt_tokens: int | None, overlong: str) -> "LengthLimit":
        """Return the limit on a prompt, for which the model's context leaves `room` tokens."""
        require(room is None or room > 0, "`max_new_tokens` leaves no room for a prompt in the model's context.")
        max_tokens = max_prompt_tokens
        origin = "`max_prompt_tokens`"
        if room is not None and (max_tokens is None or room <= max_tokens):
            max_tokens = room
            origin = "the model's context less `max_new_tokens`"
        options = "`max_new_tokens` and `max_prompt_tokens`"
        return cls(max_tokens=max_tokens, overlong=overlong, subject="prompt", origin=origin, options=options)

    @classmethod
    def for_examples(cls, max_tokens: int | None, overlong: str) -> "LengthLimit":
        """Return the limit on a prompt and its reply together."""
        option = "`max_tokens`"
        return cls(max_tokens=max_tokens, overlong=overlong, subject="example", origin=option, options=option)

    @property
    def cut_remark(self) -> str:
        """The cause under which the log counts rows that were cut."""
        return f"cut to {self.max_tokens:,} tokens"

    def allows(self, tokens: int) -> bool:
        return self.max_tokens is None or tokens <= self.max_tokens

    def raise_unless_cutting(self, size: str) -> None:
        """Drop or refuse a row that is too long, as `overlong` says. `size` is its length in words, for the message."""
        if self.overlong == "drop":
            raise DroppedForLength(f"dropped as over {self.max_tokens:,} tokens")
        if self.overlong == "error":
            raise UsageError(
                f"the {self.subject} has {size}, but {self.origin} allows {self.max_tokens:,} tokens. Set `overlong` "
                f"to 'drop' or 'cut', or make room through {self.options}."
            )


class PromptTokeniser:
    """Tokenises prompts within a `LengthLimit`. A longer one is cut, or raises `Dropped` or a `UsageError`."""

    def __init__(self, formatter: Formatter, limit: LengthLimit) -> None:
        self.formatter = formatter
        self.limit = limit
        self._tokens_per_word = _TokensPerWord(formatter)
        self._overheads: dict[tuple[object, ...], int] = {}

    def prompt(self, record: Record) -> Prompt:
        """Return the record's prompt, truncated if it has to be."""
        prompt = self._uncut_prompt(record)
        if prompt is None:
            assert self.limit.max_tokens is not None
            prompt = self.formatter.prompt(self.formatter.cut(record, self.limit.max_tokens))
        require(prompt.ids, "the prompt has no tokens.")
        if record.task is None:
            return prompt
        turn_format = self.formatter.turn_format
        if record.tools:
            turn_format.responses.require_calls()
        prompt = replace(prompt, source=record.task)
        return TaskPrompt(**vars(prompt), record=record, turn_format=turn_format, format=self.prompt)

    def must_cut(self, record: Record) -> bool:
        """Return whether the prompt has to be truncated. Most prompts are short enough to tell without tokenising."""
        if not record.images and self._surely_fits(record):
            return False
        return self._uncut_prompt(record) is None

    def _uncut_prompt(self, record: Record) -> Prompt | None:
        """Return the whole prompt, or None if it has to be truncated."""
        max_tokens = self.limit.max_tokens
        if max_tokens is not None and self.formatter.overflows(record, max_tokens):
            self.limit.raise_unless_cutting(f"{len(self.formatter.text(record)):,} characters")
            return None
        prompt = self.formatter.prompt(record)
        if self.limit.allows(len(prompt.ids)):
            return prompt
        self.limit.raise_unless_cutting(f"{len(prompt.ids):,} tokens")
        return None

    def _surely_fits(self, record: Record) -> bool:
        """Return whether the bytes or the words of the prompt show that it is within the limit."""
        overhead = self._overhead(record)  # Even without a limit, this tries the template on each kind of dialogue.
        if self.limit.max_tokens is None:
            return True
        is_only_text = isinstance(record.prompt, str) or all(len(turn) == 2 for turn in record.prompt)
        if record.tools or not is_only_text:
            return False
        spare = self.limit.max_tokens - overhead
        text = text_of(record.prompt)
        if record.template:
            text *= len(placeholders(record.template))
        text += record.prefill + record.system
        if len(text.encode()) <= spare:  # A token holds at least one byte.
            return True
        if len(text) >= 16 * spare:  # It is unlikely to fit, so its words are not worth counting.
            return False
        estimate = sum(map(self._tokens_per_word.__getitem__, text.split(" ")))
        return 1.1 * estimate <= spare

    def _overhead(self, record: Record) -> int:
        """Return an upper bound on the tokens that templates add to a prompt with these turns."""
        prompt = record.prompt
        roles = None
        if not isinstance(prompt, str):
            roles = tuple([turn["role"] for turn in prompt])
        key = (roles, record.template, record.is_request, bool(record.system))
        if key not in self._overheads:
            stub: str | list[Message] = "a"
            if not isinstance(prompt, str):
                stub = [{**turn, "content": "a"} for turn in prompt]
            bare = replace(record, prompt=stub, prefill="", tools=(), system=record.system[:1], filled_template="")
            self._overheads[key] = len(self.formatter.prompt(bare).ids) + _BOUNDARY_TOKENS * len(stub)
        return self._overheads[key]


@dataclass(frozen=True, kw_only=True)
class TaskPrompt(Prompt):
    """The prompt of an episode with tools or an environment.

    Its `content` is the conversation as the chat template got it, with the tools on offer.

    Attributes:
        record: The record that it was made from.
        turn_format: Formats the turns that follow it.
        format: Makes the prompt of a changed record, within the same limit on its length.
    """

    record: Record = field(repr=False, compare=False)
    turn_format: TurnFormat = field(repr=False, compare=False)
    format: Callable[[Record], Prompt] = field(repr=False, compare=False)

    @property
    def task(self) -> str:
        """The name of its task, which is empty in a run that mixes no tasks."""
        return self.record.task or ""

    @property
    def conversation(self) -> Conversation:
        assert isinstance(self.content, Conversation)
        return self.content

    @property
    def row(self) -> dict[str, Any]:
        """The keywords that an environment's `reset` may ask for."""
        names = [name for name in (*self.record.columns, "ground_truth") if isinstance(name, str)]
        row = {name: self.columns[name] for name in names if name in self.columns}
        if self.task:
            row.pop(TASK_COLUMN, None)
        row.setdefault("prompt", self.content)
        return row

    def opened(self, opening: str, separator: str, images: Images) -> Prompt:
        """Return the prompt with the environment's opening text, and its images, at the end of the user's last turn."""
        turns = Conversation.of(self.record.prompt)
        prompt = self
        if opening:
            question = ""
            if turns and turns[-1]["role"] == "user":
                question = turns.pop()["content"]
            if question:
                question += separator
            turns.append({"role": "user", "content": question + self.turn_format.escape(opening)})
            prompt = self._reformatted(turns, images)
        require(has_prompt(turns), "it returned no text, and the row has no prompt.")
        unescaped = [turn | {"content": as_written(turn["content"])} for turn in prompt.conversation]
        plain = Prompt(**{member.name: getattr(self, member.name) for member in fields(Prompt)})
        return replace(
            plain,
            ids=prompt.ids,
            text=prompt.text,
            prefill=prompt.prefill,
            content=prompt.conversation.with_turns(unescaped),
            images=prompt.images and renewed(prompt.images),
        )

    def _reformatted(self, turns: Conversation, images: Images) -> "TaskPrompt":
        try:
            prompt = self.format(replace(self.record, prompt=turns, images={**self.record.images, **images}))
        except Dropped:
            raise UsageError("with its text, the prompt is too long.") from None
        assert isinstance(prompt, TaskPrompt)
        return prompt


class _Truncation:
    """Searches for the longest end of one prompt that fits a limit. A system message always stays."""

    def __init__(self, formatter: Formatter, record: Record, limit: int) -> None:
        self._formatter = formatter
        self._record = record
        self._limit = limit
        self._turns = Conversation.of(record.prompt)
        self._system: list[Message] = []
        if len(self._turns) > 1 and self._turns[0]["role"] in _SYSTEM_ROLES:
            self._system = self._turns[:1]

    def longest_that_fits(self) -> Record:
        starts = [index for index, turn in enumerate(self._turns) if turn["role"] == "user"]
        if not starts:
            starts = [len(self._system)]
        first_fitting = bisect_left(starts, True, key=self._fits)
        if first_fitting < len(starts):
            return self._shortened(starts[first_fitting])
        return self._cut_last_exchange(starts[-1])

    def _cut_last_exchange(self, start: int) -> Record:
        """Cut the last question and the tools' results after it to one length, so that the longest lose the most."""
        question, *later = self._turns[start:]
        results = [turn for turn in later if turn["role"] == "tool"]
        size = max(len(turn["content"]) for turn in [question, *results])
        searched = size
        if size >= LONG_TEXT:  # Only the end of a very long text is searched.
            searched = 4 * self._limit + 1
            while searched < size and self._fits(start, searched):
                searched *= 2
        fewest = max(0, size - searched)
        removed = bisect_left(range(size), True, fewest, key=lambda count: self._fits(start, size - count))
        require(
            removed < size,
            f"the prompt cannot be cut to {self._limit} tokens: its templates, system prompt, images and prefill fill "
            "them. Raise `max_prompt_tokens` or lower `max_new_tokens`.",
        )
        return self._shortened(start, size - removed)

    def _fits(self, start: int, characters: int | None = None) -> bool:
        candidate = self._shortened(start, characters)
        if self._formatter.overflows(candidate, self._limit):
            return False
        return len(self._formatter.prompt(candidate).ids) <= self._limit

    def _shortened(self, start: int, characters: int | None = None) -> Record:
        """Return the record from turn `start` on. That turn and tools' results keep only their last `characters`."""
        kept = []
        for index, turn in enumerate(self._turns[start:]):
            if characters and (index == 0 or turn["role"] == "tool"):
                turn = turn | {"content": sliced(turn["content"], slice(-characters, None))}
            kept.append(turn)
        if isinstance(self._record.prompt, str):
            return replace(self._record, prompt=kept[0]["content"])
        return replace(self._record, prompt=[*self._system, *kept])


class _TokensPerWord(dict[str, int]):
    """The token count of each word. Tokenizers do not merge across spaces, so these add up to the tokens of a text."""

    def __init__(self, formatter: Formatter) -> None:
        self.formatter = formatter
        self.seen_once: set[str] = set()

    def __missing__(self, word: str) -> int:
        if word in self.seen_once and len(self) < _MOST_COUNTED_WORDS:
            ids = encode_escaped(self.formatter.tokenizer, " " + self.formatter.escaper.text(word))
            return self.setdefault(word, max(1, len(ids)))
        if len(self.seen_once) > _MOST_WORDS_SEEN_ONCE:
            self.seen_once.clear()
        if len(word) <= _LONGEST_COUNTED_WORD:
            self.seen_once.add(word)
        # Most numbers and names never come again, and are not worth tokenising. Their bytes are an upper bound.
        return len(word.encode()) + 1


def require_length_options(name: str, max_tokens: int | None, overlong: str) -> None:
    """Check the options of a `LengthLimit`. `name` is that of the option which gives `max_tokens`."""
    require_choice("overlong", overlong, ("error", "drop", "cut"))
    if max_tokens is not None:
        require_count(name, max_tokens)


def describe_lost_parts(names: list[str]) -> str:
    """Return the message for a row with parts that the model would not see."""
    if names == [PARALLEL_CALLS]:
        return (
            f"the row comes with `{PARALLEL_CALLS}`, for which the model's template has no place. Set `chat_template` "
            f"to {WITH_TOOLS}, or write one call in each turn."
        )
    if any(name in _TOOL_PARTS for name in names):
        advice = f"Set `chat_template` to {WITH_TOOLS} or another that has one."
    elif "reasoning" in names:
        advice = "Turn thinking on in `chat_template_kwargs`, write it in <think> tags, or use a template that has one."
    else:
        advice = "Use a `chat_template` that has one."
    listed = ", ".join(f"`{name}`" for name in names)
    return (
        f"the row comes with {listed}, for which the model's template has no place. {advice} To train without it, "
        f"add {listing(names)} to `ignore`."
    )


def separator(before: str, after: str) -> str:
    """Return the space that goes between a plain-text prompt and its reply, or nothing if either already has one."""
    if before[-1:].strip() and after[:1].strip():
        return " "
    return ""


def _apply_template(record: Record, text: str) -> str:
    if record.template is None:
        return text
    return fill(record.template, lambda _: text)
