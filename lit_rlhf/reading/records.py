"""A source as records: the one way in, for prompts, demonstrations and pairs alike."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

from lit_rlhf.chat.dialogues import text_of
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.oasst import is_oasst, prompter_turns
from lit_rlhf.formats.rows import (
    MAX_RECORD_CHARS,
    AnnotatedRow,
    ClassNames,
    Location,
    ReadStats,
    Rows,
    error_at,
    is_dialogue,
    listing,
    normalize_name,
    stable,
    too_large,
)
from lit_rlhf.formats.sources import Source, as_sources, open_source, stream_of
from lit_rlhf.formats.streams import Block
from lit_rlhf.formats.templates import placeholders
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.row_images import NO_IMAGE, RowImages, image_columns
from lit_rlhf.reading.schemas import NO_PROMPT, PROMPTS, Columns, Schema
from lit_rlhf.reading.unread import require_nothing_unseen
from lit_rlhf.types import Message

_REQUEST_COLUMNS = ("request", "body", "input", "responses_create_params")


class RowParser:
    """Turns rows into records. The rows of one source need not all have the same columns."""

    def __init__(self, settings: Columns) -> None:
        # For strings and lists of messages.
        unnamed = replace(settings, prompt_column=None, answer_column=None, guard_answer=False)
        self._schema = lru_cache(maxsize=1000)(partial(Schema, settings=settings))
        self._bare_schema = lru_cache(partial(Schema, settings=unnamed))
        fields = set(placeholders(settings.template))
        self._bare_name = fields.pop() if len(fields) == 1 else "prompt"  # a string fills a template's only placeholder
        self._settings = settings
        self.wants_replies = settings.wants_replies

    def __call__(self, row: object, file: str = "") -> Record:
        """The paths of images are relative to the `file` that the row is from."""
        record, assign = self._read(row, getattr(row, "from_file", None) or file), self._settings.assign_task
        if assign is None:
            return record
        record = assign(record, self._settings.label)
        if not record.prompt and isinstance(row, Mapping):
            if record.needs_prompt and record.schema == NO_PROMPT:
                raise UsageError(f"no column of {listing(row)} is known to hold prompts. Set `prompt_column`.")
            record.split_key = str(stable(row))
        return record

    def _read(self, row: object, file: str) -> Record:
        if isinstance(row, AnnotatedRow) and row.class_names:
            return self._with_class_names(row, row.class_names, file)
        if isinstance(row, (dict, Mapping)):
            if dict in map(type, row.values()):
                row = _with_request_unnested(row, self._settings)
            return self._with_images(self._schema, row, file)
        if not isinstance(row, str | list | tuple):
            raise UsageError(f"a row must be a string, a list of messages or a dict, not {type(row).__name__} {row!r}.")
        name = self._bare_name if isinstance(row, str) else "messages"
        record = self._with_images(self._bare_schema, {name: row}, file)
        record.columns = {}
        return record

    def _with_class_names(self, row: Mapping[str, Any], class_names: ClassNames, file: str) -> Record:
        """We read a `ClassLabel` by its name. Rewards get the index, as in TRL, and the name in a further column."""
        indices = {column: row[column] for column in class_names if type(row.get(column)) is int}
        names = {column: class_names[column][index] if index >= 0 else None for column, index in indices.items()}
        record = self._read({**row, **names}, file)
        record.columns = {**{f"{column}_name": name for column, name in names.items()}, **record.columns, **indices}
        for column, name in names.items():
            if name == record.label:
                record.label_index = indices[column]
            if name is not None and name == record.answer_key:  # a checkpoint's digest covers the index
                record.answer_key = indices[column]
        return record

    def _with_images(self, schema: Callable[..., Schema], row: Mapping[str, Any], file: str) -> Record:
        if (processor := self._settings.processor) is None:
            return schema(tuple(row), ()).read(row)
        images = RowImages(row, file, processor, self._settings.ignore)
        record = schema(tuple(row), tuple(images.keys)).read(images.row)
        if record.prompt or self._settings.assign_task:
            images.attach(record)
        record.columns = images.columns
        return record


def _with_request_unnested(row: Mapping[str, Any], settings: Columns) -> Mapping[str, Any]:
    """Return the row with the messages, instructions and tools of a logged API request as columns of its own."""
    for column, request in row.items():
        turns = isinstance(request, Mapping) and (request.get("messages") or request.get("input"))
        is_request = is_dialogue(turns) or (isinstance(turns, str) and column in _REQUEST_COLUMNS)
        if is_request and column not in settings.ignore and _is_only_prompt(column, row, settings):
            parts = {"system": request.get("instructions") or request.get("system"), "tools": request.get("tools")}
            messages = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
            unnested = {**row, **{name: part for name, part in parts.items() if part}}
            if column == settings.prompt_column or normalize_name(column) in PROMPTS:
                return unnested | {column: messages}
            return unnested | {"messages": messages}
    return row


def _is_only_prompt(column: str, row: Mapping[str, Any], settings: Columns) -> bool:
    if settings.prompt_column is not None:
        return column == settings.prompt_column
    return not any(normalize_name(other) in PROMPTS for other in row if other not in (column, "chosen"))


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
