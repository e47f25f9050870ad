"""Which optimizers suit the strategy."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.optim import Optimizer

from lit_rlhf.errors import require
from lit_rlhf.strategies.zero import offloads_optimizer


def default_optimizer(trainer: Trainer, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> Optimizer:
    # A fused step unscales fp16 gradients itself, too late for clipping and for our checks.
    fused = getattr(trainer.precision_plugin, "scaler", None) is None and not offloads_optimizer(trainer)
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=fused or None)


def optimizer_class(factory: Callable | None) -> type | None:
    """Return the class that an `optimizer` option builds, if that can be told without calling it."""
    if isinstance(factory, partial):  # one from a config passes the class as its first argument
        return next(filter(inspect.isclass, (factory.func, *factory.args)), None)
    return factory if inspect.isclass(factory) else None


def require_shardable_optimizer(kind: type | None, trainer: Trainer) -> None:
    is_of_bitsandbytes = kind is not None and kind.__module__.startswith("bitsandbytes.")
    require(
        not (is_of_bitsandbytes and isinstance(trainer.strategy, ModelParallelStrategy)),
        "bitsandbytes' optimizers cannot step FSDP2's sharded weights. Use DDP or ZeRO, or leave `optimizer` unset.",
    )


def for_strategy(trainer: Trainer, optimizer: Optimizer) -> Optimizer:
    """Under optimizer offload, replace torch's Adam by DeepSpeed's kernel for the host."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not (is_adam and offloads_optimizer(trainer)):
        return optimizer
    if optimizer.defaults["amsgrad"] or optimizer.defaults["maximize"]:
        return optimizer  # DeepSpeed's kernel has neither
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    shared = ("lr", "betas", "eps", "weight_decay")
    groups = [{key: group[key] for key in ("params", *shared)} for group in optimizer.param_groups]
    defaults = {key: optimizer.defaults[key] for key in shared}
    return DeepSpeedCPUAdam(groups, adamw_mode=optimizer.defaults["decoupled_weight_decay"], **defaults)
