"""Worker processes that can be stopped at any moment.

A thread or an alarm cannot interrupt a long computation in C, and the pools of the standard library cannot stop one
task. Workers are forked, so lambdas and closures work, and replacing one does not import torch again.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import torch

from lit_rlhf.errors import UsageError, require

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a task that has none."""

    message: str = ""
    timed_out: bool = False
    usage_error: type[UsageError] | None = None


class Workers:
    """Runs `fn` on each task, on up to `count` processes, for at most `timeout` seconds a task."""

    def __init__(self, fn: Callable[[Any], Any], count: int, timeout: float | None) -> None:
        require(hasattr(os, "fork"), "A reward's `timeout` and `workers` need `fork`: use Linux, macOS or WSL.")
        self._fn, self._count, self._timeout = fn, count, timeout
        self._idle: list[_Worker] = []
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._fn, self._count, self._timeout)

    def map(self, tasks: Sequence[Any], give_up: Callable[[Any], bool]) -> dict[int, Any]:
        """Each task's result or `Failure`, by index. The rest are abandoned once `give_up(result)` holds."""
        with self._lock:
            try:
                messages = [pickle.dumps((task,)) for task in tasks]
            except (pickle.PicklingError, TypeError, AttributeError):
                # A column may hold any object. Fresh workers inherit the tasks, and are sent only an index.
                self.close()
                return self._run([pickle.dumps(index) for index in range(len(tasks))], tasks, give_up)
            return self._run(messages, (), give_up)

    def _run(self, messages: list[bytes], inherited: Sequence[Any], give_up: Callable[[Any], bool]) -> dict[int, Any]:
        self._idle = [worker for worker in self._idle if worker.usable()]
        waiting = deque(range(len(messages)))
        busy: dict[_Worker, int] = {}
        results: dict[int, Any] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < self._count:
                    worker = self._idle.pop() if self._idle else _Worker(self._fn, inherited)
                    busy[worker] = waiting.popleft()
                    worker.submit(messages[busy[worker]], self._timeout)
                wait([worker.connection for worker in busy], _POLL_SECONDS)
                for worker in [worker for worker in busy if worker.done()]:
                    result = results[busy[worker]] = worker.result()
                    del busy[worker]
                    if worker.usable():
                        self._idle.append(worker)
                    if give_up(result):
                        return results
            return results
        finally:
            for worker in busy:
                worker.kill()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().kill()


class _Worker:
    # A fork by another thread in mid-start would inherit this worker's end of the pipe.
    _starting = threading.Lock()

    def __init__(self, fn: Callable[[Any], Any], inherited: Sequence[Any]) -> None:
        context = multiprocessing.get_context("fork")
        with self._starting:
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(fn, inherited, theirs, self.connection), daemon=True)
            self._process.start()
            theirs.close()
        self._owner = os.getpid()
        self._deadline = float("inf")
        self.kill = weakref.finalize(self, _kill, self._process, self.connection, self._owner)

    def usable(self) -> bool:
        return self._owner == os.getpid() and self.kill.alive and self._process.is_alive()

    def submit(self, message: bytes, timeout: float | None) -> None:
        with contextlib.suppress(ConnectionError):  # `result` reports the death
            self.connection.send_bytes(message)
        self._deadline = time.monotonic() + (timeout or float("inf"))

    def done(self) -> bool:
        return self.connection.poll() or time.monotonic() >= self._deadline or not self._process.is_alive()

    def result(self) -> Any:
        timed_out = False
        with contextlib.suppress(EOFError, ConnectionError):
            if self.connection.poll():
                return self.connection.recv()
            timed_out = self._process.is_alive()
        self.kill()
        return Failure(f"its worker process died with exit code {self._process.exitcode}.", timed_out)


def _kill(process: BaseProcess, connection: Connection, owner: int) -> None:
    if os.getpid() != owner or process.pid is None:
        return  # a forked copy of another process's worker
    # The tree holds children that left the process group, and the group holds orphans that left the tree.
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for child in family:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.join()
    connection.close()


def _serve(fn: Callable[[Any], Any], inherited: Sequence[Any], connection: Connection, parents: Connection) -> None:
    parents.close()
    _detach()
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            task = pickle.loads(message)
            result = pickle.dumps(fn(inherited[task] if isinstance(task, int) else task[0]))
        except UsageError as error:
            result = pickle.dumps(Failure(str(error), usage_error=type(error)))
        except Exception:
            result = pickle.dumps(Failure(traceback.format_exc().rstrip()))
        sys.stdout.flush()  # workers end by SIGKILL, which would lose what the reward printed
        connection.send_bytes(result)


def _detach() -> None:
    """Lead a process group that ends with the trainer, and drop what was inherited from it."""
    os.setsid()
    _Worker._starting = threading.Lock()  # held at the moment of the fork
    for number in (signal.SIGTERM, signal.SIGUSR1):  # Lightning's handlers save checkpoints and call collectives
        signal.signal(number, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # the reward may start processes of its own
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent:
        import fcntl

        # The kernel kills the group when the trainer's end of this pipe closes, however the trainer died.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
