"""A source as records: the one way in, for prompts, demonstrations and pairs alike."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.reading.dialogues import text_of
from lit_rlhf.reading.oasst import is_oasst, prompter_turns
from lit_rlhf.reading.rows import MAX_RECORD_CHARS, Location, ReadStats, Rows, error_at, too_large
from lit_rlhf.reading.schemas import Columns, Record, RowParser
from lit_rlhf.reading.sources import Source, open_source
from lit_rlhf.types import Message


class Records:
    """One pass over a source. Rows without a prompt are counted in `stats`, and broken ones raise."""

    def __init__(self, source: Source, stage: str, columns: Columns) -> None:
        own = {name: getattr(source, name) for name in ("prompt_column", "answer_column", "template")}
        columns = replace(columns, **{name: value for name, value in own.items() if value not in (None, "")})
        self.stats, self.parser = ReadStats(), RowParser(columns)
        rows, self.dataset = open_source(
            source, stage, self.stats, names=columns.header_names(), by_position=columns.by_position
        )
        head = list(islice(rows, 1))
        self._rows: Rows = chain(head, rows)
        if head and is_oasst(head[0][1]) and columns.prompt_column is None:
            self._rows, self.dataset = prompter_turns(self._rows, self.stats), None

    def __iter__(self) -> Iterator[tuple[Location, Any, Record]]:
        for location, row in self._rows:
            record = read_row(self.parser, location, row)
            if _has_prompt(record.prompt):
                yield location, row, record
            else:
                self.stats.add("dropped for an empty prompt", location)


def _has_prompt(prompt: str | list[Message]) -> bool:
    if isinstance(prompt, str):
        return bool(prompt.strip())
    return bool(prompt) and (prompt[-1]["role"] == "tool" or bool(prompt[-1]["content"].strip()))


def read_row(parser: RowParser, location: Location, row: object) -> Record:
    try:
        record = parser(row)
    except UsageError as error:
        raise error_at(location, error) from None
    text = text_of(record.prompt)
    if len(text) > MAX_RECORD_CHARS:
        raise too_large(location)
    try:
        text.encode()  # no tokenizer takes a lone surrogate, which JSON can spell
    except UnicodeEncodeError as error:
        raise error_at(location, f"the prompt holds {text[error.start]!a}, which is half of a character.") from None
    return record
