"""The usable rows of one source. They are checked once, and tokenised only when drawn."""

import hashlib
import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lit_rlhf.chat.dialogues import text_of
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import ImageSource
from lit_rlhf.formats.rows import Location, error_at, stable
from lit_rlhf.formats.sources import Source
from lit_rlhf.formats.streams import Block
from lit_rlhf.reading.formatting import LengthLimit, describe_bookkeeping
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import Records
from lit_rlhf.reading.schemas import Columns
from lit_rlhf.types import Message, Prompt

_BYTES_IN_MEMORY = 16 << 20
_BLOCK = 32  # rows pickled together, which is several times faster than singly


class RowStore:
    """A dataset's stay in it. Others go to a temporary file, where they cost no memory and outlast their source."""

    def __init__(self, records: Records) -> None:
        self._parser, self._dataset = records.parser, records.dataset
        self._file = tempfile.SpooledTemporaryFile(max_size=_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places = array("q")  # of each row in the dataset, or of each block in the file
        self._newest: list[tuple[object, str]] = []
        self._count, self._name = 0, ""

    def __len__(self) -> int:
        return self._count

    def add(self, location: Location, row: object) -> None:
        self._count, self._name = self._count + 1, location[0]
        if self._dataset is not None:
            return self._places.append(location[2])
        self._newest.append((row, location[0]))
        if len(self._newest) == _BLOCK:
            self._places.append(self._file.seek(0, os.SEEK_END))
            self._file.write(pickle.dumps(self._newest))
            self._newest = []

    def record(self, index: int) -> Record:
        if self._dataset is not None:
            return self._parser(self._dataset[self._places[index]], self._name)
        block, offset = divmod(index, _BLOCK)
        if block == len(self._places):
            return self._parser(*self._newest[offset])
        self._file.seek(self._places[block])
        return self._parser(*pickle.load(self._file)[offset])

    def let_go_of_images(self, location: Location, row: object, record: Record) -> None:
        """The record's images will be read from the row again, when they are needed."""
        if not all(isinstance(image.source, Path) for image in record.images.values()):
            self.add(location, row)
            again = partial(self._image_source, location, self._count - 1)
            record.images = {
                mark: replace(image, source=partial(again, at, image.size))
                for at, (mark, image) in enumerate(record.images.items())
            }

    def _image_source(self, location: Location, index: int, at: int, size: tuple[int, int]) -> ImageSource:
        found = [*self.record(index).images.values()][at : at + 1]
        if not found or found[0].size != size:
            raise error_at(location, "its image has another size than when it was first read, and so other tokens.")
        return found[0].source  # type: ignore[return-value]


_NO_ANSWER = "kept without an answer"


class PromptPool:
    """`val_share` of the rows are `held`, and the others `kept`; both are arrays of indices.

    `longest` is the index of the row that is likely to have the most tokens, judged by its characters and images.
    """

    def __init__(
        self,
        source: Source,
        stage: str,
        columns: Columns,
        length_limit: LengthLimit,
        *,
        min_chars: int,
        val_share: float,
    ) -> None:
        records = Records(source, stage, columns)
        self.source, self.stats, self._length_limit, self._rows = source, records.stats, length_limit, RowStore(records)
        self.schemas: dict[str, None] = {}
        self.columns: dict[str, None] = {}  # those that any row has
        self.tasks: set[str | None] = set()
        self.is_structured = False
        self.longest = 0
        largest_size = (0, 0)
        digest, split_hashes = hashlib.sha256(), bytearray()
        column_sums: dict[str, int] = {}
        for location, row, record in records:
            if not self._accepts(location, record, min_chars):
                continue
            self._rows.add(location, row)
            self.schemas[record.schema], number = None, len(self._rows)
            self.tasks.add(record.task)
            self.is_structured = self.is_structured or _is_structured(record)
            if not self.columns.keys() >= record.columns.keys():
                self.columns |= dict.fromkeys(record.columns)
            if record.ground_truth is None:
                self.stats.add(_NO_ANSWER, location)
            else:
                self.columns["ground_truth"] = None
            prompt = record.prompt if isinstance(record.prompt, str) else _serialize(record.prompt)
            size = (len(record.images), len(prompt))
            if size > largest_size:
                largest_size = size
                self.longest = number - 1
            # Other objects may print their address, which differs from one process to the next.
            answer = record.answer_key if isinstance(record.answer_key, (str, int, float)) else None
            digest.update(f"{prompt}\0{record.template}\0{record.prefill}\0{answer}\0".encode("utf-8", "replace"))
            for name, value in record.columns.items() if stage == "train" else ():
                if value != record.prompt if type(value) is str else value is not None:  # the prompt has its own digest
                    text = value if type(value) is str else _as_text(value)
                    column_sums[name] = zlib.crc32(text.encode("utf-8", "replace"), column_sums.get(name, 0) ^ number)
            if val_share:
                split_hashes += hashlib.sha256((record.split_key or prompt).encode()).digest()[:8]
        if self.stats.counts[_NO_ANSWER] == len(self):  # worth reporting only where the other rows have one
            del self.stats.counts[_NO_ANSWER]
        is_block = isinstance(source.path, Block)  # of a stream, whose next one may have some
        require(len(self) or is_block, "; ".join([f"No prompts in {source.name}", *self.stats.notes()]) + ".")
        self.digest = digest.hexdigest()
        self.column_digests = {str(name): f"{total:08x}" for name, total in column_sums.items()}
        held = (
            _hold_out(np.frombuffer(split_hashes, "<u8"), val_share) if val_share else np.zeros(len(self), dtype=bool)
        )
        require(
            not val_share or not held.all(), f"`val_share` of {val_share} leaves {source.name} no prompt to train on."
        )
        self.kept, self.held = np.flatnonzero(~held), np.flatnonzero(held)

    def _accepts(self, location: Location, record: Record, min_chars: int) -> bool:
        if min_chars and record.needs_prompt and len(text_of(record.prompt).strip()) < min_chars:
            self.stats.add("dropped as shorter than `min_prompt_chars`", location)
            return False
        try:
            for name in self._length_limit.formatter.losses(record):
                self.stats.add(describe_bookkeeping(name), location)
            if not self._length_limit.is_overlong(record):
                return True
            # Truncate now, so that a prompt that cannot be truncated stops the run before training.
            cut = self._length_limit.overlong == "cut" and self._length_limit.prompt(record) is not None
        except UsageError as error:
            raise error_at(location, error) from None
        cause = f"{'cut to' if cut else 'dropped as over'} {self._length_limit.max_tokens:,} tokens"
        self.stats.add(cause, location, len(text_of(record.prompt)))
        return cut

    def __len__(self) -> int:
        return len(self._rows)

    def record(self, index: int) -> Record:
        return self._rows.record(index)

    def prompt(self, index: int) -> Prompt:
        prompt = self._length_limit.prompt(self.record(index))
        if prompt is None:
            raise UsageError(f"A prompt of {self.source.name} has grown past its limit since it was first read.")
        return prompt


def _is_structured(record: Record) -> bool:
    if isinstance(record.prompt, str):
        return record.template == "{prompt}" and any(isinstance(v, list | dict) for v in record.columns.values())
    return bool(record.pairs) or any(len(turn) > 2 for turn in record.prompt)


def _as_text(value: object) -> str:
    """The same from a table, where all is text, as from JSON."""
    return str(value if type(value) in (int, float) else stable(value))


def _serialize(messages: list[Message]) -> str:
    return "\0".join([f"{turn['role']}\0{turn['content']}" for turn in messages])


def _hold_out(hashes: np.ndarray, share: float) -> np.ndarray:
    """A share chosen by content, so that copies of a prompt stay together and the order of rows does not matter."""
    count = max(1, round(share * len(hashes)))
    return hashes <= np.partition(hashes, count - 1)[count - 1]
