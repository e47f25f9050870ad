"""Runs users' code beside the sampler, under a deadline. Its threads are daemons, so a hung one keeps nothing alive."""

import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from lit_rlhf.rewards.calling import start_async

T = TypeVar("T")


class TimedOut(Exception):
    """Unlike a `TimeoutError`, never the code's own."""


class Worker:
    """One thread that takes calls in order. Some objects, such as SQLite's, work only in the thread that made them."""

    def __init__(self, name: str = "lit_rlhf tools") -> None:
        self._calls: SimpleQueue[tuple[Callable, Future] | None] = SimpleQueue()
        self._latest: Future | None = None
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The thread ends after the calls that it has."""
        self._calls.put(None)

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        self._latest = future = Future[T]()
        self._calls.put((function, future))
        return future

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


def in_thread(function: Callable[[], T]) -> Future[T]:
    with Worker() as worker:
        return worker.submit(function)


def run(function: Callable[[], object], timeout: float | None, worker: Worker | None = None) -> Any:
    """Calls it, and awaits what it returns. At the deadline a coroutine is cancelled, and a thread is left behind."""
    started = time.monotonic()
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
