"""Everything about a run that its memory depends on, as plain numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lit_rlhf.data.steps import Layout, Workload
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.memory.shapes import ModelShape

Sharding = Literal["none", "zero1", "zero2", "zero3", "fsdp2"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run, as the memory plan sees it. The fields without a description are the module's options.

    Attributes:
        models: The policy, and any reference, critic and teacher that hold weights of their own.
        reward_models: Each device holds these whole.
        half_precision: Whether passes compute in 16 bits.
        optimizer_bytes: The optimizer's state for each trained parameter.
        loading_bytes: The size of a weight that is converted as it is read. It is 0 if weights can stay in their file.
        can_checkpoint: Whether every model that trains supports gradient checkpointing.
        samples_locally: Whether the training devices sample, and not a server.
    """

    models: Mapping[str, ModelShape]
    hardware: Hardware
    workload: Workload = field(default_factory=Workload)
    reward_models: tuple[ModelShape, ...] = ()
    sharding: Sharding = "none"
    offloads_optimizer: bool = False
    offloads_parameters: bool = False
    half_precision: bool = False
    optimizer_bytes: float = 8
    loading_bytes: int = 0
    layout: Layout = "shared"
    can_checkpoint: bool = True
    samples_locally: bool = False
    gradient_checkpointing: bool = False
    micro_batch_tokens: int | None = None
    cache_tokens: int | None = None
    head_bytes: int = 2**30
    lockstep: bool = False
    context_parallel_size: int = 1

    @property
    def policy(self) -> ModelShape:
        return self.models["policy"]

    @property
    def parameters(self) -> int:
        """The number of parameters in all of `models`."""
        return sum(model.parameters for model in self.models.values())

    @property
    def trained(self) -> int:
        """The number of those parameters that get a gradient."""
        return sum(model.trained for model in self.models.values())

    @property
    def on_gpu(self) -> bool:
        return self.hardware.gpu_bytes is not None

    @property
    def uses_deepspeed(self) -> bool:
        return self.sharding.startswith("zero")

    @property
    def shards_weights(self) -> bool:
        return self.sharding in ("zero3", "fsdp2")

    @property
    def data_parallel_size(self) -> int:
        """The number of micro-batches that run at the same time."""
        return max(1, self.hardware.devices // self.context_parallel_size)

    @property
    def working_bytes(self) -> int:
        """The size of one number in a forward or backward pass."""
        return 2 if self.half_precision else 4
