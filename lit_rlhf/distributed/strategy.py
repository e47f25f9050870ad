"""What the Trainer's strategy and precision mean for weights and optimizers, sharded ones above all."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from lit_rlhf._patches.deepspeed import expose_ninja, using_zero_optimizer
from lit_rlhf._patches.torch import Module, replica
from lit_rlhf.core.errors import require

_PRECISIONS_WITHOUT_FP32_WEIGHTS = ("bf16-true", "16-true", "transformer-engine", "transformer-engine-float16")
_ENGINE_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16}
_ADAM_SETTINGS = ("lr", "betas", "eps", "weight_decay")
_GATHERED_DTYPE = "lit_rlhf_gathered_dtype"


# DeepSpeed


def zero_config(trainer: Trainer | None) -> dict[str, Any]:
    """Return the ZeRO section of DeepSpeed's config. It is empty under any other strategy."""
    if trainer is None or not isinstance(trainer.strategy, DeepSpeedStrategy):
        return {}
    config = trainer.strategy.config or {}
    return config.get("zero_optimization") or {}


def zero_stage(trainer: Trainer | None) -> int:
    """Return the ZeRO stage, or 0 under any other strategy."""
    return zero_config(trainer).get("stage", 0)


def offloads_optimizer(trainer: Trainer) -> bool:
    return _offloads(trainer, "offload_optimizer")


def offloads_parameters(trainer: Trainer) -> bool:
    return _offloads(trainer, "offload_param")


def _offloads(trainer: Trainer, section: str) -> bool:
    settings = zero_config(trainer).get(section) or {}
    return settings.get("device", "none") != "none"


@contextmanager
def configured_strategy(trainer: Trainer) -> Iterator[None]:
    """Prepare a DeepSpeed strategy for one run, before its engine is built. Other strategies need nothing.

    The settings stay afterwards, because the engine does: `save_checkpoint` and `generate` use it after `fit`.
    """
    strategy = trainer.strategy
    if not isinstance(strategy, DeepSpeedStrategy):
        yield
        return
    require(zero_stage(trainer), "DeepSpeed needs a ZeRO `stage` of 1, 2 or 3 here; without ZeRO, use `strategy: ddp`.")
    strategy.exclude_frozen_parameters = True
    config = strategy.config
    assert config is not None
    # DeepSpeed uses the batch size only in its logs, and our loaders have none that it could read.
    config.setdefault("train_micro_batch_size_per_gpu", 1)
    # `for_strategy` swaps Adam for DeepSpeed's CPU optimizer, and others such as SGD offload as they are.
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    # Gradients are summed in fp32, both over micro-batches and over ranks.
    config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    config.setdefault("communication_data_type", "fp32")
    with expose_ninja(), using_zero_optimizer(strategy):
        yield


def finish_prefetch(trainer: Trainer | None) -> None:
    """Wait for the weights that ZeRO-3 is prefetching, and free them. Call it before gathering weights by hand."""
    if trainer is None or zero_stage(trainer) != 3:
        return
    optimizer = getattr(trainer.model, "optimizer", None)
    if optimizer:
        optimizer.empty_partition_cache()


def engine_dtype(trainer: Trainer) -> torch.dtype:
    """Return the dtype in which DeepSpeed holds the weights and computes."""
    return _ENGINE_DTYPES.get(trainer.precision.split("-")[0], torch.float32)


def match_engine_dtype(module: torch.nn.Module, trainer: Trainer | None) -> None:
    """Cast the whole weights to ZeRO's dtype. It needs a single one, and casts none if some were loaded sharded."""
    if trainer is None or not zero_stage(trainer):
        return
    for parameter in module.parameters():
        if parameter.is_floating_point() and not is_zero3(parameter):
            parameter.data = parameter.data.to(engine_dtype(trainer))


# Precision


def mixed_dtype(trainer: Trainer | None) -> torch.dtype | None:
    """Return the dtype of matmuls under autocast, or None without it. DeepSpeed casts the weights, and has none."""
    if trainer is None or not isinstance(trainer.precision_plugin, MixedPrecision):
        return None
    if trainer.precision.startswith("bf16"):
        return torch.bfloat16
    return torch.float16


def supports_bf16(gpu: torch.device) -> bool:
    """Return whether the card computes in bf16 itself. torch emulates it on older ones, such as the T4 and the V100."""
    with torch.cuda.device(gpu):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def best_mixed_precision(gpu: torch.device) -> Literal["bf16-mixed", "16-mixed"]:
    if supports_bf16(gpu):
        return "bf16-mixed"
    return "16-mixed"


