"""Runs a decode step as a CUDA graph, or on a CPU as a traced step, which saves the Python between its operations.

A step is captured once for each shape, and then repeated on the same memory. In this file, "graph" means either kind.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lit_rlhf._patches.torch import trace
from lit_rlhf._patches.transformers import experts_implementation
from lit_rlhf.core.errors import is_out_of_memory
from lit_rlhf.distributed.hardware import total_bytes
from lit_rlhf.generation.layouts import Decode
from lit_rlhf.kernels import ops
from lit_rlhf.models.experts import active_expert_weights
from lit_rlhf.models.layers import like_activations
from lit_rlhf.models.parts import stacked_experts
from lit_rlhf.models.projections import matmul_dtype

# The CPU's linear kernel works on 16 rows at once. With more than 64, Python takes only a small share of the time.
_CPU_ROWS = (16, 32, 48, 64)
# On a GPU, a step with few rows takes as long as reading the weights does, so padding is nearly free.
_GPU_ROWS = (16, 64, 128, 256, 512)
_GROUPED_MATMUL_GENERATIONS = (9, 10)  # Hopper and datacenter Blackwell have a grouped matmul kernel, for bf16.
# A card writes and reads this share of its memory in about 2 ms, as long as a layer of experts takes without a graph.
_MOST_COPIED_EXPERTS = 0.02
_GRAPH_TOLERANCE = 0.02  # This share of the largest output allows for a few roundings in bf16.


class GraphBackend(Protocol):
    """Captures a decode step on one kind of device."""

    def padded(self, rows: int) -> int | None:
        """Return the number of rows to pad to, so that there are few shapes. Return None if a graph would not pay."""
        ...

    def capture(self, run: Callable[[], Tensor], restore: Callable[[], None]) -> Callable[[], Tensor]:
        """Return a function that repeats the operations of `run` without its Python, and overwrites its last result.

        `restore` undoes what `run` does to the recurrent states, so that the next run gives the same result.
        """
        ...


class _Graph(NamedTuple):
    """A captured step. The inputs of each later step are copied into `tokens` and `layout` before it runs."""

    tokens: Tensor
    layout: Decode
    run: Callable[[], Tensor]


class GraphedStep:
    """A decode step, from tokens (R,) to hidden states (R, H), that runs as one graph for each number of rows.

    Attributes:
        failure: Why a step could not be captured, if that has happened. No capture is tried after that.
    """

    def __init__(self, step: Callable[[Tensor, Decode], Tensor], backend: GraphBackend | None) -> None:
        self._step = step
        self._backend = backend
        self._graphs_by_rows: dict[int, _Graph] = {}
        self.failure: str | None = None

    def padded(self, rows: int) -> int | None:
        """Return the number of rows to pad to, or None if a step of this size should run without a graph."""
        if self._backend is None:
            return None
        return self._backend.padded(rows)

    def __call__(self, tokens: Tensor, layout: Decode) -> Tensor:
        rows = layout.shape.rows
        graphs = self._graphs_by_rows
        if rows in graphs and not graphs[rows].layout.has_the_sizes_of(layout):
            graphs.clear()  # All must go, because dropping a CUDA graph frees the cuBLAS workspace that the others use.
        if rows not in graphs:
            graphs[rows] = self._record(tokens, layout)
        graph = graphs[rows]
        graph.tokens[: len(tokens)] = tokens
        graph.layout.copy_(layout)
        return graph.run()[: len(tokens)]

    def _record(self, tokens: Tensor, layout: Decode) -> _Graph:
        """Capture the step for this layout. If that fails, return a stand-in that runs the step's Python each time."""
        padding = tokens[:1].expand(layout.shape.rows - len(tokens))
        tokens = torch.cat([tokens, padding])
        run = partial(self._step, tokens, layout)
        if self._backend is None:
            return _Graph(tokens, layout, run)
        restore = layout.states.snapshot(layout.shape.rows)
        try:
            return _Graph(tokens, layout, self._backend.capture(run, restore))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self._backend = None
            lines = str(error).splitlines() or [repr(error)]
            self.failure = lines[0][:200]
            return _Graph(tokens, layout, run)
        finally:
            restore()


