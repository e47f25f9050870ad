"""A decode step is hundreds of small operations, and the Python between them takes about as long as they do.

So a step is recorded once for each shape, and then repeated on the same memory.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lit_rlhf.errors import is_out_of_memory
from lit_rlhf.generation.decode import Decode


class Recorder(Protocol):
    def padded(self, rows: int) -> int | None:
        """The rows to record for, so that there are few shapes; None if a recording would not pay."""
        ...

    def record(self, run: Callable[[], Tensor], rewind: Callable[[], None]) -> Callable[[], Tensor]:
        """A function that repeats the operations of `run`, without its Python. Each call overwrites the last result.

        After `rewind`, a run gives what the first one gave.
        """
        ...


class _Recording(NamedTuple):
    tokens: Tensor
    layout: Decode  # later steps are copied into this one and `tokens`
    replay: Callable[[], Tensor]


class Replayed:
    """A step from tokens (R,) to hidden states (R, H)."""

    def __init__(self, step: Callable[[Tensor, Decode], Tensor], recorder: Recorder | None) -> None:
        self._step, self._recorder = step, recorder
        self._recordings: dict[int, _Recording] = {}  # by rows
        self.failure: str | None = None  # why a step could not be recorded; none is tried after that

    def padded(self, rows: int) -> int | None:
        return self._recorder.padded(rows) if self._recorder else None

    def __call__(self, tokens: Tensor, layout: Decode) -> Tensor:
        rows = layout.shape.rows
        if rows in self._recordings and not self._recordings[rows].layout.has_the_sizes_of(layout):
            self._recordings.clear()  # all: a dropped CUDA graph frees the cuBLAS workspace that the others use
        if rows not in self._recordings:
            self._recordings[rows] = self._record(tokens, layout)
        recording = self._recordings[rows]
        recording.tokens[: len(tokens)] = tokens
        recording.layout.copy_(layout)
        return recording.replay()[: len(tokens)]

    def _record(self, tokens: Tensor, layout: Decode) -> _Recording:
        tokens = torch.cat([tokens, tokens[:1].expand(layout.shape.rows - len(tokens))])
        run, rewind = partial(self._step, tokens, layout), layout.states.rewinding(layout.shape.rows)
        try:
            return _Recording(tokens, layout, self._recorder.record(run, rewind) if self._recorder else run)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._recorder, self.failure = None, (str(error).splitlines() or [repr(error)])[0][:200]
            return _Recording(tokens, layout, run)
        finally:
            rewind()
