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
from lit_rlhf.datamodules.experience import ExperienceDataModule
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import zero_stage
from lit_rlhf.experience import Experience
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.runtime.guarded_io import NON_FINITE_ADVICE, require_finite_weights

_MOST_NON_FINITE_IN_A_ROW = 25  # fp16's loss scale needs up to 16 steps to come down.


class StepGuard:
    """Skips a step whose loss or gradient is not finite, or that the module vetoes, and tracks each step's metrics."""

    def __init__(self) -> None:
        self._loss: Tensor | float = 0.0  # This is the sum over the step so far, on this rank.
        self._grad_norm: float | None = None
        self._is_round_abandoned = False
        self._is_vetoed = False
        self._is_skipped = False
        self._has_warned = False
        self._non_finite_in_a_row = 0

    def start(self) -> None:
        """Forget the loss of a step that an earlier run left unfinished."""
        self._loss = 0.0

    def see_batch(self, batch: object) -> None:
        """Note whether the batch belongs to a round whose remaining steps were vetoed."""
        self._is_round_abandoned = isinstance(batch, Experience) and batch.abandoned

    def add_loss(self, trainer: Trainer, loss: Tensor) -> None:
        """Add a micro-batch's loss to the step's."""
        loss = loss.detach().float()
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler:  # In fp16, the loss has been scaled by now.
            loss = loss / scaler.get_scale()
        self._loss = self._loss + loss

    def before_step(self, trainer: Trainer, module: PolicyModule, optimizer: Optimizer) -> None:
        """Decide whether to skip the optimizer step that is about to be made. This is a collective."""
        ranks = module.heartbeat.ranks
        loss = ranks.sum(torch.as_tensor(self._loss)) / ranks.size
        self._loss = 0.0
        veto = module.vetoes_step()
        data = getattr(trainer, "datamodule", None)
        if veto == "round" and isinstance(data, ExperienceDataModule):
            data.abandon_round()
        self._is_vetoed = bool(veto) or self._is_round_abandoned
        self._is_skipped = self._is_vetoed or not loss.isfinite()
        module.track("loss/total", torch.nan if self._is_skipped else loss)
        module.track("optimizer/lr", optimizer.param_groups[0]["lr"])
        if not zero_stage(trainer):
            self._check_gradients(optimizer)
            self._record(trainer, module)
        elif self._is_skipped:
            skip_next_step(trainer.model)

    def after_batch(self, trainer: Trainer, module: PolicyModule) -> None:
        """Under ZeRO, which checks the gradients itself, record what became of the step."""
        if zero_stage(trainer) and not is_accumulating(trainer):
            engine: Any = trainer.model
            self._is_skipped = not engine.was_step_applied()
            self._grad_norm = engine.get_global_grad_norm()
            self._record(trainer, module)

    def _check_gradients(self, optimizer: Optimizer) -> None:
        """Measure the gradient's norm, and drop the gradients if it is not finite or the step is skipped anyway."""
        parameters = []
        for group in optimizer.param_groups:
            parameters += [parameter for parameter in group["params"] if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        self._grad_norm = float(norm)
        self._is_skipped = self._is_skipped or not norm.isfinite()
        if self._is_skipped:
            for parameter in parameters:
                parameter.grad = None  # A zero would still move Adam's momentum, and decay the weights.

    def _record(self, trainer: Trainer, module: PolicyModule) -> None:
        """Track the step's outcome, and count the steps in a row that were not finite."""
        module.track("optimizer/skipped", float(self._is_skipped))
        if self._is_skipped or self._grad_norm is None:
            module.track("optimizer/grad_norm", torch.nan)
        else:
            module.track("optimizer/grad_norm", float(self._grad_norm))
        if self._is_vetoed:
            return
        if self._is_skipped:
            self._report_non_finite_step(trainer)
        else:
            self._non_finite_in_a_row = 0

    def _report_non_finite_step(self, trainer: Trainer) -> None:
        """Warn once, and stop a run that cannot recover. All ranks agree on a skip, so all come here together."""
        require_finite_weights(trainer, Ranks.of(trainer))
        self._non_finite_in_a_row += 1
        if self._non_finite_in_a_row >= _MOST_NON_FINITE_IN_A_ROW:
            raise FloatingPointError(
                f"The loss or gradient was not finite {self._non_finite_in_a_row} steps in a row. {NON_FINITE_ADVICE}"
            )
        is_expected = trainer.precision.startswith("16")  # fp16 overflows while it finds its loss scale.
        if not self._has_warned and not is_expected:
            self._has_warned = True
            rank_zero_warn(
                "A step with a non-finite loss or gradient was skipped; `optimizer/skipped` counts them. "
                + NON_FINITE_ADVICE
            )
