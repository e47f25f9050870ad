"""Lightning's DeepSpeed strategy, extended to run on a CPU."""

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import strategies
from lightning.pytorch.accelerators import CPUAccelerator

from lit_rlhf._patches.deepspeed import init_distributed, without_shared_memory_collectives

__all__ = ["DeepSpeedStrategy"]


class DeepSpeedStrategy(strategies.DeepSpeedStrategy):
    """Takes Lightning's arguments and behaves like its class on a GPU. It also runs on a CPU, over gloo."""

    @property
    def _on_cpu(self) -> bool:
        return isinstance(self.accelerator, CPUAccelerator)

    @property
    def root_device(self) -> torch.device:
        if self._on_cpu:
            return torch.device("cpu", 0)  # DeepSpeed needs a device index.
        return super().root_device

    def setup_environment(self) -> None:
        if not self._on_cpu:
            super().setup_environment()
            return
        with without_shared_memory_collectives():
            strategies.DDPStrategy.setup_environment(self)  # Lightning's DeepSpeed class would refuse the CPU.

    def setup_distributed(self) -> None:
        if not self._on_cpu:
            super().setup_distributed()
            return
        reset_seed()
        self.set_world_ranks()
        init_distributed(self)
