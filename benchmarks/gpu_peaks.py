"""Times work on a device, and measures the most that the device can do."""

import time
from collections.abc import Callable

import torch


def seconds_of(run: Callable[[], object], device: str, repeats: int = 1) -> float:
    """Return the time of the fastest of `repeats` runs."""

    def wait() -> None:
        if device == "cuda":
            torch.cuda.synchronize()

    times = []
    for _ in range(repeats):
        wait()
        started = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - started)
    return min(times)


def peaks(device: str) -> dict[str, float]:
    """Measure the bytes per second that a copy reads and writes, and the FLOP/s of a large bf16 matmul."""
    size = 8192 if device == "cuda" else 128
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    source, target = torch.empty(2, 8 * size, size, device=device, dtype=torch.bfloat16)
    return {
        "bytes_per_second": 2 * source.nbytes / seconds_of(lambda: target.copy_(source), device, 10),
        "flops": 2 * size**3 / seconds_of(lambda: left @ right, device, 10),
    }
