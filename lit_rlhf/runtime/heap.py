"""Keeps a run on the CPU near its planned memory, although the allocator is told to keep what is freed."""

import psutil

from lit_rlhf.memory.plan import Plan
from lit_rlhf.runtime.patches.allocator import keep_freed_memory, release_freed_memory, trim_freed_memory

_LARGE_CACHE_BYTES = 2**29
_PASSES_BETWEEN_CHECKS = 8


class Heap:
    """Freed blocks rarely suit the next request exactly, so the heap spreads. A trim hands its free pages back.

    The pages that are needed again then cost a fault each, so it trims only where much is to be gained.
    """

    def __init__(self) -> None:
        self._is_keeping = False
        self._passes = 0

    def keep(self) -> None:
        self._is_keeping = True
        keep_freed_memory()

    def release(self) -> None:
        if self._is_keeping:
            self._is_keeping = False
            release_freed_memory()

    def around_sampling(self, plan: Plan | None) -> None:
        """Trim before and after a large KV cache, or the process would hold both the cache and the activations."""
        if self._is_keeping and plan and plan.cache_bytes > _LARGE_CACHE_BYTES:
            trim_freed_memory()

    def after_backward(self, plan: Plan | None) -> None:
        """Trim now and then if the process has outgrown the plan, as it does over many micro-batches of uneven size."""
        self._passes += 1
        if not (self._is_keeping and plan) or self._passes % _PASSES_BETWEEN_CHECKS:
            return
        if psutil.Process().memory_info().rss > plan.peak.host / plan.job.hardware.devices_per_host:
            trim_freed_memory()
