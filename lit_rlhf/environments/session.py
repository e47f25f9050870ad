"""One episode's tools and environment. Its methods block, and the rollout calls them from threads."""

import inspect
import logging
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import PIL.Image

from lit_rlhf.chat.conversation import mark_of, marks_in, unmarked
from lit_rlhf.core.concurrency import Worker, in_thread
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.images import LazyImage
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.core.text import for_display
from lit_rlhf.environments.base import Step
from lit_rlhf.environments.threads import TimedOut, run
from lit_rlhf.environments.tools import PLAYING, BadArguments, Task
from lit_rlhf.formats.rows import is_dialogue
from lit_rlhf.reading.image_cells import IMAGE_PARTS, holds_pixels, image_source
from lit_rlhf.rewards.calling import copied

T = TypeVar("T")
_LARGEST_REWARD = 1e30  # an episode's sum must still be finite in fp32
log = logging.getLogger(__name__)
_LOST = re.compile(r"Connect(ion)?(Error|Closed|Timeout)$|^(Network|RemoteProtocol)Error$|^IncompleteRead$")


class Fault(Exception):
    """The environment failed, and the policy is not to blame."""


class Result(NamedTuple):
    """Of a tool call."""

    text: str
    failed: bool = False
    timed_out: bool = False
    exception: str = ""  # if the tool raised or timed out: the type and the place, then the message on another line
    returned_list: list | None = None  # rewards get a list as it is, as in TRL


class Session:
    """`open` it, have it `answer` calls and take each `step`, and `close` it.

    Attributes:
        instance: The environment, once `open` has made it.
        seconds: Spent waiting for tools and steps.
        images: Those that it has returned, by the marks that stand for them in its texts.
    """

    def __init__(self, task: Task, timeout: float | None) -> None:
        self.task, self._timeout = task, timeout
        self.instance: Any = None
        self.seconds = 0.0
        self.images: dict[str, LazyImage] = {}
        self._exit = ExitStack()
        self._worker = self._exit.enter_context(Worker()) if task.factory else None

    def open(self, row: Mapping[str, Any], seed: int) -> str:
        """Returns what the environment adds to the prompt."""
        if (factory := self.task.factory) is None:
            return ""
        self._own("the factory", lambda: setattr(self, "instance", factory()))
        keywords = self.task.reset_keywords
        given = {key: copied(value) for key, value in row.items() if key in keywords.named or keywords.takes_all}
        if self.task.takes_seed and given.get("seed") is None:
            given["seed"] = seed
        opening = self._own("reset", partial(self.instance.reset, **given))
        return self._users_turn("reset", opening)

    def step(self, message: str) -> Step:
        with self._timed():
            step = self._own("step", partial(self.instance.step, message))
        if not isinstance(step, Step):
            raise Fault(f"step returned {step!r:.80}, which is no `Step`.")
        reply = str(step.reply) if isinstance(step.reply, int | float) else step.reply
        return Step(self._users_turn("step", reply), _reward("step", step.reward), bool(step.done))

    def _users_turn(self, method: str, value: Any) -> str:
        """Return what an environment says. Anything but text and images would reach the policy as a Python repr."""
        messages = [value] if isinstance(value, Mapping) else value
        if is_dialogue(messages):
            if any(message.get("role") != "user" for message in messages):
                raise Fault(f"{method} returned a message whose role is not `user`. It can only write the user's turn.")
            return "\n\n".join(self._users_turn(method, message["content"]) for message in messages)
        if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
            value = "".join(value)
        if not (value is None or isinstance(value, str) or _as_parts(value)):
            raise Fault(f"{method} returned {value!r:.80}, which is no text or image.")
        return "" if value is None else self._shown(method, value)

    def final_reward(self) -> float | None:
        if not hasattr(self.instance, "get_reward"):
            return None
        reward = self._own("get_reward", self.instance.get_reward)
        return None if reward is None else _reward("get_reward", reward)

    def answer(self, calls: Sequence[Mapping[str, Any]], offered: Sequence[str]) -> list[Result]:
        """The calls run together, but for the environment's sync methods: they share its state, and go in order."""
        with self._timed():
            jobs = [partial(self._call, call["name"], call["arguments"], offered) for call in calls]
            started = [
                None if self._is_sync_method(c["name"]) else in_thread(j) for c, j in zip(calls, jobs, strict=True)
            ]
            try:
                return [future.result() if future else job() for future, job in zip(started, jobs, strict=True)]
            finally:
                wait(filter(None, started))

    def close(self) -> None:
        with self._exit:
            if not self._worker or not self.task.closes:
                return
            try:
                if self.instance is None:  # a factory that hangs may still return
                    self._worker.submit(lambda: self.instance and run(self.instance.close, self._timeout))
                else:
                    run(self.instance.close, self._timeout, None if self._worker.is_busy else self._worker)
            except Exception as error:
                log.warning("An environment's `close` failed: %s", for_display(_cause(error)))

    def _is_sync_method(self, name: str) -> bool:
        tool = self.task.tools.get(name)
        return bool(tool and not tool.function and not inspect.iscoroutinefunction(getattr(self.instance, name)))

    def _call(self, name: str, arguments: dict[str, Any], offered: Sequence[str]) -> Result:
        if name not in offered:
            return mistake(f"there is no tool {name!r}. The tools are: {', '.join(offered)}.")
        tool = self.task.tools[name]
        try:
            function = partial(tool.function or getattr(self.instance, name), **tool.checked(arguments))
        except BadArguments as error:
            return mistake(str(error))
        try:
            value = self._run(function, self._worker if self._is_sync_method(name) else None)
            text = self._shown(name, value)
            return Result(text, returned_list=copied(value) if isinstance(value, list) and not marks_in(text) else None)
        except Fault:
            raise
        except Exception as error:
            timed_out = isinstance(error, TimedOut)
            if _lost_connection(error) or (timed_out and not tool.function):  # the environment's state is then unknown
                raise Fault(f"{name}: {_cause(error)}") from error
            self.task.report_first_exception(name, error)
            return mistake(f"{name}: {_cause(error)}")._replace(timed_out=timed_out, exception=_described(name, error))

    def _run(self, function: Callable[[], object], worker: Worker | None) -> Any:
        token = PLAYING.set(self.task)
        try:
            return run(function, self._timeout, worker)
        finally:
            PLAYING.reset(token)

    def on_own_thread(self, function: Callable[[], T]) -> T:
        """Call a function on the thread that made the environment, as a SQLite connection demands."""
        return self._worker.submit(function).result() if self._worker else function()

    def _shown(self, name: str, value: object) -> str:
        """What `name` returned, as text with a mark for each image."""
        try:
            return "".join(_text(x) if isinstance(x, str) else self._mark(x) for x in _as_parts(value) or [str(value)])
        except UsageError as error:
            raise Fault(f"{name}: {error}") from error

    def _mark(self, value: object) -> str:
        source = image_source(value, Path(), fetch=False)
        image = LazyImage.of(source)
        image = replace(image, source=image.open())  # the next call may draw on it again, or write over its file
        self.images[mark_of(image)] = image
        return mark_of(image)

    def _own(self, name: str, method: Callable[[], object]) -> Any:
        try:
            return self._run(method, self._worker)
        except Exception as error:
            raise Fault(f"{name}: {_cause(error)}") from error

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - started


