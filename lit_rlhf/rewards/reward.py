"""A reward function with its name, its weight, and what to do when it hangs or raises."""

import asyncio
import inspect
import logging
import math
import pickle
import re
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from lit_rlhf._patches.alarms import NeedsMainThread, call_without_alarms
from lit_rlhf.core.concurrency import CallingThread, Thread, TimedOut, call, is_async, run_together, with_retries
from lit_rlhf.core.errors import UsageError, require, require_choice, require_count, require_number
from lit_rlhf.core.text import for_display
from lit_rlhf.core.workers import WorkerDied, WorkerPool
from lit_rlhf.rewards.calling import (
    LOGGERS,
    Keywords,
    Outcome,
    RewardBatch,
    RewardCall,
    Unusable,
    Value,
    WrongCount,
    failure,
    holds_sqlite,
    name_of,
)
from lit_rlhf.rewards.importing import CallableSpec, resolve
from lit_rlhf.rewards.state import settings_of

log = logging.getLogger(__name__)
_TRANSIENT = re.compile(r"(?i)\b(429|503)\b|rate.?limit")
_LONGEST_BACKOFF = 60.0


class RewardError(RuntimeError):
    """A reward failed on a completion."""


class Reward:
    """Gives a reward function a name, a weight, a timeout, retries or parallel calls.

    Args:
        fn: Any callable, its import path or a `class_path` dict. Another `Reward` keeps the settings not given here.
        name: It is logged as `reward/<name>`. The default is the name of the function or class.
        weight: Multiplies its score in the total.
        timeout: Seconds allowed for one completion. Then its process is killed, with that process's children.
        workers: Processes that score in parallel. With this or `timeout`, `fn` gets one completion per call.
        on_error: When `fn` raises or returns an invalid score: `raise` stops the run, `skip` gives no score.
        on_timeout: The score of a completion that timed out. The default is no score.
        retries: Call `fn` again when it raises, up to this many times. A `timeout` covers all the tries.
        backoff: Seconds before the first retry, by default 1. Each wait is twice the one before, up to a minute.
        max_concurrency: Give `fn` one completion per call, with this many calls in flight on each rank. They run on
            threads, or with a `timeout` in processes.
        required: A completion that this reward does not score gets no total. Otherwise, it gets that of the others.
        in_order: Call a blocking `fn` only when the blocking rewards before it have returned, and on their thread. Set
            it if they share state inside a library or a service.
    """

    def __init__(
        self,
        fn: CallableSpec,
        name: str | None = None,
        weight: float = 1.0,
        *,
        timeout: float | None = None,
        workers: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
        on_timeout: float | None = None,
        retries: int = 0,
        backoff: float | None = None,
        max_concurrency: int | None = None,
        required: bool = False,
        in_order: bool = False,
    ) -> None:
        self.name: str = name or ""
        self.weight: float = weight
        self.timeout: float | None = timeout
        self.workers: int = workers
        self.on_error: Literal["raise", "skip"] = on_error
        self.on_timeout: float | None = on_timeout
        self.retries: int = retries
        self.backoff: float | None = backoff
        self.max_concurrency: int | None = max_concurrency
        self.required: bool = required
        self.in_order: bool = in_order
        require(name is None or (isinstance(name, str) and name), f"A reward's `name` must be text, not {name!r}.")
        self._check_each_setting()

        self.fn: Callable = resolve(fn)
        require(not isinstance(self.fn, PreTrainedModel), "To use a model as a reward, wrap it in RewardModel.")
        if isinstance(self.fn, Reward) and type(self.fn).__call__ is Reward.__call__:
            self._take_over(self.fn)
        self.name = self.name or name_of(self.fn)
        self._check_combination()

        self.keywords = Keywords(self.fn)
        self._caller = _Caller(self.fn, self.name, self.keywords, self.retries, self.backoff)
        self._pool: WorkerPool | None = None
        if self.workers or self.timeout:
            self._pool = WorkerPool(self._caller.call_in_worker, self.workers or self.max_concurrency or 1)
        self._has_reported_a_failure = False

    def _check_each_setting(self) -> None:
        require(_is_finite(self.weight), f"A reward's `weight` must be a finite number, not {self.weight!r}.")
        require_count("workers", self.workers, minimum=0)
        require_choice("on_error", self.on_error, ("raise", "skip"))
        require_count("retries", self.retries, minimum=0)
        if self.on_timeout is not None:
            require(_is_finite(self.on_timeout), f"`on_timeout` must be a score, not {self.on_timeout!r}.")
        if self.timeout is not None:
            require_number("timeout", self.timeout, positive=True)
        if self.backoff is not None:
            require_number("backoff", self.backoff)
        if self.max_concurrency is not None:
            require_count("max_concurrency", self.max_concurrency)

    def _take_over(self, inner: "Reward") -> None:
        """Take the function of a `Reward` that this one wraps, and its settings where none were given here."""
        self.fn = inner.fn
        self.weight *= inner.weight
        for setting in ("name", "timeout", "workers", "retries", "max_concurrency", "required", "in_order"):
            setattr(self, setting, getattr(self, setting) or getattr(inner, setting))
        if self.on_error == "raise":
            self.on_error = inner.on_error
        if self.on_timeout is None:
            self.on_timeout = inner.on_timeout
        if self.backoff is None:
            self.backoff = inner.backoff

    def _check_combination(self) -> None:
        require(
            not (self._needs_groups and (self.timeout or self.workers or self.max_concurrency)),
            "This reward compares a group, which `Reward`'s `timeout`, `workers` or `max_concurrency` would split.",
        )
        require(self.backoff is None or self.retries, "`backoff` has no effect without `retries`.")
        require(
            not (self.workers and self.max_concurrency),
            "Set `workers` or `max_concurrency`: each limits the calls in flight.",
        )
        require(self.on_timeout is None or self.timeout, "`on_timeout` has no effect without a `timeout`.")

    def __call__(self, **keywords: Any) -> list[Value]:
        """Return the unweighted scores, under this reward's timeout and error policy."""
        columns = {key: value for key, value in keywords.items() if _is_column(value)}
        sizes = {key: len(value) for key, value in columns.items()}
        require(len(set(sizes.values())) == 1, f"`{self.name}` takes lists with one entry per completion, got {sizes}.")
        shared = {key: value for key, value in keywords.items() if key not in columns and key not in LOGGERS}
        this_thread = CallingThread()
        outcomes = this_thread.result_of(self.score(RewardBatch(max(sizes.values()), columns, shared), this_thread))
        _pass_on_logs(outcomes, keywords)
        return [outcome.value for outcome in outcomes]

    def setup(self, device: torch.device | str) -> None:
        """Call the function's own `setup(device)`, if it has one."""
        if self._pool:
            device = "cpu"  # CUDA does not survive a fork.
        device = torch.device(device)
        if device != self._caller.device and self.takes_a_device:
            self.fn.setup(device=device)  # type: ignore[attr-defined]
        self._caller.device = device

    def close(self) -> None:
        """End the workers. The next call starts new ones."""
        if self._pool:
            self._pool.close()

    @property
    def takes_a_device(self) -> bool:
        """Whether the function has a `setup(device)`, as one that holds a model does."""
        setup = getattr(self.fn, "setup", None)
        return callable(setup) and "device" in inspect.signature(setup).parameters

    @property
    def is_blocking(self) -> bool:
        """Whether this is a plain function with no setting that takes its work off the calling thread."""
        is_awaited = is_async(self.fn) or is_async(inspect.unwrap(self.fn))
        return not (is_awaited or self._pool or self.max_concurrency or self.retries)

    @property
    def _needs_groups(self) -> bool:
        return getattr(self.fn, "needs_groups", False)

    async def start_workers(self, completions: int) -> None:
        """Fork the workers, if there are any. Call it before any reward runs, since a fork inherits threads' locks."""
        if self._pool:
            self.setup("cpu")  # Before the fork, so that it is done once and is not timed.
            await self._pool.start(completions)

    async def score(self, batch: RewardBatch, thread: Thread | None = None) -> list[Outcome]:
        """Return the outcome of each completion. A blocking function runs on `thread`, or else on any of the pool."""
        if not batch.size:
            return []
        selected = self.keywords.select(batch, self.name)
        await self.start_workers(batch.size)
        if self._pool:
            outcomes = await self._score_rows(selected, self._score_in_worker, self._pool.size)
        elif self.max_concurrency:
            outcomes = await self._score_rows(selected, self._score_on_a_thread, self.max_concurrency)
        else:
            outcomes = await self._score_in_one_call(selected, batch, thread)
        for index, outcome in enumerate(outcomes):
            self._apply_policy(outcome, batch, index)
        return outcomes

    async def _score_rows(
        self, batch: RewardBatch, score_row: Callable[[RewardBatch], Awaitable[Outcome]], limit: int
    ) -> list[Outcome]:
        """Score one completion per call, with up to `limit` calls in flight."""
        outcomes = [Outcome() for _ in range(batch.size)]
        slots = asyncio.Semaphore(limit)

        async def score(index: int) -> None:
            async with slots:
                outcomes[index] = await score_row(batch.row(index))
            if outcomes[index].error is not None and self.on_error == "raise":
                raise _RunWillStop

        with suppress(_RunWillStop):  # The other calls have been cancelled, and `_apply_policy` reports the error.
            await run_together(score(index) for index in range(batch.size))
        return outcomes

    async def _score_in_worker(self, row: RewardBatch) -> Outcome:
        assert self._pool is not None
        try:
            result = pickle.loads(await self._pool.call(row.for_worker(), self.timeout))
        except TimedOut:
            return Outcome(timed_out=True)
        except WorkerDied as error:
            return Outcome(error=str(error))
        if isinstance(result, Unusable):
            raise result
        return result

    async def _score_on_a_thread(self, row: RewardBatch) -> Outcome:
        try:
            (outcome,) = await self._beside_environments(self._caller.call_with_retries, row, None)
        except Unusable:
            raise
        except Exception as error:
            return failure(error)
        return outcome

    async def _score_in_one_call(
        self, selected: RewardBatch, batch: RewardBatch, thread: Thread | None
    ) -> list[Outcome]:
        try:
            return await self._beside_environments(self._caller.call_with_retries, selected, thread)
        except NeedsMainThread as error:
            if thread is None and self.is_blocking:
                raise  # The scorer calls it again on the calling thread.
            return await self._find_failing_rows(selected, batch, thread, error)
        except Unusable:
            raise
        except Exception as error:
            return await self._find_failing_rows(selected, batch, thread, error)

    async def _find_failing_rows(
        self, selected: RewardBatch, batch: RewardBatch, thread: Thread | None, first_error: Exception
    ) -> list[Outcome]:
        """Find the completions to blame for a call that raised, so that the others keep their scores."""
        outcomes = []
        for index in range(batch.size):
            try:
                if batch.size == 1:
                    raise first_error
                outcomes += await self._beside_environments(self._caller.call, selected.row(index), thread)
            except Exception as error:
                outcome = failure(error)
                if self.on_error == "raise" and not outcome.refused and type(error) is not type(first_error):
                    break  # Being called with one completion is what broke it.
                outcomes.append(outcome)
                self._report_failure(_describe(batch, index), outcome)
        if self.on_error == "raise":
            self._report_failure(f"a call with {batch.size} completions", failure(first_error))
        return outcomes

    async def _beside_environments(
        self,
        make_call: Callable[[RewardBatch, Thread | None], Awaitable[list[Outcome]]],
        batch: RewardBatch,
        thread: Thread | None,
    ) -> list[Outcome]:
        """Make the call as usual if that works, and otherwise once for each completion, on its environment's thread.

        In TRL, environments and rewards share one thread, so a reward may read an environment's SQLite connection. One
        that names `environments` may catch SQLite's error and return a score, so it is not left to fail first.
        """
        if not batch.environment_threads or "environments" not in batch.columns or self._needs_groups:
            return await make_call(batch, thread)
        if "environments" not in self.keywords.named or not any(map(holds_sqlite, batch.columns["environments"])):
            try:
                return await make_call(batch, thread)
            except Exception as error:
                if not _is_from_the_wrong_thread(error):
                    raise
        outcomes = []
        for index, environment_thread in enumerate(batch.environment_threads):
            outcomes += await make_call(batch.row(index), environment_thread or thread)
        return outcomes

    def _apply_policy(self, outcome: Outcome, batch: RewardBatch, index: int) -> None:
        """Apply `on_timeout` and `on_error` to one outcome, and check the length of a per-token score."""
        if outcome.timed_out:
            outcome.value = self.on_timeout
        if isinstance(outcome.value, list) and "completion_ids" in batch.columns:
            tokens = len(batch.columns["completion_ids"][index])
            if len(outcome.value) != tokens:
                raise WrongCount(
                    f"The reward `{self.name}` returned {len(outcome.value)} floats for a completion of {tokens} "
                    "tokens. A per-token reward has one for each of `completion_ids`; see `align_spans`."
                )
        if outcome.error is not None:
            self._report_failure(_describe(batch, index), outcome)

    def _report_failure(self, where: str, outcome: Outcome) -> None:
        """Raise the failure, or with `on_error="skip"` log the first one. Secrets are removed either way."""
        settings = settings_of(self.fn)
        outcome.error = for_display(str(outcome.error), settings)
        if outcome.cause and not _is_safe_to_print(outcome.cause, settings):  # Python would print it again, as it is.
            trace = for_display("".join(traceback.format_tb(outcome.cause.__traceback__)))
            outcome.cause = RewardError(f"{outcome.error}\nIt was raised at:\n{trace}")
        message = f"The reward `{self.name}` failed on {where}: {outcome.error}{self._advice(outcome.error)}"
        if self.on_error == "skip":
            if not self._has_reported_a_failure:
                self._has_reported_a_failure = True
                log.warning("%s\nIt gets no score. Further failures are only counted.", message)
            return
        if outcome.refused:
            raise UsageError(f"The reward `{self.name}` refused {where}: {outcome.error}") from outcome.cause
        raise RewardError(f'{message}\nTo count that as no score, use Reward(..., on_error="skip").') from outcome.cause

    def _advice(self, error: str) -> str:
        advice = ""
        if "string indices must be integers" in error:  # TRL's examples read `completion[0]["content"]`.
            advice += "\n`prompts` and `completions` are strings unless the data holds messages."
        if "NoneType" in error and "agent_results" in self.keywords.named:
            advice += "\nAn episode that a limit stopped has None in `agent_results`. Give that a low score."
        if "main thread" in error:
            advice += "\n`rounds_ahead`, `retries` and `max_concurrency` use a thread. Use Reward(..., workers=1)."
        if not self.retries and self.on_error == "raise" and _TRANSIENT.search(error):
            advice += "\nTo try again after a wait, use Reward(..., retries=5, max_concurrency=8)."
        return advice


