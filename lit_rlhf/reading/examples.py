"""Demonstrations, preference pairs and labelled texts, from the same sources and schemas as prompts."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from lit_rlhf.errors import UsageError, require, require_choice, require_count
from lit_rlhf.reading.formatting import Formatter, separator
from lit_rlhf.reading.records import Records
from lit_rlhf.reading.rows import error_at
from lit_rlhf.reading.schemas import Columns, Record
from lit_rlhf.reading.sources import as_sources
from lit_rlhf.text import decode, encode, encode_start, overflowing_start
from lit_rlhf.types import Message, Tokenizer

Example = TypeVar("Example")


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    ids: list[int]
    mask: list[bool]  # True where the assistant wrote the token, each turn's closing stop token included
    is_chat: bool = False  # whether a chat template wrote it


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


@dataclass(frozen=True, kw_only=True)
class Labelled:
    prompt: str | list[Message]  # the text to classify, or what `reply` answers
    reply: str | None
    label: Any  # as the data has it, so a table's labels are text
    columns: Mapping[str, Any]


class _Dropped(Exception):
    """A row that gives no example. Its message is the cause that it is counted under."""


def _print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


class ExampleReader:
    """Reads supervised data. The settings mean what `PromptDataModule`'s do, but for those below.

    Args:
        answer_column: The column of the reply to imitate or, for labelled texts, of the label.
        max_tokens: The longest prompt and reply together. `overlong="cut"` shortens prompts, and never a reply.
        report: Called with one summary line per source. Under a Trainer, pass `rank_zero_info`.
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
        report: Callable[[str], None] = _print_to_stderr,
    ) -> None:
        require_choice("overlong", overlong, ("error", "drop", "cut"))
        if max_tokens is not None:
            require_count("max_tokens", max_tokens)
        self.tokenizer, self.max_tokens, self.overlong = tokenizer, max_tokens, overlong
        self.num_dropped = 0  # rows, over every reading so far
        self._report = report
        self._columns = Columns(prompt_column, answer_column, template or None)
        self._formatter = Formatter(tokenizer, system_prompt, "", chat, chat_template, chat_template_kwargs or {})

    def demonstrations(self, data: object, stage: str = "train") -> list[Demonstration]:
        """One for each row, or for each reply where the template rewrites earlier turns. A bare text is all target."""
        return self._read(data, stage, "demonstrations", self._demonstrations, self._columns)

    def pairs(self, data: object, stage: str = "train") -> list[Pair]:
        """One for each `chosen` and `rejected`, and for every two ranked replies to an OpenAssistant message."""
        return self._read(data, stage, "pairs", self._pairs, self._columns)

    def labelled(self, data: object, stage: str = "train") -> list[Labelled]:
        """Texts with a `label`, `labels` or `score`. They are not tokenised: a classifier has its own input format."""
        return self._read(data, stage, "labelled texts", self._labelled, replace(self._columns, labelled=True))

    def _read(
        self, data: object, stage: str, kind: str, convert: Callable[[Record], list[Example]], columns: Columns
    ) -> list[Example]:
        require_choice("stage", stage, ("train", "validate", "test"))
        examples: list[Example] = []
        for source in as_sources(data):
            require(source.weight is None, f"`weight` mixes prompts only; the sources of {kind} are used whole.")
            records, before = Records(source, stage, columns), len(examples)
            schemas = {}
            for location, _, record in records:
                schemas[record.schema] = True
                try:
                    examples += convert(record)
                except _Dropped as cause:
                    records.stats.add(str(cause), location)
                except UsageError as error:
                    raise error_at(location, error) from None
            self.num_dropped += records.stats.num_dropped
            head = f"{len(examples) - before:,} {kind} from {source.name}, schema {' and '.join(schemas) or 'unknown'}"
            summary = "; ".join([head, *records.stats.notes()]) + "."
            require(len(examples) > before, summary)
            self._report(summary)
        return examples

    def _demonstrations(self, record: Record) -> list[Demonstration]:
        if record.reply is None and isinstance(record.prompt, str) and (record.schema == "text" or not record.columns):
            return [self._bare_text(record.prompt)]
        if not (record.reply or "").strip():
            raise _Dropped("dropped for lack of a reply, such as a `completion` or a closing assistant's message")
        found: list[Demonstration] = []
        for turn, reply in _replies(self._truncated(record, [str(record.reply)])):
            prompt_ids, (reply_ids,) = self._tokenise(turn, [reply])
            mask = found.pop().mask if found and prompt_ids[: len(found[-1].ids)] == found[-1].ids else []
            mask = mask + [False] * (len(prompt_ids) - len(mask)) + [True] * len(reply_ids)
            found.append(Demonstration(ids=prompt_ids + reply_ids, mask=mask, is_chat=self._formatter.uses_chat(turn)))
        return found

    def _bare_text(self, text: str) -> Demonstration:
        start = self.max_tokens and overflowing_start(self.tokenizer, text, self.max_tokens)
        ids = self._with_stop_token(encode_start(self.tokenizer, start or text))
        if self._exceeds(None if start else len(ids)):
            ids = ids[: self.max_tokens]  # no stop token: the text does not end here
        return Demonstration(ids=ids, mask=[index > 0 for index in range(len(ids))])

    def _pairs(self, record: Record) -> list[Pair]:
        texts = [(chosen, rejected) for chosen, rejected in record.pairs if chosen != rejected]
        if not texts:
            raise _Dropped("dropped for lack of differing `chosen` and `rejected` replies to one prompt")
        replies = list(dict.fromkeys(reply for pair in texts for reply in pair))
        record = self._truncated(record, replies)
        prompt_ids, reply_ids = self._tokenise(record, replies)
        ids = dict(zip(replies, reply_ids, strict=True))
        shared: dict[str, Any] = {"prompt": self._formatter.content(record), "columns": record.columns}
        shared["is_chat"] = self._formatter.uses_chat(record)
        return [
            Pair(prompt_ids=prompt_ids, chosen_ids=ids[a], rejected_ids=ids[b], chosen=a, rejected=b, **shared)
            for a, b in texts
        ]

    def _labelled(self, record: Record) -> list[Labelled]:
        if record.label is None or (isinstance(record.label, str) and not record.label.strip()):
            raise _Dropped("dropped for lack of a `label`, or of the `answer_column`")
        prompt = self._formatter.content(record)
        return [Labelled(prompt=prompt, reply=record.reply, label=record.label, columns=record.columns)]

    def _exceeds(self, tokens: int | None) -> bool:
        """Whether an example has to be truncated. Raises if it is too long and `overlong` is not "cut".

        None stands for too many tokens to count.
        """
        if self.max_tokens is None or (tokens is not None and tokens <= self.max_tokens):
            return False
        if self.overlong == "drop":
            raise _Dropped(f"dropped as over {self.max_tokens:,} tokens")
        require(
            self.overlong == "cut",
            f"the example has {f'{tokens:,}' if tokens else 'far more'} tokens, but `max_tokens` allows "
            f"{self.max_tokens:,}. Raise it, or set `overlong` to 'drop' or 'cut'.",
        )
        return True

    def _truncated(self, record: Record, replies: list[str]) -> Record:
        if self.max_tokens is None:
            return record
        if any(overflowing_start(self.tokenizer, reply, self.max_tokens) for reply in replies) and self._exceeds(None):
            return self._cut(record, 0)
        if self._formatter.overflows(record, self.max_tokens) and self._exceeds(None):
            record = self._cut(record, self.max_tokens)
        prompt_ids, reply_ids = self._tokenise(record, replies)
        longest = max(map(len, reply_ids))
        return self._cut(record, self.max_tokens - longest) if self._exceeds(len(prompt_ids) + longest) else record

    def _cut(self, record: Record, room: int) -> Record:
        try:
            return self._formatter.cut(record, room)
        except UsageError:
            raise _Dropped(f"dropped because the reply leaves the prompt none of {self.max_tokens:,} tokens") from None

    def _tokenise(self, record: Record, replies: list[str]) -> tuple[list[int], list[list[int]]]:
        prompt = self._formatter.prompt(record)
        reply_ids = []
        for reply in replies:
            tail = self._reply_text(record, prompt.text, reply)
            # In context where the prompt's ids allow it: SentencePiece opens a text of its own with a space.
            joined = self._formatter.ids(record, prompt.text + tail)
            in_context = joined[: len(prompt.ids)] == prompt.ids
            reply_ids.append(
                self._with_stop_token(joined[len(prompt.ids) :] if in_context else encode(self.tokenizer, tail))
            )
        return prompt.ids, reply_ids

    def _reply_text(self, record: Record, prompt: str, reply: str) -> str:
        if not self._formatter.uses_chat(record):
            return separator(prompt, reply) + reply if record.is_request and not record.prefill else reply
        whole = self._formatter.chat_text(record, record.prefill + reply)
        if whole.startswith(prompt):
            return whole[len(prompt) :].rstrip()  # the line break after the stop token is never sampled
        # The generation prompt holds something that a finished turn does not, such as an opening <think>.
        marker = "\ue000"
        return reply + self._formatter.chat_text(record, marker).rpartition(marker)[2].rstrip()

    def _with_stop_token(self, ids: list[int]) -> list[int]:
        """The ids with an EOS, unless a chat template has closed them with a special token of its own."""
        eos = self.tokenizer.eos_token_id
        unknown = getattr(self.tokenizer, "unk_token_id", None)
        closed = ids and (ids[-1] == eos or (ids[-1] != unknown and _is_special(self.tokenizer, ids[-1])))
        return ids if closed or eos is None else [*ids, eos]


def _is_special(tokenizer: Tokenizer, token: int) -> bool:
    return not decode(tokenizer, [token]) and bool(decode(tokenizer, [token], keep_special=True))


def _replies(record: Record) -> Iterator[tuple[Record, str]]:
    """Each reply to imitate, with the record whose prompt it answers."""
    if record.imitate_history and isinstance(record.prompt, list):
        for index, turn in enumerate(record.prompt):
            asked = index > 0 and record.prompt[index - 1]["role"] in ("user", "tool")
            if turn["role"] == "assistant" and asked and turn["content"].strip() and "tool_calls" not in turn:
                yield replace(record, prompt=record.prompt[:index]), turn["content"]
    yield record, str(record.reply)
