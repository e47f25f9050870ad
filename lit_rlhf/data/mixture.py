"""The endless order in which prompts are drawn: a function of the position and the seed alone."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from lit_rlhf.seeds import permutation


class Order:
    """Without weights the sources are one list. With them each source makes its own passes, at its own pace."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, *, shuffle: bool) -> None:
        self.sizes, self.shuffle = sizes, shuffle
        self._starts = [0, *accumulate(sizes)]
        exact = [Fraction(str(weight)) for weight in weights or ()]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]  # of what earlier ones leave
        self._passes: dict[int, tuple[tuple[int, int], np.ndarray]] = {}

    def at(self, position: int, seed: int) -> tuple[int, int]:
        """The source, and the index in it, of the stream's prompt at `position`."""
        for source, share in enumerate(self._shares):
            # Evenly spaced rather than drawn at random, so that each round has the mixture's proportions.
            before, after = (int(count * share + Fraction(1, 2)) for count in (position, position + 1))
            if after > before:
                return source, self._index(source, self.sizes[source], before, seed)
            position -= before
        index = self._index(0, self._starts[-1], position, seed)
        source = bisect_right(self._starts, index) - 1
        return source, index - self._starts[source]

    def _index(self, stream: int, size: int, position: int, seed: int) -> int:
        number, offset = divmod(position, size)
        if not self.shuffle:
            return offset
        if stream not in self._passes or self._passes[stream][0] != (seed, number):
            self._passes[stream] = (seed, number), permutation(size, seed, "prompts", stream, number)
        return int(self._passes[stream][1][offset])
