"""The few collectives that we need, which cost nothing on one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

from lit_rlhf.errors import UsageError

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
