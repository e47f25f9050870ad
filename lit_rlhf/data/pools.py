"""The usable rows of one source. They are checked once, and tokenised only when drawn."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from typing import Any

import numpy as np

from lit_rlhf.data.dialogues import text_of
from lit_rlhf.data.lengths import Limiter
from lit_rlhf.data.records import Records
from lit_rlhf.data.rows import error_at
from lit_rlhf.data.schemas import Columns, Record
from lit_rlhf.data.sources import Source
from lit_rlhf.errors import UsageError, require
from lit_rlhf.types import Prompt

_NO_ANSWER = "kept without an answer"


class _Spool:
    """Rows in a temporary file, where a million cost 8 MB of memory and outlast changes to their source."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=16 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])

    def append(self, row: Any) -> int:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(row)))
        return len(self._ends) - 2

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._ends[index])
        data = self._file.read(self._ends[index + 1] - self._ends[index])
        self._file.seek(0, os.SEEK_END)
        return pickle.loads(data)


class Pool:
    def __init__(self, source: Source, stage: str, columns: Columns, limiter: Limiter, min_chars: int) -> None:
        records = Records(source, stage, columns)
        self.source, self.tally, self._reader, self._limiter = source, records.tally, records.reader, limiter
        self._rows = _Spool() if records.dataset is None else records.dataset
        self.schemas: Counter[str] = Counter()
        positions, families, contents = array("q"), bytearray(), bytearray()
        for place, row, record in records:
            if min_chars and len(text_of(record.prompt).strip()) < min_chars:
                self.tally.add("dropped as shorter than `min_prompt_chars`", place)
                continue
            try:
                overlong = limiter.is_overlong(record)
                if overlong and limiter.overlong == "cut":
                    limiter.prompt(record)  # one that cannot be cut must not wait to stop the run until it is drawn
            except UsageError as error:
                raise error_at(place, error) from None
            if overlong:
                cut = limiter.overlong == "cut"
                self.tally.add(f"{'cut to' if cut else 'dropped as over'} {limiter.limit:,} tokens", place)
                if not cut:
                    continue
            positions.append(self._rows.append(row) if records.dataset is None else place[2])
            self.schemas[record.schema] += 1
            if record.ground_truth is None:
                self.tally.add(_NO_ANSWER, place)
            family, content = _digests(record)
            families += family
            contents += content
        if self.tally.counts[_NO_ANSWER] == len(positions):  # worth a word only where the other rows have one
            del self.tally.counts[_NO_ANSWER]
        require(positions, "; ".join([f"No prompts in {source.name}", *self.tally.notes()]) + ".")
        self._positions = np.array(positions)
        self.families = np.frombuffer(families, dtype="<u8")
        self.contents = np.frombuffer(contents, dtype="<u8")

    def __len__(self) -> int:
        return len(self._positions)

    def record(self, index: int) -> Record:
        return self._reader(self._rows[int(self._positions[index])])

    def prompt(self, index: int) -> Prompt:
        prompt = self._limiter.prompt(self.record(index))
        if prompt is None:
            raise UsageError(f"A prompt of {self.source.name} has grown past its limit since it was first read.")
        return prompt

    def split(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The indices to train on and those to hold out, chosen by content so that copies stay together."""
        held = np.zeros(len(self), dtype=bool)
        if share:
            count = max(1, round(share * len(self)))
            held = self.families <= np.partition(self.families, count - 1)[count - 1]
            require(not held.all(), f"`val_share` of {share} leaves {self.source.name} no prompt to train on.")
        return np.flatnonzero(~held), np.flatnonzero(held)


def _digests(record: Record) -> tuple[bytes, bytes]:
    """Eight bytes that stand for the prompt's family, and eight for the prompt with its answer."""
    prompt = record.prompt
    text = prompt if isinstance(prompt, str) else "\0".join([f"{turn['role']}\0{turn['content']}" for turn in prompt])
    digest = hashlib.blake2b(text.encode(), digest_size=8)
    family = digest if record.family is None else hashlib.blake2b(record.family.encode(), digest_size=8)
    family_bytes = family.digest()
    # Other objects may print their address, which differs from one process to the next.
    answer = record.ground_truth if isinstance(record.ground_truth, str | int | float) else None
    digest.update(f"\0{record.frame}\0{record.prefill}\0{answer}".encode(errors="replace"))
    return family_bytes, digest.digest()
