"""The calling convention: which keywords a reward gets, and what it may return."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import os
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping, MutableSequence, MutableSet, Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.images import LazyImage

Value = float | list[float] | None
LOGGERS = ("log_metric", "log_extra")
SEEN = "images seen"  # the column from which a function that names `images` or `image` gets them
THREADS = "threads of environments"  # a column that no function gets
# A reward logs the cause under this name where it cannot read a completion. That one then gets no total, or it would
# escape this reward and keep the others'.
UNSCORABLE = "unscorable because"
# These cost time to make, or would surprise a function that takes all its `**kwargs` for columns of the data.
BY_NAME_ONLY = (
    "token_offsets",
    "sample_seeds",
    "sample_groups",
    "logged_as",
    "opens_reasoning",
    "completion_reasonings",
    "completion_answers",
    "step_rewards",
    "image_data_urls",
)
_CONTAINERS = (MutableSequence, MutableSet, dict, np.ndarray)
POLL_SECONDS = 0.1


@dataclass
class Cancellation:
    """Tells the rewards that wait on other threads that their scores are no longer wanted."""

    requested: bool = False

    def raise_if_requested(self) -> None:
        if self.requested:
            raise CancelledError


@dataclass(frozen=True)
class Batch:
    """The keywords available for some completions."""

    size: int
    columns: Mapping[str, Sequence[Any]]  # one entry per completion
    shared: Mapping[str, Any]
    cancellation: Cancellation = field(default_factory=Cancellation)

    def row(self, index: int) -> "Batch":
        return Batch(1, {key: [values[index]] for key, values in self.columns.items()}, self.shared, self.cancellation)


@dataclass
class Outcome:
    """One reward's result for one completion."""

    value: Value = None
    timed_out: bool = False
    error: str | None = None
    refused: bool = False  # the error was a UsageError
    cause: Exception | None = None  # of the error, if it was raised in this process
    extras: dict[str, Any] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)  # a call's metrics go with its first completion


Call = Callable[[Batch], list[Outcome]]


class Keywords:
    """The keywords that a function takes."""

    def __init__(self, fn: Callable) -> None:
        try:
            parameters = list(inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values())
        except ValueError as error:
            raise UsageError(f"A reward is called with keywords, and {fn!r} does not say which it takes.") from error
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.named = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def takes(self, key: str) -> bool:
        return key in self.named or (self.takes_all and key not in BY_NAME_ONLY)

    def select(self, batch: Batch, name: str) -> Batch:
        columns = {key: values for key, values in batch.columns.items() if key not in (SEEN, THREADS)}
        columns |= self._images(batch.columns) if SEEN in batch.columns else {}
        available = [*columns, *batch.shared, *LOGGERS]
        for key in self.required:
            if key not in available:
                hint = " It comes from the data's answer column, and none was found." if key == "ground_truth" else ""
                if "solution_str" in self.named:
                    hint = " If it was written for verl, wrap it in lit_rlhf.rewards.VerlReward."
                raise UsageError(f"The reward `{name}` needs `{key}`.{hint} Available: {', '.join(available)}.")
        return Batch(
            batch.size,
            {key: values for key, values in columns.items() if self.takes(key)},
            {key: value for key, value in batch.shared.items() if self.takes(key)},
            batch.cancellation,
        )

    def _images(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """Where the policy saw none, a column of that name stays what it is."""
        seen, found = columns[SEEN], {}
        if "images" in self.named:
            cells = zip(seen, columns.get("images") or [None] * len(seen), strict=True)
            found["images"] = [own if own or cell is None else cell for own, cell in cells]
        if "image" in self.named and "image" in columns:  # as `datasets` would have decoded it
            cells = zip(seen, columns["image"], strict=True)
            found["image"] = [own[0] if own and isinstance(cell, Mapping) else cell for own, cell in cells]
        return found


class Unusable(UsageError):
    """No completion is to blame for this, so `on_error` does not excuse it."""


class WrongCount(Unusable):
    """A list of the wrong length."""


def failure(error: Exception) -> Outcome:
    refused = isinstance(error, UsageError)
    summary = str(error) if refused else "".join(traceback.format_exception_only(error)).rstrip()
    return Outcome(error=summary, refused=refused, cause=error)


def call(fn: Callable, keywords: Keywords, name: str, batch: Batch) -> list[Outcome]:
    """Call `fn` once, in this process."""
    outcomes = [Outcome() for _ in range(batch.size)]

    def one_each(values: object, verb: str) -> list[Any]:
        values = _plain(values)
        if not isinstance(values, list | tuple) or len(values) != batch.size:
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.80}"
            raise WrongCount(
                f"The reward `{name}` {verb} {got} for {batch.size} completions; give a list with one each."
            )
        return list(values)

    def log_metric(name: str, value: float) -> None:
        outcomes[0].metrics.append((name, float(value)))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for outcome, value in zip(outcomes, one_each(values, "logged"), strict=True):
            outcome.extras[column] = _plain(value)

    loggers = {key: logger for key, logger in zip(LOGGERS, (log_metric, log_extra), strict=True) if keywords.takes(key)}
    try:
        result = fn(**{**{key: copied([*values]) for key, values in batch.columns.items()}, **batch.shared, **loggers})
        if inspect.isawaitable(result):
            result = wait_for(result, batch.cancellation)
    except SystemExit as error:  # or the run would end silently, and perhaps with the status of a success
        raise RuntimeError(f"it called exit({error.code!r}).") from error
    for outcome, value in zip(outcomes, one_each(result, "returned"), strict=True):
        try:
            outcome.value = _value(_plain(value))
        except ValueError as error:
            outcome.error = str(error)
    return outcomes


