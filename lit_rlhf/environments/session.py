"""One episode's tools and environment: it calls them under their deadline, and turns what they return into text."""

import asyncio
import inspect
import logging
import pickle
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from lit_rlhf.chat.conversation import mark_of, marks_in, unmarked
from lit_rlhf.core.concurrency import (
    CallingThread,
    PoolThread,
    TimedOut,
    call,
    in_thread,
    is_async,
    require_few_stuck_threads,
    wait_for,
)
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.images import LazyImage
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.core.text import for_display
from lit_rlhf.core.workers import WorkerDied, WorkerPool
from lit_rlhf.environments.base import Step
from lit_rlhf.environments.python_tool import EpisodeInterpreter, PythonTool
from lit_rlhf.environments.tools import CURRENT_TASK, BadArguments, Task, Tasks, Tool
from lit_rlhf.formats.rows import is_dialogue
from lit_rlhf.reading.image_cells import IMAGE_PARTS, holds_pixels, image_source
from lit_rlhf.rewards.calling import copied
from lit_rlhf.sandbox.runner import SandboxError

log = logging.getLogger(__name__)
_MOST_TOOL_THREADS = 256  # On each rank. Further calls wait for a thread, and their deadline starts when they get one.
_LARGEST_REWARD = 1e30  # An episode's sum must still be finite in fp32.
_LOST_CONNECTION = re.compile(r"Connect(ion)?(Error|Closed|Timeout)$|^(Network|RemoteProtocol)Error$|^IncompleteRead$")


class EnvironmentFailure(Exception):
    """An environment error: the episode cannot go on, and the policy is not to blame."""


class ToolResult(NamedTuple):
    """The outcome of one tool call."""

    text: str  # What the policy reads.
    failed: bool = False
    timed_out: bool = False
    exception: str = ""  # If the tool raised or timed out: the type and the place, then the message on another line.
    returned_list: list | None = None  # Rewards get a list as it is, as in TRL.


def error_reply(cause: str) -> ToolResult:
    """Return the reply that tells the policy of its mistake."""
    return ToolResult(_as_text(f"Error: {cause}"), failed=True)


class _CallError(NamedTuple):
    """An error of users' code, in plain values that can come back from a worker process."""

    cause: str  # One line for the policy.
    origin: str  # The type of the error, and where it was raised.
    trace: str
    timed_out: bool
    lost_connection: bool

    @classmethod
    def of(cls, error: Exception) -> "_CallError":
        if isinstance(error, TimedOut | WorkerDied):
            trace = str(error)
            if isinstance(error, TimedOut) and error.stack:
                trace += f" Its thread cannot be ended, and is still running at:\n{error.stack}"
            return cls(str(error), type(error).__name__, trace, isinstance(error, TimedOut), lost_connection=False)
        cause = type(error).__name__
        with suppress(Exception):  # Its own `__str__` may raise.
            cause += f": {without_secrets(str(error))}"
        frame = traceback.extract_tb(error.__traceback__)[-1]
        origin = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        trace = "".join(traceback.format_exception(error))
        return cls(cause, origin, trace, timed_out=False, lost_connection=_has_lost_a_connection(error))


