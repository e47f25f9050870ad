"""Gives the weights of a model that has just been loaded their dtype for the run, and shards them.

Loading leaves each weight *pending*: it is a mapped part of its file, in the stored dtype, and takes no memory until it
is read. While the adapter is added and the run decides which weights stay in 16 bits, a cast is only planned. A
`Placement` then casts or shards one weight at a time, so a rank never holds more than its share and one further weight.
No weight stays mapped during a run, because it would change, or crash the process, when its file is overwritten.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lit_rlhf._patches.allocator import trim_freed_memory
from lit_rlhf._patches.deepspeed import Partitioner
from lit_rlhf._patches.weight_files import copy_out_of_file
from lit_rlhf.distributed.strategy import (
    engine_dtype,
    full_shape,
    gather_in_fp32,
    is_zero3,
    mixed_dtype,
    shard_fully,
    sharding_mesh,
    zero_stage,
)

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_PENDING = "lit_rlhf_pending"
_LARGE_WEIGHT = 2**20  # in numbers


@dataclass
class Pending:
    """What is known of a weight that has been loaded and not yet placed.

    Attributes:
        dtype: The dtype that it will be cast to.
        fingerprint: Its part of the model's fingerprint, which was taken while the weight was whole.
    """

    dtype: torch.dtype
    fingerprint: Tensor | None = None


def mark_pending(weight: Tensor, state: Pending) -> None:
    vars(weight)[_PENDING] = state


def pending(weight: Tensor) -> Pending | None:
    return vars(weight).get(_PENDING)


def has_pending_weights(model: nn.Module) -> bool:
    return any(map(pending, model.parameters()))


def planned_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype that a weight has, or will have once it is placed."""
    return (pending(weight) or weight).dtype


def set_dtype(weight: Tensor, dtype: torch.dtype) -> None:
    """Cast a weight in place. For a pending weight, only plan the cast."""
    state = pending(weight)
    if state:
        state.dtype = dtype
    elif isinstance(weight, DTensor):  # Assigning `data` would leave its shard as it is.
        torch.utils.swap_tensors(weight, nn.Parameter(weight.detach().to(dtype), weight.requires_grad))
    else:
        weight.data = weight.data.to(dtype)


def cast_now(weights: Iterable[Tensor], *, copy: bool = True) -> None:
    """Make the planned casts of these weights, unless they are sharded already. They are then no longer pending.

    Args:
        copy: Whether a weight that needs no cast is copied out of its file.
    """
    for weight in _pending_by_size(weights):
        if is_zero3(weight) or isinstance(weight, DTensor):
            continue
        dtype = _take_planned_dtype(weight)
        if copy or dtype != weight.dtype:
            weight.data = copy_out_of_file(weight.data, dtype)
        free_copies_of(weight)


def free_copies_of(weight: Tensor) -> None:
    """Hand back the memory of a large weight's temporary copies. glibc would leave it in holes between the shards."""
    if torch.Size(full_shape(weight)).numel() >= _LARGE_WEIGHT:
        trim_freed_memory()


def _take_planned_dtype(weight: Tensor) -> torch.dtype:
    return vars(weight).pop(_PENDING).dtype


def _pending_by_size(weights: Iterable[Tensor]) -> list[Tensor]:
    """Return the pending weights, largest first. The largest is then held twice while little else is held at all."""
    distinct = dict.fromkeys(weights)  # A tied weight may be given twice.
    return sorted(filter(pending, distinct), key=lambda weight: -torch.Size(full_shape(weight)).numel())


class Placement:
    """Keeps whole weights, as one device and DDP do. The subclasses serve the other strategies."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        # Weights that are bound for a GPU wait in their file, whose pages the ranks of a host share.
        self._stays_on_host = trainer is None or trainer.strategy.root_device.type == "cpu"

    def keep_as_stored(self, model: nn.Module) -> bool:
        """Settle how a model's frozen 16-bit weights are held, or return False if its layers must cast them."""
        return False

    def shard_early(self, layer: nn.Module, name: str) -> None:
        """Shard one pending parameter while its model still loads. It stays pending."""

    def place_opened(self, model: nn.Module) -> None:
        """Place a model's weights as soon as it is opened, unless that has to wait for the run's other models."""
        cast_now(model.parameters(), copy=self._stays_on_host)

    def place_built(self, module: nn.Module) -> None:
        """Place the weights that have waited until all models had their adapters."""


