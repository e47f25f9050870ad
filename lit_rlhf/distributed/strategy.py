"""What the Trainer's strategy and precision mean for weights and optimizers."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch.optim import Optimizer

from lit_rlhf._patches.deepspeed import expose_ninja, keep_zero_optimizer, shard_while_loading
from lit_rlhf.core.errors import require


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


_WITHOUT_FP32_WEIGHTS = ("bf16-true", "16-true", "transformer-engine", "transformer-engine-float16")


def mixed_dtype(trainer: Trainer | None) -> torch.dtype | None:
    """The dtype of matmuls under autocast. None without it, as under DeepSpeed, which casts the weights themselves."""
    if trainer is None or not isinstance(trainer.precision_plugin, MixedPrecision):
        return None
    return torch.bfloat16 if trainer.precision.startswith("bf16") else torch.float16


def supports_bf16(gpu: torch.device) -> bool:
    """Whether the card computes in bf16 itself. torch emulates it on older ones, such as the T4 and the V100."""
    with torch.cuda.device(gpu):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def best_mixed_precision(gpu: torch.device) -> Literal["bf16-mixed", "16-mixed"]:
    return "bf16-mixed" if supports_bf16(gpu) else "16-mixed"


def require_native_precision(precision: str, device: torch.device) -> None:
    if device.type == "cuda" and precision.startswith("bf16"):
        require(
            supports_bf16(device),
            f"`precision` is {precision}, but this GPU only emulates bf16, which is slow and has no fused attention. "
            "Set `precision` to 16-mixed.",
        )


def require_fp32_weights(trainer: Trainer) -> None:
    """Refuse to train weights that are kept in 16 bits only. DeepSpeed keeps an fp32 master copy in any precision."""
    require(
        trainer.precision not in _WITHOUT_FP32_WEIGHTS or zero_stage(trainer),
        f"`precision` is {trainer.precision}, which keeps the weights in 16 bits. Those round a small update away, so "
        "most weights would never move. Set `precision` to bf16-mixed (or 16-mixed on a GPU without bf16), or use a "
        "DeepSpeed strategy, which keeps fp32 master weights.",
    )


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
