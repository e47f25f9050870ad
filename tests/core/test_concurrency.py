import asyncio
import sys
import threading
import time

import pytest

from lit_rlhf.core.concurrency import CallingThread, PoolThread, TimedOut, call, run_together, wait_for, with_retries

PATIENCE = 20


def test_the_pool_uses_its_threads_again():
    threads = {wait_for(call(threading.get_ident)) for _ in range(50)}
    assert len(threads) < 10 and threading.get_ident() not in threads


def test_a_thread_that_was_taken_runs_every_call_that_it_is_given():
    thread = PoolThread.take()
    own = {wait_for(call(threading.get_ident, thread=thread)) for _ in range(5)}
    other = wait_for(call(threading.get_ident))
    thread.give_back()
    assert len(own) == 1 and other not in own


def test_work_can_be_handed_to_the_thread_that_waits():
    here = CallingThread()
    assert here.result_of(call(threading.get_ident, thread=here)) == threading.get_ident()
    assert here.result_of(here.run(threading.get_ident)) == threading.get_ident()


def test_a_call_past_its_deadline_says_where_its_thread_is():
    over = threading.Event()

    def hangs_here():
        over.wait()

    with pytest.raises(TimedOut, match="no answer within 0.05 s") as raised:
        wait_for(call(hangs_here, timeout=0.05))
    over.set()
    assert "in hangs_here" in raised.value.stack


def test_a_coroutine_that_ignores_its_cancellation_is_left_behind():
    async def stubborn():
        try:
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            await asyncio.sleep(2)

    started = time.monotonic()
    with pytest.raises(TimedOut):
        wait_for(call(stubborn, timeout=0.05))
    assert time.monotonic() - started < 2


def test_a_timeout_of_the_codes_own_is_not_taken_for_the_deadline():
    def gives_up():
        raise TimeoutError("mine")

    with pytest.raises(TimeoutError, match="mine"):
        wait_for(call(gives_up, timeout=PATIENCE))


@pytest.mark.parametrize("is_async", [False, True])
def test_exit_is_an_error_and_the_loop_goes_on(is_async):
    async def exits_later():
        sys.exit(3)

    with pytest.raises(RuntimeError, match=r"it called exit\(3\)"):
        wait_for(call(exits_later if is_async else lambda: sys.exit(3)))
    assert wait_for(call(lambda: 1)) == 1


def test_blocking_code_on_the_loop_can_wait_for_a_coroutine():
    async def blocks_the_loop():
        return wait_for(call(lambda: 7))

    assert wait_for(call(blocks_the_loop, timeout=PATIENCE)) == 7


def test_the_first_error_cancels_the_others_and_keeps_its_cause():
    cancelled = []

    async def endless():
        try:
            await asyncio.sleep(1000)
        finally:
            cancelled.append(True)

    async def fails():
        raise ValueError("first") from KeyError("cause")

    with pytest.raises(ValueError, match="first") as raised:
        wait_for(run_together([endless(), fails()]))
    assert cancelled == [True] and isinstance(raised.value.__cause__, KeyError)


@pytest.mark.parametrize(("error", "calls"), [(OSError, 3), (KeyError, 1)])
def test_only_the_errors_that_may_pass_are_retried(error, calls):
    made = []

    async def attempt():
        made.append(1)
        raise error

    options = {"first_wait": 0, "longest_wait": 0, "should_retry": lambda raised: isinstance(raised, OSError)}
    with pytest.raises(error):
        wait_for(with_retries(attempt, retries=2, **options))
    assert len(made) == calls
