"""Signal handlers and process groups, so that a reward's workers and the processes that it forks can be ended."""

import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess

import psutil
import torch

_open_contexts: set[object] = set()  # It holds one token for each `killable_forks` that has not ended.
_forking = threading.local()  # Its `mask` is the thread's signal mask before a fork, or None if that is untouched.


@contextmanager
def killable_forks() -> Iterator[None]:
    """Have a process that is forked inside drop the Trainer's SIGTERM handler. It keeps any other handler.

    While a Trainer runs, SIGTERM only asks it to stop at the next safe point. A fork never reaches such a point, so
    `terminate()` would leave it running, and leaving `with Pool()` would wait for ever.
    """
    _register_fork_hooks()
    token = object()
    _open_contexts.add(token)
    try:
        yield
    finally:
        _open_contexts.remove(token)


@functools.cache
def _register_fork_hooks() -> None:
    """Register the fork hooks, once. Python cannot remove them, so they do nothing outside `killable_forks`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_drop_handler)


def _block_sigterm() -> None:
    """Hold SIGTERM back during a fork, because Python forgets one that reaches the child before `_drop_handler`."""
    _forking.mask = None
    if not _open_contexts:
        return
    handler_module = getattr(signal.getsignal(signal.SIGTERM), "__module__", None) or ""
    if handler_module.startswith(("lightning.", "lit_rlhf.")):
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _unblock_sigterm() -> None:
    mask = getattr(_forking, "mask", None)
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _drop_handler() -> None:
    if getattr(_forking, "mask", None) is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock_sigterm()


def detach_from_parent() -> None:
    """Make a forked worker lead a process group that ends with its parent, and drop the settings that it inherited."""
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGUSR1):  # Lightning's handlers save checkpoints and call collectives.
        signal.signal(number, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # The reward may start processes of its own.
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork.
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent:
        import fcntl

        # The kernel kills the group when the parent's end of this pipe closes, however the parent died.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def kill_with_descendants(process: BaseProcess, parent_pid: int) -> None:
    """Kill a detached worker and all that it started. A fork of the parent has only a copy, and kills nothing."""
    if os.getpid() != parent_pid or process.pid is None:
        return
    # The process tree holds children that left the group, and the group holds orphans that left the tree.
    descendants: list[psutil.Process] = []
    with suppress(psutil.Error):
        if process.is_alive():
            descendants = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for child in descendants:
        with suppress(psutil.Error):
            child.kill()
    process.join()
