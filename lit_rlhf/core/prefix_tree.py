"""Lays token sequences out in one row, in which whatever several of them begin with appears once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_rlhf.core.images import Placed, PlacedImage

Path = list[range]  # The places in the row of a sequence's tokens, in order.


class Branch(NamedTuple):
    """A sequence as a network reads it, from its first token.

    Attributes:
        ids: Its tokens.
        images: The images among them.
        experts: (tokens, layers, k) the experts to replay, or None without routing replay.
    """

    ids: np.ndarray
    images: Placed = ()
    experts: np.ndarray | None = None


class _Node(NamedTuple):
    """The tokens that one branch added to the row."""

    start: int
    keys: np.ndarray


class PrefixTree:
    """A row that grows by the part of each branch that it does not hold yet.

    Two tokens are the same only if a network computes the same for them: their ids, their images and their replayed
    experts are equal, and so is everything before them. An image is shared whole or not at all, because a pass can
    only splice in whole images.

    Attributes:
        stop: The place after the row's last token. The first has the place `start`.
    """

    def __init__(self, start: int = 0) -> None:
        self.stop = start
        self._nodes: dict[tuple[int, bytes], _Node] = {}  # By the place of the token before, and the first key.
        self._image_keys: dict[tuple[PlacedImage, bytes], int] = {}  # By an image and the experts of its tokens.

    def add(self, branch: Branch) -> Path:
        """Return the branch's path. Any tokens that are new form its last range, at the end of the row."""
        keys = self._keys(branch)
        path = []
        place_before = -1
        while len(keys):
            fork = (place_before, keys[0].tobytes())
            if fork not in self._nodes:
                self._nodes[fork] = _Node(self.stop, keys.copy())
                self.stop += len(keys)
            node = self._nodes[fork]
            shared = _common_length(node.keys, keys)
            path.append(range(node.start, node.start + shared))
            place_before = path[-1][-1]
            keys = keys[shared:]
        return path

    def _keys(self, branch: Branch) -> np.ndarray:
        """Return a row of bytes for each token. The tokens of an image get a negative id that only this image has."""
        ids = branch.ids.astype(np.int32)
        for image in branch.images:
            if image.stop <= len(ids):
                routing = b"" if branch.experts is None else branch.experts[image.start : image.stop].tobytes()
                new_key = -1 - len(self._image_keys)
                ids[image.start : image.stop] = self._image_keys.setdefault((image, routing), new_key)
        keys = ids[:, None].view(np.uint8)
        if branch.experts is None:
            return keys
        experts = np.ascontiguousarray(branch.experts).reshape(len(ids), -1)
        return np.concatenate([keys, experts.view(np.uint8)], axis=1)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of rows with which two arrays begin alike."""
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).ravel()
    first_difference = int(differs.argmax())
    if not differs[first_difference]:
        return length
    return first_difference // first.shape[1]


def longest_first(branches: Sequence[Branch]) -> list[int]:
    """Return the order in which to add branches. One that is the start of another then adds no node of its own."""
    return sorted(range(len(branches)), key=lambda index: -len(branches[index].ids))
