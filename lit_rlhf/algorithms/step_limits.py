"""Stops steps that would take the policy too far from the one that sampled the round."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_rlhf.errors import require_number
from lit_rlhf.runtime.protocols import Veto
from lit_rlhf.strategies.ranks import Ranks


@dataclass
class StepLimits:
    early_stop_kl: float | None
    max_ratio: float | None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None:
                require_number(name, limit, positive=True)
        self.reset()

    def reset(self) -> None:
        self._sums: Tensor | None = None  # of the step so far: ratio, KL to the old policy, tokens

    def add(self, ratio: Tensor, kl: Tensor, mask: Tensor) -> None:
        sums = torch.stack([ratio, kl, torch.ones_like(ratio)]).where(mask, 0).sum(1)
        self._sums = sums if self._sums is None else self._sums + sums

    def veto(self, ranks: Ranks) -> Veto:
        sums, self._sums = self._sums, None
        if sums is None or not (self.early_stop_kl or self.max_ratio):
            return False
        totals = ranks.sum(sums)
        ratio, kl, _ = (totals / totals[2].clamp(min=1)).tolist()
        if self.early_stop_kl and kl > self.early_stop_kl:
            return "round"
        return bool(self.max_ratio and ratio > self.max_ratio)
