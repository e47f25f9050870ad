"""How the ranks talk to each other and to their devices.

This has a few collectives, a heartbeat that spreads signals and failures, and copies that keep no GPU waiting.
"""

import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lit_rlhf.core.concurrency import CallAbandoned, PoolThread
from lit_rlhf.core.errors import SamplerError, UsageError

T = TypeVar("T")
_SECONDS_BETWEEN_SYNCS = 0.5
_SECONDS_BETWEEN_KEEP_ALIVES = 60.0  # This is well within NCCL's timeout, which is 10 minutes or more by default.

# What a rank is doing. The highest of all ranks counts.
_DONE = 0
_BUSY = 1  # In lockstep, every rank must now run a forward pass.
_HELD_UP = 2  # The rank runs users' code or waits for it. This status only keeps the others from timing out.


@dataclass(frozen=True)
class Ranks:
    """A set of ranks, and the collectives among them. They cost nothing on one process.

    `Ranks.of(trainer)` is the whole world, which samples, stops and saves together.

    Attributes:
        rank: This process's place in the set.
        group: The process group of the set. None is the world.
    """

    rank: int = 0
    size: int = 1
    device: torch.device | str = "cpu"
    group: dist.ProcessGroup | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        return cls(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum over the ranks, on the host."""
        if self.size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values, group=self.group)
        return values.cpu()

    def max(self, *values: int) -> list[int]:
        """Return the largest of each value over the ranks."""
        return self.start_max(*values).result()

    def start_max(self, *values: int) -> "PendingMax":
        if self.size == 1:
            return PendingMax(torch.tensor(values, dtype=torch.long, device="cpu"), None)
        highest = torch.tensor(values, dtype=torch.long, device=self.device)
        return PendingMax(highest, dist.all_reduce(highest, dist.ReduceOp.MAX, group=self.group, async_op=True))

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise one rank's `UsageError` on all, so that none is left waiting. The block must make no collective."""
        try:
            yield
        except UsageError as error:
            self.gather(str(error))
            raise
        for message in self.gather(""):
            if message:
                raise UsageError(message)


@dataclass(frozen=True)
class PendingMax:
    """An all-reduce that has been started, and that may wait for other ranks."""

    values: Tensor
    work: dist.Work | None

    def is_done(self) -> bool:
        return self.work is None or self.work.is_completed()

    def result(self) -> list[int]:
        if self.work is not None:
            self.work.wait()
        return self.values.tolist()


class Interrupted(SystemExit):
    """All ranks have agreed to stop on a signal, so they can still save together."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


class OtherRankFailed(RuntimeError):
    """Another rank has raised an error, which the message quotes."""


class _OtherSamplerError(OtherRankFailed, SamplerError):
    pass


class Heartbeat:
    """Keeps the ranks in touch through work of unequal length, by a periodic all-reduce of each rank's status.

    NCCL ends a run in which one collective takes too long. So a rank keeps sending its status, however long its
    rewards, tools or sampler take.

    Attributes:
        signal: The signal that this process has got and not yet acted on, or 0.
        on_progress: Is told how many completions this rank has finished, and of how many.
    """

    def __init__(self, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        self.signal = 0
        self.on_progress: Callable[[int, int], None] | None = None
        self._is_in_lockstep = False
        self._holds_signals = False
        self._is_in_user_code = False
        self._synced_at = time.monotonic()
        self._pending: PendingMax | None = None

    def on_signal(self, number: int) -> None:
        """Note a signal, from its handler. Users' code that this thread is running is abandoned."""
        self.signal = number
        self._abandon_user_code_on_signal()

    @property
    def must_stop(self) -> bool:
        """Whether this rank has got a signal that the next `sync` will raise on all ranks."""
        return bool(self.signal) and not self._holds_signals

    @contextmanager
    def user_code(self) -> Iterator[None]:
        """Surround a call of a reward or a sampler on the Trainer's thread, so that a stop need not wait for it."""
        was_in_user_code = self._is_in_user_code
        with self._keeping_alive():
            try:
                self._is_in_user_code = True
                self._abandon_user_code_on_signal()
                yield
            finally:
                self._is_in_user_code = was_in_user_code

    @contextmanager
    def _keeping_alive(self) -> Iterator[None]:
        """Have another thread send this rank's status, while this one cannot. The block must make no collective."""
        if self.ranks.size == 1 or self._is_in_user_code:
            yield
            return
        has_ended = threading.Event()
        thread = PoolThread.take()
        last_sent = thread.submit(partial(_keep_alive, self.ranks, self._pending, has_ended))
        thread.give_back()
        try:
            yield
        finally:
            has_ended.set()
            self._pending = last_sent.result()

    def _abandon_user_code_on_signal(self) -> None:
        if self.must_stop and self._is_in_user_code:
            raise CallAbandoned(self.user_code)

    def on_forward(self, finished: int, total: int) -> None:
        """Send this rank's status, before a forward pass of sampling. It waits for the others only in lockstep."""
        if self._pending and self._pending.is_done():
            self._receive()
        is_due = time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS
        if not is_due and not self._is_in_lockstep:
            return
        self._synced_at = time.monotonic()
        if self._is_in_lockstep or self.ranks.size == 1:
            self.sync(busy=True)
        elif not self._pending:
            self._send(_BUSY)
        if self.on_progress and total:
            self.on_progress(finished, total)

    def on_wait(self, finished: int = 0, total: int = 0) -> None:
        """Send this rank's status while it waits. In lockstep, that status must not ask for a forward pass."""
        if not self._is_in_lockstep:
            self.on_forward(finished, total)
            return
        if self._pending and self._pending.is_done():
            self._receive()
        if not self._pending and time.monotonic() - self._synced_at > _SECONDS_BETWEEN_KEEP_ALIVES:
            self._send(_HELD_UP)

    def sync(self, *, busy: bool = False) -> bool:
        """Raise on every rank if one has got a signal or has failed. Return whether any is still busy."""
        self._receive()
        while True:
            self._send(_BUSY if busy else _DONE)
            status = self._receive()
            if status != _HELD_UP:
                return status == _BUSY

    def _send(self, status: int) -> None:
        signal_number = 0 if self._holds_signals else self.signal
        self._pending = self.ranks.start_max(status, signal_number, 0)

    def _receive(self) -> int:
        pending = self._pending
        self._pending = None
        if pending is None:
            return _DONE
        status, signal_number, failed_rank_plus_one = pending.result()
        self._synced_at = time.monotonic()
        if signal_number or failed_rank_plus_one:
            self._wait_until_all_can_stop()
        if failed_rank_plus_one:
            failed_rank = failed_rank_plus_one - 1
            reason = self.ranks.gather("")[failed_rank]  # Our exit may kill that rank before it has printed anything.
            error_class = _OtherSamplerError if isinstance(reason, SamplerError) else OtherRankFailed
            raise error_class(f"Rank {failed_rank} failed: {reason}")
        if signal_number:
            raise Interrupted(signal_number)
        return status

    def _wait_until_all_can_stop(self) -> None:
        """Wait until no rank is in users' code, because the collectives of a stop need every Trainer's thread."""
        while self.ranks.max(_DONE) == [_HELD_UP]:
            pass

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Surround work that the other ranks may not be doing. It makes no collective, and a signal waits for it."""
        ranks = self.ranks
        pending = self._pending
        self.ranks = Ranks(device=ranks.device)
        self._pending = None
        try:
            with self.holding_signals():
                yield
        finally:
            self.ranks = ranks
            self._pending = pending

    @contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Keep a signal from stopping the work in this block."""
        held_before = self._holds_signals
        self._holds_signals = True
        try:
            yield
        finally:
            self._holds_signals = held_before

    @contextmanager
    def join(self, idle_forward: Callable[[], object] | None = None) -> Iterator[None]:
        """Let no rank leave this block before the others, and raise one rank's error on all.

        With `idle_forward` the ranks are in lockstep: one that waits matches each forward pass of the others.
        """
        self._is_in_lockstep = idle_forward is not None
        try:
            yield
        except OtherRankFailed:
            raise
        except Exception as error:
            if not self._is_in_lockstep:  # There the others may wait inside a forward, and only our exit frees them.
                self._announce(error)
            raise
        finally:
            self._is_in_lockstep = False
        while self.sync():
            if idle_forward:
                idle_forward()

    def _announce(self, error: Exception) -> None:
        self._receive()
        self.ranks.max(_DONE, 0, self.ranks.rank + 1)
        self._wait_until_all_can_stop()
        if isinstance(error, SamplerError):
            self.ranks.gather(SamplerError(str(error)))
        elif isinstance(error, UsageError):
            self.ranks.gather(str(error))
        else:
            self.ranks.gather(traceback.format_exc())


def _keep_alive(ranks: Ranks, pending: PendingMax | None, has_ended: threading.Event) -> PendingMax | None:
    """Answer the other ranks' heartbeats until `has_ended` is set. Return the last one, for the Trainer's thread."""
    while not has_ended.wait(_SECONDS_BETWEEN_KEEP_ALIVES):
        if pending is not None and not pending.is_done():
            continue
        if pending is not None and any(pending.result()[1:]):  # It holds a signal or a failure.
            ranks.max(_HELD_UP)  # This answers `_wait_until_all_can_stop`.
        else:
            pending = ranks.start_max(_HELD_UP, 0, 0)
    return pending


# Copies between a rank's host and its device


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Return an array as a tensor on a device. A plain `to` would wait until a GPU has finished all earlier work."""
    tensor = torch.from_numpy(array)
    if device.type != "cpu" and torch.empty(0, device=device).is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_fetching(tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    """Start to copy tensors to the host. Return a function that waits for the copies, and not for any later work."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.cpu() for tensor in tensors]
    copies = []
    for tensor in tensors:
        pinned = torch.empty_like(tensor, device="cpu").pin_memory()
        copies.append(pinned.copy_(tensor, non_blocking=True))
    copied = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[Tensor]:
        copied.synchronize()
        return copies

    return wait
