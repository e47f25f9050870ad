"""Serves the prompts or examples of a stream by their position in the run."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from lit_rlhf.core.errors import require
from lit_rlhf.core.seeds import permutation
from lit_rlhf.data.steps import OtherData
from lit_rlhf.formats.sources import Source
from lit_rlhf.formats.streams import BLOCK_ROWS, Block, Place, RowStream

Item = TypeVar("Item")
_MOST_EMPTY_BLOCKS = 400


class _ItemBlock(NamedTuple):
    """The items of one block of rows.

    Attributes:
        start: The position of its first item in the run.
        place: Where its rows are found in the stream.
        items: Its prompts or examples.
    """

    start: int
    place: Place
    items: Sequence[Any]

    @property
    def end(self) -> int:
        return self.start + len(self.items)


class Streamed(Generic[Item]):
    """Reads a stream one block of rows at a time.

    It keeps the blocks from the last `release` on, so the prompts of a round that fails can be taken again.

    Args:
        source: A source whose `path` is a stream.
        convert: Turns a source that holds one block of rows into its items. It may drop some rows, or all.
        shuffle: Shuffle the items within each block.

    Attributes:
        first_items: The items of the first block that has any. They stay, wherever the stream moves.
    """

    def __init__(self, source: Source, convert: Callable[[Source], Sequence[Item]], *, shuffle: bool) -> None:
        self._source = source
        self._convert = convert
        self._shuffle = shuffle
        self._rows = RowStream(source.path, source.name)
        self._blocks: deque[_ItemBlock] = deque()
        self._has_failed = False  # If reading breaks off, the stream is left at an unknown row.
        self._append(self._rows.next_block(), 0)
        self._first_place = self._blocks[0].place
        self.first_items: Sequence[Item] = self._block_at(0).items

    def take(self, start: int, count: int, seed: int) -> list[Item]:
        """Return the `count` items from the position `start` on."""
        taken: list[Item] = []
        while len(taken) < count:
            position = start + len(taken)
            block = self._block_at(position)
            order: Any = range(len(block.items))
            if self._shuffle:
                order = permutation(len(block.items), seed, "stream", block.start)
            offset = position - block.start
            missing = count - len(taken)
            taken += [block.items[index] for index in order[offset : offset + missing]]
        return taken

    def items_up_to(self, position: int) -> Iterator[Item]:
        """Read the stream again from its start. It ends at the block that holds this position, and can go on there."""
        start = 0
        while start <= position:
            block = self._block_at(start)
            self.release(start)
            yield from block.items
            start = block.end

    def release(self, position: int) -> None:
        """Free the blocks that end by this position. Nothing before it will be taken again."""
        while len(self._blocks) > 1 and self._blocks[0].end <= position:
            self._blocks.popleft()

    def restart(self) -> None:
        """Go back to the stream's first row."""
        self._rows.restart()
        self._blocks.clear()
        self._has_failed = False
        self._append(self._rows.next_block(), 0)

    def state_dict(self, position: int) -> dict[str, Any]:
        """Return the place of the last block that starts by this position. No row is read, since that could fail."""
        for block in reversed(self._blocks):
            if block.start <= position:
                return {"start": block.start, "place": dict(block.place)}
        return {"start": 0, "place": dict(self._first_place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Move to the block that the state names. Raise `OtherData` if the stream has other rows there."""
        for block in self._blocks:
            if block.start == state["start"] and block.place["digest"] == state["place"]["digest"]:
                return  # The Trainer loads the state a second time, and seeking may be slow.
        rows = self._seek(state["place"])
        self._blocks.clear()
        self._append(rows, state["start"])

    def _block_at(self, position: int) -> _ItemBlock:
        """Return the block that holds this position, reading on as far as needed."""
        if position < self._blocks[0].start:  # A new run has begun on the same data module.
            self.restart()
        empty_blocks = 0
        while position >= self._blocks[-1].end:
            self._append(self._next_rows(), self._blocks[-1].end)
            if self._blocks[-1].items:
                empty_blocks = 0
            else:
                empty_blocks += 1
            require(
                empty_blocks < _MOST_EMPTY_BLOCKS,
                f"{self._source.name} has no usable row in {empty_blocks * BLOCK_ROWS:,}.",
            )
        return next(block for block in self._blocks if position < block.end)

    def _append(self, rows: Block, start: int) -> None:
        items = self._convert(replace(self._source, path=rows))  # type: ignore[arg-type]
        self._blocks.append(_ItemBlock(start, rows.place, items))

    def _next_rows(self) -> Block:
        """Read the next block. If the last attempt failed, first go back to the end of the last good block."""
        if self._has_failed:
            self._seek(self._blocks[-1].place)
        self._has_failed = True
        rows = self._rows.next_block()
        self._has_failed = False
        return rows

    def _seek(self, place: Place) -> Block:
        rows = self._rows.seek(place)
        if rows is None:
            raise OtherData(
                f"From row {place['row']:,} on, {self._source.name} gives other rows than it gave the checkpoint's run."
            )
        self._has_failed = False
        return rows
