"""How the package waits. There is one event loop, one pool of threads, and one way to retry.

- Episodes, rewards and requests to servers are coroutines on the event loop, which has a thread of its own. `start`
  puts a coroutine there.
- Users' code is reached through `call`. An async function runs on the loop, and a blocking one on a thread of the pool.
- The Trainer's thread waits in `CallingThread.wait_for`. Meanwhile it does the work that only it can do, such as the
  model's forward passes, and it keeps listening for signals.

Code that must be killable runs in the processes of `workers.py`.
"""

import asyncio
import functools
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from lit_rlhf.core.errors import UsageError

T = TypeVar("T")

MOST_STUCK_THREADS = 256
_SECONDS_BETWEEN_CHECKS = 0.25  # A thread that waits calls its `on_wait` this often.
_SECONDS_IDLE = 10  # A thread of the pool ends when it has had no work for this long.


class TimedOut(Exception):
    """A call has passed its deadline. Unlike a `TimeoutError`, this never comes from the code that was called.

    Attributes:
        stack: Where the call's thread is still running. It is empty if the call has been ended.
    """

    def __init__(self, seconds: float, stack: str = "") -> None:
        super().__init__(f"no answer within {seconds:g} s.")
        self.stack = stack


class TooManyStuckThreads(UsageError):
    """So many calls have never returned that no more threads are started."""


class CallAbandoned(BaseException):
    """A signal handler raises this inside users' code on the calling thread, so that a stop does not wait for it."""

    def __init__(self, context: Callable[[], AbstractContextManager]) -> None:
        self.context = context  # The `around_user_code` of the thread that made the call.


@dataclass
class _Process:
    """The loop and the pool of one process. Threads do not survive a fork, so a fork gets its own."""

    loop: asyncio.AbstractEventLoop | None = None
    loop_thread: threading.Thread | None = None
    idle_threads: list["PoolThread"] = field(default_factory=list)
    stuck_calls: dict[Future, "PoolThread"] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


_processes: dict[int, _Process] = {}
_loop_waits_for_this = ContextVar("loop_waits_for_this", default=False)


def _this_process() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the event loop, from any thread. Cancelling the future cancels the coroutine.

    The loop lasts as long as the process, because users' async clients stay bound to the first loop that they run on.
    """
    process = _this_process()
    if is_holding_up_the_loop():
        # A user's async function has called one of our blocking ones, so the loop stands still until that returns.
        context = copy_context()
        context.run(_loop_waits_for_this.set, True)
        return _submit(functools.partial(context.run, asyncio.run, coroutine))
    with process.lock:
        if process.loop is None:
            process.loop = asyncio.new_event_loop()
            process.loop_thread = _start_daemon("lit_rlhf event loop", functools.partial(run_for_ever, process.loop))
    return asyncio.run_coroutine_threadsafe(coroutine, process.loop)


def is_holding_up_the_loop() -> bool:
    """Return whether the event loop stands still until the calling code returns."""
    return threading.current_thread() is _this_process().loop_thread or _loop_waits_for_this.get()


def run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    """Run an event loop on this thread for the rest of the process."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # A user's task that calls `exit()` must not end the loop.
            loop.run_forever()


