"""Runs the user's agent, under a deadline that does not count the time in which it waits for the model.

A sync agent gets a thread of the pool. Async agents share an event loop of their own, and not the package's. On that
one, an agent that makes a blocking call to the server would wait for a reply that nothing is left to give.
"""

import asyncio
import ctypes
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from lit_rlhf._patches.event_loop import LoopForClients
from lit_rlhf.agents.episode import AgentEpisode
from lit_rlhf.agents.limits import Traffic
from lit_rlhf.core.concurrency import (
    PoolThread,
    TimedOut,
    call,
    is_async,
    require_few_stuck_threads,
    run_for_ever,
    until_done,
)
from lit_rlhf.environments.command import AgentCommand, open_runs

MOST_AGENT_THREADS = 256  # On each rank. A further episode waits for a thread, and its deadline starts when it has one.
_CHECKS_PER_DEADLINE = 10
_SECONDS_TO_CLEAN_UP = 5.0


class AgentCrashed(Exception):
    """The agent has raised the error that is this one's cause."""


class EpisodeOver(BaseException):
    """It is raised inside a sync agent whose episode has been ended, as `CancelledError` is inside an async one."""


class _Interruptible:
    """A blocking call in which another thread can raise `EpisodeOver`, the next time that it runs Python code.

    An agent that retries on every error would otherwise keep its thread, and a core, for the rest of the run.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._thread_id: int | None = None

    def __call__(self) -> object:
        self._thread_id = threading.get_ident()
        try:
            return self._function()
        finally:
            with self._lock:
                self._thread_id = None
            time.sleep(0)  # An exception that is on its way arrives here, and so never in the pool's own code.

    def interrupt(self) -> None:
        """Raise `EpisodeOver` in the call, if it is still running."""
        with self._lock:
            if self._thread_id is not None:
                _raise_in_thread(self._thread_id)
                self._thread_id = None


def _raise_in_thread(thread_id: int) -> None:
    """Have another thread raise `EpisodeOver`.

    Python 3.11 notes this in one flag for all threads, and a profiler or a debugger hangs for as long as that is set.
    Raising the exception in this thread too clears the flag. The other thread sets it again when it wakes up.
    """
    exception = ctypes.py_object(EpisodeOver)
    set_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc
    with suppress(EpisodeOver):
        set_exception(ctypes.c_ulong(thread_id), exception)
        set_exception(ctypes.c_ulong(threading.get_ident()), exception)
        time.sleep(0)


class _Executor(ThreadPoolExecutor):
    """Runs what async agents hand to a thread, as `asyncio.to_thread` does, and LangGraph for a sync node.

    asyncio's own executor has a few threads, which would cap the sampler's batch. It also waits at the program's exit
    for a call that hangs. This one uses the package's pool, and is a `ThreadPoolExecutor` only because asyncio insists.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        self._slots = asyncio.Semaphore(MOST_AGENT_THREADS)
        self._open_calls = 0

    @property
    def has_a_queue(self) -> bool:
        return self._open_calls > MOST_AGENT_THREADS

    def submit(self, function: Callable, /, *arguments: Any, **keywords: Any) -> Future:
        return asyncio.run_coroutine_threadsafe(self._run(partial(function, *arguments, **keywords)), self._loop)

    async def _run(self, function: Callable[[], object]) -> object:
        self._open_calls += 1
        try:
            async with self._slots:
                (result,) = await call(lambda: [function()])  # Outside a list, an awaitable result would be awaited.
                return result
        finally:
            self._open_calls -= 1


