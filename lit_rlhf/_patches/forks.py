"""Signal handlers and process groups, so that a reward's workers and the processes that it forks can be ended."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.process import BaseProcess

import psutil
import torch

_forking = threading.local()


@functools.cache
def keep_forks_killable() -> None:
    """From now on, forks drop a trainer's SIGTERM handler. Any other handler is left to them.

    While a Trainer runs, SIGTERM only asks it to stop at the next safe point. A fork never reaches such a point, so
    `terminate()` would leave it running, and leaving `with Pool()` would wait for ever.
    """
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


def detach_from_parent() -> None:
    """In a forked worker: lead a process group that ends with the parent, and drop what was inherited from it."""
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGUSR1):  # Lightning's handlers save checkpoints and call collectives
        signal.signal(number, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # the reward may start processes of its own
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent:
        import fcntl

        # The kernel kills the group when the parent's end of this pipe closes, however the parent died.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def kill_with_descendants(process: BaseProcess, parent_pid: int) -> None:
    """Ends a detached worker. In a fork of its parent, which has only a copy of `process`, it does nothing."""
    if os.getpid() != parent_pid or process.pid is None:
        return
    # The tree holds children that left the process group, and the group holds orphans that left the tree.
    descendants: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for child in descendants:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.join()
