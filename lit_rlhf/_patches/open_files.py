"""Raises the limit on open files while hundreds of episodes each keep a few, and keeps new pipes from forks."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

_OPEN_FILES = 65_536  # The usual limit is only 1,024.

_lock = threading.RLock()  # The garbage collector may end a forgotten context at any moment.
_users: list[object] = []
_undo = ExitStack()
_fork_lock = threading.RLock()


@contextmanager
def many_open_files() -> Iterator[None]:
    """Raise the limit as far as the system allows. It goes back when the last of these contexts ends."""
    with _lock:
        if not _users:
            _raise_limit()
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _undo.close()


def _raise_limit() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a further limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            _undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))


@contextmanager
def without_forks() -> Iterator[None]:
    """Make other threads wait with `os.fork` while this one starts a subprocess.

    `Popen` waits for a pipe to close. If a worker were forked meanwhile, it would keep a copy for as long as it lives.
    """
    with _fork_lock:
        _register_fork_hooks()
        yield


@cache
def _register_fork_hooks() -> None:
    """Register the fork hooks, once. Python cannot remove them, and they do nothing outside `without_forks`."""
    if hasattr(os, "register_at_fork"):
        release = _fork_lock.release
        os.register_at_fork(before=_fork_lock.acquire, after_in_parent=release, after_in_child=release)
