"""Notices when a reward tries to set an alarm on a thread, where Python refuses that.

Rewards often limit their time by SIGALRM, as math-verify does, and often catch every exception and return 0. On a
thread they would then score everything 0, in silence.
"""

import _signal
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_set_handler = _signal.signal  # `signal.signal` looks this up on each call, however it was imported.
_watched_threads: dict[int, bool] = {}  # For each thread that is watched, whether it has tried to set an alarm.
_lock = threading.Lock()


class NeedsMainThread(Exception):
    """A function has tried to set an alarm, which works only on the main thread."""


class _Stop(BaseException):
    """Ends the function at its attempt, even through an `except Exception`."""


def call_without_alarms(function: Callable[[], T]) -> T:
    """Return the function's result, or raise `NeedsMainThread` if it tries to set an alarm on another thread."""
    if threading.get_ident() in _watched_threads:
        return function()
    with _watching_this_thread():
        return function()


@contextmanager
def _watching_this_thread() -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        _watched_threads[thread] = False
        _signal.signal = _set_handler_unless_watched
    try:
        yield
    finally:
        with _lock:
            has_tried = _watched_threads.pop(thread)
            if not _watched_threads:
                _signal.signal = _set_handler
        if has_tried:
            raise NeedsMainThread("it sets an alarm, which works only on the main thread.") from None


def _set_handler_unless_watched(number: int, handler: Any) -> Any:
    thread = threading.get_ident()
    is_main = threading.current_thread() is threading.main_thread()  # In a fork, the thread that forked is.
    if thread in _watched_threads and not is_main and number == getattr(signal, "SIGALRM", None):
        _watched_threads[thread] = True
        raise _Stop
    return _set_handler(number, handler)
