"""Reading and writing weights that ZeRO-3 or FSDP2 may have sharded. On sharded ones, every call is a collective."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from lit_rlhf.errors import require


def is_zero3(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def is_sharded(module: nn.Module) -> bool:
    return any(is_zero3(parameter) or isinstance(parameter, DTensor) for parameter in module.parameters())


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


def replicate(root: nn.Module, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> nn.Module:
    """A second tree of modules, in eval mode, over whole weights. Changing the tree leaves the first as it is.

    Weights that are neither sharded nor converted are not copied.
    """
    sharded = is_sharded(root)
    weights: dict[int, nn.Parameter] = {}
    modules: dict[int, nn.Module] = {}

    def weight(parameter: Tensor) -> nn.Parameter:
        if id(parameter) not in weights:  # tied weights stay tied
            weights[id(parameter)] = nn.Parameter(convert(full_tensor(parameter)), requires_grad=False)
        return weights[id(parameter)]

    def copy(module: nn.Module) -> nn.Module:
        if id(module) in modules:
            return modules[id(module)]
        twin = modules[id(module)] = object.__new__(_unsharded_class(module))
        state = vars(twin)
        state.update(vars(module), training=False, _buffers=dict(module._buffers))
        state["_parameters"] = {name: p if p is None else weight(p) for name, p in module._parameters.items()}
        state["_modules"] = {name: child if child is None else copy(child) for name, child in module._modules.items()}
        if sharded:  # the hooks gather shards, and would hang a rank that runs alone
            state.update({name: OrderedDict() for name, v in state.items() if "_hooks" in name and isinstance(v, dict)})
        return twin

    try:
        return copy(root)
    finally:  # `copy` refers to itself, and would keep the replica's weights until the next garbage collection
        weights.clear()
        modules.clear()


def _unsharded_class(module: nn.Module) -> Any:
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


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
    for block in _blocks(module):
        fully_shard(block, mesh=mesh)
    fully_shard(module, mesh=mesh, reshard_after_forward=True)


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return [block for block in module if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for child in module.children() for block in _blocks(child)]
