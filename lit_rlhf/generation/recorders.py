"""How a step is recorded: as a CUDA graph, or on a CPU as a list of calls with their arguments bound."""

from collections import deque
from collections.abc import Callable, MutableSequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_rlhf.generation.replay import Recorder
from lit_rlhf.kernels import ops

_CPU_ROWS = (16, 32, 48, 64)  # the linear kernel works on 16 at once; with more than 64, Python's share is small
_GRAPH_TOLERANCE = 0.02  # of the largest number: a few roundings in bf16
_WRITES_IN_PLACE = {"add", "cat", "mul", "neg", "sub"}  # torch's function of that name takes `out`
_READS_VALUES = {"tolist", "numpy", "__array__"}  # these pass by the dispatcher


def recorder_for(model: nn.Module) -> Recorder | None:
    weight = next(model.parameters())
    if weight.is_cuda:
        return CudaRecorder(weight.device)
    return CpuRecorder() if ops.available(weight) and not torch.is_autocast_enabled("cpu") else None


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def padded(self, rows: int) -> int | None:
        return 1 << (rows - 1).bit_length()

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        stream, current = _recording_stream(self._device), torch.cuda.current_stream(self._device)
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(current)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):  # a failed capture would not restore it
                expected = rehearse(run)
                # Other threads, such as NCCL's, go on using the GPU meanwhile.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    output = run()
                graph.replay()
                # The set-up proof runs without autocast, so each graph is also held against its own rehearsal.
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


def rehearse(run: Callable[[], Tensor]) -> Tensor:
    """Lets libraries set up, and refuses a step that reads values before it can spoil a capture. Keeps no tensor."""
    with _RefuseReads(), _Tape(deque(maxlen=0)):
        return run()


class CpuRecorder:
    def padded(self, rows: int) -> int | None:
        return next((size for size in _CPU_ROWS if size >= rows), None)

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        calls: list[Callable[[], object]] = []
        with _RefuseReads(), _Tape(calls), ops.recording(calls):
            output = run()

        def replay() -> Tensor:
            for call in calls:
                call()
            return output

        return replay


def _refuse(operation: object) -> None:
    raise RuntimeError(f"the model's steps depend on its values, through {operation}")


class _RefuseReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in _READS_VALUES:
            _refuse(function.__name__)
        return function(*args, **kwargs or {})


class _Tape(TorchDispatchMode):
    """Views and empty tensors need no call: they stay, and later calls write into them."""

    def __init__(self, calls: MutableSequence[Callable[[], object]]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        with self:  # in inference mode, composite operations arrive whole, and would hide what they read
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operation(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        by_numbers = name == "index" and all(index.dtype != torch.bool for index in inputs[1:])
        sized_by_values = torch.Tag.dynamic_output_shape in operation.tags and not by_numbers
        if sized_by_values or any(isinstance(output, bool | int | float) for output in outputs):
            _refuse(name)
        if name == "lift_fresh" and not result.is_cpu:
            raise RuntimeError("the model copies a constant to the GPU at each step")
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        fresh = any(isinstance(out, Tensor) and out.untyped_storage().data_ptr() not in given for out in outputs)
        if operation._schema.is_mutable:
            self._calls.append(partial(operation, *args, **kwargs))
        elif name in _WRITES_IN_PLACE:
            self._calls.append(partial(getattr(torch, name), *args, **kwargs, out=result))
        elif fresh and "empty" not in name:
            self._calls.append(partial(_recompute, partial(operation, *args, **kwargs), outputs))
        return result


def _recompute(operation: Callable[[], Any], outputs: list[Tensor]) -> None:
    result = operation()
    results = [result] if isinstance(result, Tensor) else [leaf for leaf in tree_leaves(result) if leaf is not None]
    for output, value in zip(outputs, results, strict=True):
        output.copy_(value)