class _ZeroPlacement(Placement):
    """DeepSpeed holds every weight in the dtype that it computes in."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._dtype = engine_dtype(trainer)

    def keep_as_stored(self, model: nn.Module) -> bool:
        return True

    def place_opened(self, model: nn.Module) -> None:
        for weight in _pending_by_size(model.parameters()):
            set_dtype(weight, self._dtype)
        super().place_opened(model)


class _Zero3Placement(_ZeroPlacement):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._strategy = cast(DeepSpeedStrategy, trainer.strategy)

    @cached_property
    def _partitioner(self) -> Partitioner:
        return Partitioner(self._strategy)

    def shard_early(self, layer: nn.Module, name: str) -> None:
        self._partitioner.partition(layer.get_parameter(name), self._dtype)

    def place_opened(self, model: nn.Module) -> None:
        pass

    def place_built(self, module: nn.Module) -> None:
        weights = _pending_by_size(weight for _, weight in module.named_parameters())
        if not weights:
            return
        in_fp32 = self._partitioner.kept_in_fp32(module)
        for weight in weights:
            _take_planned_dtype(weight)
            if not is_zero3(weight):
                self._partitioner.partition(weight, torch.float32 if weight in in_fp32 else self._dtype)
                free_copies_of(weight)
        for buffer in module.buffers():  # The engine moves no model that it finds sharded.
            buffer.data = buffer.data.to(self._strategy.root_device)


class FullyShardedPlacement(Placement):
    """FSDP2's weights stay pending until `shard`, because peft cannot add an adapter to a sharded layer."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._trainer = trainer

    @cached_property
    def _mesh(self) -> DeviceMesh:
        return sharding_mesh(self._trainer)

    def keep_as_stored(self, model: nn.Module) -> bool:
        """FSDP2 casts the shards as it gathers them, so no layer has to."""
        is_fp32_run = self._trainer.precision == "32-true"
        kept_dtypes = SIXTEEN_BITS if is_fp32_run else (mixed_dtype(self._trainer),)
        for weight in model.parameters():
            is_frozen_fp32 = not weight.requires_grad and planned_dtype(weight) == torch.float32
            if is_frozen_fp32 and weight.ndim > 1 and weight.dtype in kept_dtypes:
                set_dtype(weight, weight.dtype)
                if is_fp32_run:
                    gather_in_fp32(model)
        return True

    def shard_early(self, layer: nn.Module, name: str) -> None:
        whole = layer.get_parameter(name)
        sharded = nn.Parameter(self._shard_of(whole, whole.dtype), whole.requires_grad)
        vars(sharded).update(vars(whole))
        setattr(layer, name, sharded)

    def place_opened(self, model: nn.Module) -> None:
        pass

    def shard(self, module: nn.Module, networks: Collection[nn.Module]) -> None:
        """Shard a module as `shard_fully` does. Of each pending weight, a rank reads only its own rows."""
        shards = {}
        for names in _names_of_pending_weights(module):
            weight = module.get_parameter(names[0])
            dtype = _take_planned_dtype(weight)
            shard = nn.Parameter(self._shard_of(weight, dtype), weight.requires_grad)
            outline = nn.Parameter(torch.empty(weight.shape, dtype=dtype, device="meta"), weight.requires_grad)
            for name in names:
                shards[name] = shard
                path, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(path), attribute, outline)
            free_copies_of(weight)

        # Given a whole weight, `fully_shard` would move all of it to the device. On the meta device, it moves nothing.
        shard_fully(module, self._trainer, networks)
        if shards:
            nn.Module.load_state_dict(module, shards, strict=False, assign=True)

    def _shard_of(self, weight: Tensor, dtype: torch.dtype) -> DTensor:
        """Return a copy of this rank's rows of a weight, on its device and cut as FSDP2 cuts them."""
        weight = weight.detach()
        if isinstance(weight, DTensor):
            return cast(DTensor, weight.to(dtype))
        rows_per_rank = -(-len(weight) // self._mesh.size())
        start = rows_per_rank * self._mesh.get_local_rank()
        rows = weight[start : start + rows_per_rank]
        local = rows.to(self._trainer.strategy.root_device, dtype, copy=True, memory_format=torch.contiguous_format)
        stride = torch.empty(weight.shape, device="meta").stride()
        return DTensor.from_local(local, self._mesh, [Shard(0)], shape=weight.shape, stride=stride)


def _names_of_pending_weights(module: nn.Module) -> list[list[str]]:
    """Return the names of each pending weight, largest first. A tied weight has several."""
    names: dict[Tensor, list[str]] = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).append(name)
    return [names[weight] for weight in _pending_by_size(names)]


def placement_for(trainer: Trainer | None) -> Placement:
    """Return the placement that suits the Trainer's strategy."""
    if trainer is None:
        return Placement()
    if isinstance(trainer.strategy, ModelParallelStrategy):
        return FullyShardedPlacement(trainer)
    if zero_stage(trainer) == 3:
        return _Zero3Placement(trainer)
    if zero_stage(trainer):
        return _ZeroPlacement(trainer)
    return Placement(trainer)
