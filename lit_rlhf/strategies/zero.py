"""What the Trainer's DeepSpeed settings mean for loading and reading weights."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_rlhf.errors import require
from lit_rlhf.runtime.patches.deepspeed import expose_ninja, keep_zero_optimizer, shard_while_loading


def zero_config(trainer: Trainer | None) -> dict[str, Any]:
    """The ZeRO section of DeepSpeed's config; empty under any other strategy."""
    if trainer is None or not isinstance(trainer.strategy, DeepSpeedStrategy):
        return {}
    return (trainer.strategy.config or {}).get("zero_optimization") or {}


def zero_stage(trainer: Trainer | None) -> int:
    return zero_config(trainer).get("stage", 0)


def offloads_optimizer(trainer: Trainer) -> bool:
    return (zero_config(trainer).get("offload_optimizer") or {}).get("device", "none") != "none"


def offloads_parameters(trainer: Trainer) -> bool:
    return (zero_config(trainer).get("offload_param") or {}).get("device", "none") != "none"


def configure_strategy(trainer: Trainer) -> None:
    """Runs before the engine is built."""
    strategy = trainer.strategy
    if not isinstance(strategy, DeepSpeedStrategy):
        return
    require(zero_stage(trainer), "DeepSpeed needs a ZeRO `stage` of 1, 2 or 3 here; without ZeRO, use `strategy: ddp`.")
    expose_ninja()
    strategy.exclude_frozen_parameters = True
    assert strategy.config is not None
    strategy.config.setdefault("train_micro_batch_size_per_gpu", 1)  # only for its logs, and our loaders have none
    strategy.config.setdefault("zero_force_ds_cpu_optimizer", False)  # we swap Adam for it; SGD offloads as it is
    strategy.config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")  # the sum over micro-batches
    strategy.config.setdefault("communication_data_type", "fp32")  # the sum over ranks
    keep_zero_optimizer(strategy)


def finish_prefetch(trainer: Trainer | None) -> None:
    """Before weights are gathered by hand: ZeRO-3 may have prefetched some, which are still on their way."""
    if trainer is not None and zero_stage(trainer) == 3 and (zero := getattr(trainer.model, "optimizer", None)):
        zero.empty_partition_cache()


def match_engine_dtype(module: torch.nn.Module, trainer: Trainer | None) -> None:
    """ZeRO needs all weights in one dtype, and casts none itself once some were sharded while loading."""
    if trainer is not None and zero_stage(trainer):
        dtype = {"bf16": torch.bfloat16, "16": torch.float16}.get(trainer.precision.split("-")[0], torch.float32)
        for parameter in module.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data


def sharded_loading(trainer: Trainer | None) -> AbstractContextManager:
    if trainer is not None and isinstance(trainer.strategy, DeepSpeedStrategy) and zero_stage(trainer) == 3:
        return shard_while_loading(trainer.strategy)
    return nullcontext()