class _AgentLoop:
    """The event loop of async agents. It lasts as long as the process, since their clients stay bound to it."""

    _by_process: dict[int, "_AgentLoop"] = {}

    def __init__(self) -> None:
        self.loop = LoopForClients()
        self.executor = _Executor(self.loop)
        self.loop.set_default_executor(self.executor)
        self.thread = PoolThread.take()
        self.clock = self.thread.submit(_cpu_clock_of_this_thread).result()
        self.thread.submit(partial(run_for_ever, self.loop))

    @classmethod
    def cpu_seconds(cls) -> float:
        """Return how long the loop has computed, or 0 if there is none or the system does not say."""
        agent_loop = cls._by_process.get(os.getpid())
        if agent_loop is None or agent_loop.clock is None:
            return 0.0
        return time.clock_gettime(agent_loop.clock)

    @classmethod
    def current(cls) -> "_AgentLoop":
        if os.getpid() not in cls._by_process:
            cls._by_process[os.getpid()] = cls()
        return cls._by_process[os.getpid()]

    def abandon(self) -> None:
        """Give later agents a new loop, because an agent blocks this one."""
        if self._by_process.get(os.getpid()) is self:
            del self._by_process[os.getpid()]

    def ping(self) -> Future[None]:
        """Return a future that is done once the loop has got round to it."""
        answered: Future[None] = Future()
        self.loop.call_soon_threadsafe(answered.set_result, None)
        return answered


def _cpu_clock_of_this_thread() -> int | None:
    if not hasattr(time, "pthread_getcpuclockid"):
        return None
    return time.pthread_getcpuclockid(threading.get_ident())


