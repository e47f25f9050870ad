"""Raises the process's limit on open files, for as long as hundreds of episodes each keep a few."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_OPEN_FILES = 65_536  # The usual limit is only 1,024.

_lock = threading.RLock()  # The garbage collector may end a forgotten context at any moment.
_users: list[object] = []
_undo = ExitStack()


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