class _RunWillStop(Exception):
    """A completion has failed under `on_error="raise"`, so the other completions need no score."""


@dataclass
class _Caller:
    """Makes the calls of a reward function, in this process or in a worker."""

    fn: Callable
    name: str
    keywords: Keywords
    retries: int
    backoff: float | None
    device: torch.device | None = None

    async def call(self, batch: RewardBatch, thread: Thread | None) -> list[Outcome]:
        reward_call = RewardCall(self.name, self.keywords, batch)
        function: Callable[[], object] = partial(self.fn, **reward_call.arguments())
        if not is_async(function):
            function = partial(self._call_blocking, function)
        return reward_call.outcomes(await call(function, thread=thread))

    def _call_blocking(self, function: Callable[[], object]) -> object:
        """Set what each thread has for itself: the current GPU, and autocast, inside which Lightning validates."""
        with ExitStack() as contexts:
            if self.device is not None:
                contexts.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.device is not None and self.device.type == "cuda":
                contexts.enter_context(torch.cuda.device(self.device))
            if threading.current_thread() is threading.main_thread():  # There, alarms work.
                return function()
            return call_without_alarms(function)

    async def call_with_retries(self, batch: RewardBatch, thread: Thread | None) -> list[Outcome]:
        if not self.retries:
            return await self.call(batch, thread)
        return await with_retries(
            partial(self.call, batch, thread),
            retries=self.retries,
            first_wait=1 if self.backoff is None else self.backoff,
            longest_wait=_LONGEST_BACKOFF,
            should_retry=lambda error: not isinstance(error, UsageError | NeedsMainThread),  # These would come again.
        )

    def call_in_worker(self, row: RewardBatch) -> bytes:
        """Return one completion's outcome, pickled. The function runs on the worker's main thread."""
        main_thread = CallingThread()
        try:
            (outcome,) = main_thread.result_of(self.call_with_retries(row, main_thread))
            return pickle.dumps(outcome)
        except Unusable as error:
            return pickle.dumps(error)
        except UsageError as error:
            return pickle.dumps(Outcome(error=str(error), refused=True))
        except Exception:
            return pickle.dumps(Outcome(error=traceback.format_exc().rstrip()))