class Programs:
    """Runs the agent for each episode of one rollout.

    Args:
        timeout: The most seconds that an agent may go on without calling the model.
    """

    def __init__(self, agent: Callable, timeout: float | None) -> None:
        self._agent = agent
        self._timeout = timeout
        self.traffic = Traffic(_AgentLoop.cpu_seconds)
        self._running: dict[AgentEpisode, object] = {}  # Each has its API key, if the agent takes that.
        self._cancelled: list[Future] = []
        self._slots: AbstractAsyncContextManager = nullcontext()
        if isinstance(agent, AgentCommand):  # An episode then opens only when its process can start.
            self._slots = asyncio.Semaphore(agent.max_processes)
        elif not is_async(agent):
            self._slots = asyncio.Semaphore(MOST_AGENT_THREADS)

    def slot(self) -> AbstractAsyncContextManager:
        """Return the context that an episode must enter before it calls `run`."""
        return self._slots

    async def run(self, episode: AgentEpisode, arguments: dict[str, object]) -> object:
        """Return what the agent returns, or raise `AgentCrashed` or `TimedOut`. Return None if the episode halts."""
        function = partial(self._agent, **arguments)
        await require_few_stuck_threads(self._timeout)
        episode.idle_since = time.monotonic()
        self._running[episode] = arguments.get("api_key")
        try:
            if is_async(function):
                return await self._run_async(episode, function)
            result = await self._run_sync(episode, function)
            if inspect.isawaitable(result):
                return await self._run_async(episode, lambda: result)
            return result
        finally:
            del self._running[episode]

    async def wait_for_clean_up(self) -> None:
        """Give cancelled async agents a few seconds to end, as an `AgentCommand` needs to kill its processes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_CLEAN_UP):
                for ended in self._cancelled:
                    await until_done(ended)

    async def _run_sync(self, episode: AgentEpisode, function: Callable[[], object]) -> object:
        thread = PoolThread.take()
        interruptible = _Interruptible(function)
        running = asyncio.create_task(call(interruptible, thread=thread))
        try:
            return await self._result_of(running, episode, None)
        except TimedOut as error:
            error.stack = thread.stack() + self._output_of_commands(episode)
            raise
        finally:
            interruptible.interrupt()
            running.cancel()
            thread.give_back()

    async def _run_async(self, episode: AgentEpisode, function: Callable[[], Awaitable]) -> object:
        agent_loop = _AgentLoop.current()
        ended: Future[object] = Future()
        awaitables: list[Awaitable] = []

        async def run_to_the_end() -> None:
            try:
                awaitables.append(function())
                ended.set_result(await awaitables[0])
            except Exception as error:
                ended.set_exception(error)
            except BaseException as error:  # It has called `exit()`, or has been cancelled.
                ended.set_exception(RuntimeError(f"it raised {error!r}."))

        async def result() -> object:
            await until_done(ended)
            return ended.result()

        on_its_loop = asyncio.run_coroutine_threadsafe(run_to_the_end(), agent_loop.loop)
        running = asyncio.create_task(result())
        try:
            return await self._result_of(running, episode, agent_loop)
        except TimedOut as error:
            error.stack = error.stack or _awaited_at(awaitables)
            error.stack += self._output_of_commands(episode)
            raise
        finally:
            running.cancel()
            if not ended.done():
                on_its_loop.cancel()
                if agent_loop is _AgentLoop.current():
                    self._cancelled.append(ended)

    async def _result_of(self, running: asyncio.Task, episode: AgentEpisode, agent_loop: _AgentLoop | None) -> object:
        halted = asyncio.create_task(until_done(episode.halted))
        deadline = asyncio.create_task(self._until_deadline(episode, agent_loop))
        try:
            await asyncio.wait([running, halted, deadline], return_when=asyncio.FIRST_COMPLETED)
        finally:
            halted.cancel()
            deadline.cancel()
        error = running.exception() if running.done() else None
        if episode.halted.done():
            return episode.halted.result()
        if not running.done():
            raise TimedOut(self._timeout or 0, stack=deadline.result())
        if error is not None:
            raise AgentCrashed from error
        return running.result()

    async def _until_deadline(self, episode: AgentEpisode, agent_loop: _AgentLoop | None) -> str:
        """Wait until the agent has been idle for too long. If its loop is blocked, return the stack that blocks it."""
        if self._timeout is None:
            await asyncio.Event().wait()
        assert self._timeout is not None
        interval = self._timeout / _CHECKS_PER_DEADLINE
        ping = None
        blocker: asyncio.Task | None = None
        while episode.is_waiting or time.monotonic() - episode.idle_since < self._timeout:
            if agent_loop is not None and (ping is None or ping.done()):
                ping = agent_loop.ping()
            await asyncio.sleep(interval)
            if agent_loop is None or ping is None:
                continue
            if ping.done():  # The agent may be waiting for a thread, on which another waits for the model.
                waits_for_a_thread = agent_loop.executor.has_a_queue and self._has_any_called_within(interval)
                is_held_up = waits_for_a_thread or self._waits_for_a_process(episode)
            else:  # The loop stands still. Other agents may be taking turns on it, or waiting for the model.
                earlier_blocker = blocker
                blocker = asyncio.current_task(agent_loop.loop)
                is_held_up = blocker is not earlier_blocker or self._has_any_called_within(interval)
            if is_held_up:
                episode.idle_since = min(episode.idle_since + interval, time.monotonic())
        if agent_loop is None or ping is None or ping.done():
            return ""
        agent_loop.abandon()
        return f"{agent_loop.thread.stack()}\nThis blocks every async agent. Make the agent a sync function."

    def _waits_for_a_process(self, episode: AgentEpisode) -> bool:
        """Return whether the episode has called an `AgentCommand`, and only other episodes' processes are running."""
        runs = open_runs(self._running[episode])
        return bool(runs) and all(run.is_queued for run in runs)

    def _output_of_commands(self, episode: AgentEpisode) -> str:
        """Return what the episode's running commands have written last, which tells more than our own stack does."""
        started = [run for run in open_runs(self._running[episode]) if not run.is_queued]
        return "".join(f"\n{run.program} is still running. It wrote:\n{run.last_words()}" for run in started)

    def _has_any_called_within(self, seconds: float) -> bool:
        since = time.monotonic() - seconds
        return any(episode.is_waiting or episode.last_reply_at > since for episode in self._running)


def _awaited_at(awaitables: list[Awaitable]) -> str:
    """Return where a coroutine is waiting, as the lines of a traceback."""
    lines = []
    waiting = awaitables[0] if awaitables else None
    while (frame := getattr(waiting, "cr_frame", None)) is not None:
        lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}')
        waiting = getattr(waiting, "cr_await", None)
    return "\n".join(lines)
