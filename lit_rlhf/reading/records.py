"""Opens a source and checks its rows. Prompts and every kind of example are read through `Records`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

from lit_rlhf.chat.conversation import Conversation, transcript
from lit_rlhf.chat.dialogues import text_of
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.oasst import is_oasst, prompter_turns
from lit_rlhf.formats.prompt_template import placeholders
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
from lit_rlhf.reading.columns import NO_PROMPT, PROMPTS, Columns
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.row_images import NO_IMAGE, RowImages, image_columns
from lit_rlhf.reading.schemas import Schema
from lit_rlhf.reading.unread import require_nothing_unseen
from lit_rlhf.types import Message

TASK_COLUMN = "environment"  # This column names a row's task, as in TRL.
_REQUEST_COLUMNS = ("request", "body", "input", "responses_create_params")
_SOURCE_SETTINGS = ("prompt_column", "answer_column", "template", "label")
_MIXED_FORMATS = (
    "this row is a plain text, but the rows with images are questions, and would get the chat template. Set `chat` to "
    "true or false for all of them."
)


class Dropped(Exception):
    """Raised for a row that gives no prompt or example. The row is counted under this message."""


class DroppedForLength(Dropped):
    """Raised for a row that is too long. The log also gives the sizes of such rows."""


class Records:
    """One pass over a source. A row without a prompt is counted and left out, and a broken row raises.

    Attributes:
        stats: The counts of rows that were dropped, cut or remarked on.
        parser: Turns a row of this source into its record.
        dataset: Gives the rows again by index. It is None for a source that cannot, such as a file.
        is_stream_block: Whether the source is only one block of a stream. Such a block may have no usable row.
    """

    def __init__(self, source: Source, stage: str, columns: Columns) -> None:
        columns = _with_source_settings(source, columns)
        self._source = source
        self._columns = columns
        self.stats = ReadStats()
        self.parser = RowParser(columns)
        self.is_stream_block = isinstance(source.path, Block)
        rows, self.dataset = open_source(
            source,
            stage,
            self.stats,
            names=columns.header_names(),
            by_position=columns.by_position,
            images=image_columns(columns.processor, columns.ignore),
        )
        first = list(islice(rows, 1))
        self._rows: Rows = chain(first, rows)
        if first and is_oasst(first[0][1]) and columns.prompt_column is None:
            require(not self.is_stream_block, "OpenAssistant's trees are joined in memory, and cannot stream.")
            self._rows = prompter_turns(self._rows, self.stats)
            self.dataset = None
        self._unread: dict[Hashable, None] = {}  # These unread columns have a value in some row.
        self._has_images = False
        self._first_plain: Location | None = None  # This is the first row that would get no chat template.

    def __iter__(self) -> Iterator[tuple[Location, Any, Record]]:
        """Yield the location, the row and the record of each row that has a prompt or needs none."""
        for location, row in self._rows:
            record = read_row(self.parser, location, row)
            if record.unread:
                self._check_unread(location, row, record)
            for remark in record.remarks:
                self.stats.add(remark, location)
            if self._columns.processor:
                self._check_images(location, record)
            if has_prompt(record.prompt) or not record.needs_prompt:
                yield location, row, record
            else:
                self.stats.add("dropped for an empty prompt", location)
        if self._unread and self._columns.wants_replies:
            self.stats.remarks.append(f"the columns {listing(self._unread)} are not read")
        elif self._unread:
            self.stats.remarks.append(f"only rewards get the columns {listing(self._unread)}")

    def for_each(self, use: Callable[[Location, Any, Record], None]) -> None:
        """Call `use(location, row, record)` for each row.

        If it raises `Dropped`, the row is counted. If it raises a `UsageError`, the row's location is added to that.
        """
        for location, row, record in self:
            try:
                use(location, row, record)
            except DroppedForLength as cause:
                self.count_with_size(str(cause), location, record)
            except Dropped as cause:
                self.stats.add(str(cause), location)
            except UsageError as error:
                raise error_at(location, error) from None

    def count_with_size(self, cause: str, location: Location, record: Record) -> None:
        """Count a row that was too long, and note its length in characters."""
        if self._columns.wants_replies:
            text = transcript([*Conversation.of(record.prompt), *(record.reply or ())])
        else:
            text = text_of(record.prompt)
        self.stats.add(cause, location, len(text))

    def needs_report(self) -> bool:
        """Return whether to log a summary of this pass. Of a stream, only a block with a new remark is logged."""
        if isinstance(self._source.path, Block):
            return self._source.path.needs_report([*self.stats.counts, *self.stats.remarks])
        return True

    def _check_unread(self, location: Location, row: Any, record: Record) -> None:
        if record.prompt:
            try:
                require_nothing_unseen(record, self._columns.purpose, self._columns.reward_columns)
            except UsageError as error:
                raise error_at(location, error) from None
        for key in record.unread:
            if key not in self._unread and row.get(key) is not None:
                self._unread[key] = None

    def _check_images(self, location: Location, record: Record) -> None:
        """In a source with images, refuse a row that lacks its image, or that would be formatted in another way."""
        if record.images:
            self._has_images = True
        is_plain = not (record.is_request or record.system or record.schema == "text")
        if is_plain and self._first_plain is None and not self._columns.is_chat_settled:
            self._first_plain = location
        if not self._has_images:
            return
        if NO_IMAGE in self.stats.first:
            raise error_at(self.stats.first[NO_IMAGE], f"the row comes {NO_IMAGE}, though others have theirs.")
        if self._first_plain:
            raise error_at(self._first_plain, _MIXED_FORMATS)


class RowParser:
    """Turns rows into records. The rows of one source need not all have the same columns."""

    def __init__(self, settings: Columns) -> None:
        self._settings = settings
        self.wants_replies = settings.wants_replies
        self._schema = lru_cache(maxsize=1000)(partial(Schema, settings=settings))
        # A bare row, which is a string or a list of messages, has no columns for the settings to name.
        bare_settings = replace(settings, prompt_column=None, answer_column=None, guard_answer=False)
        self._bare_schema = lru_cache(partial(Schema, settings=bare_settings))
        self._string_column = "prompt"
        fields = set(placeholders(settings.template))
        if len(fields) == 1:  # A string fills a template's only placeholder, whatever its name.
            self._string_column = fields.pop()

    def __call__(self, row: object, file: str = "") -> Record:
        """Return the row's record. The paths of its images are relative to the `file` that it is from."""
        record = self._read(row, getattr(row, "from_file", None) or file)
        assign_task = self._settings.assign_task
        if assign_task is None:
            is_code_task = self._settings.is_code_task
            if is_code_task and is_code_task(record):
                record.is_request = True
                record.is_code_task = True
            return record
        record = assign_task(record, self._settings.label)
        if not record.prompt and isinstance(row, Mapping):
            if record.needs_prompt and record.schema == NO_PROMPT:
                raise UsageError(f"no column of {listing(row)} is known to hold prompts. Set `prompt_column`.")
            record.split_key = str(stable(row))
        return record

    def _read(self, row: object, file: str) -> Record:
        if isinstance(row, AnnotatedRow) and row.class_names:
            return self._read_with_class_names(row, row.class_names, file)
        if isinstance(row, (dict, Mapping)):  # The test for `dict` is much faster, so it comes first.
            if dict in map(type, row.values()):
                row = _with_request_unnested(row, self._settings)
            return self._read_columns(self._schema, row, file)
        if isinstance(row, str):
            column = self._string_column
        elif isinstance(row, list | tuple):
            column = "messages"
        else:
            raise UsageError(f"a row must be a string, a list of messages or a dict, not {type(row).__name__} {row!r}.")
        record = self._read_columns(self._bare_schema, {column: row}, file)
        record.columns = {}
        return record

    def _read_with_class_names(self, row: Mapping[str, Any], class_names: ClassNames, file: str) -> Record:
        """Read each `ClassLabel` by its name. Rewards get the index, as in TRL, and the name in a further column."""
        indices = {column: row[column] for column in class_names if type(row.get(column)) is int}
        names = {column: class_names[column][index] if index >= 0 else None for column, index in indices.items()}
        record = self._read({**row, **names}, file)
        name_columns = {f"{column}_name": name for column, name in names.items()}
        record.columns = {**name_columns, **record.columns, **indices}
        for column, name in names.items():
            if name == record.label:
                record.label_index = indices[column]
            if name is not None and name == record.answer_key:  # A checkpoint's digest covers the index.
                record.answer_key = indices[column]
        return record

    def _read_columns(self, schema_for: Callable[..., Schema], row: Mapping[str, Any], file: str) -> Record:
        """Read a row by the schema of its columns, with its images if the policy can see."""
        processor = self._settings.processor
        if processor is None:
            return schema_for(tuple(row), ()).read(row)
        images = RowImages(row, file, processor, self._settings.ignore)
        record = schema_for(tuple(row), tuple(images.keys)).read(images.row)
        if record.prompt or self._settings.assign_task:
            images.attach(record)
        record.columns = images.columns
        return record


