"""Demonstrations, preference pairs and labelled texts, from the same sources and schemas as prompts."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from lit_rlhf.chat.conversation import Conversation, as_text, is_trained, transcript
from lit_rlhf.chat.template import template_text
from lit_rlhf.core.errors import UsageError, require, require_choice, require_count
from lit_rlhf.core.images import Placed
from lit_rlhf.core.text import encode_start, overflowing_start
from lit_rlhf.formats.rows import error_at, ignored_names
from lit_rlhf.formats.sources import as_sources
from lit_rlhf.formats.streams import Block
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.formatting import Formatter
from lit_rlhf.reading.pools import RowStore
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import Records
from lit_rlhf.reading.replies import Dropped, ReplyTokeniser
from lit_rlhf.reading.schemas import Columns, Purpose
from lit_rlhf.types import Message, Tokenizer

Example = TypeVar("Example")
_UNFINISHED = {  # by column, as `predict` and the APIs write them
    "truncated": ("true", "1"),
    "ended": ("fault", "max_tokens"),
    "finish_reason": ("length", "content_filter"),
    "done_reason": ("length",),
    "stop_reason": ("max_tokens",),
}
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "desirable", "good", "positive", "chosen", "correct"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "undesirable", "bad", "negative", "rejected", "incorrect"), False),
}


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    ids: list[int]
    mask: list[bool]  # True where the assistant wrote the token, each turn's closing stop token included
    is_chat: bool = False  # whether a chat template wrote it
    images: Placed = ()


@dataclass(frozen=True, kw_only=True)
class Pair:
    prompt_ids: list[int]  # the very ids that the policy reads when it samples
    chosen_ids: list[int]  # the reply alone, with its closing stop token
    rejected_ids: list[int]
    prompt: str | list[Message]  # as rewards get it
    chosen: str
    rejected: str
    columns: Mapping[str, Any]
    is_chat: bool = False
    masks: tuple[list[bool], list[bool]] | None = None  # of each reply, if it holds tokens that are not trained
    turns: tuple[list[Message], ...] = ()  # the replies that `chosen` and `rejected` spell
    images: tuple[Placed, ...] = ()  # for each reply, in the prompt and itself


@dataclass(frozen=True, kw_only=True)
class Labelled:
    prompt: str | list[Message]  # the text to classify, or what `reply` answers
    reply: str | None
    label: Any  # as the data has it, so a table's labels are text
    columns: Mapping[str, Any]
    label_index: int | None = None  # where `label` is the name of a `ClassLabel`


@dataclass(frozen=True, kw_only=True)
class Rated:
    prompt_ids: list[int]
    ids: list[int]  # the reply alone, with its closing stop token
    mask: list[bool]  # True where the assistant wrote the token
    desirable: bool
    prompt: str | list[Message]
    is_chat: bool = False
    images: Placed = ()


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


class ExampleReader:
    """Reads supervised data. The settings mean what `PromptDataModule`'s do, but for those below.

    Args:
        answer_column: The column of the reply to imitate or, for labelled texts, of the label.
        max_tokens: The longest prompt and reply together. `overlong="cut"` shortens prompts, and never a reply.
        report: Called with one summary line per source. Under a Trainer, pass `rank_zero_info`.
        processor: To read images, a module's `networks.processor`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        prompt_column: int | str | None = None,
        answer_column: int | str | None = None,
        template: str = "",
        system_prompt: str = "",
        chat: bool | None = None,
        chat_template: str = "",
        chat_template_kwargs: dict[str, Any] | None = None,
        max_tokens: int | None = None,
        overlong: str = "error",
        ignore: Sequence[str] | None = None,
        report: Callable[[str], None] = _print_to_stderr,
        processor: Processor | None = None,
    ) -> None:
        require_choice("overlong", overlong, ("error", "drop", "cut"))
        if max_tokens is not None:
            require_count("max_tokens", max_tokens)
        self.tokenizer, self.max_tokens, self.overlong = tokenizer, max_tokens, overlong
        self.num_dropped = 0  # rows, over every reading so far
        self._report = report
        ignored, chat_template = ignored_names(ignore), template_text(chat_template)
        self._columns = Columns(
            prompt_column,
            answer_column,
            template or None,
            ignore=ignored,
            processor=processor,
            is_chat_settled=chat is not None or bool(chat_template or system_prompt),
        )
        self._formatter = Formatter(
            tokenizer, system_prompt, "", chat, chat_template, chat_template_kwargs or {}, ignored, processor
        )
        self._replies = ReplyTokeniser(self._formatter, max_tokens, overlong)

    def demonstrations(self, data: object, stage: str = "train") -> list[Demonstration]:
        """One for each row, or for each reply where the template rewrites earlier turns. A bare text is all target."""
        return self._read(data, stage, "demonstrations", self._demonstrations)

    def pairs(self, data: object, stage: str = "train", *, tokenised: bool = True) -> list[Pair]:
        """One for each `chosen` and `rejected`, and for every two ranked replies to an OpenAssistant message.

        Unless they are `tokenised`, their ids are empty: a classifier has its own input format.
        """
        return self._read(data, stage, "pairs", self._pairs if tokenised else self._bare_pairs)

    def labelled(self, data: object, stage: str = "train") -> list[Labelled]:
        """Texts with a `label`, `labels` or `score`. They are not tokenised: a classifier has its own input format."""
        return self._read(data, stage, "labels", self._labelled)

    def rated(self, data: object, stage: str = "train") -> list[Rated]:
        """Replies with a true or false `label`. Of a `chosen` and a `rejected` one, the first is desirable."""
        return self._read(data, stage, "ratings", self._rated)

    def _read(
        self, data: object, stage: str, purpose: Purpose, convert: Callable[[Record], list[Example]]
    ) -> list[Example]:
        kind = {"labels": "labelled texts", "ratings": "labelled replies"}.get(purpose, purpose)
        columns = replace(self._columns, purpose=purpose)
        require_choice("stage", stage, ("train", "validate", "test"))
        examples: list[Example] = []
        for source in as_sources(data):
            require(source.weight is None, f"`weight` mixes prompts only; the sources of {kind} are used whole.")
            records, before = Records(source, stage, columns), len(examples)
            schemas, store = {}, RowStore(records)
            for location, row, record in records:
                store.let_go_of_images(location, row, record)
                schemas[record.schema] = True
                try:
                    self._replies.remarks = {}
                    examples += convert(record)
                    for remark in self._replies.remarks:
                        records.stats.add(remark, location, _size(record) if remark.startswith("cut to") else None)
                except Dropped as cause:
                    records.stats.add(str(cause), location, _size(record) if "tokens" in str(cause) else None)
                except UsageError as error:
                    raise error_at(location, error) from None
            self.num_dropped += records.stats.num_dropped
            head = f"{len(examples) - before:,} {kind} from {source.name}, schema {' and '.join(schemas) or 'unknown'}"
            summary = "; ".join([head, *records.stats.notes()]) + "."
            block = source.path if isinstance(source.path, Block) else None
            require(len(examples) > before or block, summary)
            if block is None or block.has_news([*records.stats.counts, *records.stats.remarks]):
                self._report(summary)
        return examples

    def _demonstrations(self, record: Record) -> list[Demonstration]:
        is_bare = record.reply is None and not record.images and (record.schema == "text" or not record.columns)
        if is_bare and isinstance(record.prompt, str):
            require(not record.system, "a bare text has no place for a system prompt. Add its column to `ignore`.")
            return [self._bare_text(record.prompt)]
        *earlier, last = self._finished_reply(record)
        if earlier:
            prompt = [
                turn if record.imitate_history else turn | {"weight": 0} for turn in Conversation.of(record.prompt)
            ]
            record = replace(record, prompt=[*prompt, *earlier], imitate_history=True)
        if not (replies := list(_replies(record, last))):
            raise Dropped("dropped because every reply has a `weight` of 0")
        opening = takewhile(lambda turn: turn["role"] not in ("user", "tool"), Conversation.of(record.prompt))
        if record.imitate_history and any(map(is_trained, opening)):
            self._replies.remarks["with a turn of the assistant before any question, which is read and not trained"] = (
                None
            )
        record, last = replies[-1]  # what follows the last trained turn must not take its room
        found: list[Demonstration] = []
        for asked, turn in _replies(self._replies.truncated(record, [[last]]), last):
            read, reply_ids = self._replies.tokenise(asked, turn)
            if self.max_tokens and len(read.ids + reply_ids) > self.max_tokens:  # later turns lack its reasoning
                read, reply_ids = self._replies.tokenise(self._replies.truncated(asked, [[turn]]), turn)
            mask = found.pop().mask if found and read.ids[: len(found[-1].ids)] == found[-1].ids else []
            mask = mask + [False] * (len(read.ids) - len(mask)) + [True] * len(reply_ids)
            is_chat = self._formatter.uses_chat(asked)
            found.append(Demonstration(ids=read.ids + reply_ids, mask=mask, is_chat=is_chat, images=read.images))
        return found

    def _finished_reply(self, record: Record) -> list[Message]:
        """Return the reply, unless the row says that it was cut off. The model would learn to stop there."""
        reply = _reply(record)
        for name, unfinished in _UNFINISHED.items():
            value = reply[-1].get(name) or record.columns.get(name)
            if str(value).casefold() in unfinished and name not in self._formatter.ignore:
                raise Dropped(f"dropped because `{name}` says that the reply is unfinished")
        return reply

    def _bare_text(self, text: str) -> Demonstration:
        start = self.max_tokens and overflowing_start(self.tokenizer, text, self.max_tokens)
        ids = self._replies.with_stop_token(encode_start(self.tokenizer, start or text))
        if self._replies.exceeds(None if start else len(ids)):
            ids = ids[: self.max_tokens]  # no stop token: the text does not end here
        return Demonstration(ids=ids, mask=[index > 0 for index in range(len(ids))])

    def _bare_pairs(self, record: Record) -> list[Pair]:
        pair = partial(
            Pair,
            prompt_ids=[],
            chosen_ids=[],
            rejected_ids=[],
            prompt=self._formatter.content(record),
            columns=record.columns,
        )
        found = [pair(chosen=transcript(a), rejected=transcript(b), turns=(a, b)) for a, b in record.pairs if a != b]
        if not found:
            raise Dropped("dropped for lack of differing `chosen` and `rejected` replies to one prompt")
        return found

    def _pairs(self, record: Record) -> list[Pair]:
        replies = {repr(reply): reply for pair in self._bare_pairs(record) for reply in pair.turns}
        record = self._replies.truncated(record, list(replies.values()))
        tokenised = {key: self._replies.continuation(record, reply) for key, reply in replies.items()}
        shared: dict[str, Any] = {"prompt_ids": self._replies.prompt(record).ids}
        found = []
        for pair in self._bare_pairs(record):
            (chosen, rejected), masks, shared["images"] = zip(
                *(tokenised[repr(each)] for each in pair.turns), strict=True
            )
            shared["masks"] = None if all(map(all, masks)) else masks
            found.append(
                replace(
                    pair, chosen_ids=chosen, rejected_ids=rejected, is_chat=self._formatter.uses_chat(record), **shared
                )
            )
        return found

    def _labelled(self, record: Record) -> list[Labelled]:
        label, prompt = _label(record), self._formatter.content(record)
        return [
            Labelled(
                prompt=prompt,
                reply=transcript(record.reply) if record.reply else None,
                label=label,
                label_index=record.label_index,
                columns=record.columns,
            )
        ]

    def _rated(self, record: Record) -> list[Rated]:
        if record.pairs:
            sides = (zip(pair.turns, (True, False), strict=True) for pair in self._bare_pairs(record))
            replies = [each for side in sides for each in side]
        else:
            replies = [(self._finished_reply(record), _truth(_label(record)))]
        content, record = (
            self._formatter.content(record),
            self._replies.truncated(record, [turns for turns, _ in replies]),
        )
        shared: dict[str, Any] = {"prompt": content, "is_chat": self._formatter.uses_chat(record)}
        shared["prompt_ids"] = self._replies.prompt(record).ids
        tokenised = [(*self._replies.continuation(record, turns), desirable) for turns, desirable in replies]
        if not all(any(mask) for _, mask, *_ in tokenised):
            raise Dropped("dropped because every reply has a `weight` of 0")
        return [
            Rated(ids=ids, mask=mask, images=images, desirable=desirable, **shared)
            for ids, mask, images, desirable in tokenised
        ]


