"""The optimizer side of every algorithm."""

import pkgutil
from collections.abc import Mapping
from typing import Any, Literal

import torch
import transformers
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_rlhf.algorithms.checkpointed import CheckpointedModule
from lit_rlhf.checkpoints.settings import plain
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.errors import require, require_choice, require_count, require_number
from lit_rlhf.strategies.optimizers import build_optimizer
from lit_rlhf.strategies.zero import zero_stage

_SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


class OptimizedModule(CheckpointedModule):
    """One optimizer, with a schedule that counts optimizer steps.

    Args:
        lr: Learning rate of the default AdamW.
        weight_decay: Decoupled weight decay of the default AdamW.
        optimizer: Makes another optimizer from parameter groups. Its own learning rate and decay hold.
        lr_multipliers: Scales the rate of each parameter whose name contains a key; the first match holds.
        warmup_steps: Optimizer steps over which the rate rises from 0.
        lr_decay: How the rate falls to 0 over the rest of the run.
        lr_scheduler: Makes another schedule from the optimizer. It steps with every optimizer step.
    """

    def __init__(
        self,
        *,
        lr: float = 1e-6,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Literal["constant", "linear", "cosine"] = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__()
        require_number("lr", lr)
        require_number("weight_decay", weight_decay)
        require_count("warmup_steps", warmup_steps, minimum=0)
        require_choice("lr_decay", lr_decay, _SCHEDULES)
        for multiplier in (lr_multipliers or {}).values():
            require_number("lr_multipliers", multiplier)
        self._has_own_schedule = bool(warmup_steps) or lr_decay != "constant"
        require(not (lr_scheduler and self._has_own_schedule), "Set `lr_scheduler`, or `warmup_steps` and `lr_decay`.")
        # A checkpoint's hyperparameters hold a class or function as its import path.
        makers: list[Any] = [
            pkgutil.resolve_name(maker) if isinstance(maker, str) else maker for maker in (optimizer, lr_scheduler)
        ]
        for name, maker in zip(("optimizer", "lr_scheduler"), makers, strict=True):
            require(
                maker is None or callable(maker),
                f"`{name}` takes a class or a function that makes one, not an instance.",
            )
        self._make_optimizer, self._make_scheduler = makers
        self.lr, self.weight_decay, self.lr_multipliers = lr, weight_decay, dict(lr_multipliers or {})
        self.warmup_steps, self.lr_decay = warmup_steps, lr_decay
        self.optimizer_settings: list[dict[str, Any]] = []  # of each group, as configured

    def own_rates(self) -> Mapping[str, float]:
        """Learning rates that replace the optimizer's, by the start of a parameter's name."""
        return {}

    def own_clips(self) -> Mapping[str, float]:
        """Gradient norms that replace the Trainer's, by the start of a parameter's name."""
        return {}

    def vetoes_step(self) -> bool:
        """Whether to drop the gradients just accumulated. Called on every rank, which must all agree."""
        return False

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(
            self.trainer,
            self.named_parameters(),
            given=self._make_optimizer,
            lr=self.lr,
            weight_decay=self.weight_decay,
            rates=self.own_rates(),
            multipliers=self.lr_multipliers,
        )
        if self._make_optimizer:
            rank_zero_info(
                f"`optimizer` sets its own rate, {optimizer.defaults['lr']}; `lr` and `weight_decay` are not used."
            )
        keys = ("lr", "betas", "eps", "weight_decay", "momentum")
        self.optimizer_settings = [plain({k: group[k] for k in keys if k in group}) for group in optimizer.param_groups]
        if self._make_scheduler:
            scheduler = self._make_scheduler(optimizer)
            require(
                not isinstance(scheduler, ReduceLROnPlateau), "`lr_scheduler` counts steps; it cannot watch a metric."
            )
        elif self._has_own_schedule:
            steps = planned_steps(self.trainer)
            require(steps or self.lr_decay == "constant", "`lr_decay` needs the Trainer's `max_epochs` or `max_steps`.")
            scheduler = transformers.get_scheduler(_SCHEDULES[self.lr_decay], optimizer, self.warmup_steps, steps)
        else:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clips all parameters as one, and refuses a fused optimizer in mixed precision."""
        if zero_stage(self.trainer):  # DeepSpeed clips inside its step
            return
        own = self.own_clips()
        shares: dict[str | None, list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if parameter.grad is not None:
                shares.setdefault(next((prefix for prefix in own if name.startswith(prefix)), None), []).append(
                    parameter
                )
        by_value = (gradient_clip_algorithm or self.trainer.gradient_clip_algorithm) == "value"
        for prefix, parameters in shares.items():
            if prefix is not None:
                torch.nn.utils.clip_grad_norm_(parameters, own[prefix])
            elif limit := gradient_clip_val or self.trainer.gradient_clip_val:
                (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(parameters, limit)

    def run_state(self) -> dict[str, Any]:
        return super().run_state() | {"optimizer": self.optimizer_settings}
