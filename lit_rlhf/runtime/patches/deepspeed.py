"""What DeepSpeed, and Lightning's strategy for it, need before they train these modules correctly."""

import os
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from lightning.pytorch.strategies import DeepSpeedStrategy

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def expose_ninja() -> None:
    """DeepSpeed compiles with the `ninja` that pip put beside Python, which an inactive environment hides.

    It goes first, as when the environment is active: another version of ninja would compile everything again.
    """
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", "")
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = scripts + os.pathsep + path


def disable_shared_memory_collectives() -> None:
    """gloo does the same work, with nothing to compile."""
    from deepspeed.ops import __compatible_ops__

    __compatible_ops__["deepspeed_shm_comm"] = False


def init_distributed(strategy: DeepSpeedStrategy) -> None:
    strategy._init_deepspeed_distributed()


@contextmanager
def shard_while_loading(strategy: DeepSpeedStrategy) -> Iterator[None]:
    """Under ZeRO-3, `from_pretrained` then shards each layer as it builds it."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    strategy._init_config_if_needed()
    alive = HfDeepSpeedConfig(strategy.config)  # transformers holds it by a weak reference
    try:
        yield
    finally:
        del alive
        unset_hf_deepspeed_config()


def gather_as_one(modules: Iterable[torch.nn.Module]) -> None:
    """ZeRO-3 then gathers all of each module's weights when it is called, however often it calls its parts, if at all.

    This is what `set_z3_leaf_modules` sets, without the seconds that importing DeepSpeed takes.
    """
    for module in modules:
        vars(module)["_z3_leaf"] = True


def correct_engine(engine: "DeepSpeedEngine") -> None:
    engine.backward = partial(engine.backward, scale_wrt_gas=False)  # Lightning has already divided the loss
    if engine.zero_optimization_stage() < 3:
        engine.optimizer.check_grad_overflow = True  # unless it is on, NaN reaches the weights


def skip_next_step(engine: "DeepSpeedEngine") -> None:
    """Send ZeRO down its path for an overflow, which drops the gradients, but keep the fp16 loss scale."""
    optimizer = engine.optimizer

    def declare_overflow(has_overflow: bool = False) -> None:
        del optimizer._update_scale
        optimizer._update_scale(has_overflow)
        optimizer.overflow = True

    optimizer._update_scale = declare_overflow


def replay_cpu_adam(adam: object) -> None:
    """Its kernel builds beta ** step by one multiplication per step, and saves none: `pow` would round differently."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    if isinstance(adam, DeepSpeedCPUAdam):
        group, scratch = adam.param_groups[0], torch.zeros(4, 1)
        for step in range(1, 1 + max((int(state.get("step", 0)) for state in adam.state.values()), default=0)):
            adam.ds_opt_adam.adam_update(adam.opt_id, step, 0.0, *group["betas"], group["eps"], 0.0, True, *scratch)