def graph_backend_for(model: nn.Module) -> GraphBackend | None:
    """Return the backend for the model's device and precision, or None if there is none."""
    weight = like_activations(model)
    if weight.is_cuda:
        graphs = CudaGraphs(weight.device, _most_rows_for_experts(model, weight))
        if not graphs.padded(1):
            return None
        return graphs
    if ops.available(weight) and not torch.is_autocast_enabled("cpu"):
        return TracedSteps()
    return None


def _most_rows_for_experts(model: nn.Module, like: Tensor) -> float:
    """Return the most rows for which the model's experts may run in a CUDA graph. `like` is one of its activations.

    Except in bf16 on a few cards, torch's grouped matmul waits for the host, which a graph cannot do. transformers'
    "auto" then copies the weights of each row's experts. That is faster than the wait for a few rows, and fills the
    card for many.
    """
    implementations = set(map(experts_implementation, stacked_experts(model)))
    if implementations.isdisjoint({"auto", "grouped_mm"}):
        return math.inf
    dtype = matmul_dtype(like)
    generation, _ = torch.cuda.get_device_capability(like.device)
    if dtype == torch.bfloat16 and generation in _GROUPED_MATMUL_GENERATIONS and not torch.version.hip:
        return math.inf
    if "grouped_mm" in implementations:
        return 0
    return _MOST_COPIED_EXPERTS * total_bytes(like.device) / (active_expert_weights(model) * dtype.itemsize)


class CudaGraphs:
    """Captures decode steps of up to `most_rows` rows as CUDA graphs."""

    def __init__(self, device: torch.device, most_rows: float = math.inf) -> None:
        self._device = device
        self._most_rows = most_rows
        self._is_warmed_up = False

    def padded(self, rows: int) -> int | None:
        return next((size for size in _GPU_ROWS if rows <= size <= self._most_rows), None)

    def capture(self, run: Callable[[], Tensor], restore: Callable[[], None] = lambda: None) -> Callable[[], Tensor]:
        stream = _capture_stream(self._device)
        current_stream = torch.cuda.current_stream(self._device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(current_stream)
        try:
            # We switch streams ourselves, because torch would not switch back after a failed capture.
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                if not self._is_warmed_up:  # A warm-up takes as long as many steps, so it is done only once.
                    warm_up(run)
                    restore()
                expected = run()
                self._is_warmed_up = True
                # Other threads, such as NCCL's, keep using the GPU during the capture.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    output = run()
                restore()
                graph.replay()
                # The start-up check covers only one shape, so each graph is also compared with a plain run.
                if not (output - expected).abs().max() <= _GRAPH_TOLERANCE * expected.abs().max():
                    raise RuntimeError("a CUDA graph differs from the step that it captured")
        finally:
            current_stream.wait_stream(stream)

        def run_graph() -> Tensor:
            graph.replay()
            return output

        return run_graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def warm_up(run: Callable[[], Tensor]) -> None:
    """Run a step once so that libraries can set themselves up, and keep none of its tensors.

    This raises an error if the step reads a tensor's values in Python, before that can spoil a capture.
    """
    with trace(deque(maxlen=0)):
        run()


class TracedSteps:
    """Captures decode steps on a CPU, as lists of calls to torch's operations and to our kernels."""

    def padded(self, rows: int) -> int | None:
        return next((size for size in _CPU_ROWS if size >= rows), None)

    def capture(self, run: Callable[[], Tensor], restore: Callable[[], None] = lambda: None) -> Callable[[], Tensor]:
        calls: list[Callable[[], object]] = []
        with trace(calls), ops.tracing(calls):
            output = run()

        def run_trace() -> Tensor:
            for call in calls:
                call()
            return output

        return run_trace
