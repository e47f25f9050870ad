"""How the ranks talk to each other: a few collectives, and a heartbeat that spreads signals and failures."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lit_rlhf.core.errors import SamplerError, UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class PendingMax:
    values: Tensor
    work: dist.Work | None

    def is_done(self) -> bool:
        return self.work is None or self.work.is_completed()

    def result(self) -> list[int]:
        if self.work is not None:
            self.work.wait()
        return self.values.tolist()


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    device: torch.device | str = "cpu"

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        return cls(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)

    def sum(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the host."""
        if self.size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values.cpu()

    def max(self, *values: int) -> list[int]:
        return self.start_max(*values).result()

    def start_max(self, *values: int) -> PendingMax:
        highest = torch.tensor(values, dtype=torch.long, device=self.device if self.size > 1 else "cpu")
        return PendingMax(
            highest, dist.all_reduce(highest, dist.ReduceOp.MAX, async_op=True) if self.size > 1 else None
        )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """For work with no collective in it: one rank's `UsageError` is raised on all, so that none is left waiting."""
        try:
            yield
        except UsageError as error:
            self.gather(str(error))
            raise
        if message := next(filter(None, self.gather("")), None):
            raise UsageError(message)


_SECONDS_BETWEEN_SYNCS = 0.5
SECONDS_BETWEEN_WAITS = 0.25  # how often one that waits calls `on_wait`


class Interrupted(SystemExit):
    """All ranks agreed to stop on a signal, so they can still save together."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


class OtherRankFailed(RuntimeError):
    pass


class _OtherSamplerError(OtherRankFailed, SamplerError):
    pass


class Heartbeat:
    """A periodic all-reduce of each rank's status.

    Attributes:
        signal: The signal that this process got and has not yet acted on; 0 for none.
        on_progress: Is told how many completions this rank has finished, and of how many.
    """

    def __init__(self, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        self.signal = 0
        self.on_progress: Callable[[int, int], None] | None = None
        self._lockstep = self._holds_signals = False
        self._synced_at = time.monotonic()
        self._pending: PendingMax | None = None
        self._progress = 0, 0

    def on_forward(self, finished: int, total: int) -> None:
        """Called before each forward pass of sampling. Unless in lockstep, it never waits for another rank."""
        self._progress = finished, total
        if self._pending and self._pending.is_done():
            self._receive()
        if self._lockstep or time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS:
            self._synced_at = time.monotonic()
            if not self._pending:
                self._send(busy=True)
            if self._lockstep or self.ranks.size == 1:
                self._receive()
            if self.on_progress and total:
                self.on_progress(finished, total)

    def on_wait(self) -> None:
        """Called while tools or rewards work. In lockstep the others would take a message for a forward pass."""
        if not self._lockstep:
            self.on_forward(*self._progress)

    def sync(self, *, busy: bool = False) -> bool:
        """Raise on every rank if one got a signal or failed. Returns whether any is still busy."""
        self._receive()
        self._send(busy=busy)
        return self._receive()

    def _send(self, *, busy: bool) -> None:
        self._pending = self.ranks.start_max(busy, 0 if self._holds_signals else self.signal, 0)

    def _receive(self) -> bool:
        pending, self._pending = self._pending, None
        if pending is None:
            return False
        anyone_busy, number, failed = pending.result()
        self._synced_at = time.monotonic()
        if failed:
            reason = self.ranks.gather("")[failed - 1]  # our exit may kill that rank before it has printed anything
            kind = _OtherSamplerError if isinstance(reason, SamplerError) else OtherRankFailed
            raise kind(f"Rank {failed - 1} failed: {reason}")
        if number:
            raise Interrupted(number)
        return bool(anyone_busy)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """For work that the other ranks may not be doing: no collective is made, and a signal waits."""
        ranks, self.ranks = self.ranks, Ranks(device=self.ranks.device)
        pending, self._pending = self._pending, None
        try:
            with self.holding_signals():
                yield
        finally:
            self.ranks, self._pending = ranks, pending

    @contextmanager
    def holding_signals(self) -> Iterator[None]:
        before, self._holds_signals = self._holds_signals, True
        try:
            yield
        finally:
            self._holds_signals = before

    @contextmanager
    def join(self, idle_forward: Callable[[], object] | None = None) -> Iterator[None]:
        """No rank leaves before the others. With `idle_forward`, a waiting rank matches each forward of theirs."""
        self._lockstep, self._progress = idle_forward is not None, (0, 0)
        try:
            yield
        except OtherRankFailed:
            raise
        except Exception as error:
            if not self._lockstep:  # there the others may be waiting inside a forward, and only our exit frees them
                self._receive()
                self.ranks.max(0, 0, self.ranks.rank + 1)
                reason = str(error) if isinstance(error, UsageError) else traceback.format_exc()
                self.ranks.gather(SamplerError(reason) if isinstance(error, SamplerError) else reason)
            raise
        finally:
            self._lockstep = False
        while self.sync():
            if idle_forward:
                idle_forward()
