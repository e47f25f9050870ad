"""Reading and writing weights that ZeRO-3 or FSDP2 may have sharded. On sharded ones, every call is a collective."""

from collections.abc import Callable, Collection, Iterable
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
    return hasattr(parameter, "ds_id")


def is_sharded(module: nn.Module) -> bool:
    return any(is_zero3(parameter) or isinstance(parameter, DTensor) for parameter in module.parameters())


def shards_weights(trainer: Trainer) -> bool:
    return zero_stage(trainer) == 3 or isinstance(trainer.strategy, ModelParallelStrategy | FSDPStrategy)


def gathered_dtype(module: nn.Module) -> torch.dtype | None:
    """That to which FSDP2 casts this model's fp32 shards before it gathers them; None if it casts none."""
    return vars(module).get(_GATHERED_DTYPE)


def full_shape(parameter: Tensor) -> list[int]:
    return list(getattr(parameter, "ds_shape", parameter.shape))


def full_tensor(parameter: Tensor) -> Tensor:
    """The whole value, detached. It shares memory with a parameter that is not sharded."""
    if isinstance(parameter, DTensor):
        return cast(DTensor, parameter.detach()).full_tensor()
    if is_zero3(parameter):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([parameter]):
            return parameter.detach().clone()
    return parameter.detach()


def has_finite_weights(parameters: Iterable[Tensor]) -> bool:
    """Of this rank's shards, so it alone is no collective."""
    return all(torch.stack(shard.aminmax()).isfinite().all() for shard in _own_shards(parameters))


def weights_digest(parameters: Iterable[Tensor]) -> int:
    """Of this rank's shards too. It sums their bits, so the smallest update shows."""
    sums = [shard.view(torch.int16 if shard.itemsize == 2 else torch.int32).sum() for shard in _own_shards(parameters)]
    return hash(tuple(map(int, sums)))


def _own_shards(parameters: Iterable[Tensor]) -> Iterable[Tensor]:
    shards = (p.detach().to_local() if isinstance(p, DTensor) else getattr(p, "ds_tensor", p) for p in parameters)  # type: ignore[attr-defined]
    return (shard.detach() for shard in shards if shard.numel())


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    """Set a parameter that no optimizer holds from its whole value."""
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
    """A second tree of modules, in eval mode, over whole weights. Changing the tree leaves the first as it is.

    Weights that are neither sharded nor converted are not copied. Shards are cast to any `dtype` before they travel.
    `only_trained` leaves the frozen weights empty, and those in `besides` become zeros that take no memory.
    """

    def whole(parameter: Tensor) -> nn.Parameter:
        if parameter in besides:
            zero = convert(torch.zeros((), dtype=parameter.dtype, device=parameter.device))
            return nn.Parameter(zero.expand(full_shape(parameter)), requires_grad=False)
        if only_trained and not parameter.requires_grad:
            return nn.Parameter(torch.empty(0), requires_grad=False)
        parameter = parameter.detach().to(dtype) if dtype and parameter.is_floating_point() else parameter
        return nn.Parameter(convert(full_tensor(parameter)), requires_grad=False)

    copy = replica(root, whole, keep_hooks=not is_sharded(root))  # hooks that gather would hang a rank that runs alone
    for module in copy.modules():
        kinds: tuple[type[nn.Module], ...] = type(module).__mro__
        if FSDPModule in kinds:
            module.__class__ = next(kind for kind in kinds if not issubclass(kind, FSDPModule))
    return copy


def shard_fully(module: nn.Module, trainer: Trainer, networks: Collection[nn.Module]) -> None:
    """FSDP2 over all devices. Each network, and each module beside them, is a root that may be called by itself."""
    if isinstance(module, FSDPModule) or next(module.parameters(), None) is None:
        return
    if module not in networks and any(part in networks for part in module.modules()):
        loose = [name for name, _ in module.named_parameters(recurse=False)]
        require(not loose, f"Under FSDP2, put {loose} inside a submodule; a bare parameter would not be synchronised.")
        for child in module.children():
            shard_fully(child, trainer, networks)
        return
    mesh = init_device_mesh(trainer.strategy.root_device.type, (trainer.world_size,))
    dtype = mixed_dtype(trainer) if module in networks else None  # a value head stays in fp32
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32 if dtype else None, cast_forward_inputs=False)
    for child in module.children():
        vars(child)[_GATHERED_DTYPE] = dtype
    for block in _blocks(module):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return [block for block in module if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for child in module.children() for block in _blocks(child)]
