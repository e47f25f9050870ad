"""A reward function with its name, its weight and what to do when it hangs or raises."""

import functools
import inspect
import logging
import math
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from lit_rlhf._patches.forks import keep_forks_killable
from lit_rlhf.core.errors import UsageError, require, require_choice, require_count, require_number
from lit_rlhf.core.text import for_display
from lit_rlhf.rewards.calling import (
    LOGGERS,
    THREADS,
    Batch,
    Call,
    Keywords,
    Outcome,
    Unusable,
    Value,
    WrongCount,
    call,
    failure,
    is_async,
    name_of,
)
from lit_rlhf.rewards.environment_threads import beside_environments
from lit_rlhf.rewards.importing import CallableSpec, resolve
from lit_rlhf.rewards.state import settings_of
from lit_rlhf.rewards.waiting import in_threads, with_retries
from lit_rlhf.rewards.workers import Workers

log = logging.getLogger(__name__)
_TRANSIENT = re.compile(r"(?i)\b(429|503)\b|rate.?limit")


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
    ) -> None:
        require(name is None or (isinstance(name, str) and name), f"A reward's `name` must be text, not {name!r}.")
        require(_is_finite(weight), f"A reward's `weight` must be a finite number, not {weight!r}.")
        require(on_timeout is None or _is_finite(on_timeout), f"`on_timeout` must be a score, not {on_timeout!r}.")
        require_count("workers", workers, minimum=0)
        require_choice("on_error", on_error, ("raise", "skip"))
        if timeout is not None:
            require_number("timeout", timeout, positive=True)
        require_count("retries", retries, minimum=0)
        if backoff is not None:
            require_number("backoff", backoff)
        if max_concurrency is not None:
            require_count("max_concurrency", max_concurrency)
        fn = resolve(fn)
        require(not isinstance(fn, PreTrainedModel), "To use a model as a reward, wrap it in RewardModel.")
        if isinstance(fn, Reward) and type(fn).__call__ is Reward.__call__:
            name, weight = name or fn.name, weight * fn.weight
            timeout, workers = timeout or fn.timeout, workers or fn.workers
            on_error = fn.on_error if on_error == "raise" else on_error
            on_timeout = fn.on_timeout if on_timeout is None else on_timeout
            retries, backoff = retries or fn.retries, fn.backoff if backoff is None else backoff
            max_concurrency, required = max_concurrency or fn.max_concurrency, required or fn.required
            fn = fn.fn
        require(
            not (getattr(fn, "needs_groups", False) and (timeout or workers or max_concurrency)),
            "This reward compares a group, which `Reward`'s `timeout`, `workers` or `max_concurrency` would split.",
        )
        require(backoff is None or retries, "`backoff` has no effect without `retries`.")
        require(
            not (workers and max_concurrency), "Set `workers` or `max_concurrency`: each limits the calls in flight."
        )
        require(on_timeout is None or timeout, "`on_timeout` has no effect without a `timeout`.")

        self.fn: Callable = fn
        self.name: str = name or name_of(fn)
        self.weight: float = weight
        self.timeout: float | None = timeout
        self.workers: int = workers
        self.on_error: Literal["raise", "skip"] = on_error
        self.on_timeout: float | None = on_timeout
        self.retries: int = retries
        self.backoff: float | None = backoff
        self.max_concurrency: int | None = max_concurrency
        self.required: bool = required
        self.keywords = Keywords(fn)
        self._call = functools.partial(call, fn, self.keywords, self.name)
        self._patient_call = self._call
        if retries:
            self._patient_call = functools.partial(with_retries, self._call, retries, 1 if backoff is None else backoff)
        processes = workers or max_concurrency or 1
        self._pool = Workers(self._patient_call, processes, timeout) if workers or timeout else None
        self._device: torch.device | None = None
        self._reported = False

    def __call__(self, **keywords: Any) -> list[Value]:
        """The unweighted scores, under this reward's timeout and error policy."""
        lists = {key: value for key, value in keywords.items() if _is_column(value)}
        sizes = {key: len(value) for key, value in lists.items()}
        require(len(set(sizes.values())) == 1, f"`{self.name}` takes lists with one entry per completion, got {sizes}.")
        shared = {key: value for key, value in keywords.items() if key not in lists and key not in LOGGERS}
        outcomes = self.outcomes(Batch(max(sizes.values()), lists, shared))
        if "log_metric" in keywords:
            for metric in (metric for outcome in outcomes for metric in outcome.metrics):
                keywords["log_metric"](*metric)
        if "log_extra" in keywords:
            for column in dict.fromkeys(column for outcome in outcomes for column in outcome.extras):
                keywords["log_extra"](column, [outcome.extras.get(column) for outcome in outcomes])
        return [outcome.value for outcome in outcomes]

    def setup(self, device: torch.device | str) -> None:
        """Call the function's own `setup(device)`, if it has one."""
        device = torch.device("cpu" if self._pool else device)  # CUDA does not survive a fork
        setup = getattr(self.fn, "setup", None)
        if device != self._device and callable(setup) and "device" in inspect.signature(setup).parameters:
            setup(device=device)
        self._device = device

    def close(self) -> None:
        """End the workers. The next call starts new ones."""
        if self._pool:
            self._pool.close()

    @property
    def waits(self) -> bool:
        """Whether its work is done off the calling thread. Any other function may need that thread, for a signal."""
        return bool(self._pool or self.max_concurrency or self.retries or is_async(self.fn))

    def start_workers(self, completions: int) -> None:
        """A fork inherits the locks that other threads hold, so this comes before any reward runs."""
        keep_forks_killable()
        if self._pool:
            self.setup("cpu")  # before the fork, so that it is done once and is not timed
            self._pool.start(completions)

    def outcomes(self, batch: Batch) -> list[Outcome]:
        if not batch.size:
            return []
        taken, stops = self.keywords.select(batch, self.name), self.on_error == "raise"
        self.start_workers(batch.size)
        patient_call = self._beside_environments(self._patient_call, batch)
        if self._pool:
            outcomes = self._pool.score(taken, stop_on_error=stops)
        elif self.max_concurrency:
            outcomes = in_threads(patient_call, self.max_concurrency, taken, stop_on_error=stops)
        else:
            try:
                outcomes = patient_call(taken)
            except Unusable:
                raise
            except Exception as error:
                outcomes = self._one_by_one(taken, batch, error)
        for index, outcome in enumerate(outcomes):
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
                self._fail(_describe(batch, index), outcome)
        return outcomes

    def _beside_environments(self, call: Call, batch: Batch) -> Call:
        if (
            THREADS not in batch.columns
            or not self.keywords.takes("environments")
            or getattr(self.fn, "needs_groups", False)
        ):
            return call
        threads = dict(zip(map(id, batch.columns["environments"]), batch.columns[THREADS], strict=True))
        return functools.partial(beside_environments, call, threads, "environments" in self.keywords.named)

    def _one_by_one(self, taken: Batch, batch: Batch, first_error: Exception) -> list[Outcome]:
        """Find the completions to blame for a call that raised, so that the others keep their scores."""
        outcomes = []
        for index in range(batch.size):
            batch.cancellation.raise_if_requested()
            try:
                if batch.size == 1:
                    raise first_error
                outcomes += self._beside_environments(self._call, batch)(taken.row(index))
            except Exception as error:
                outcome = failure(error)
                if self.on_error == "raise" and not outcome.refused and type(error) is not type(first_error):
                    break  # being called alone is what broke it
                outcomes.append(outcome)
                self._fail(_describe(batch, index), outcome)
        if self.on_error == "raise":
            self._fail(f"a call with {batch.size} completions", failure(first_error))
        return outcomes

    def _fail(self, where: str, outcome: Outcome) -> None:
        settings = settings_of(self.fn)
        outcome.error = for_display(str(outcome.error), settings)
        if outcome.cause and not _is_safe_to_print(outcome.cause, settings):  # Python would print it again, as it is
            trace = for_display("".join(traceback.format_tb(outcome.cause.__traceback__)))
            outcome.cause = RewardError(f"{outcome.error}\nIt was raised at:\n{trace}")
        if self.on_error == "raise" and outcome.refused:
            raise UsageError(f"The reward `{self.name}` refused {where}: {outcome.error}") from outcome.cause
        message = f"The reward `{self.name}` failed on {where}: {outcome.error}"
        if "string indices must be integers" in str(outcome.error):  # TRL's examples read `completion[0]["content"]`
            message += "\n`prompts` and `completions` are strings unless the data holds messages."
        if "main thread" in str(outcome.error) or "threaded environment" in str(outcome.error):  # Python, math-verify
            message += "\n`rounds_ahead`, `retries` and `max_concurrency` use a thread. Use Reward(..., workers=1)."
        if not self.retries and _TRANSIENT.search(str(outcome.error)) and self.on_error == "raise":
            message += "\nTo try again after a wait, use Reward(..., retries=5, max_concurrency=8)."
        if self.on_error == "raise":
            raise RewardError(
                f'{message}\nTo count that as no score, use Reward(..., on_error="skip").'
            ) from outcome.cause
        if not self._reported:
            self._reported = True
            log.warning("%s\nIt gets no score. Further failures are only counted.", message)


def _is_safe_to_print(error: BaseException, settings: dict[str, Any]) -> bool:
    texts = traceback.format_exception(error)
    return all(for_display(text, settings) == text for text in texts)


def _is_column(value: object) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str)) or getattr(value, "ndim", 0) > 0


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _describe(batch: Batch, index: int) -> str:
    shown: Sequence[tuple[str, str]] = (("prompts", "prompt"), ("completions", "completion"))
    texts = [(label, repr(batch.columns[key][index])) for key, label in shown if key in batch.columns]
    parts = [f"{label} {text if len(text) <= 300 else f'{text[:150]} ... {text[-150:]}'}" for label, text in texts]
    return f"sample {index}" + (f" ({', '.join(parts)})" if parts else "")
