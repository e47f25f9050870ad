"""Decides which rank saves after an error. The others may have the same error, or may be waiting in a collective."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum

import torch.distributed as dist

from lit_rlhf._patches.torch import collectives_begun, shared_store
from lit_rlhf.distributed.hosts import postponing_exit
from lit_rlhf.distributed.ranks import Ranks

SECONDS_TO_MEET = 10.0
_SECONDS_TO_SAVE = 3600.0
_SECONDS_BETWEEN_CHECKS = 0.05
_SECONDS_BETWEEN_REPORTS = 1.0
_SECONDS_OF_SILENCE = 60.0  # A rank that saves alone counts as lost after this long without a report.


class Role(Enum):
    """What a rank does after an error."""

    TOGETHER = "together"  # Every rank has stopped at the same point, so collectives still work.
    ALONE = "alone"  # This rank saves, and may use no collective.
    WAIT = "wait"  # Another rank saves alone, and the launcher would kill it if this one exited first.


@contextmanager
def after_failure(ranks: Ranks, name: str, state: object) -> Iterator[Role]:
    """Agree with the other ranks on this rank's role, and yield it. A rank that waits gets it once the save is over.

    The ranks meet under one `name` in their key-value store. They are at the same point only if their `state` is equal.
    """
    if ranks.size == 1:
        yield Role.TOGETHER
        return
    store = None
    role = Role.ALONE
    with suppress(RuntimeError, ValueError):  # The store ends with the process that serves it.
        store = dist.PrefixStore(f"lit_rlhf/failure/{name}", shared_store())
        role = _agree_on_role(store, ranks, repr((state, collectives_begun())))
        if role is Role.WAIT:
            with postponing_exit():
                _wait_for_the_save(store)
    if role is not Role.ALONE:
        yield role
        return
    with postponing_exit(), _reporting_the_save(store):
        yield role


@contextmanager
def _reporting_the_save(store: dist.Store | None) -> Iterator[None]:
    """Tell the ranks that wait that this one is alive, for as long as the block lasts, and then that it has ended."""
    if store is None:
        yield
        return
    has_ended = threading.Event()

    def report() -> None:
        with suppress(RuntimeError):
            while not has_ended.wait(_SECONDS_BETWEEN_REPORTS):
                store.add("reports", 1)

    threading.Thread(target=report, name="lit_rlhf save reports", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        with suppress(RuntimeError):
            store.set("saved", "")


def _wait_for_the_save(store: dist.Store) -> None:
    """Wait until the rank that saves alone has finished, or has fallen silent, as when its launcher kills it."""
    reports = store.add("reports", 0)
    reported_at = time.monotonic()
    deadline = reported_at + _SECONDS_TO_SAVE
    while not _wait_for(store, ["saved"], _SECONDS_BETWEEN_REPORTS):
        now = time.monotonic()
        latest_reports = store.add("reports", 0)
        if latest_reports != reports:
            reports = latest_reports
            reported_at = now
        if now > deadline or now - reported_at > _SECONDS_OF_SILENCE:
            return


def _agree_on_role(store: dist.Store, ranks: Ranks, state: str) -> Role:
    """Propose that all ranks save if all arrive in the same state, or else that this one does. The first one wins."""
    keys = [f"rank {rank}" for rank in range(ranks.size)]
    own_key = keys[ranks.rank]
    store.set(own_key, state)
    proposal = own_key
    if _wait_for(store, keys, SECONDS_TO_MEET) and len({store.get(key) for key in keys}) == 1:
        proposal = "all"
    decision = store.compare_set("saver", "", proposal).decode()
    if decision == "all":
        return Role.TOGETHER
    if decision == own_key:
        return Role.ALONE
    return Role.WAIT


def _wait_for(store: dist.Store, keys: list[str], seconds: float) -> bool:
    """Return whether all the keys are set within this many seconds."""
    deadline = time.monotonic() + seconds
    while not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    return True
