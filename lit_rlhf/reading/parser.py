"""From a row of any shape to its record."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.reading.dialogues import is_dialogue
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.row_images import RowImages
from lit_rlhf.reading.rows import AnnotatedRow, ClassNames, listing, normalize_name, stable
from lit_rlhf.reading.schemas import NO_PROMPT, PROMPTS, Columns, Schema
from lit_rlhf.reading.templates import placeholders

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
