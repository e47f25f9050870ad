"""Lightning's DeepSpeed strategy, allowed on CPU."""

import os
import sysconfig

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import strategies
from lightning.pytorch.accelerators import CPUAccelerator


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
        from deepspeed.ops import __compatible_ops__

        __compatible_ops__["deepspeed_shm_comm"] = False  # gloo does the same work, with nothing to compile
        strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        if not self._on_cpu:
            return super().setup_distributed()
        reset_seed()
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def expose_ninja() -> None:
    """DeepSpeed compiles with the `ninja` that pip put beside Python, which an inactive environment hides.

    It goes first, as when the environment is active: another version of ninja would compile everything again.
    """
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", "")
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = scripts + os.pathsep + path
