"""Reads data sets that can only be iterated. They are read a block at a time, and each block can be found again."""

import copy
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any, TypedDict

from torch.utils.data import IterableDataset

from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import class_names_of, error_at, stable, with_class_names, without_padding

BLOCK_ROWS = 256


class Place(TypedDict):
    """Where a block starts in its stream. Checkpoints store it.

    Attributes:
        passes: The number of complete passes over the stream before this block.
        row: The index of the block's first row in this pass.
        state: The dataset's own `state_dict`, if it has one.
        digest: A checksum of the block's rows.
    """

    passes: int
    row: int
    state: object
    digest: int


class Block(list):
    """Consecutive rows of a stream. A block is read as if it were the whole of a `Source`.

    Args:
        rows: The block's rows.
        name: The name of the stream, for messages.
        place: Where the block starts.
        reported: What the user has been told about earlier blocks. All blocks of a stream share this set.
    """

    def __init__(self, rows: Iterable[object], name: str, place: Place, reported: set[str]) -> None:
        super().__init__(rows)
        self.name = name
        self.place = place
        self._reported = reported

    def needs_report(self, causes: Iterable[str]) -> bool:
        """Return whether to report on this block: it is the first, or has a cause that no earlier block had."""
        new_causes = {"", *causes} - self._reported  # The empty cause is new only for the first block.
        self._reported |= new_causes
        return bool(new_causes)


class RowStream:
    """An endless stream of blocks: when the dataset runs out, it starts again. Every rank must get the same rows."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._original = dataset
        self._name = name
        self._reported: set[str] = set()
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._first_epoch = 0
        self._initial_state = None
        if _is_hugging_face(dataset):
            self._first_epoch = getattr(dataset, "epoch", 0)
        elif self._is_stateful:  # Such a dataset keeps its position, and only this state takes it back to its start.
            self._initial_state = copy.deepcopy(dataset.state_dict())
        self.restart()

    def restart(self, passes: int = 0, state: object = None) -> None:
        """Begin the pass that follows `passes` complete ones, at its start or at the dataset's own `state`."""
        self._dataset = self._original
        if _is_hugging_face(self._original):  # It would go back to a loaded state at every later start.
            self._dataset = copy.deepcopy(self._original)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._first_epoch + passes)
        if state is None:
            state = self._initial_state
        if state is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
        self._rows = rows_of(self._dataset)
        self._passes = passes
        self._next_row = 0

    def next_block(self) -> Block:
        """Return the next block, which is never empty."""
        state = None
        if self._is_stateful and self._next_row > 0:
            state = copy.deepcopy(self._dataset.state_dict())
        block = self._read_block(state)
        if block:
            return block
        if self._next_row == 0:
            when = " when it was started again" if self._passes else ""
            raise UsageError(f"{self._name} gave no rows{when}.")
        self.restart(self._passes + 1)
        return self.next_block()

    def seek(self, place: Place) -> Block | None:
        """Return the block at this place, or None if the stream now has other rows there.

        The dataset's own state is tried first. Hugging Face's state leaves out the buffer of a shuffle, so if the rows
        differ, the stream is read from its start up to the place.
        """
        if self._is_stateful and place["state"] is not None:
            self.restart(place["passes"], place["state"])
            block = self._read_expected_block(place)
            if block is not None:
                return block
        self.restart(place["passes"])
        next(islice(self._rows, place["row"], place["row"]), None)  # This skips the rows before the block.
        return self._read_expected_block(place)

    def _read_expected_block(self, place: Place) -> Block | None:
        """Read a block, and return it if it has the rows that were once read at this place."""
        self._next_row = place["row"]
        block = self._read_block(place["state"])
        if block.place["digest"] != place["digest"]:
            return None
        return block

    def _read_block(self, state: object) -> Block:
        rows: list[object] = []
        try:
            rows.extend(islice(self._rows, BLOCK_ROWS))
        except OSError as error:  # A stream raises it when it decodes a damaged image, for example.
            location = (self._name, "index", self._next_row + len(rows))
            raise error_at(location, f"it cannot be read: {error}") from error
        digest = zlib.crc32(repr(stable(rows)).encode("utf-8", "replace"))
        place = Place(passes=self._passes, row=self._next_row, state=state, digest=digest)
        self._next_row += len(rows)
        return Block(rows, self._name, place, self._reported)


def is_stream(data: object) -> bool:
    """Return whether this is an `IterableDataset` of PyTorch or of Hugging Face."""
    return isinstance(data, IterableDataset) or _is_hugging_face(data)


def rows_of(stream: Iterable) -> Iterator[object]:
    """Return an iterator over one pass of a stream. Hugging Face's rows lose Arrow's padding, and get class names."""
    if not _is_hugging_face(stream):
        return iter(stream)
    rows = map(without_padding, stream)
    return map(with_class_names, rows, repeat(class_names_of(stream)))


def is_instance_of(value: object, module: str, class_name: str) -> bool:
    """Do what `isinstance` does, without importing the module: one that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _is_hugging_face(data: object) -> bool:
    return is_instance_of(data, "datasets", "IterableDataset")
