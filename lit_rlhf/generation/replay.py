"""A decode step is hundreds of small operations, and the Python between them takes about as long as they do.

So a step is recorded once for each shape, and then repeated on the same memory.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lit_rlhf.errors import is_out_of_memory
from lit_rlhf.generation.cache import Decode


class RecordingError(RuntimeError):
    pass


class Recorder(Protocol):
    def padded(self, rows: int) -> int | None:
        """The rows to record for, so that there are few shapes; None if a recording would not pay."""
        ...

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A function that repeats the operations of `run`, without its Python. Each call overwrites the last result."""
        ...


class _Recording(NamedTuple):
    tokens: Tensor
    layout: Decode
    replay: Callable[[], Tensor]


class Replayed:
    """A step from tokens (R,) to hidden states (R, H). Running one twice must change nothing."""

    def __init__(self, step: Callable[[Tensor, Decode], Tensor], recorder: Recorder) -> None:
        self._step, self._recorder = step, recorder
        self._last: _Recording | None = None

    def __call__(self, tokens: Tensor, layout: Decode) -> Tensor:
        if self._last is None or self._last.layout.shape != layout.shape:
            self._last = None  # its memory serves the next
            self._last = self._record(tokens, layout)
        self._last.tokens[: len(tokens)] = tokens
        self._last.layout.copy_(layout)
        return self._last.replay()[: len(tokens)]

    def _record(self, tokens: Tensor, layout: Decode) -> _Recording:
        tokens, layout = torch.cat([tokens, tokens[:1].expand(layout.shape.rows - len(tokens))]), layout.clone()
        try:
            return _Recording(tokens, layout, self._recorder.record(lambda: self._step(tokens, layout)))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise RecordingError((str(error).splitlines() or [""])[0][:200]) from error
