"""What DeepSpeed, and Lightning's strategy for it, need before they train these modules correctly."""

import os
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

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
    from transformers import PreTrainedModel
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    def initialize_if_not_loaded(model: PreTrainedModel, module: torch.nn.Module, *_: object, **__: object) -> None:
        initialize(model, module, True)  # or it would run on empty shards, where RWKV's fails

    initialize = PreTrainedModel._initialize_weights
    strategy._init_config_if_needed()
    alive = HfDeepSpeedConfig(strategy.config)  # transformers holds it by a weak reference
    try:
        with patch.object(PreTrainedModel, "_initialize_weights", initialize_if_not_loaded):
            yield
    finally:
        del alive
        unset_hf_deepspeed_config()


def gather_as_one(module: torch.nn.Module) -> None:
    """A built ZeRO-3 engine then gathers all the weights for a call, however often that calls the module's parts.

    DeepSpeed's own leaf modules reduce their gradients too early if their input is a keyword or needs no gradient.
    """
    from deepspeed.runtime.zero import register_external_parameter

    for part in (part for child in module.children() for part in child.modules()):
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("deepspeed.")]:
                del hooks[key]
        for parameter in part.parameters(recurse=False):
            register_external_parameter(module, parameter)
    if _by_position not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_by_position, with_kwargs=True, prepend=True)


def _by_position(module: torch.nn.Module, args: tuple, kwargs: dict[str, object]) -> tuple[tuple, dict[str, object]]:
    """In backward, ZeRO-3 frees a module's weights at the gradient of a positional input, or else only at the end."""
    others = dict(kwargs)
    return (others.pop("hidden_states"),) if not args and "hidden_states" in others else args, others


def keep_zero_optimizer(strategy: DeepSpeedStrategy) -> None:
    """Have ZeRO-1 use ZeRO's own optimizer, which can sum bf16 gradients in fp32 too.

    For that case DeepSpeed would pick `BF16_Optimizer`, which cannot skip a step and has another checkpoint format.
    """
    vars(strategy)["_setup_model_and_optimizer"] = partial(_setup_with_zero_optimizer, strategy)


def _setup_with_zero_optimizer(strategy: DeepSpeedStrategy, *args: Any, **kwargs: Any) -> object:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION

    check = DeepSpeedEngine._do_optimizer_sanity_check

    def check_and_choose_zero(engine: DeepSpeedEngine, optimizer: object) -> str:
        check(engine, optimizer)
        return ZERO_OPTIMIZATION

    with patch.object(DeepSpeedEngine, "_do_optimizer_sanity_check", check_and_choose_zero):
        return type(strategy)._setup_model_and_optimizer(strategy, *args, **kwargs)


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
