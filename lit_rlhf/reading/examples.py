"""Reads demonstrations, preference pairs and labelled texts, from the same sources and schemas as prompts."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar

from lit_rlhf.chat.conversation import Conversation, as_text, is_trained, transcript
from lit_rlhf.chat.template import template_text
from lit_rlhf.core.errors import require, require_choice
from lit_rlhf.core.images import Placed
from lit_rlhf.formats.rows import Location, ignored_names
from lit_rlhf.formats.sources import Source, as_sources
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.columns import Purpose
from lit_rlhf.reading.formatting import Formatter, LengthLimit, PromptFormat, require_length_options
from lit_rlhf.reading.pools import RowStore
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import Dropped, Records
from lit_rlhf.reading.replies import ReplyTokeniser
from lit_rlhf.types import Message, Tokenizer

Example = TypeVar("Example")

# These values say that a reply was cut off. They are listed by column, as `predict` and the APIs write them.
_UNFINISHED = {
    "truncated": ("true", "1"),
    "ended": ("fault", "max_tokens"),
    "finish_reason": ("length", "content_filter"),
    "done_reason": ("length",),
    "stop_reason": ("max_tokens",),
}
_DESIRABLE = ("true", "yes", "1", "1.0", "desirable", "good", "positive", "chosen", "correct")
_UNDESIRABLE = ("false", "no", "0", "0.0", "undesirable", "bad", "negative", "rejected", "incorrect")
_NOUNS = {
    "demonstrations": "demonstrations",
    "pairs": "pairs",
    "labels": "labelled texts",
    "ratings": "labelled replies",
}
_ASKING_ROLES = ("user", "tool")  # The assistant replies to these.
_NO_TRAINED_REPLY = "dropped because every reply has a `weight` of 0"
_UNASKED_TURN = "with a turn of the assistant before any question, which is read and not trained"


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    """A text or a dialogue to imitate.

    Attributes:
        ids: The tokens of the prompt and the replies.
        mask: True where the assistant wrote the token, including the stop token that closes each turn.
        is_chat: Whether a chat template formatted it.
        images: Its images, with their places in `ids`.
    """

    ids: list[int]
    mask: list[bool]
    is_chat: bool = False
    images: Placed = ()


@dataclass(frozen=True, kw_only=True)
class Pair:
    """A chosen and a rejected reply to one prompt.

    Attributes:
        prompt_ids: The same ids that the policy reads when it samples.
        chosen_ids: The chosen reply alone, with its closing stop token.
        rejected_ids: The rejected reply, likewise.
        prompt: The prompt as rewards get it.
        chosen: The text of the chosen reply.
        rejected: The text of the rejected reply.
        columns: The row's columns.
        is_chat: Whether a chat template formatted it.
        masks: The action mask of each reply, or None if every token of both is trained.
        turns: The two replies as messages.
        images: For each reply, the images in the prompt and in that reply.
    """

    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]
    prompt: str | list[Message]
    chosen: str
    rejected: str
    columns: Mapping[str, Any]
    is_chat: bool = False
    masks: tuple[list[bool], list[bool]] | None = None
    turns: tuple[list[Message], ...] = ()
    images: tuple[Placed, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Labelled:
    """A text with a class or a score.

    Attributes:
        prompt: The text to classify, or the prompt that `reply` answers.
        reply: The reply, if the row has one.
        label: The label as the data has it, so a table's labels are text.
        columns: The row's columns.
        label_index: The index of `label`, if that is the name of a `ClassLabel`.
    """

    prompt: str | list[Message]
    reply: str | None
    label: Any
    columns: Mapping[str, Any]
    label_index: int | None = None


@dataclass(frozen=True, kw_only=True)
class Rated:
    """A reply that is labelled as desirable or undesirable.

    Attributes:
        prompt_ids: The same ids that the policy reads when it samples.
        ids: The reply alone, with its closing stop token.
        mask: True where the assistant wrote the token.
        desirable: The label.
        prompt: The prompt as rewards get it.
        is_chat: Whether a chat template formatted it.
        images: The images in the prompt and in the reply.
    """

    prompt_ids: list[int]
    ids: list[int]
    mask: list[bool]
    desirable: bool
    prompt: str | list[Message]
    is_chat: bool = False
    images: Placed = ()


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


class ExampleReader:
    """Reads supervised data. Its options mean what those of `ExampleDataModule` do.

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
        require_length_options("max_tokens", max_tokens, overlong)
        prompt_format = PromptFormat(
            prompt_column=prompt_column,
            answer_column=answer_column,
            template=template,
            system_prompt=system_prompt,
            chat=chat,
            chat_template=template_text(chat_template),
            chat_template_kwargs=chat_template_kwargs or {},
            ignore=ignored_names(ignore),
        )
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        self.overlong = overlong
        self._report = report
        self._columns = prompt_format.columns(processor)
        self._formatter = Formatter(tokenizer, prompt_format, processor)
        self._replies = ReplyTokeniser(self._formatter, LengthLimit.for_examples(max_tokens, overlong))

    def demonstrations(self, data: object, stage: str = "train") -> list[Demonstration]:
        """Return one demonstration for each row, or for each reply if the chat template rewrites earlier turns.

        A text without a reply is trained on as a whole.
        """
        return self._read(data, stage, "demonstrations", self._demonstrations)

    def pairs(self, data: object, stage: str = "train", *, tokenised: bool = True) -> list[Pair]:
        """Return a pair for each `chosen` and `rejected`, and for every two ranked replies in OpenAssistant's data.

        Unless they are `tokenised`, their ids are empty: a classifier has its own input format.
        """
        if tokenised:
            return self._read(data, stage, "pairs", self._pairs)
        return self._read(data, stage, "pairs", self._untokenised_pairs)

    def labelled(self, data: object, stage: str = "train") -> list[Labelled]:
        """Return the texts that have a `label`, `labels` or `score`.

        They are not tokenised: a classifier has its own input format.
        """
        return self._read(data, stage, "labels", self._labelled)

    def rated(self, data: object, stage: str = "train") -> list[Rated]:
        """Return the replies that have a true or false `label`. Of a pair, the `chosen` reply is the desirable one."""
        return self._read(data, stage, "ratings", self._rated)

    def _read(
        self, data: object, stage: str, purpose: Purpose, convert: Callable[[Record], list[Example]]
    ) -> list[Example]:
        require_choice("stage", stage, ("train", "validate", "test"))
        examples: list[Example] = []
        for source in as_sources(data):
            examples += self._read_source(source, stage, purpose, convert)
        return examples

    def _read_source(
        self, source: Source, stage: str, purpose: Purpose, convert: Callable[[Record], list[Example]]
    ) -> list[Example]:
        """Convert each record of a source to its examples, and report a summary."""
        noun = _NOUNS[purpose]
        require(source.weight is None, f"`weight` mixes prompts only; the sources of {noun} are used whole.")
        records = Records(source, stage, replace(self._columns, purpose=purpose))
        store = RowStore(records)
        examples: list[Example] = []
        schemas: dict[str, None] = {}

        def add(location: Location, row: object, record: Record) -> None:
            store.release_images(location, row, record)
            schemas[record.schema] = None
            self._replies.remarks.clear()
            examples.extend(convert(record))
            for remark in self._replies.remarks:
                if remark.startswith("cut to"):
                    records.count_with_size(remark, location, record)
                else:
                    records.stats.add(remark, location)

        records.for_each(add)
        heading = f"{len(examples):,} {noun} from {source.name}, schema {' and '.join(schemas) or 'unknown'}"
        summary = "; ".join([heading, *records.stats.notes()]) + "."
        require(examples or records.is_stream_block, summary)
        if records.needs_report():
            self._report(summary)
        return examples

    def _demonstrations(self, record: Record) -> list[Demonstration]:
        is_bare = record.reply is None and not record.images and (record.schema == "text" or not record.columns)
        if is_bare and isinstance(record.prompt, str):
            require(not record.system, "a bare text has no place for a system prompt. Add its column to `ignore`.")
            ids = self._replies.bare_text(record.prompt)
            return [Demonstration(ids=ids, mask=[index > 0 for index in range(len(ids))])]
        *earlier, last = self._finished_reply(record)
        if earlier:
            record = _with_turns_in_prompt(record, earlier)
        trained = list(_trained_turns(record, last))
        if not trained:
            raise Dropped(_NO_TRAINED_REPLY)
        if _has_unasked_turn(record):
            self._replies.remarks[_UNASKED_TURN] = None
        record, last = trained[-1]  # What follows the last trained turn must not take up its room.
        record = self._replies.truncated(record, [[last]])
        return self._tokenised_turns(record, last)

    def _tokenised_turns(self, record: Record, last: Message) -> list[Demonstration]:
        """Tokenise each trained turn after its own prompt. Turns share a sequence while each extends the one before."""
        demonstrations: list[Demonstration] = []
        for context, turn in _trained_turns(record, last):
            prompt, reply_ids = self._replies.tokenise(context, turn)
            # The whole dialogue was measured without this turn's reasoning, if the template drops it in later turns.
            if not self._replies.limit.allows(len(prompt.ids) + len(reply_ids)):
                prompt, reply_ids = self._replies.tokenise(self._replies.truncated(context, [[turn]]), turn)
            mask: list[bool] = []
            if demonstrations and _starts_with(prompt.ids, demonstrations[-1].ids):
                mask += demonstrations.pop().mask
            mask += [False] * (len(prompt.ids) - len(mask))
            mask += [True] * len(reply_ids)
            is_chat = self._formatter.uses_chat(context)
            ids = prompt.ids + reply_ids
            demonstrations.append(Demonstration(ids=ids, mask=mask, is_chat=is_chat, images=prompt.images))
        return demonstrations

    def _finished_reply(self, record: Record) -> list[Message]:
        """Return the reply, unless the row says that it was cut off. The model would learn to stop there."""
        reply = record.reply
        if not reply or not any(as_text(turn).strip() for turn in reply):
            raise Dropped(
                "dropped for lack of a reply, such as a `completion`, an `answer_column` or an assistant's turn"
            )
        for name, unfinished in _UNFINISHED.items():
            value = reply[-1].get(name) or record.columns.get(name)
            if str(value).casefold() in unfinished and name not in self._formatter.ignore:
                raise Dropped(f"dropped because `{name}` says that the reply is unfinished")
        return reply

    def _untokenised_pairs(self, record: Record) -> list[Pair]:
        prompt = self._formatter.content(record)
        return [
            Pair(
                prompt_ids=[],
                chosen_ids=[],
                rejected_ids=[],
                prompt=prompt,
                chosen=transcript(chosen),
                rejected=transcript(rejected),
                columns=record.columns,
                turns=(chosen, rejected),
            )
            for chosen, rejected in _differing_pairs(record)
        ]

    def _pairs(self, record: Record) -> list[Pair]:
        replies = {}  # A ranked reply is part of several pairs, and is tokenised once.
        for chosen_turns, rejected_turns in _differing_pairs(record):
            replies[repr(chosen_turns)] = chosen_turns
            replies[repr(rejected_turns)] = rejected_turns
        record = self._replies.truncated(record, list(replies.values()))
        continuations = {key: self._replies.continuation(record, reply) for key, reply in replies.items()}
        prompt_ids = self._replies.prompt(record).ids
        pairs = []
        for pair in self._untokenised_pairs(record):
            chosen, rejected = [continuations[repr(turns)] for turns in pair.turns]
            masks = None
            if not all(chosen.mask) or not all(rejected.mask):
                masks = (chosen.mask, rejected.mask)
            tokenised = replace(
                pair,
                prompt_ids=prompt_ids,
                chosen_ids=chosen.ids,
                rejected_ids=rejected.ids,
                is_chat=self._formatter.uses_chat(record),
                masks=masks,
                images=(chosen.images, rejected.images),
            )
            pairs.append(tokenised)
        return pairs

    def _labelled(self, record: Record) -> list[Labelled]:
        label = _label(record)
        prompt = self._formatter.content(record)
        reply = transcript(record.reply) if record.reply else None
        return [
            Labelled(prompt=prompt, reply=reply, label=label, label_index=record.label_index, columns=record.columns)
        ]

    def _rated(self, record: Record) -> list[Rated]:
        ratings = self._ratings(record)
        prompt = self._formatter.content(record)
        record = self._replies.truncated(record, [turns for turns, _ in ratings])
        prompt_ids = self._replies.prompt(record).ids
        examples = []
        for turns, desirable in ratings:
            reply = self._replies.continuation(record, turns)
            example = Rated(
                prompt_ids=prompt_ids,
                ids=reply.ids,
                mask=reply.mask,
                desirable=desirable,
                prompt=prompt,
                is_chat=self._formatter.uses_chat(record),
                images=reply.images,
            )
            examples.append(example)
        if not all(any(example.mask) for example in examples):
            raise Dropped(_NO_TRAINED_REPLY)
        return examples

    def _ratings(self, record: Record) -> list[tuple[list[Message], bool]]:
        """Return each of the record's replies, with whether it is desirable."""
        if not record.pairs:
            return [(self._finished_reply(record), _is_desirable(_label(record)))]
        ratings = []
        for chosen, rejected in _differing_pairs(record):
            ratings += [(chosen, True), (rejected, False)]
        return ratings


