"""Runs many episodes' programs in a sandbox, ours or a user's, a few at a time."""

import asyncio
import logging
import math
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lit_rlhf.core.concurrency import call, wait_for
from lit_rlhf.core.errors import UsageError, require, require_count
from lit_rlhf.core.text import for_display
from lit_rlhf.sandbox.runner import ProgramResult, RunsPrograms, Sandbox, SandboxError

log = logging.getLogger(__name__)
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class SandboxPool:
    """Calls a sandbox's blocking or async methods. Any error of theirs becomes a `SandboxError`, and is logged once."""

    def __init__(self, sandbox: RunsPrograms | None, max_concurrency: int | None, timeout: float | None = None) -> None:
        if timeout is not None:
            require(sandbox is None, "With a `sandbox`, set the `timeout` there.")
            sandbox = Sandbox(timeout=timeout)
        if max_concurrency is not None:
            require_count("max_concurrency", max_concurrency)
        self.sandbox: Any = Sandbox() if sandbox is None else sandbox
        require(
            not isinstance(sandbox, type) and (hasattr(self.sandbox, "run") or hasattr(self.sandbox, "interpreter")),
            f"`sandbox` takes `Sandbox(...)`, or an object with such methods, and not {sandbox!r:.80}.",
        )
        self._max_concurrency = max_concurrency
        self._slots: weakref.WeakKeyDictionary[object, asyncio.Semaphore] = weakref.WeakKeyDictionary()  # By loop.
        self._has_logged_a_failure = False

    def __reduce__(self) -> tuple:
        return SandboxPool, (self.sandbox, self._max_concurrency)

    def check(self) -> None:
        if hasattr(self.sandbox, "check"):
            wait_for(call(self.sandbox.check))

    async def run(self, program: str, stdin: str) -> ProgramResult:
        return await self.result_of(partial(self.sandbox.run, program, stdin))

    async def result_of(self, run: Callable[[], Any]) -> ProgramResult:
        """Call the `run` method of the sandbox, or of one of its interpreters."""
        result = await self.call(run)
        if not isinstance(result, ProgramResult):
            raise UsageError(f"A sandbox's `run` must return a `ProgramResult`, and not {result!r:.80}.")
        return result

    async def call(self, method: Callable[[], Any]) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in self._slots:
            self._slots[loop] = asyncio.Semaphore(self._max_concurrency or _cores_of_this_rank())
        async with self._slots[loop]:
            try:
                return await call(method)
            except UsageError:
                raise
            except Exception as error:
                raise self.failure(f"{type(error).__name__}: {error}") from error

    def failure(self, cause: str) -> SandboxError:
        message = f"The sandbox failed. {for_display(cause)}"
        if not self._has_logged_a_failure:
            self._has_logged_a_failure = True
            log.warning("%s\nThat episode gets no score. Further failures are only counted.", message)
        return SandboxError(message)


def _cores_of_this_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container may see all of a host's cores, and have the time of only a few.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
