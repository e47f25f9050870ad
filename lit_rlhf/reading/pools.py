"""Keeps the usable rows of a source, and decides which of them are held out for validation."""

import hashlib
import math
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
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.formats.rows import Location, error_at, stable
from lit_rlhf.formats.sources import Source
from lit_rlhf.reading.code_tasks import CodeTasks, CodeTestsCheck
from lit_rlhf.reading.columns import Columns
from lit_rlhf.reading.formatting import PromptTokeniser
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import Dropped, Records
from lit_rlhf.types import Message, Prompt

_BYTES_IN_MEMORY = 16 << 20
_BLOCK = 32  # This many rows are pickled together, which is several times faster than one at a time.
_NO_ANSWER = "kept without an answer"


class PromptPool:
    """The prompts of one source. Each is checked once, and tokenised only when it is drawn.

    Attributes:
        kept: The indices of the prompts that are used for the pool's stage.
        held_out: The indices of the others, which `val_share` holds out for validation.
        longest: The index of the prompt that likely has the most tokens, judged by its images and characters.
        schemas: The names of the schemas that the rows have.
        columns: The columns that any row has.
        tasks: The tasks that the rows have.
        lengths: The number of characters in each row's prompt, before any template.
        is_structured: Whether any prompt has tool calls or reasoning, comes from a reply's dialogue, or has a list
            in its template.
        digest: A digest of the prompts and their answers.
        column_digests: A digest of each other column, for the stage "train".
        needs_report: Whether to log a summary of the pool.
    """

    def __init__(
        self,
        source: Source,
        stage: str,
        columns: Columns,
        tokeniser: PromptTokeniser,
        *,
        min_chars: int,
        val_share: float,
        code_tasks: CodeTasks | None = None,
    ) -> None:
        records = Records(source, stage, columns)
        self.source = source
        self.stats = records.stats
        self.longest = 0
        self.schemas: dict[str, None] = {}
        self.columns: dict[str, None] = {}
        self.tasks: list[str | None] = []
        self.lengths = array("I")
        self.is_structured = False
        self._tokeniser = tokeniser
        self._min_chars = min_chars
        self._tests_check = CodeTestsCheck(code_tasks) if code_tasks else None
        self._rows = RowStore(records)
        self._task_indices = array("H")
        self._largest_size = (0, 0)
        digests = _Digests(with_columns=stage == "train")
        split = ValidationSplit(val_share, exact=True)
        self._read(records, digests, split)
        self.needs_report = records.needs_report()
        self.digest = digests.of_prompts()
        self.column_digests = digests.of_columns()
        self.kept, self.held_out = split.indices()
        require(
            len(self.kept) or not val_share, f"`val_share` of {val_share} leaves {source.name} no prompt to train on."
        )

    def __len__(self) -> int:
        return len(self._rows)

    def record(self, index: int) -> Record:
        return self._rows.record(index)

    def location(self, index: int) -> Location:
        """Return where a prompt's row stands in its source."""
        return self._rows.location(index)

    def task_of(self, index: int) -> str | None:
        """Return a row's task, without reading the row."""
        return self.tasks[self._task_indices[index]]

    def prompt(self, index: int) -> Prompt:
        """Read a row again, and return its tokenised prompt."""
        record = self.record(index)
        if self._tests_check:
            self._tests_check.on_draw(index, record)
        try:
            return self._tokeniser.prompt(record)
        except Dropped:
            raise UsageError(
                f"A prompt of {self.source.name} has grown past its limit since it was first read."
            ) from None

    def _read(self, records: Records, digests: "_Digests", split: "ValidationSplit") -> None:
        """Check and store every row, and add it to the digests and the split."""

        def add(location: Location, row: object, record: Record) -> None:
            self._check(records, location, record)
            index = self._rows.add(location, row)
            if self._tests_check:
                self._tests_check.on_read(index, location, record)
            text = record.prompt if isinstance(record.prompt, str) else _serialize(record.prompt)
            self._note(index, text, location, record)
            digests.add(index, text, record)
            split.add(record.split_key or text)

        records.for_each(add)
        if self.stats.counts[_NO_ANSWER] == len(self):  # It is worth reporting only if the other rows have an answer.
            del self.stats.counts[_NO_ANSWER]
        require(
            len(self) or records.is_stream_block,
            "; ".join([f"No prompts in {self.source.name}", *self.stats.notes()]) + ".",
        )

    def _check(self, records: Records, location: Location, record: Record) -> None:
        """Raise `Dropped` or a `UsageError` if the prompt cannot be used, and count what it loses otherwise."""
        if self._min_chars and record.needs_prompt and len(text_of(record.prompt).strip()) < self._min_chars:
            raise Dropped("dropped as shorter than `min_prompt_chars`")
        for remark in self._tokeniser.formatter.check_nothing_lost(record):
            self.stats.add(remark, location)
        if self._tokeniser.must_cut(record):
            # Truncate it now, so that a prompt that cannot be truncated stops the run before training.
            self._tokeniser.prompt(record)
            records.count_with_size(self._tokeniser.limit.cut_remark, location, record)

    def _note(self, index: int, text: str, location: Location, record: Record) -> None:
        """Update the pool's attributes with the row at this index, whose prompt has this text."""
        self.schemas[record.schema] = None
        if record.task not in self.tasks:
            self.tasks.append(record.task)
        self._task_indices.append(self.tasks.index(record.task))
        self.lengths.append(len(text))
        self.is_structured = self.is_structured or _is_structured(record)
        if not self.columns.keys() >= record.columns.keys():
            self.columns |= dict.fromkeys(record.columns)
        if record.ground_truth is None:
            self.stats.add(_NO_ANSWER, location)
        else:
            self.columns["ground_truth"] = None
        size = (len(record.images), len(text))
        if size > self._largest_size:
            self._largest_size = size
            self.longest = index


