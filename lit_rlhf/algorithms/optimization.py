"""One optimizer, with a schedule that counts optimizer steps."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_rlhf.checkpoints.settings import plain
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.errors import require, require_choice, require_count, require_number
from lit_rlhf.strategies.optimizers import build_optimizer

Decay = Literal["constant", "linear", "cosine"]
_SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


@dataclass
class Optimization:
    """Each field is the module's option of the same name."""

    lr: float
    weight_decay: float
    optimizer: Callable | None
    lr_multipliers: dict[str, float] | None
    warmup_steps: int
    lr_decay: Decay
    lr_scheduler: Callable | None

    def __post_init__(self) -> None:
        require_number("lr", self.lr)
        require_number("weight_decay", self.weight_decay)
        require_count("warmup_steps", self.warmup_steps, minimum=0)
        require_choice("lr_decay", self.lr_decay, _SCHEDULES)
        self.lr_multipliers = dict(self.lr_multipliers or {})
        for multiplier in self.lr_multipliers.values():
            require_number("lr_multipliers", multiplier)
        require(not (self.lr_scheduler and self._has_schedule), "Set `lr_scheduler`, or `warmup_steps` and `lr_decay`.")
        self.optimizer, self.lr_scheduler = (
            _maker("optimizer", self.optimizer),
            _maker("lr_scheduler", self.lr_scheduler),
        )
        self.optimizer_settings: list[dict[str, Any]] = []  # of each parameter group, as configured

    @property
    def _has_schedule(self) -> bool:
        return bool(self.warmup_steps) or self.lr_decay != "constant"

    def configure(self, trainer: Trainer, module: nn.Module, rates: Mapping[str, float]) -> Any:
        """What `configure_optimizers` returns. `rates` replace the optimizer's, by the start of a parameter's name."""
        optimizer = build_optimizer(
            trainer,
            module.named_parameters(),
            given=self.optimizer,
            lr=self.lr,
            weight_decay=self.weight_decay,
            rates=rates,
            multipliers=self.lr_multipliers or {},
        )
        if self.optimizer:
            rank_zero_info(
                f"`optimizer` sets its own rate, {optimizer.defaults['lr']}; `lr` and `weight_decay` are not used."
            )
        keys = ("lr", "betas", "eps", "weight_decay", "momentum")
        self.optimizer_settings = [plain({k: group[k] for k in keys if k in group}) for group in optimizer.param_groups]
        if self.lr_scheduler:
            scheduler = self.lr_scheduler(optimizer)
            require(
                not isinstance(scheduler, ReduceLROnPlateau), "`lr_scheduler` counts steps; it cannot watch a metric."
            )
        elif self._has_schedule:
            steps = planned_steps(trainer)
            require(steps or self.lr_decay == "constant", "`lr_decay` needs the Trainer's `max_epochs` or `max_steps`.")
            scheduler = transformers.get_scheduler(_SCHEDULES[self.lr_decay], optimizer, self.warmup_steps, steps)
        else:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _maker(name: str, given: Callable | str | None) -> Callable | None:
    maker = pkgutil.resolve_name(given) if isinstance(given, str) else given  # a checkpoint holds its import path
    require(maker is None or callable(maker), f"`{name}` takes a class or a function that makes one, not an instance.")
    return maker


def clip_gradients(module: nn.Module, limit: float | None, *, by_value: bool, norms: Mapping[str, float]) -> None:
    """Parameters whose name starts with a key of `norms` are clipped to that norm, apart from the rest."""
    shares: dict[str | None, list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            shares.setdefault(next(filter(name.startswith, norms), None), []).append(parameter)
    for prefix, parameters in shares.items():
        if prefix is not None:
            torch.nn.utils.clip_grad_norm_(parameters, norms[prefix])
        elif limit:
            (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(parameters, limit)
