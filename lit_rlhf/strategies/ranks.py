"""The few collectives that we need, which cost nothing on one process."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

T = TypeVar("T")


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
        if self.size == 1:
            return list(values)
        highest = torch.tensor(values, dtype=torch.long, device=self.device)
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        return highest.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