class ToolRunner:
    """Runs the functions of `tools` for all of a rank's episodes, on a bounded number of threads or processes."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._slots = asyncio.Semaphore(tasks.tool_workers or _MOST_TOOL_THREADS)
        self._workers: WorkerPool | None = None
        if tasks.tool_workers:
            self._workers = WorkerPool(partial(_call_in_worker, tasks), tasks.tool_workers)

    async def start_workers(self, episodes: int) -> None:
        if self._workers:
            await self._workers.start(episodes)
        for task in self._tasks.by_name.values():
            for tool in task.tools.values():
                if isinstance(tool.function, PythonTool):
                    await in_thread(tool.function.pool.check)

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    async def run(self, task: Task, tool: Tool, arguments: Mapping[str, Any]) -> object:
        """Return what the function returns, or a `_CallError`. Arguments that do not fit raise `BadArguments`."""
        assert tool.function is not None
        function = partial(tool.function, **tool.checked(arguments))
        timeout = self._tasks.tool_timeout
        if is_async(function) and not self._workers:
            return await _call_or_error(function, timeout)
        async with self._slots:
            if not self._workers:
                await require_few_stuck_threads(timeout)
                return await _call_or_error(function, timeout)
            try:
                return pickle.loads(await self._workers.call((task.name, tool.name, arguments), timeout))
            except (TimedOut, WorkerDied) as error:
                return _CallError.of(error)


async def _call_or_error(
    function: Callable[[], object], timeout: float | None, thread: PoolThread | CallingThread | None = None
) -> object:
    try:
        return await call(function, timeout=timeout, thread=thread)
    except Exception as error:
        return _CallError.of(error)


def _call_in_worker(tasks: Tasks, request: tuple[str, str, Mapping[str, Any]]) -> bytes:
    """Return a tool's result, pickled. The policy reads most results as their `str`, so others are sent as that."""
    task_name, tool_name, arguments = request
    tool = tasks.by_name[task_name].tools[tool_name]
    assert tool.function is not None
    main_thread = CallingThread()
    value = main_thread.result_of(_call_or_error(partial(tool.function, **tool.checked(arguments)), None, main_thread))
    try:
        if isinstance(value, _CallError | list) or _as_parts(value):
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                return pickle.dumps(value)
        return pickle.dumps(str(value))
    except Exception as error:
        return pickle.dumps(_CallError.of(error))


