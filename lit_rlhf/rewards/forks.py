"""Lets `terminate()` end the processes that a reward forks.

While a Trainer runs, SIGTERM only asks it to stop at the next safe point. A fork inherits that handler and never
reaches such a point, so a reward's own time-out would leave it running, and leaving `with Pool()` would wait for ever.
"""

import functools
import os
import signal
import threading

_forking = threading.local()


@functools.cache
def keep_forks_killable() -> None:
    """From now on, forks drop a trainer's SIGTERM handler. Any other handler is left to them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_reset)


def _hold() -> None:
    """Python forgets a signal that reaches a fork before `_reset` has run, so it is made to wait."""
    owner = getattr(signal.getsignal(signal.SIGTERM), "__module__", None) or ""
    inherits = owner.startswith(("lightning.", "lit_rlhf."))
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if inherits else None


def _release() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset() -> None:
    if getattr(_forking, "mask", None) is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _release()
