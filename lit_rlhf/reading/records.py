"""A source as records: the one way in, for prompts, demonstrations and pairs alike."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.reading.dialogues import text_of
from lit_rlhf.reading.oasst import is_oasst, prompter_turns
from lit_rlhf.reading.rows import MAX_RECORD_CHARS, Place, Rows, Tally, error_at, too_large
from lit_rlhf.reading.schemas import Columns, Reader, Record
from lit_rlhf.reading.sources import Source, open_source
from lit_rlhf.types import Message


class Records:
    """One pass over a source. Rows without a prompt are counted in `tally`, and broken ones raise."""

    def __init__(self, source: Source, stage: str, columns: Columns) -> None:
        own = {name: getattr(source, name) for name in ("prompt_column", "answer_column", "template")}
        columns = replace(columns, **{name: value for name, value in own.items() if value not in (None, "")})
        self.tally, self.reader = Tally(), Reader(columns)
        rows, self.dataset = open_source(
            source, stage, self.tally, names=columns.header_names(), by_position=columns.by_position
        )
        head = list(islice(rows, 1))
        self._rows: Rows = chain(head, rows)
        if head and is_oasst(head[0][1]) and columns.prompt_column is None:
            self._rows, self.dataset = prompter_turns(self._rows, self.tally), None

    def __iter__(self) -> Iterator[tuple[Place, Any, Record]]:
        for place, row in self._rows:
            record = read_row(self.reader, place, row)
            if _asks_something(record.prompt):
                yield place, row, record
            else:
                self.tally.add("dropped for an empty prompt", place)


def _asks_something(prompt: str | list[Message]) -> bool:
    if isinstance(prompt, str):
        return bool(prompt.strip())
    return bool(prompt) and (prompt[-1]["role"] == "tool" or bool(prompt[-1]["content"].strip()))


def read_row(reader: Reader, place: Place, row: Any) -> Record:
    try:
        record = reader(row)
    except UsageError as error:
        raise error_at(place, error) from None
    text = text_of(record.prompt)
    if len(text) > MAX_RECORD_CHARS:
        raise too_large(place)
    try:
        text.encode()  # no tokenizer takes a lone surrogate, which JSON can spell
    except UnicodeEncodeError as error:
        raise error_at(place, f"the prompt holds {text[error.start]!a}, which is half of a character.") from None
    return record