def _start_daemon(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


async def run_together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Return the results of all the coroutines. The first error cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except BaseExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first_error


async def until_done(future: Future | None) -> None:
    """Wait until a future has ended in any way. Its error is left to whoever asks for its result."""
    if future is None or future.done():
        return
    loop = asyncio.get_running_loop()
    is_done = asyncio.Event()

    def wake_up(_: Future) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(is_done.set)

    future.add_done_callback(wake_up)
    await is_done.wait()


class PoolThread:
    """A thread of the pool, which runs calls in order and is its taker's own until `give_back`.

    An environment keeps one, because some objects, such as SQLite's, work only on the thread that made them. The
    threads are daemons: `ThreadPoolExecutor` would wait at the program's exit for a tool that hangs.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._latest_call: Future | None = None
        self._idle_threads = _this_process().idle_threads
        self._thread = _start_daemon("lit_rlhf pool", self._serve)

    @classmethod
    def take(cls) -> "PoolThread":
        """Return an idle thread, or else a new one."""
        try:
            return _this_process().idle_threads.pop()
        except IndexError:
            return cls()

    def give_back(self) -> None:
        """Let the thread return to the pool once it has finished the calls that it has."""
        self._jobs.put(self._become_idle)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future = _running_future()
        self._latest_call = future
        self._jobs.put(functools.partial(_resolve, future, function, BaseException))
        return future

    @property
    def is_busy(self) -> bool:
        return self._latest_call is not None and not self._latest_call.done()

    def stack(self) -> str:
        """Return where the thread is running now, as the lines of a traceback."""
        frame = sys._current_frames().get(self._thread.ident or 0)  # noqa: SLF001 (it is documented)
        if frame is None:
            return ""
        frames = [
            each for each in traceback.extract_stack(frame) if each.filename not in (__file__, threading.__file__)
        ]
        return "".join(traceback.format_list(frames)).rstrip()

    def _become_idle(self) -> None:
        self._latest_call = None
        self._idle_threads.append(self)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_SECONDS_IDLE)()
            except Empty:
                with suppress(ValueError):  # The thread is not idle: somebody has taken it.
                    self._idle_threads.remove(self)
                    return


class CallingThread:
    """Lets coroutines hand work to the thread that waits for them, which is usually the Trainer's.

    Args:
        around_user_code: Is entered around each call of users' code. It may raise `CallAbandoned` inside that call.
    """

    def __init__(self, around_user_code: Callable[[], AbstractContextManager] = nullcontext) -> None:
        self._around_user_code = around_user_code
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def wait_for(self, future: Future, on_wait: Callable[[], None] = lambda: None) -> None:
        """Do the work that is handed over until the future is done, and call `on_wait` a few times per second."""
        future.add_done_callback(lambda _: self._jobs.put(lambda: None))
        while not future.done():
            try:
                job = self._jobs.get(timeout=_SECONDS_BETWEEN_CHECKS)
            except Empty:
                pass
            else:
                self._do(job)
            on_wait()

    def _do(self, job: Callable[[], None]) -> None:
        try:
            job()
        except CallAbandoned as abandoned:  # The signal that caused it will make `on_wait` raise.
            if abandoned.context != self._around_user_code:  # It is meant for a wait further out.
                raise

    def result_of(self, coroutine: Coroutine[Any, Any, T], on_wait: Callable[[], None] = lambda: None) -> T:
        """Run a coroutine on the event loop and return its result. It is cancelled if this thread stops waiting."""
        future = start(coroutine)
        try:
            self.wait_for(future, on_wait)
            return future.result()
        finally:
            future.cancel()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Hand over a call of users' code. Its error goes into the future."""

        def guarded() -> T:
            with self._around_user_code():
                return function()

        future = _running_future()
        self._jobs.put(functools.partial(_resolve, future, guarded, Exception))
        return future

    async def run(self, function: Callable[[], T]) -> T:
        """Hand over work of our own. Its error is raised by `wait_for` at once, since it may end the ranks' talk."""
        future = _running_future()
        self._jobs.put(lambda: future.set_result(function()))
        await until_done(future)
        return future.result()


Thread = PoolThread | CallingThread


def _running_future() -> Future:
    future: Future = Future()
    future.set_running_or_notify_cancel()
    return future


def _resolve(future: Future, function: Callable[[], object], caught: type[BaseException]) -> None:
    try:
        result = function()
    except caught as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _submit(function: Callable[[], T]) -> Future[T]:
    thread = PoolThread.take()
    future = thread.submit(function)
    thread.give_back()
    return future


def wait_for(awaitable: Awaitable[T]) -> T:
    """Return the result of something that has to be awaited, from blocking code."""
    return CallingThread().result_of(_awaited(awaitable))


async def in_thread(function: Callable[[], T]) -> T:
    """Run blocking work of our own on a thread of the pool."""
    future = _submit(function)
    await until_done(future)
    return future.result()


async def call(function: Callable[[], Any], *, timeout: float | None = None, thread: Thread | None = None) -> Any:
    """Call users' code, which may be blocking or async, and return its result.

    Args:
        timeout: After this many seconds, `TimedOut` is raised. A coroutine is then cancelled. A thread cannot be
            ended, so it is left to run and counts as stuck.
        thread: Where a blocking function runs. By default it is any thread of the pool.
    """
    loop = asyncio.get_running_loop()
    started = loop.time()
    if is_async(function):
        result = function()
    else:
        result = await _call_on_thread(function, timeout, thread)
    if not inspect.isawaitable(result):
        return result

    # A task of its own can be left behind if it ignores its cancellation, which `asyncio.timeout` would wait for.
    task = asyncio.ensure_future(_awaited(result))
    try:
        await asyncio.wait([task], timeout=timeout and timeout - (loop.time() - started))
        if not task.done():
            raise TimedOut(timeout or 0)
    finally:
        task.cancel()
    if task.cancelled():
        raise RuntimeError("it was cancelled.")
    return task.result()


async def _call_on_thread(function: Callable[[], Any], timeout: float | None, given: Thread | None) -> Any:
    thread = given or PoolThread.take()
    future = thread.submit(functools.partial(copy_context().run, _without_exit, function))
    if given is None and isinstance(thread, PoolThread):
        thread.give_back()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await until_done(future)
    finally:
        if not future.done() and isinstance(thread, PoolThread):
            stuck_calls = _this_process().stuck_calls
            stuck_calls[future] = thread
            future.add_done_callback(stuck_calls.pop)
    if not future.done():
        raise TimedOut(timeout or 0, thread.stack() if isinstance(thread, PoolThread) else "")
    error = future.exception()
    if error is not None and not isinstance(error, Exception):
        raise RuntimeError(f"it raised {error!r}.") from error
    return future.result()


def _without_exit(function: Callable[[], T]) -> T:
    """Turn `exit()` into an error. Otherwise the run would end silently, perhaps with the status of a success."""
    try:
        return function()
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r}), which raises SystemExit.") from error


