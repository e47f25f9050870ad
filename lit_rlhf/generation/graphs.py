"""Runs a decode step as a CUDA graph, or on a CPU as a traced step, which saves the Python between its operations."""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lit_rlhf._patches.torch import trace
from lit_rlhf.core.errors import is_out_of_memory
from lit_rlhf.generation.layouts import Decode
from lit_rlhf.kernels import ops
from lit_rlhf.models.layers import like_activations

# So a step is recorded once for each shape, and then repeated on the same memory.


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


_CPU_ROWS = (16, 32, 48, 64)  # the linear kernel works on 16 at once; with more than 64, Python's share is small
_GPU_ROWS = (16, 64, 128, 256, 512)  # a step of few rows takes the time of reading the weights, whatever their number
_GRAPH_TOLERANCE = 0.02  # of the largest number: a few roundings in bf16


def recorder_for(model: nn.Module) -> Recorder | None:
    weight = like_activations(model)
    if weight.is_cuda:
        return CudaRecorder(weight.device)
    return CpuRecorder() if ops.available(weight) and not torch.is_autocast_enabled("cpu") else None


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._is_checked = device, False

    def padded(self, rows: int) -> int | None:
        return next((size for size in _GPU_ROWS if size >= rows), None)

    def record(self, run: Callable[[], Tensor], rewind: Callable[[], None] = lambda: None) -> Callable[[], Tensor]:
        stream, current = _recording_stream(self._device), torch.cuda.current_stream(self._device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):  # a failed capture would not restore it
                if not self._is_checked:  # the check takes many steps' time
                    warm_up(run)
                    rewind()
                expected, self._is_checked = run(), True
                # Other threads, such as NCCL's, go on using the GPU meanwhile.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    output = run()
                rewind()
                graph.replay()
                # The set-up proof covers one shape, so each graph is also compared with a plain run.
                if not (output - expected).abs().max() <= _GRAPH_TOLERANCE * expected.abs().max():
                    raise RuntimeError("a CUDA graph differs from the step that it recorded")
        finally:
            current.wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def warm_up(run: Callable[[], Tensor]) -> None:
    """Lets libraries set up, and refuses a step that reads values before it can spoil a capture. Keeps no tensor."""
    with trace(deque(maxlen=0)):
        run()


class CpuRecorder:
    def padded(self, rows: int) -> int | None:
        return next((size for size in _CPU_ROWS if size >= rows), None)

    def record(self, run: Callable[[], Tensor], rewind: Callable[[], None] = lambda: None) -> Callable[[], Tensor]:
        calls: list[Callable[[], object]] = []
        with trace(calls), ops.recording(calls):
            output = run()

        def replay() -> Tensor:
            for call in calls:
                call()
            return output

        return replay