def _with_turns_in_prompt(record: Record, turns: list[Message]) -> Record:
    """Return the record with these first turns of its reply at the end of its prompt, where they are still trained."""
    history: list[Message] = Conversation.of(record.prompt)
    if not record.imitate_history:
        history = [turn | {"weight": 0} for turn in history]
    return replace(record, prompt=[*history, *turns], imitate_history=True)


def _trained_turns(record: Record, last: Message) -> Iterator[tuple[Record, Message]]:
    """Yield each turn to imitate, with the record whose prompt it answers. `last` answers the whole prompt."""
    if record.imitate_history and isinstance(record.prompt, list):
        was_asked = False
        for index, turn in enumerate(record.prompt):
            if was_asked and is_trained(turn):
                yield replace(record, prompt=record.prompt[:index]), turn
            was_asked = was_asked or turn["role"] in _ASKING_ROLES
    if last.get("weight", 1):
        yield record, last


def _has_unasked_turn(record: Record) -> bool:
    """Return whether a turn of the assistant would be imitated, were it not before the first question."""
    opening = takewhile(lambda turn: turn["role"] not in _ASKING_ROLES, Conversation.of(record.prompt))
    return record.imitate_history and any(map(is_trained, opening))


def _starts_with(ids: list[int], prefix: list[int]) -> bool:
    return ids[: len(prefix)] == prefix


def _differing_pairs(record: Record) -> list[tuple[list[Message], list[Message]]]:
    """Return the record's pairs whose two replies differ. Drop the row if it has none."""
    pairs = [(chosen, rejected) for chosen, rejected in record.pairs if chosen != rejected]
    if not pairs:
        raise Dropped("dropped for lack of differing `chosen` and `rejected` replies to one prompt")
    return pairs


def _label(record: Record) -> Any:
    """Return the record's label. Drop the row if it has none."""
    if record.label is None or (isinstance(record.label, str) and not record.label.strip()):
        raise Dropped("dropped for lack of a `label`, or of the `answer_column`")
    return record.label


def _is_desirable(label: object) -> bool:
    """Read a label as true or false. It is compared as text, because that is how a table holds it."""
    value = label.item() if hasattr(label, "item") else label
    text = str(value).strip().casefold()
    require(
        text in _DESIRABLE or text in _UNDESIRABLE,
        f"the label must be true or false, 1 or 0, or desirable or undesirable, not {label!r:.40}.",
    )
    return text in _DESIRABLE