def read_row(parser: RowParser, location: Location, row: object) -> Record:
    """Return the row's record, once it is known to be tokenisable. An error names the row's location."""
    try:
        record = parser(row, location[0])
    except UsageError as error:
        raise error_at(location, error) from None
    text = text_of(record.prompt)
    if len(text) > MAX_RECORD_CHARS:
        raise too_large(location)
    if parser.wants_replies:
        text += text_of(record.reply or [])
        text += "".join(text_of(rejected) for _, rejected in record.pairs)
    try:
        (text + record.system).encode()  # No tokenizer takes a lone surrogate, which JSON can spell.
    except UnicodeEncodeError as error:
        raise error_at(location, f"the row holds {text[error.start]!a}, which is half of a character.") from None
    return record


def has_prompt(prompt: str | list[Message]) -> bool:
    """Return whether the prompt ends with something to reply to: a text, a tool call or a tool's result."""
    if isinstance(prompt, str):
        return bool(prompt.strip())
    if not prompt:
        return False
    last = prompt[-1]
    return last["role"] == "tool" or "tool_calls" in last or bool(last["content"].strip())


def training_stream(data: object, columns: Columns) -> Source | None:
    """Return the data to train on as a source whose `path` is a stream, or None if it is not a stream."""
    columns = _with_source_settings(as_sources(data)[0], columns)
    return stream_of(data, names=columns.header_names(), by_position=columns.by_position)


