"""The prompts or examples of a stream, by their position in the run."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from lit_rlhf.core.errors import require
from lit_rlhf.core.seeds import permutation
from lit_rlhf.data.steps import OtherData
from lit_rlhf.formats.sources import Source
from lit_rlhf.formats.streams import BLOCK_ROWS, Block, Place, RowStream

Item = TypeVar("Item")
_MOST_EMPTY_BLOCKS = 400


class _Held(NamedTuple):
    start: int
    place: Place
    items: Sequence[Any]

    @property
    def end(self) -> int:
        return self.start + len(self.items)


class Streamed(Generic[Item]):
    """Holds the blocks from the last `release` on, so a round that fails can be taken again.

    Args:
        convert: From a source that holds one block of rows to its items. It may drop some, or all.
        shuffle: Within each block.
    """

    def __init__(self, source: Source, convert: Callable[[Source], Sequence[Item]], *, shuffle: bool) -> None:
        self._source, self._convert, self._shuffle = source, convert, shuffle
        self._rows = RowStream(source.path, source.name)
        self._held: deque[_Held] = deque()
        self._has_failed = False  # whether reading broke off, which leaves the stream at an unknown row
        self._hold(self._rows.next_block(), 0)
        self._first_place = self._held[0].place
        self.head: Sequence[Item] = self._block_at(0).items

    def _hold(self, block: Block, start: int) -> None:
        self._held.append(_Held(start, block.place, self._convert(replace(self._source, path=block))))  # type: ignore[arg-type]

    def restart(self) -> None:
        self._rows.restart()
        self._held.clear()
        self._has_failed = False
        self._hold(self._rows.next_block(), 0)

    def _next_block(self) -> Block:
        if self._has_failed:
            self._seek(self._held[-1].place)
        self._has_failed = True
        block = self._rows.next_block()
        self._has_failed = False
        return block

    def _seek(self, place: Place) -> Block:
        block = self._rows.seek(place)
        if block is None:
            raise OtherData(
                f"From row {place['row']:,} on, {self._source.name} gives other rows than it gave the checkpoint's run."
            )
        self._has_failed = False
        return block

    def _block_at(self, position: int) -> _Held:
        if position < self._held[0].start:  # a new run on the same data module
            self.restart()
        empty = 0
        while position >= self._held[-1].end:
            self._hold(self._next_block(), self._held[-1].end)
            empty = 0 if self._held[-1].items else empty + 1
            require(empty < _MOST_EMPTY_BLOCKS, f"{self._source.name} has no usable row in {empty * BLOCK_ROWS:,}.")
        return next(held for held in self._held if position < held.end)

    def take(self, start: int, count: int, seed: int) -> list[Item]:
        taken: list[Item] = []
        while len(taken) < count:
            held = self._block_at(position := start + len(taken))
            size = len(held.items)
            order = permutation(size, seed, "stream", held.start) if self._shuffle else range(size)
            taken += [held.items[index] for index in order[position - held.start :][: count - len(taken)]]
        return taken

    def release(self, position: int) -> None:
        """Nothing before it will be taken again."""
        while len(self._held) > 1 and self._held[0].end <= position:
            self._held.popleft()

    def state_dict(self, position: int) -> dict[str, Any]:
        """Return the place of the last block that starts by this position. No row is read, since that could fail."""
        blocks = [(0, self._first_place), *((held.start, held.place) for held in self._held)]
        start, place = [block for block in blocks if block[0] <= position][-1]
        return {"start": start, "place": dict(place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if any(
            held.start == state["start"] and held.place["digest"] == state["place"]["digest"] for held in self._held
        ):
            return  # the Trainer loads the state a second time, and seeking may be slow
        block = self._seek(state["place"])
        self._held.clear()
        self._hold(block, state["start"])
