"""Threads for users' code. They are daemons, so a hung one keeps nothing alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Self, TypeVar

T = TypeVar("T")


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