def copied(value: object) -> Any:
    """A function may change what it gets, and a group shares one row. Objects other than containers stay themselves."""
    if isinstance(value, LazyImage):
        return value.open()
    if type(value) in (list, tuple):
        return type(value)([copied(item) for item in value])  # type: ignore[call-arg, attr-defined]
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return copy.deepcopy(value) if isinstance(value, _CONTAINERS) else value


def is_async(fn: Callable) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return any(map(inspect.iscoroutinefunction, (inspect.unwrap(fn), type(fn).__call__)))


def name_of(fn: Callable) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def _plain(value: object) -> Any:
    """Tensors, arrays and their scalars as Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _value(value: object) -> Value:
    if not isinstance(value, list | tuple):
        return _number(value)
    numbers = [number for item in value if (number := _number(item)) is not None]
    return numbers if len(numbers) == len(value) else None


def _number(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, Exception):  # as `asyncio.gather` returns them
        raise ValueError(failure(value).error)
    if not hasattr(value, "__float__"):
        raise ValueError(f"it returned {value!r:.80}, which is not a float, None or one float per token.")
    number = float(value)
    if abs(number) > 3.4e38:  # infinite once it is in fp32
        raise ValueError(f"it returned {number}. Return a finite score, or None for no score.")
    return None if math.isnan(number) else number


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id, because a thread does not survive a fork


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # they stop the loop before their caller hears of them
            loop.run_forever()


def start_async(result: Awaitable) -> Future:
    """One lasting loop in its own thread: clients stay bound to their first loop, and a notebook's is busy."""
    fresh = None if os.getpid() in _loops else asyncio.new_event_loop()
    if fresh and _loops.setdefault(os.getpid(), fresh) is fresh:
        threading.Thread(target=_run_loop, args=(fresh,), name="lit_rlhf rewards", daemon=True).start()

    async def awaited() -> Any:
        return await result

    return asyncio.run_coroutine_threadsafe(awaited(), _loops[os.getpid()])


def wait_for(result: Awaitable, cancellation: Cancellation | None = None) -> Any:
    future = start_async(result)
    try:
        while cancellation and not wait([future], POLL_SECONDS).done:
            cancellation.raise_if_requested()
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C