def _pass_on_logs(outcomes: list[Outcome], keywords: dict[str, Any]) -> None:
    """Give what a function logged to the `log_metric` and `log_extra` of a reward that has called it."""
    if "log_metric" in keywords:
        for outcome in outcomes:
            for name, value in outcome.metrics:
                keywords["log_metric"](name, value)
    if "log_extra" in keywords:
        for column in dict.fromkeys(column for outcome in outcomes for column in outcome.extras):
            keywords["log_extra"](column, [outcome.extras.get(column) for outcome in outcomes])


def _is_from_the_wrong_thread(error: Exception) -> bool:
    if isinstance(error, UsageError):
        return False
    return "same thread" in str(error) or "different thread" in str(error)


def _is_safe_to_print(error: BaseException, settings: dict[str, Any]) -> bool:
    return all(for_display(text, settings) == text for text in traceback.format_exception(error))


def _is_column(value: object) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) > 0


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _describe(batch: RewardBatch, index: int) -> str:
    """Return the words by which an error names a sample."""
    parts = []
    for key, label in (("prompts", "prompt"), ("completions", "completion")):
        if key not in batch.columns:
            continue
        text = repr(batch.columns[key][index])
        if len(text) > 300:
            text = f"{text[:150]} ... {text[-150:]}"
        parts.append(f"{label} {text}")
    if not parts:
        return f"sample {index}"
    return f"sample {index} ({', '.join(parts)})"
