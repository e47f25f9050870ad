"""How a step is recorded: as a CUDA graph, or on a CPU as a list of calls with their arguments bound."""

from collections import deque
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from lit_rlhf.generation.replay import Recorder
from lit_rlhf.kernels import ops
from lit_rlhf.models.narrow import like_activations
from lit_rlhf.runtime.patches.tracing import trace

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