def mistake(cause: str) -> Result:
    return Result(_text(f"Error: {cause}"), failed=True)


def _cause(error: Exception) -> str:
    if isinstance(error, TimedOut):
        return str(error)
    with suppress(Exception):  # its own `__str__` may raise
        return f"{type(error).__name__}: {without_secrets(str(error))}"
    return type(error).__name__


def _described(tool: str, error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, TimedOut) else f" at {frame.filename}:{frame.lineno}"
    return _text(f"{type(error).__name__}{place}\n{tool}: {_cause(error):.300}")


def _lost_connection(error: BaseException | None) -> bool:
    """By name, because requests, httpx, aiohttp and openai each have their own class. urllib's has it as `reason`."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:  # an exception may be its own cause
        kinds = (*type(error).__mro__, *type(getattr(error, "reason", None)).__mro__)
        if any(_LOST.search(kind.__name__) for kind in kinds):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


def _text(text: str) -> str:
    """No tokenizer takes half a character."""
    return unmarked(text.encode(errors="replace").decode())


def _as_parts(value: object) -> list[object]:
    """Texts and images, of a value that holds an image or is a list of a message's parts. Empty for any other."""
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    parts = [part for item in items for part in _parts_of(item)]
    are_texts = isinstance(value, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in items)
    return parts if are_texts or not all(isinstance(part, str) for part in parts) else []


def _parts_of(item: object) -> list[object]:
    if isinstance(item, PIL.Image.Image):
        return [item]
    if not isinstance(item, dict):
        return [str(item)]
    if item.get("type") == "text" and "text" in item:
        return [str(item["text"])]
    if item.get("type") in IMAGE_PARTS and holds_pixels(item):  # a path or a URL stays text: the policy may choose it
        return [item]
    if not any(isinstance(each, PIL.Image.Image) for each in item.values()):
        return [str(item)]
    return [part for key, each in item.items() for part in (f"{key}: ", *_parts_of(each), "\n")]


def _reward(method: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # as for an array, or a huge integer
        if hasattr(value, "__float__") and abs(float(value)) <= _LARGEST_REWARD:
            return float(value)
    raise Fault(f"{method} gave the reward {value!r:.80}, which is no finite number of at most {_LARGEST_REWARD:g}.")
