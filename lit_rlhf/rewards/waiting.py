"""Calls that wait on a service: several at once, again after a failure, and no longer than they are wanted."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TypeVar

from lit_rlhf.core.concurrency import in_thread
from lit_rlhf.core.errors import UsageError
from lit_rlhf.rewards.calling import POLL_SECONDS, Batch, Call, Outcome, Unusable, failure

T = TypeVar("T")
_LONGEST_BACKOFF = 60.0


def with_retries(call: Call, retries: int, backoff: float, batch: Batch) -> list[Outcome]:
    """A `UsageError` would come again. The waits have no jitter, which would draw from the global generator."""
    import tenacity

    retrying = tenacity.Retrying(
        stop=lambda state: state.attempt_number > retries or batch.cancellation.requested,
        wait=tenacity.wait_exponential(backoff, max=max(backoff, _LONGEST_BACKOFF)),
        retry=tenacity.retry_if_exception_type(Exception) & tenacity.retry_if_not_exception_type(UsageError),
        reraise=True,
    )
    return retrying(call, batch)


def in_threads(call: Call, count: int, batch: Batch, *, stop_on_error: bool) -> list[Outcome]:
    """One completion per call. With `stop_on_error`, those not begun at the first error get no score."""
    outcomes, waiting = [Outcome() for _ in range(batch.size)], deque(range(batch.size))

    def work() -> None:
        while not batch.cancellation.requested:
            try:
                index = waiting.popleft()
            except IndexError:
                return
            try:
                (outcomes[index],) = call(batch.row(index))
            except Unusable:
                raise
            except Exception as error:
                outcomes[index] = failure(error)
            if stop_on_error and outcomes[index].error is not None:
                waiting.clear()

    try:
        results_of([in_thread(work) for _ in range(min(count, batch.size))], batch.cancellation.raise_if_requested)
    finally:
        waiting.clear()
    return outcomes


def results_of(futures: Sequence[Future[T]], on_wait: Callable[[], None]) -> list[T]:
    """The first exception of any is raised at once. So is one of `on_wait`, which is called meanwhile."""
    while True:
        done, pending = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not pending:
            return [future.result() for future in futures]
        on_wait()
