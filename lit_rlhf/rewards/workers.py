"""Worker processes that can be stopped at any moment, which no thread or alarm can do to a computation in C.

They are forked, so lambdas and closures work, and replacing one does not import torch again. Each has a pipe of its
own, so a crash or a timeout costs only its completion. No library's pool gives that: after a crash, loky and mpire fail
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
import traceback
import weakref
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait

from lit_rlhf._patches.forks import detach_from_parent, kill_with_descendants
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.rewards.calling import POLL_SECONDS, Batch, Call, Outcome, Unusable

_starting = threading.Lock()  # a fork by another thread in mid-start would inherit the new worker's end of the pipe


class Workers:
    """Calls `fn` on one completion at a time, in up to `count` processes, for at most `timeout` seconds each."""

    def __init__(self, fn: Call, count: int, timeout: float | None) -> None:
        require(hasattr(os, "fork"), "A reward's `timeout` and `workers` need `fork`: use Linux, macOS or WSL.")
        self._fn, self._count, self._timeout = fn, count, timeout
        self._idle: list[_Worker] = []
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple:
        return Workers, (self._fn, self._count, self._timeout)

    def start(self, completions: int) -> None:
        """Fork now the workers that these will need."""
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.usable()]
            self._idle += [_Worker(self._fn, ()) for _ in range(min(self._count, completions) - len(self._idle))]

    def score(self, batch: Batch, *, stop_on_error: bool) -> list[Outcome]:
        """With `stop_on_error`, the completions that are unfinished at the first error get no score."""
        rows = [batch.row(index) for index in range(batch.size)]
        outcomes = [Outcome() for _ in rows]
        busy: dict[_Worker, int] = {}
        with self._lock:
            waiting = deque(enumerate(self._messages(rows)))
            try:
                while waiting or busy:
                    batch.cancellation.raise_if_requested()
                    while waiting and len(busy) < self._count:
                        worker = self._free_worker(rows)
                        busy[worker], message = waiting.popleft()
                        worker.submit(message, self._timeout)
                    wait([worker.connection for worker in busy], POLL_SECONDS)
                    for worker in [worker for worker in busy if worker.done()]:
                        outcome = outcomes[busy[worker]] = worker.result()
                        del busy[worker]
                        self._idle.append(worker)
                        if stop_on_error and outcome.error is not None:
                            return outcomes
                return outcomes
            finally:
                for worker in busy:
                    worker.kill()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().kill()

    def _messages(self, rows: Sequence[Batch]) -> list[bytes]:
        try:
            return [pickle.dumps(row) for row in rows]
        except (pickle.PicklingError, TypeError, AttributeError):
            self.close()  # a column may hold any object: fresh workers inherit the rows, and are sent only an index
            return [pickle.dumps(index) for index in range(len(rows))]

    def _free_worker(self, rows: Sequence[Batch]) -> "_Worker":
        while self._idle:
            if (worker := self._idle.pop()).usable():
                return worker
        return _Worker(self._fn, rows)


class _Worker:
    def __init__(self, fn: Call, rows: Sequence[Batch]) -> None:
        context = multiprocessing.get_context("fork")
        with _starting:
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(fn, rows, theirs, self.connection), daemon=True)
            self._process.start()
            theirs.close()
        self._owner = os.getpid()
        self._deadline = math.inf
        self.kill = weakref.finalize(self, kill_with_descendants, self._process, self._owner)

    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process.is_alive()

    def submit(self, message: bytes, timeout: float | None) -> None:
        with contextlib.suppress(ConnectionError):  # `result` reports the death
            self.connection.send_bytes(message)
        self._deadline = time.monotonic() + (timeout or math.inf)

    def done(self) -> bool:
        return self.connection.poll() or time.monotonic() >= self._deadline or not self._process.is_alive()

    def result(self) -> Outcome:
        timed_out = False
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connection.poll():
                if isinstance(result := self.connection.recv(), Unusable):
                    raise result
                return result
            timed_out = self._process.is_alive()
        self.kill()
        if timed_out:
            return Outcome(timed_out=True)
        return Outcome(error=f"its worker process died with exit code {self._process.exitcode}.")


def _serve(fn: Call, rows: Sequence[Batch], connection: Connection, parents: Connection) -> None:
    parents.close()
    _starting.release()  # this copy was held at the moment of the fork
    detach_from_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = connection.recv_bytes()
            try:
                row = pickle.loads(message)
                result = pickle.dumps(fn(rows[row] if isinstance(row, int) else row)[0])
            except Unusable as error:
                result = pickle.dumps(error)
            except UsageError as error:
                result = pickle.dumps(Outcome(error=str(error), refused=True))
            except Exception:
                result = pickle.dumps(Outcome(error=traceback.format_exc().rstrip()))
            sys.stdout.flush()  # workers end by SIGKILL, which would lose what the reward printed
            connection.send_bytes(result)
