"""Decides, on all ranks alike, whether an optimizer step reaches the weights. A skipped step still counts."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_rlhf.strategies.zero import skip_next_step, zero_stage

_MOST_NON_FINITE_IN_A_ROW = 25  # fp16's loss scale needs up to 16 steps to come down
_ADVICE = "Lower `lr`, check the scale of the rewards, or use bf16 in place of fp16."


class StepGuard(Callback):
    def __init__(self) -> None:
        self._loss: Tensor | float = 0.0  # of the step so far, on this rank
        self._norm: float | None = None
        self._vetoed = self._skipped = self._warned = False
        self._non_finite_in_a_row = 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._loss = 0.0

    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)  # fp16 has scaled the loss by now
        self._loss = self._loss + loss.detach().float() / (scaler.get_scale() if scaler else 1)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        if trainer.fit_loop._should_accumulate():  # under DeepSpeed, this hook follows every micro-batch
            return
        ranks = pl_module.pace.ranks
        loss, self._loss = ranks.sum(torch.as_tensor(self._loss)) / ranks.size, 0.0
        self._vetoed = pl_module.vetoes_step()
        self._skipped = self._vetoed or not loss.isfinite()
        pl_module.track("loss/total", loss if not self._skipped else torch.nan)
        pl_module.track("optimizer/lr", optimizer.param_groups[0]["lr"])
        if zero_stage(trainer):  # ZeRO checks the gradients itself
            if self._skipped:
                skip_next_step(trainer)
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        self._norm, self._skipped = float(norm), self._skipped or not norm.isfinite()
        if self._skipped:
            for parameter in parameters:
                parameter.grad = None  # a zero would still move Adam's momentum, and decay the weights
        self._record(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if zero_stage(trainer) and not trainer.fit_loop._should_accumulate():
            engine: Any = trainer.model
            self._skipped, self._norm = not engine.was_step_applied(), engine.get_global_grad_norm()
            self._record(pl_module)

    def _record(self, module: Any) -> None:
        module.track("optimizer/skipped", float(self._skipped))
        module.track("optimizer/grad_norm", torch.nan if self._skipped or self._norm is None else float(self._norm))
        if self._vetoed:
            return
        self._non_finite_in_a_row = self._non_finite_in_a_row + 1 if self._skipped else 0
        if self._non_finite_in_a_row >= _MOST_NON_FINITE_IN_A_ROW:
            raise FloatingPointError(
                f"The loss or gradient was not finite {self._non_finite_in_a_row} steps in a row. {_ADVICE}"
            )
        if self._skipped and not self._warned and not module.trainer.precision.startswith("16"):
            self._warned = True
            rank_zero_warn(
                f"A step with a non-finite loss or gradient was skipped; `optimizer/skipped` counts them. {_ADVICE}"
            )
