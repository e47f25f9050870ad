"""Rows that can only be iterated. They are read a block at a time, and each block can be found again."""

import copy
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any, TypedDict

from torch.utils.data import IterableDataset

from lit_rlhf.core.errors import require
from lit_rlhf.formats.rows import class_names_of, error_at, stable, with_class_names, without_padding

BLOCK_ROWS = 256


class Place(TypedDict):
    passes: int  # over the whole stream, before this one
    row: int
    state: object  # the dataset's own, if it keeps one
    digest: int  # of the block's rows


class Block(list):
    """Rows of a stream, which stand in for the whole of a `Source`.

    Attributes:
        told: The remarks that earlier blocks have made, so that each is made once.
    """

    def __init__(self, rows: Iterable[object], name: str, place: Place, told: set[str]) -> None:
        super().__init__(rows)
        self.name, self.place, self.told = name, place, told

    def has_news(self, causes: Iterable[str]) -> bool:
        new = {"", *causes} - self.told
        self.told |= new
        return bool(new)


def is_stream(data: object) -> bool:
    return isinstance(data, IterableDataset) or _is_hugging_face(data)


def _is_hugging_face(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def rows_of(stream: Iterable) -> Iterator[object]:
    if not _is_hugging_face(stream):
        return iter(stream)
    return map(with_class_names, map(without_padding, stream), repeat(class_names_of(stream)))


class RowStream:
    """An endless one: when the dataset runs out, it starts again. Every rank must get the same rows from it."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._given, self._name, self._told = dataset, name, set[str]()
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        keeps_its_place = self._is_stateful and not _is_hugging_face(dataset)
        self._initial = copy.deepcopy(dataset.state_dict()) if keeps_its_place else None
        self._first_epoch = getattr(dataset, "epoch", 0) if _is_hugging_face(dataset) else 0
        self.restart()

    def restart(self, passes: int = 0, state: object = None) -> None:
        # Hugging Face's would go back to a loaded state at every later start.
        self._dataset = copy.deepcopy(self._given) if _is_hugging_face(self._given) else self._given
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._first_epoch + passes)
        if (state := self._initial if state is None else state) is not None:
            self._dataset.load_state_dict(copy.deepcopy(state))
        self._rows, self._passes, self._row = rows_of(self._dataset), passes, 0

    def next_block(self) -> Block:
        state = copy.deepcopy(self._dataset.state_dict()) if self._is_stateful and self._row else None
        if block := self._read(state):
            return block
        require(self._row, f"{self._name} gave no rows{' when it was started again' if self._passes else ''}.")
        self.restart(self._passes + 1)
        return self.next_block()

    def _read(self, state: object) -> Block:
        rows: list[object] = []
        try:
            rows.extend(islice(self._rows, BLOCK_ROWS))
        except OSError as error:  # as when a stream decodes a damaged image
            raise error_at((self._name, "index", self._row + len(rows)), f"it cannot be read: {error}") from error
        digest = zlib.crc32(repr(stable(rows)).encode("utf-8", "replace"))
        place = Place(passes=self._passes, row=self._row, state=state, digest=digest)
        self._row += len(rows)
        return Block(rows, self._name, place, self._told)

    def seek(self, place: Place) -> Block | None:
        """Return the block at this place, by the dataset's state or by reading up to it. None if its rows differ."""
        for state in [*[place["state"]] * (self._is_stateful and place["state"] is not None), None]:
            self.restart(place["passes"], state)
            if state is None:  # Hugging Face's state leaves out the buffer of a shuffle, so that needs this too
                next(islice(self._rows, place["row"], place["row"]), None)
            self._row = place["row"]
            if (block := self._read(place["state"])).place["digest"] == place["digest"]:
                return block
        return None