def require_native_precision(precision: str, device: torch.device) -> None:
    """Refuse bf16 on a GPU that only emulates it."""
    if device.type == "cuda" and precision.startswith("bf16"):
        require(
            supports_bf16(device),
            f"`precision` is {precision}, but this GPU only emulates bf16, which is slow and has no fused attention. "
            "Set `precision` to 16-mixed.",
        )


def require_fp32_weights(trainer: Trainer) -> None:
    """Refuse to train weights that are kept in 16 bits only. DeepSpeed keeps an fp32 master copy in any precision."""
    require(
        trainer.precision not in _PRECISIONS_WITHOUT_FP32_WEIGHTS or zero_stage(trainer),
        f"`precision` is {trainer.precision}, which keeps the weights in 16 bits. Those round a small update away, so "
        "most weights would never move. Set `precision` to bf16-mixed (or 16-mixed on a GPU without bf16), or use a "
        "DeepSpeed strategy, which keeps fp32 master weights.",
    )


# Optimizers


def default_optimizer(trainer: Trainer, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> Optimizer:
    """Return AdamW, with a fused step where that is safe."""
    # A fused step unscales fp16 gradients itself, which is too late for clipping and for our checks.
    scales_gradients = getattr(trainer.precision_plugin, "scaler", None) is not None
    if scales_gradients or offloads_optimizer(trainer):
        return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay)
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=True)


def optimizer_class(factory: Callable | None) -> type | None:
    """Return the class that an `optimizer` option builds, if that can be told without calling it."""
    if isinstance(factory, partial):  # A factory from a config passes the class as its first argument.
        return next(filter(inspect.isclass, (factory.func, *factory.args)), None)
    if inspect.isclass(factory):
        return factory
    return None


def require_shardable_optimizer(optimizer_type: type | None, trainer: Trainer) -> None:
    """Refuse an optimizer that cannot update the weights as the strategy shards them."""
    is_from_bitsandbytes = optimizer_type is not None and optimizer_type.__module__.startswith("bitsandbytes.")
    require(
        not (is_from_bitsandbytes and isinstance(trainer.strategy, ModelParallelStrategy)),
        "bitsandbytes' optimizers cannot step FSDP2's sharded weights. Use DDP or ZeRO, or leave `optimizer` unset.",
    )


def for_strategy(trainer: Trainer, optimizer: Optimizer) -> Optimizer:
    """Return the optimizer to train with. Under optimizer offload, DeepSpeed's CPU kernel replaces torch's Adam."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not (is_adam and offloads_optimizer(trainer)):
        return optimizer
    if optimizer.defaults["amsgrad"] or optimizer.defaults["maximize"]:
        return optimizer  # DeepSpeed's kernel has neither option.
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    groups = [{key: group[key] for key in ("params", *_ADAM_SETTINGS)} for group in optimizer.param_groups]
    defaults = {key: optimizer.defaults[key] for key in _ADAM_SETTINGS}
    return DeepSpeedCPUAdam(groups, adamw_mode=optimizer.defaults["decoupled_weight_decay"], **defaults)


# Weights that ZeRO-3 or FSDP2 may have sharded
#
# On sharded weights, `full_tensor`, `assign` and `replicate` are collectives, so every rank must call them.


def is_zero3(parameter: Tensor) -> bool:
    """Return whether ZeRO-3 manages this parameter."""
    return hasattr(parameter, "ds_id")


def is_sharded(module: nn.Module) -> bool:
    return any(is_zero3(parameter) or isinstance(parameter, DTensor) for parameter in module.parameters())


def shards_weights(trainer: Trainer) -> bool:
    """Return whether the Trainer's strategy shards the weights, and not only gradients or optimizer state."""
    return zero_stage(trainer) == 3 or isinstance(trainer.strategy, ModelParallelStrategy | FSDPStrategy)


def gathered_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype to which FSDP2 casts this model's shards before it gathers them, or None for no cast."""
    return vars(module).get(_GATHERED_DTYPE)


def gather_in_fp32(model: nn.Module) -> None:
    """Have FSDP2 cast a model's 16-bit shards to fp32 as it gathers them. Call it before `shard_fully`."""
    vars(model)[_GATHERED_DTYPE] = torch.float32


def full_shape(parameter: Tensor) -> list[int]:
    """Return the shape that a parameter has when it is not sharded."""
    return list(getattr(parameter, "ds_shape", parameter.shape))


def full_tensor(parameter: Tensor) -> Tensor:
    """Return a parameter's full value, detached. It shares memory with a parameter that is not sharded."""
    if isinstance(parameter, DTensor):
        return cast(DTensor, parameter.detach()).full_tensor()
    if is_zero3(parameter):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([parameter]):
            return parameter.detach().clone()
    return parameter.detach()


def has_finite_weights(parameters: Iterable[Tensor]) -> bool:
    """Return whether this rank's shards of the parameters are all finite."""
    return all(torch.stack(shard.aminmax()).isfinite().all() for shard in _local_shards(parameters))


