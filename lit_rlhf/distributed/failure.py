"""Decides who saves after an error. The other ranks may have the same error, or may be waiting in a collective."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum

import torch.distributed as dist

from lit_rlhf._patches.torch import collectives_begun, shared_store
from lit_rlhf.distributed.ranks import Ranks

SECONDS_TO_MEET = 10.0
_SECONDS_TO_SAVE = 3600.0


class Role(Enum):
    TOGETHER = "together"  # every rank has stopped at the same point, so collectives still work
    ALONE = "alone"  # this rank saves, and may use no collective
    WAIT = "wait"  # another rank saves alone, and our exit would have the launcher kill it


@contextmanager
def after_failure(ranks: Ranks, name: str, state: object) -> Iterator[Role]:
    """Give this rank's role. Ranks meet under one `name`, and are at the same point only if their `state` is equal."""
    if ranks.size == 1:
        yield Role.TOGETHER
        return
    store = None
    role = Role.ALONE
    with suppress(RuntimeError, ValueError):  # the store ends with the process that serves it
        store = dist.PrefixStore(f"lit_rlhf/failure/{name}", shared_store())
        role = _agree_on_role(store, ranks, repr((state, collectives_begun())))
        if role is Role.WAIT:
            _wait_for(store, ["saved"], _SECONDS_TO_SAVE)
    try:
        yield role
    finally:
        if store is not None and role is Role.ALONE:
            with suppress(RuntimeError):
                store.set("saved", "")


def _agree_on_role(store: dist.Store, ranks: Ranks, state: str) -> Role:
    keys = [f"rank {rank}" for rank in range(ranks.size)]
    store.set(keys[ranks.rank], state)
    are_together = _wait_for(store, keys, SECONDS_TO_MEET) and len(set(map(store.get, keys))) == 1
    proposal = "all" if are_together else keys[ranks.rank]
    saver = store.compare_set("saver", "", proposal).decode()  # the first proposal holds for everyone
    if saver == "all":
        return Role.TOGETHER
    return Role.ALONE if saver == keys[ranks.rank] else Role.WAIT


def _wait_for(store: dist.Store, keys: list[str], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
