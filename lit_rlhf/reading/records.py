"""A source as records: the one way in, for prompts, demonstrations and pairs alike."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lit_rlhf.errors import UsageError, require
from lit_rlhf.reading.dialogues import text_of
from lit_rlhf.reading.oasst import is_oasst, prompter_turns
from lit_rlhf.reading.parser import RowParser
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.row_images import NO_IMAGE, image_columns
from lit_rlhf.reading.rows import MAX_RECORD_CHARS, Location, ReadStats, Rows, error_at, listing, too_large
from lit_rlhf.reading.schemas import Columns
from lit_rlhf.reading.sources import Source, as_sources, open_source, stream_of
from lit_rlhf.reading.streams import Block
from lit_rlhf.reading.unread import require_nothing_unseen
from lit_rlhf.types import Message

TASK_COLUMN = "environment"  # as in TRL
_UNREAD_BY_PROMPTS = "only rewards get the columns {}"
_UNREAD_BY_EXAMPLES = "the columns {} are not read"
_MIXED_FORMATS = (
    "this row is a plain text, but the rows with images are questions, and would get the chat template. Set `chat` to "
    "true or false for all of them."
)


class Records:
    """One pass over a source. Rows without a prompt are counted in `stats`, and broken ones raise."""

    def __init__(self, source: Source, stage: str, columns: Columns) -> None:
        columns = _with_own_settings(source, columns)
        self.stats, self.parser = ReadStats(), RowParser(columns)
        rows, self.dataset = open_source(
            source,
            stage,
            self.stats,
            names=columns.header_names(),
            by_position=columns.by_position,
            images=image_columns(columns.processor, columns.ignore),
        )
        self._columns = columns
        self._note_of_unread = _UNREAD_BY_EXAMPLES if columns.wants_replies else _UNREAD_BY_PROMPTS
        head = list(islice(rows, 1))
        self._rows: Rows = chain(head, rows)
        if head and is_oasst(head[0][1]) and columns.prompt_column is None:
            require(
                not isinstance(source.path, Block), "OpenAssistant's trees are joined in memory, and cannot stream."
            )
            self._rows, self.dataset = prompter_turns(self._rows, self.stats), None

    def __iter__(self) -> Iterator[tuple[Location, Any, Record]]:
        unread: dict[Hashable, None] = {}
        has_images = False
        first_plain: Location | None = None  # of a row that would get no chat template
        for location, row in self._rows:
            record = read_row(self.parser, location, row)
            if record.unread:
                self._check_unread(location, record)
                unread |= {key: None for key in record.unread if key not in unread and row.get(key) is not None}
            for remark in record.remarks:
                self.stats.add(remark, location)
            if (has_images := has_images or bool(record.images)) and NO_IMAGE in self.stats.first:
                raise error_at(self.stats.first[NO_IMAGE], f"the row comes {NO_IMAGE}, though others have theirs.")
            if self._columns.processor and not self._columns.is_chat_settled:
                if not (record.is_request or record.system or record.schema == "text"):
                    first_plain = first_plain or location
                if has_images and first_plain:
                    raise error_at(first_plain, _MIXED_FORMATS)
            if has_prompt(record.prompt) or not record.needs_prompt:
                yield location, row, record
            else:
                self.stats.add("dropped for an empty prompt", location)
        if unread:
            self.stats.remarks.append(self._note_of_unread.format(listing(unread)))

    def _check_unread(self, location: Location, record: Record) -> None:
        try:
            if record.prompt:
                require_nothing_unseen(record, self._columns.purpose, self._columns.reward_columns)
        except UsageError as error:
            raise error_at(location, error) from None


def _with_own_settings(source: Source, columns: Columns) -> Columns:
    own = {name: getattr(source, name) for name in ("prompt_column", "answer_column", "template", "label")}
    return replace(columns, **{name: value for name, value in own.items() if value not in (None, "")})


def training_stream(data: object, columns: Columns, *, val_share: float) -> Source | None:
    """None unless the data to train on is a stream."""
    columns = _with_own_settings(as_sources(data)[0], columns)
    stream = stream_of(data, names=columns.header_names(), by_position=columns.by_position)
    require(not (stream and val_share), "A stream cannot be split by `val_share`: give the held-out data apart.")
    return stream


def has_prompt(prompt: str | list[Message]) -> bool:
    if isinstance(prompt, str):
        return bool(prompt.strip())
    return bool(prompt) and (
        prompt[-1]["role"] == "tool" or "tool_calls" in prompt[-1] or bool(prompt[-1]["content"].strip())
    )


def read_row(parser: RowParser, location: Location, row: object) -> Record:
    try:
        record = parser(row, location[0])
    except UsageError as error:
        raise error_at(location, error) from None
    text = text_of(record.prompt)
    if len(text) > MAX_RECORD_CHARS:
        raise too_large(location)
    if parser.wants_replies:
        text += "".join(map(text_of, [record.reply or [], *(rejected for _, rejected in record.pairs)]))
    try:
        (text + record.system).encode()  # no tokenizer takes a lone surrogate, which JSON can spell
    except UnicodeEncodeError as error:
        raise error_at(location, f"the row holds {text[error.start]!a}, which is half of a character.") from None
    return record