async def _awaited(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r}), which raises SystemExit.") from error
    except KeyboardInterrupt as error:
        raise RuntimeError(f"it raised {error!r}.") from error


def is_async(function: Callable) -> bool:
    """Return whether this is an `async def` function, or an object whose `__call__` is one."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def require_few_stuck_threads(patience: float | None) -> None:
    """Stop the run if too many calls are still running after their deadline, even `patience` seconds later."""
    stuck_calls = _this_process().stuck_calls
    if len(stuck_calls) < MOST_STUCK_THREADS:
        return
    await asyncio.sleep(patience or 0)
    threads = list(stuck_calls.copy().values())
    if len(threads) >= MOST_STUCK_THREADS:
        raise TooManyStuckThreads(
            f"{len(threads)} calls of tools or environments have passed `tool_timeout` and are still running, each on "
            "a thread that cannot be ended. Give that code a timeout of its own, or set `tool_workers` to run tools in "
            f"processes that can be killed. The latest is at:\n{threads[-1].stack()}"
        )


async def with_retries(
    attempt: Callable[[], Awaitable[T]],
    *,
    retries: int | None,
    first_wait: float,
    longest_wait: float,
    should_retry: Callable[[BaseException], bool],
) -> T:
    """Return the result of `attempt`, which is tried again after an error. Each wait is twice the one before.

    With `retries=None`, only `should_retry` ends the tries. The waits have no jitter, which would draw from the
    global random generator.
    """
    import tenacity

    async def once() -> T:
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        stop=tenacity.stop_never if retries is None else tenacity.stop_after_attempt(retries + 1),
        wait=tenacity.wait_exponential(first_wait, max=max(first_wait, longest_wait)),
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and should_retry(error)),
        reraise=True,
    )
    return await retrying(once)
