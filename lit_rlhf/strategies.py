"""Lightning's DeepSpeed strategy, allowed on CPU."""

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import strategies
from lightning.pytorch.accelerators import CPUAccelerator

from lit_rlhf._patches.deepspeed import disable_shared_memory_collectives, init_distributed


class DeepSpeedStrategy(strategies.DeepSpeedStrategy):
    """Takes Lightning's arguments and behaves like its class on a GPU. It also runs on CPU, over gloo."""

    @property
    def _on_cpu(self) -> bool:
        return isinstance(self.accelerator, CPUAccelerator)

    @property
    def root_device(self) -> torch.device:
        return torch.device("cpu", 0) if self._on_cpu else super().root_device  # DeepSpeed needs an index

    def setup_environment(self) -> None:
        if not self._on_cpu:
            return super().setup_environment()
        disable_shared_memory_collectives()
        strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        if not self._on_cpu:
            return super().setup_distributed()
        reset_seed()
        self.set_world_ranks()
        init_distributed(self)


__all__ = ["DeepSpeedStrategy"]
