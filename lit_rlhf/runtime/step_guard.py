"""Decides, on all ranks alike, whether an optimizer step reaches the weights. A skipped step still counts."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_rlhf._patches.deepspeed import skip_next_step
from lit_rlhf._patches.lightning import is_accumulating
from lit_rlhf.data.experience import ExperienceDataModule
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.sharding import has_finite_weights
from lit_rlhf.distributed.strategy import zero_stage
from lit_rlhf.experience import Experience
from lit_rlhf.runtime.protocols import Algorithm

_MOST_NON_FINITE_IN_A_ROW = 25  # fp16's loss scale needs up to 16 steps to come down
_ADVICE = "Lower `lr`, check the scale of the rewards, or use bf16 in place of fp16."


def require_finite_weights(trainer: Trainer, ranks: Ranks) -> None:
    """A collective."""
    trained = (parameter for parameter in trainer.lightning_module.parameters() if parameter.requires_grad)
    if ranks.max(not has_finite_weights(trained))[0]:
        raise FloatingPointError(
            f"Some weights are NaN or infinite at optimizer step {trainer.global_step}. They were not saved, and "
            f"replaced no checkpoint. {_ADVICE}"
        )


class StepGuard:
    def __init__(self) -> None:
        self._loss: Tensor | float = 0.0  # of the step so far, on this rank
        self._norm: float | None = None
        self._abandoned = self._vetoed = self._skipped = self._warned = False
        self._non_finite_in_a_row = 0

    def start(self) -> None:
        self._loss = 0.0

    def see_batch(self, batch: object) -> None:
        self._abandoned = isinstance(batch, Experience) and batch.abandoned

    def add_loss(self, trainer: Trainer, loss: Tensor) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)  # fp16 has scaled the loss by now
        self._loss = self._loss + loss.detach().float() / (scaler.get_scale() if scaler else 1)

    def before_step(self, trainer: Trainer, module: Algorithm, optimizer: Optimizer) -> None:
        if is_accumulating(trainer):  # under DeepSpeed, this hook follows every micro-batch
            return
        ranks = module.heartbeat.ranks
        loss, self._loss = ranks.sum(torch.as_tensor(self._loss)) / ranks.size, 0.0
        veto, data = module.vetoes_step(), getattr(trainer, "datamodule", None)
        if veto == "round" and isinstance(data, ExperienceDataModule):
            data.abandon_round()
        self._vetoed = bool(veto) or self._abandoned
        self._skipped = self._vetoed or not loss.isfinite()
        module.track("loss/total", loss if not self._skipped else torch.nan)
        module.track("optimizer/lr", optimizer.param_groups[0]["lr"])
        if zero_stage(trainer):  # ZeRO checks the gradients itself
            if self._skipped:
                skip_next_step(trainer.model)
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        self._norm, self._skipped = float(norm), self._skipped or not norm.isfinite()
        if self._skipped:
            for parameter in parameters:
                parameter.grad = None  # a zero would still move Adam's momentum, and decay the weights
        self._record(trainer, module)

    def after_batch(self, trainer: Trainer, module: Algorithm) -> None:
        if zero_stage(trainer) and not is_accumulating(trainer):
            engine: Any = trainer.model
            self._skipped, self._norm = not engine.was_step_applied(), engine.get_global_grad_norm()
            self._record(trainer, module)

    def _record(self, trainer: Trainer, module: Algorithm) -> None:
        module.track("optimizer/skipped", float(self._skipped))
        module.track("optimizer/grad_norm", torch.nan if self._skipped or self._norm is None else float(self._norm))
        if self._vetoed:
            return
        if self._skipped:  # which all ranks agree on
            require_finite_weights(trainer, Ranks.of(trainer))
        self._non_finite_in_a_row = self._non_finite_in_a_row + 1 if self._skipped else 0
        if self._non_finite_in_a_row >= _MOST_NON_FINITE_IN_A_ROW:
            raise FloatingPointError(
                f"The loss or gradient was not finite {self._non_finite_in_a_row} steps in a row. {_ADVICE}"
            )
        if self._skipped and not self._warned and not trainer.precision.startswith("16"):
            self._warned = True
            rank_zero_warn(
                f"A step with a non-finite loss or gradient was skipped; `optimizer/skipped` counts them. {_ADVICE}"
            )