class ValidationSplit:
    """Holds out a share of some prompts or examples for validation.

    Each item is chosen by the hash of a key, such as its prompt. So items with equal keys stay together, and their
    order does not matter. A resumed run must hold out the same items, so neither rule below may ever change.

    Args:
        share: The share to hold out.
        exact: If this is set, as it is for prompts, the items with the lowest hashes are held out: as many as the
            share comes to, and at least one. Otherwise, as for examples, each key is held out with the probability
            `share`, whatever the other keys are.
    """

    def __init__(self, share: float, *, exact: bool) -> None:
        self._share = share
        self._exact = exact
        self._count = 0
        self._hashes = array("Q")

    def add(self, key: str) -> None:
        """Add the next item, by its key."""
        self._count += 1
        if not self._share:
            return
        if self._exact:
            self._hashes.append(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little"))
        else:
            self._hashes.append(derive_seed(key, "validation"))

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the items to train on, and of those that are held out."""
        hashes = np.frombuffer(self._hashes, np.uint64)
        if not len(hashes):
            is_held_out = np.zeros(self._count, dtype=bool)
        elif self._exact:
            last = max(1, round(self._share * len(hashes))) - 1
            is_held_out = hashes <= np.partition(hashes, last)[last]
        else:
            is_held_out = hashes < np.uint64(math.ceil(self._share * 2**63))  # A derived seed has 63 bits.
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


class RowStore:
    """Stores rows, so that their records can be read again by index.

    The rows of a dataset stay in it. Others go to a temporary file, where they cost no memory and outlast their source.
    """

    def __init__(self, records: Records) -> None:
        self._parser = records.parser
        self._dataset = records.dataset
        self._file = tempfile.SpooledTemporaryFile(max_size=_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places = array("q")  # It holds each row's index in the dataset, or each block's offset in the file.
        self._unwritten: list[tuple[object, Location]] = []
        self._count = 0
        self._source_name = ""
        self._unit = ""

    def __len__(self) -> int:
        return self._count

    def add(self, location: Location, row: object) -> int:
        """Store a row, and return its index."""
        self._source_name, self._unit, position = location
        if self._dataset is not None:
            self._places.append(position)
        else:
            self._unwritten.append((row, location))
            if len(self._unwritten) == _BLOCK:
                self._places.append(self._file.seek(0, os.SEEK_END))
                self._file.write(pickle.dumps(self._unwritten))
                self._unwritten = []
        self._count += 1
        return self._count - 1

    def record(self, index: int) -> Record:
        """Read the stored row again, and return its record."""
        if self._dataset is not None:
            return self._parser(self._dataset[self._places[index]], self._source_name)
        row, (file, _, _) = self._stored(index)
        return self._parser(row, file)

    def location(self, index: int) -> Location:
        """Return where a row stands in its source."""
        if self._dataset is not None:
            return self._source_name, self._unit, self._places[index]
        _, location = self._stored(index)
        return location

    def _stored(self, index: int) -> tuple[object, Location]:
        block, offset = divmod(index, _BLOCK)
        if block == len(self._places):
            return self._unwritten[offset]
        self._file.seek(self._places[block])
        return pickle.load(self._file)[offset]

    def release_images(self, location: Location, row: object, record: Record) -> None:
        """Free the pixels that the record holds. Its images are read from the stored row when they are needed."""
        if all(isinstance(image.source, Path) for image in record.images.values()):
            return
        index = self.add(location, row)
        released = {}
        for number, (mark, image) in enumerate(record.images.items()):
            read_again = partial(self._image_source, location, index, number, image.size)
            released[mark] = replace(image, source=read_again)
        record.images = released

    def _image_source(self, location: Location, index: int, number: int, size: tuple[int, int]) -> ImageSource:
        images = list(self.record(index).images.values())
        if number >= len(images) or images[number].size != size:
            raise error_at(location, "its image has another size than when it was first read, and so other tokens.")
        return images[number].source  # type: ignore[return-value]


class _Digests:
    """Takes the digests by which a resumed run notices other prompts. Checkpoints hold them, so they may not change."""

    def __init__(self, *, with_columns: bool) -> None:
        self._with_columns = with_columns
        self._prompts = hashlib.sha256()
        self._column_sums: dict[str, int] = {}

    def add(self, index: int, text: str, record: Record) -> None:
        """Add the pool's row with this index, whose prompt has this text."""
        answer = record.answer_key
        if not isinstance(answer, (str, int, float)):
            answer = None  # Other objects may print their address, which differs from one process to the next.
        self._prompts.update(f"{text}\0{record.template}\0{record.prefill}\0{answer}\0".encode("utf-8", "replace"))
        if record.is_code_task:  # With another reward, the same row would get no chat template.
            self._prompts.update(b"chat\0")
        if not self._with_columns:
            return
        sums = self._column_sums
        for name, value in record.columns.items():
            if type(value) is str:
                if value == record.prompt:  # The prompt has its own digest.
                    continue
            elif value is None:
                continue
            else:
                value = _as_text(value)
            sums[name] = zlib.crc32(value.encode("utf-8", "replace"), sums.get(name, 0) ^ (index + 1))

    def of_prompts(self) -> str:
        return self._prompts.hexdigest()

    def of_columns(self) -> dict[str, str]:
        return {str(name): f"{total:08x}" for name, total in self._column_sums.items()}


def _is_structured(record: Record) -> bool:
    if not isinstance(record.prompt, str):
        return bool(record.pairs) or any(len(turn) > 2 for turn in record.prompt)
    return record.template == "{prompt}" and any(isinstance(cell, list | dict) for cell in record.columns.values())


def _as_text(value: object) -> str:
    """Return a cell's text for its digest. A number gives the same text from JSON as from a table of strings."""
    if type(value) in (int, float):
        return str(value)
    return str(stable(value))


def _serialize(messages: list[Message]) -> str:
    return "\0".join([f"{turn['role']}\0{turn['content']}" for turn in messages])