def _reply(record: Record) -> list[Message]:
    if not record.reply or not any(as_text(turn).strip() for turn in record.reply):
        raise Dropped("dropped for lack of a reply, such as a `completion`, an `answer_column` or an assistant's turn")
    return record.reply


def _label(record: Record) -> Any:
    if record.label is None or (isinstance(record.label, str) and not record.label.strip()):
        raise Dropped("dropped for lack of a `label`, or of the `answer_column`")
    return record.label


def _truth(label: object) -> bool:
    """A table holds its labels as text."""
    text = str(label.item() if hasattr(label, "item") else label).strip().casefold()
    require(
        text in _TRUTHS, f"the label must be true or false, 1 or 0, or desirable or undesirable, not {label!r:.40}."
    )
    return _TRUTHS[text]


def _size(record: Record) -> int:
    return len(transcript([*Conversation.of(record.prompt), *(record.reply or ())]))


def _replies(record: Record, last: Message) -> Iterator[tuple[Record, Message]]:
    """Each turn to imitate, with the record whose prompt it answers."""
    if record.imitate_history and isinstance(record.prompt, list):
        for index, turn in enumerate(record.prompt):
            is_asked = any(each["role"] in ("user", "tool") for each in record.prompt[:index])
            if is_asked and is_trained(turn):
                yield replace(record, prompt=record.prompt[:index]), turn
    if last.get("weight", 1):
        yield record, last
