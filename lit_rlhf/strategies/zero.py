"""What Lightning's own DeepSpeed strategy needs before it trains these modules correctly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_rlhf.errors import require
from lit_rlhf.strategies.cpu_deepspeed import expose_ninja


def zero_config(trainer: Trainer | None) -> dict[str, Any]:
    """The ZeRO section of DeepSpeed's config; empty under any other strategy."""
    if trainer is None or not isinstance(trainer.strategy, DeepSpeedStrategy):
        return {}
    return _config(trainer).get("zero_optimization") or {}


def zero_stage(trainer: Trainer | None) -> int:
    return zero_config(trainer).get("stage", 0)


def offloads_optimizer(trainer: Trainer) -> bool:
    return (zero_config(trainer).get("offload_optimizer") or {}).get("device", "none") != "none"


def _config(trainer: Trainer) -> dict[str, Any]:
    return trainer.strategy.config  # type: ignore[attr-defined]


def configure_strategy(trainer: Trainer) -> None:
    """Runs before the engine is built."""
    strategy = trainer.strategy
    if not isinstance(strategy, DeepSpeedStrategy):
        return
    require(zero_stage(trainer), "DeepSpeed needs a ZeRO `stage` of 1, 2 or 3 here; without ZeRO, use `strategy: ddp`.")
    expose_ninja()
    strategy.exclude_frozen_parameters = True
    config = _config(trainer)
    config.setdefault("train_micro_batch_size_per_gpu", 1)  # only for DeepSpeed's logs, and our loaders have none
    config.setdefault("zero_force_ds_cpu_optimizer", False)  # we swap Adam for it; SGD can be offloaded as it is


def adjust_engine(trainer: Trainer) -> None:
    """Runs once the engine is built."""
    if not zero_stage(trainer):
        return
    engine: Any = trainer.model
    engine.backward = partial(engine.backward, scale_wrt_gas=False)  # Lightning has already divided the loss
    if zero_stage(trainer) < 3:
        engine.optimizer.check_grad_overflow = True  # off in bf16, where NaN would reach the weights


def settle(trainer: Trainer | None) -> None:
    """Before weights are gathered by hand: ZeRO-3 may have prefetched some, which are still on their way."""
    if trainer is not None and zero_stage(trainer) == 3 and (zero := getattr(trainer.model, "optimizer", None)):
        zero.empty_partition_cache()


def skip_next_step(trainer: Trainer) -> None:
    """Send ZeRO down its path for an overflow, which drops the gradients, but keep the fp16 loss scale."""
    optimizer: Any = trainer.model.optimizer  # type: ignore[union-attr]

    def declare_overflow(has_overflow: bool = False) -> None:
        del optimizer._update_scale
        optimizer._update_scale(has_overflow)
        optimizer.overflow = True

    optimizer._update_scale = declare_overflow


def match_engine_dtype(module: torch.nn.Module, trainer: Trainer | None) -> None:
    """ZeRO needs all weights in one dtype, and casts none itself once some were sharded while loading."""
    if trainer is not None and zero_stage(trainer):
        dtype = {"bf16": torch.bfloat16, "16": torch.float16}.get(trainer.precision.split("-")[0], torch.float32)
        for parameter in module.parameters():
            parameter.data = parameter.data.to(dtype)


@contextmanager
def sharded_loading(trainer: Trainer | None) -> Iterator[None]:
    """Under ZeRO-3, `from_pretrained` shards each layer as it builds it."""
    if trainer is None or zero_stage(trainer) < 3:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    trainer.strategy._init_config_if_needed()  # type: ignore[attr-defined]
    alive = HfDeepSpeedConfig(_config(trainer))  # transformers holds it by a weak reference
    try:
        yield
    finally:
        del alive
        unset_hf_deepspeed_config()
