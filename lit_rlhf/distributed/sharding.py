"""Reads and writes weights that ZeRO-3 or FSDP2 may have sharded, and shards modules with FSDP2.

On sharded weights, `full_tensor`, `assign` and `replicate` are collectives, so every rank must call them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from lit_rlhf._patches.torch import Module, replica
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.strategy import mixed_dtype, zero_stage

_GATHERED_DTYPE = "lit_rlhf_gathered_dtype"


def is_zero3(parameter: Tensor) -> bool:
    """Return whether ZeRO-3 manages this parameter."""
    return hasattr(parameter, "ds_id")


def is_sharded(module: nn.Module) -> bool:
    return any(is_zero3(parameter) or isinstance(parameter, DTensor) for parameter in module.parameters())


def shards_weights(trainer: Trainer) -> bool:
    """Return whether the Trainer's strategy shards the weights, and not only gradients or optimizer state."""
    return zero_stage(trainer) == 3 or isinstance(trainer.strategy, ModelParallelStrategy | FSDPStrategy)


def gathered_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype to which FSDP2 casts this model's fp32 shards before it gathers them, or None for no cast."""
    return vars(module).get(_GATHERED_DTYPE)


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
        _shard_root(module, trainer, mixed_dtype(trainer))
    elif any(submodule in networks for submodule in module.modules()):
        bare = [name for name, _ in module.named_parameters(recurse=False)]
        require(not bare, f"Under FSDP2, put {bare} inside a submodule; a bare parameter would not be synchronised.")
        for child in module.children():
            shard_fully(child, trainer, networks)
    else:
        _shard_root(module, trainer, None)  # A module such as a value head stays in fp32.


def _shard_root(module: nn.Module, trainer: Trainer, dtype: torch.dtype | None) -> None:
    """Shard a module and each of its blocks. Its weights are gathered in `dtype`, and its gradients summed in fp32."""
    mesh = init_device_mesh(trainer.strategy.root_device.type, (trainer.world_size,))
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