def _with_source_settings(source: Source, columns: Columns) -> Columns:
    """Return the settings with those that the source overrides."""
    settings = {name: getattr(source, name) for name in _SOURCE_SETTINGS}
    overrides = {name: value for name, value in settings.items() if value not in (None, "")}
    return replace(columns, **overrides)


def _with_request_unnested(row: Mapping[str, Any], settings: Columns) -> Mapping[str, Any]:
    """Return the row with the messages, instructions and tools of a logged API request as columns of its own."""
    for column, request in row.items():
        messages = _request_messages(column, request)
        if messages is None or column in settings.ignore or not _is_only_prompt(column, row, settings):
            continue
        unnested = dict(row)
        system = request.get("instructions") or request.get("system")
        if system:
            unnested["system"] = system
        if request.get("tools"):
            unnested["tools"] = request["tools"]
        if column == settings.prompt_column or normalize_name(column) in PROMPTS:
            unnested[column] = messages
        else:
            unnested["messages"] = messages
        return unnested
    return row


def _request_messages(column: str, cell: object) -> object:
    """Return the messages of a cell that holds a request to a chat API, or None for any other cell."""
    if not isinstance(cell, Mapping):
        return None
    messages = cell.get("messages") or cell.get("input")
    if is_dialogue(messages):
        return messages
    if isinstance(messages, str) and column in _REQUEST_COLUMNS:
        return [{"role": "user", "content": messages}]
    return None


def _is_only_prompt(column: str, row: Mapping[str, Any], settings: Columns) -> bool:
    """Return whether no other column would be taken for the prompt."""
    if settings.prompt_column is not None:
        return column == settings.prompt_column
    return not any(normalize_name(other) in PROMPTS for other in row if other not in (column, "chosen"))
