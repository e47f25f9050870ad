"""A decode step is hundreds of small GPU kernels. A CUDA graph launches them all at once."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lit_rlhf.errors import is_out_of_memory
from lit_rlhf.generation.cache import Decode, Shape

Step = Callable[[Tensor, Decode], Tensor]  # from tokens (R,) to hidden states (R, H)


class CaptureError(RuntimeError):
    pass


class Recorder(Protocol):
    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A function that repeats the operations of `run` on the same memory, without running its Python."""
        ...


class CudaRecorder:
    """Its graphs share their working memory, so a result holds only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with torch.cuda.device(self._device):
            self._rehearse(run)
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's, go on using the GPU meanwhile.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def _rehearse(self, run: Callable[[], Tensor]) -> None:
        """Lets libraries set up on the capturing stream, and refuses a step that waits for the GPU before capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
            torch.cuda.current_stream().wait_stream(self._stream)


class Graphs:
    """A `Step` that is recorded once for each shape, and then replayed."""

    def __init__(self, step: Step, recorder: Recorder) -> None:
        self._step, self._recorder = step, recorder
        self._recorded: dict[Shape, tuple[Tensor, Decode, Callable[[], Tensor]]] = {}

    def __call__(self, tokens: Tensor, layout: Decode) -> Tensor:
        if layout.shape not in self._recorded:
            self._recorded[layout.shape] = self._record(tokens, layout)
        fixed_tokens, fixed_layout, replay = self._recorded[layout.shape]
        fixed_tokens[: len(tokens)] = tokens
        fixed_layout.copy_(layout)
        return replay()[: len(tokens)]

    def _record(self, tokens: Tensor, layout: Decode) -> tuple[Tensor, Decode, Callable[[], Tensor]]:
        tokens, layout = torch.nn.functional.pad(tokens, (0, layout.shape.rows - len(tokens))), layout.clone()
        self._step(tokens, layout)  # the stores are allocated here, outside any graph; a repeated step changes nothing
        try:
            return tokens, layout, self._recorder.record(lambda: self._step(tokens, layout))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise CaptureError((str(error).splitlines() or [""])[0][:200]) from error
