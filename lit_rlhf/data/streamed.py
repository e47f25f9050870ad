"""The prompts or examples of a stream, by their position in the run."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from lit_rlhf.errors import require
from lit_rlhf.reading.sources import Source
from lit_rlhf.reading.streams import BLOCK_ROWS, Block, Place, RowStream
from lit_rlhf.seeds import permutation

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
        self._hold(self._rows.next_block(), 0)
        self.head: Sequence[Item] = self._block_at(0).items

    def _hold(self, block: Block, start: int) -> None:
        self._held.append(_Held(start, block.place, self._convert(replace(self._source, path=block))))  # type: ignore[arg-type]

    def _block_at(self, position: int) -> _Held:
        if position < self._held[0].start:  # a new run on the same data module
            self._rows.restart()
            self._held.clear()
            self._hold(self._rows.next_block(), 0)
        empty = 0
        while position >= self._held[-1].end:
            self._hold(self._rows.next_block(), self._held[-1].end)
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
        held = self._block_at(position)
        return {"start": held.start, "place": dict(held.place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if any(
            held.start == state["start"] and held.place["digest"] == state["place"]["digest"] for held in self._held
        ):
            return  # the Trainer loads the state a second time, and seeking may be slow
        block = self._rows.seek(state["place"])
        self._held.clear()
        self._hold(block, state["start"])
