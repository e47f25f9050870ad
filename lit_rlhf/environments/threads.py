"""Runs users' code beside the sampler, under a deadline."""

import inspect
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextvars import copy_context
from functools import partial
from typing import Any

from lit_rlhf.core.concurrency import Worker, in_thread
from lit_rlhf.rewards.calling import start_async


class TimedOut(Exception):
    """Unlike a `TimeoutError`, never the code's own."""


def run(function: Callable[[], object], timeout: float | None, worker: Worker | None = None) -> Any:
    """Calls it, and awaits what it returns. At the deadline a coroutine is cancelled, and a thread is left behind."""
    started = time.monotonic()
    function = partial(copy_context().run, function)
    future = worker.submit(function) if worker else in_thread(function)
    if wait([future], timeout).done and not future.exception() and inspect.isawaitable(awaited := future.result()):
        future = start_async(awaited)
        if not wait([future], timeout and timeout - (time.monotonic() - started)).done:
            future.cancel()
            raise TimedOut(f"no answer within {timeout:g} s.")
    if not future.done():
        raise TimedOut(f"no answer within {timeout:g} s.")
    if (error := future.exception()) and not isinstance(error, Exception):  # `exit()` must not end the run
        raise RuntimeError(f"it raised {error!r}.") from error
    return future.result()