def weights_digest(parameters: Iterable[Tensor]) -> int:
    """Return a hash of this rank's shards of the parameters. It sums their bits, so the smallest update shows."""
    sums = []
    for shard in _local_shards(parameters):
        integer_dtype = torch.int16 if shard.itemsize == 2 else torch.int32
        sums.append(shard.view(integer_dtype).sum())
    return hash(tuple(map(int, sums)))


def _local_shards(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the part of each parameter that this rank holds, unless that part is empty."""
    for parameter in parameters:
        if isinstance(parameter, DTensor):
            shard = cast(DTensor, parameter.detach()).to_local()
        else:
            shard = getattr(parameter, "ds_tensor", parameter)
        if shard.numel():
            yield shard.detach()


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    """Set a parameter from its full value. No optimizer may hold the parameter."""
    if isinstance(parameter, DTensor):
        value = value.detach().to(parameter.dtype)
        parameter.copy_(distribute_tensor(value, parameter.device_mesh, parameter.placements))
    elif is_zero3(parameter):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([parameter], modifier_rank=0):
            parameter.copy_(value)
    else:
        parameter.copy_(value)


def replicate(
    root: Module,
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    *,
    dtype: torch.dtype | None = None,
    only_trained: bool = False,
    besides: Collection[Tensor] = frozenset(),
) -> Module:
    """Return a second tree of modules, in eval mode, with unsharded weights. Changing it leaves `root` as it is.

    Weights that are neither sharded nor converted are not copied.

    Args:
        root: The module to replicate.
        convert: A function to apply to each full weight.
        dtype: The dtype to cast floating-point shards to before they are gathered.
        only_trained: Whether to leave the frozen weights empty.
        besides: Parameters to replace by zeros that take no memory.
    """

    def unsharded(parameter: Tensor) -> nn.Parameter:
        if parameter in besides:
            zero = convert(torch.zeros((), dtype=parameter.dtype, device=parameter.device))
            return nn.Parameter(zero.expand(full_shape(parameter)), requires_grad=False)
        if only_trained and not parameter.requires_grad:
            return nn.Parameter(torch.empty(0), requires_grad=False)
        if dtype and parameter.is_floating_point():
            parameter = parameter.detach().to(dtype)
        return nn.Parameter(convert(full_tensor(parameter)), requires_grad=False)

    # The hooks of a sharded model gather its weights, which would hang a rank that runs the copy alone.
    copy = replica(root, unsharded, keep_hooks=not is_sharded(root))
    for module in copy.modules():
        classes: tuple[type[nn.Module], ...] = type(module).__mro__
        if FSDPModule in classes:  # FSDP2 gave the module a subclass of its own.
            module.__class__ = next(cls for cls in classes if not issubclass(cls, FSDPModule))
    return copy


def shard_fully(module: nn.Module, trainer: Trainer, networks: Collection[nn.Module]) -> None:
    """Shard a module over all devices with FSDP2.

    Each of the `networks` in it, and each module beside them, becomes an FSDP2 root that may be called by itself.
    """
    if isinstance(module, FSDPModule) or next(module.parameters(), None) is None:
        return
    if module in networks:
        chosen_dtype = next(filter(None, map(gathered_dtype, module.children())), None)
        _shard_root(module, trainer, mixed_dtype(trainer) or chosen_dtype)
    elif any(submodule in networks for submodule in module.modules()):
        bare = [name for name, _ in module.named_parameters(recurse=False)]
        require(not bare, f"Under FSDP2, put {bare} inside a submodule; a bare parameter would not be synchronised.")
        for child in module.children():
            shard_fully(child, trainer, networks)
    else:
        _shard_root(module, trainer, None)  # A module such as a value head stays in fp32.


def sharding_mesh(trainer: Trainer) -> DeviceMesh:
    """Return the devices over which FSDP2 shards each weight, which are all of them."""
    return init_device_mesh(trainer.strategy.root_device.type, (trainer.world_size,))


def _shard_root(module: nn.Module, trainer: Trainer, dtype: torch.dtype | None) -> None:
    """Shard a module and each of its blocks. Its weights are gathered in `dtype`, and its gradients summed in fp32."""
    mesh = sharding_mesh(trainer)
    reduce_dtype = torch.float32 if dtype else None
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
    for child in module.children():
        vars(child)[_GATHERED_DTYPE] = dtype
    for block in _blocks(module):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Return the members of a module's outermost `ModuleList`s, which are a transformer's layers."""
    if isinstance(module, nn.ModuleList):
        return [block for block in module if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    blocks = []
    for child in module.children():
        blocks += _blocks(child)
    return blocks