class Session:
    """The tools and the environment of one episode. `open` it, have it `answer` calls and `step`, and `close` it.

    Attributes:
        environment: The instance, once `open` has made it. It stays None for a task that has only tools.
        thread: The thread on which the environment was made, and on which its blocking methods run.
        seconds: The time spent waiting for tools and steps.
        images: The images that have been returned, by the marks that stand for them in the texts.
    """

    def __init__(self, task: Task, timeout: float | None, tool_runner: ToolRunner) -> None:
        self.task = task
        self.environment: Any = None
        self.thread: PoolThread | None = None
        self.seconds = 0.0
        self.images: dict[str, LazyImage] = {}
        self._timeout = timeout
        self._tool_runner = tool_runner
        self._interpreters: dict[str, EpisodeInterpreter] = {}  # By the name of a `PythonTool`.
        for name, tool in task.tools.items():
            if isinstance(tool.function, PythonTool):
                self._interpreters[name] = EpisodeInterpreter(tool.function)
        self.has_timed_out = False

    async def open(self, row: Mapping[str, Any], seed: int) -> str:
        """Make and reset the environment, if the task has one, and return what it adds to the prompt."""
        if self.task.factory is None:
            return ""
        await require_few_stuck_threads(self._timeout)
        self.thread = PoolThread.take()
        await self._call_environment("the factory", self._make_environment)
        keywords = self.task.reset_keywords
        arguments = {key: copied(value) for key, value in row.items() if key in keywords.named or keywords.takes_all}
        if self.task.takes_seed and arguments.get("seed") is None:
            arguments["seed"] = seed
        opening = await self._call_environment("reset", partial(self.environment.reset, **arguments))
        return self._as_users_turn("reset", opening)

    def _make_environment(self) -> None:
        assert self.task.factory is not None
        self.environment = self.task.factory()

    async def answer(self, calls: Sequence[Mapping[str, Any]], offered: Sequence[str]) -> list[ToolResult]:
        """Run a turn's tool calls together. An interpreter's calls and the environment's blocking ones go in order."""
        results: dict[int, ToolResult] = {}

        async def run_in_order(indices: list[int]) -> None:
            for index in indices:
                results[index] = await self._answer_call(calls[index]["name"], calls[index]["arguments"], offered)

        in_order = [index for index, each in enumerate(calls) if self._shares_state(each["name"])]
        queues = [in_order, *([index] for index in range(len(calls)) if index not in in_order)]
        with self._timing():
            # No call is cancelled for another's failure, since the environment is closed only when it is at rest.
            endings = await asyncio.gather(*map(run_in_order, queues), return_exceptions=True)
        for ending in endings:
            if ending is not None:
                raise ending
        return [results[index] for index in range(len(calls))]

    async def step(self, message: str) -> Step:
        """Give a turn of the policy to the environment, and return its checked answer."""
        with self._timing():
            step = await self._call_environment("step", partial(self.environment.step, message))
        if not isinstance(step, Step):
            raise EnvironmentFailure(f"step returned {step!r:.80}, which is no `Step`.")
        reply = step.reply
        if isinstance(reply, int | float):
            reply = str(reply)
        return Step(self._as_users_turn("step", reply), _as_reward("step", step.reward), bool(step.done))

    async def final_reward(self) -> float | None:
        """Return what the environment's `get_reward` gives, if it has one."""
        if not hasattr(self.environment, "get_reward"):
            return None
        reward = await self._call_environment("get_reward", self.environment.get_reward)
        if reward is None:
            return None
        return _as_reward("get_reward", reward)

    async def close_interpreters(self) -> None:
        for interpreter in self._interpreters.values():
            await interpreter.close()

    async def close(self) -> None:
        """Close the environment and give its thread back. A failure is only logged."""
        await self.close_interpreters()
        thread = self.thread
        self.thread = None
        if thread is None:
            return
        try:
            if not self.task.closes:
                return
            if self.environment is None:
                thread.submit(self._close_late_environment)
                return
            result = await _call_or_error(self.environment.close, self._timeout, None if thread.is_busy else thread)
            if isinstance(result, _CallError):
                log.warning("An environment's `close` failed: %s", for_display(result.cause))
        finally:
            thread.give_back()

    def _close_late_environment(self) -> None:
        """A factory that has passed its deadline may still return an environment, which nothing else would close."""
        if self.environment is not None:
            result = self.environment.close()
            if inspect.isawaitable(result):
                wait_for(result)

    def _shares_state(self, name: str) -> bool:
        if name in self._interpreters:
            return True
        tool = self.task.tools.get(name)
        if tool is None or tool.function is not None:
            return False
        return not is_async(getattr(self.environment, name))

    async def _answer_call(self, name: str, arguments: dict[str, Any], offered: Sequence[str]) -> ToolResult:
        if name not in offered:
            return error_reply(f"there is no tool {name!r}. The tools are: {', '.join(offered)}.")
        tool = self.task.tools[name]
        CURRENT_TASK.set(self.task)
        try:
            if name in self._interpreters:
                return await self._run_cell(name, **tool.checked(arguments))
            if tool.function is not None:
                value = await self._tool_runner.run(self.task, tool, arguments)
            else:
                method = partial(getattr(self.environment, name), **tool.checked(arguments))
                value = await _call_or_error(method, self._timeout, self.thread)
        except BadArguments as error:
            return error_reply(str(error))
        if isinstance(value, _CallError):
            return self._reply_to_error(tool, value)
        try:
            return self._reply_with(name, value)
        except EnvironmentFailure:
            raise
        except Exception as error:  # The value's own `__str__` has raised.
            return self._reply_to_error(tool, _CallError.of(error))

    async def _run_cell(self, tool_name: str, code: str) -> ToolResult:
        try:
            text, result = await self._interpreters[tool_name].run(code)
        except SandboxError as error:
            raise EnvironmentFailure(f"{tool_name}: {error}") from error
        has_ended = result.limit is not None or result.exit_code is not None
        return ToolResult(_as_text(text), failed=has_ended, timed_out=result.limit == "time")

    def _reply_with(self, tool_name: str, value: object) -> ToolResult:
        text = self._with_marks(tool_name, value)
        if isinstance(value, list) and not marks_in(text):
            return ToolResult(text, returned_list=copied(value))
        return ToolResult(text)

    def _reply_to_error(self, tool: Tool, error: _CallError) -> ToolResult:
        """Tell the policy of a tool's error, unless that error leaves the episode's state unknown."""
        if error.lost_connection or (error.timed_out and tool.function is None):
            raise self._failure(tool.name, error)
        # The policy reads every error, but nobody else would learn of a bug.
        heading = f"The tool `{tool.name}` failed. The policy is told, and further errors are only counted."
        self.task.report_once(f"{tool.name} timed out" if error.timed_out else tool.name, heading, error.trace)
        exception = _as_text(f"{error.origin}\n{tool.name}: {error.cause:.300}")
        return error_reply(f"{tool.name}: {error.cause}")._replace(timed_out=error.timed_out, exception=exception)

    async def _call_environment(self, name: str, method: Callable[[], object]) -> Any:
        CURRENT_TASK.set(self.task)
        result = await _call_or_error(method, self._timeout, self.thread)
        if isinstance(result, _CallError):
            raise self._failure(name, result)
        return result

    def _failure(self, method: str, error: _CallError) -> EnvironmentFailure:
        if error.timed_out:
            self.has_timed_out = True
            self.task.report_once(f"{method} timed out", f"The environment failed in `{method}`:", error.trace)
        return EnvironmentFailure(f"{method}: {error.cause}")

    def _as_users_turn(self, method: str, value: Any) -> str:
        """Return what an environment says. Anything but text and images would reach the policy as a Python repr."""
        if value is None:
            return ""
        messages = [value] if isinstance(value, Mapping) else value
        if is_dialogue(messages):
            if any(message.get("role") != "user" for message in messages):
                raise EnvironmentFailure(
                    f"{method} returned a message whose role is not `user`. It can only write the user's turn."
                )
            return "\n\n".join(self._as_users_turn(method, message["content"]) for message in messages)
        if isinstance(value, list | tuple) and all(isinstance(part, str) for part in value):
            value = "".join(value)
        if not isinstance(value, str) and not _as_parts(value):
            raise EnvironmentFailure(f"{method} returned {value!r:.80}, which is no text or image.")
        return self._with_marks(method, value)

    def _with_marks(self, source_name: str, value: object) -> str:
        """Return what a tool or a method returned as text, with a mark in the place of each image."""
        texts = []
        try:
            for part in _as_parts(value) or [str(value)]:
                if isinstance(part, str):
                    texts.append(_as_text(part))
                else:
                    texts.append(self._keep_image(part))
        except UsageError as error:
            raise EnvironmentFailure(f"{source_name}: {error}") from error
        return "".join(texts)

    def _keep_image(self, value: object) -> str:
        """Keep a copy of an image, since the next call may draw on it again, and return its mark."""
        image = LazyImage.of(image_source(value, Path(), fetch=False))
        image = replace(image, source=image.open())
        self.images[mark_of(image)] = image
        return mark_of(image)

    @contextmanager
    def _timing(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - started


def _has_lost_a_connection(error: BaseException | None) -> bool:
    """Go by names, because requests, httpx, aiohttp and openai each have their own class. urllib's is its `reason`."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:  # An exception may be its own cause.
        classes = (*type(error).__mro__, *type(getattr(error, "reason", None)).__mro__)
        if any(_LOST_CONNECTION.search(each.__name__) for each in classes):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


def _as_text(text: str) -> str:
    """Return text without marks of its own, and without half characters, which no tokenizer takes."""
    return unmarked(text.encode(errors="replace").decode())


def _as_parts(value: object) -> list[object]:
    """Return the texts and images of a value that holds an image or is a list of a message's parts, or else nothing."""
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    parts: list[object] = []
    for item in items:
        parts += _parts_of(item)
    has_image = not all(isinstance(part, str) for part in parts)
    are_text_parts = isinstance(value, list) and all(_is_part(item, ("text",)) for item in items)
    if has_image or are_text_parts:
        return parts
    return []


def _is_part(item: object, types: Sequence[str]) -> bool:
    return isinstance(item, dict) and item.get("type") in types


def _parts_of(item: object) -> list[object]:
    if isinstance(item, PIL.Image.Image):
        return [item]
    if not isinstance(item, dict):
        return [str(item)]
    if item.get("type") == "text" and "text" in item:
        return [str(item["text"])]
    if item.get("type") in IMAGE_PARTS and holds_pixels(item):  # A path or a URL stays text: the policy may choose it.
        return [item]
    if not any(isinstance(value, PIL.Image.Image) for value in item.values()):
        return [str(item)]
    parts: list[object] = []
    for key, value in item.items():
        parts += [f"{key}: ", *_parts_of(value), "\n"]
    return parts


def _as_reward(method: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # An array or a huge integer raises these.
        if hasattr(value, "__float__") and abs(float(value)) <= _LARGEST_REWARD:
            return float(value)
    raise EnvironmentFailure(
        f"{method} gave the reward {value!r:.80}, which is no finite number of at most {_LARGEST_REWARD:g}."
    )
