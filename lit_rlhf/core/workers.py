"""Worker processes for rewards and tools. They can be killed at any moment, which no thread or alarm can do to C code.

They are forked, so lambdas and closures work, and replacing one does not import torch again. Each has a pipe of its
own, so a crash or a timeout costs only its own call. No library's pool gives that: after a crash, loky and mpire fail
every pending task, and Pebble can lose the crashed one and wait for it for ever.
"""

import contextlib
import math
import multiprocessing
import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import psutil

from lit_rlhf._patches.forks import detach_from_parent, kill_with_descendants
from lit_rlhf.core.concurrency import TimedOut, in_thread
from lit_rlhf.core.errors import require

_SECONDS_BETWEEN_CHECKS = 0.1  # A dead worker's pipe stays open if a process that it forked still holds it.
_forking = threading.Lock()  # A fork by another thread in mid-start would inherit the new worker's end of the pipe.


class WorkerDied(Exception):
    """A worker process ended in the middle of a call."""


class WorkerPool:
    """Calls one function in forked processes, and keeps up to `size` of them between calls.

    The function reports its errors in its result, which must be picklable. Callers limit their own calls in flight.
    """

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        require(hasattr(os, "fork"), "Worker processes need `fork`: use Linux, macOS or WSL.")
        self.size = size
        self._function = function
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()

    def __reduce__(self) -> tuple:
        """A copy has workers of its own."""
        return WorkerPool, (self._function, self.size)

    async def start(self, calls: int) -> None:
        """Fork now the workers that so many calls will need, since a fork inherits the locks that threads hold."""
        self._idle = [worker for worker in self._idle if worker.is_usable()]
        for _ in range(min(self.size, calls) - len(self._idle)):
            self._idle.append(await in_thread(partial(_Worker, self._function)))

    async def call(self, argument: object, timeout: float | None) -> Any:
        """Return the function's result for this argument, or raise `TimedOut` or `WorkerDied`."""
        try:
            message = pickle.dumps(argument)
        except (pickle.PicklingError, TypeError, AttributeError):
            # A column of the data may hold any object. A new worker inherits it, and needs no message.
            worker = await in_thread(partial(_Worker, lambda _: self._function(argument)))
            return await self._call_on(worker, pickle.dumps(None), timeout, is_reusable=False)
        worker = self._idle_worker() or await in_thread(partial(_Worker, self._function))
        return await self._call_on(worker, message, timeout, is_reusable=True)

    def close(self) -> None:
        """Kill every worker. The next call starts a new one."""
        workers = [*self._idle, *self._busy.copy()]
        self._idle = []
        for worker in workers:
            worker.kill()

    def _idle_worker(self) -> "_Worker | None":
        while self._idle:
            worker = self._idle.pop()
            if worker.is_usable():
                return worker
        return None

    async def _call_on(self, worker: "_Worker", message: bytes, timeout: float | None, *, is_reusable: bool) -> Any:
        self._busy.add(worker)
        try:
            result = await in_thread(partial(worker.exchange, message, timeout))
        except BaseException:
            worker.kill()
            raise
        finally:
            self._busy.remove(worker)
        if is_reusable and len(self._idle) < self.size:
            self._idle.append(worker)
        else:
            worker.kill()
        return result


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("fork")
        with _forking:
            self._connection, workers_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(function, workers_end, self._connection), daemon=True)
            self._process.start()
            workers_end.close()
        self._owner = os.getpid()
        self.kill = weakref.finalize(self, kill_with_descendants, self._process, self._owner)

    def is_usable(self) -> bool:
        if self._owner != os.getpid() or not self._process.is_alive():
            return False
        # A process that has been killed counts as alive until all of its threads are gone.
        return psutil.Process(self._process.pid).status() != psutil.STATUS_ZOMBIE

    def exchange(self, message: bytes, timeout: float | None) -> Any:
        """Send an argument, and block until its result has come back."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send_bytes(message)
            deadline = time.monotonic() + (timeout or math.inf)
            while not self._connection.poll(_SECONDS_BETWEEN_CHECKS) and self._process.is_alive():
                if time.monotonic() >= deadline:
                    raise TimedOut(timeout or 0)
            if self._connection.poll():
                return self._connection.recv()
        self.kill()
        raise WorkerDied(f"its worker process died with exit code {self._process.exitcode}.")


def _serve(function: Callable[[Any], Any], connection: Connection, parents_end: Connection) -> None:
    """The life of a worker process."""
    parents_end.close()
    _forking.release()  # This copy of the lock was held at the moment of the fork.
    detach_from_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            result = function(connection.recv())
            sys.stdout.flush()  # Workers end by SIGKILL, which would lose what the function printed.
            connection.send(result)
