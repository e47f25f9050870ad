"""Corrections that DeepSpeed, and Lightning's strategy for it, need in order to train our modules.

The functions that are not context managers change only an engine or an optimizer that was built for the run.
"""

import os
import sysconfig
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from lightning.pytorch.strategies import DeepSpeedStrategy

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def expose_ninja() -> AbstractContextManager:
    """Put Python's scripts folder on `PATH` at once, and return a context manager whose exit takes it off again.

    DeepSpeed compiles with the `ninja` that pip installed there, which is hidden unless the environment is active. The
    folder goes first, as in an active environment, because another version of ninja would compile everything again.
    """
    undo = ExitStack()
    scripts = sysconfig.get_path("scripts")
    path = os.environ.get("PATH", "")
    if scripts in path.split(os.pathsep):
        return undo
    if "PATH" in os.environ:
        undo.callback(os.environ.update, PATH=path)
    else:
        undo.callback(os.environ.pop, "PATH", None)
    os.environ["PATH"] = scripts + os.pathsep + path
    return undo


def without_shared_memory_collectives() -> AbstractContextManager:
    """Have a DeepSpeed backend that is created inside use gloo, which does the same work with nothing to compile."""
    from deepspeed.ops import __compatible_ops__

    return patch.dict(__compatible_ops__, deepspeed_shm_comm=False)


def init_distributed(strategy: DeepSpeedStrategy) -> None:
    """Create the process group and DeepSpeed's backend."""
    strategy._init_deepspeed_distributed()


class Partitioner:
    """Shards parameters for ZeRO-3 one at a time, before the engine is built.

    `zero.Init` itself takes only a whole module, whose weights must all have their final dtype already. It also
    broadcasts each weight, so that every rank would hold the whole of it.
    """

    def __init__(self, strategy: DeepSpeedStrategy) -> None:
        from deepspeed import zero

        strategy._init_config_if_needed()
        self._init = zero.Init(module=torch.nn.Module(), config_dict_or_path=strategy.config)

    def partition(self, parameter: torch.Tensor, dtype: torch.dtype) -> None:
        """Cast a parameter that is equal on all ranks, and keep only this rank's shard of it."""
        parameter.data = parameter.data.to(self._init.local_device, dtype).contiguous()
        self._init._convert_to_deepspeed_param(parameter)
        parameter.partition()  # type: ignore[attr-defined]

    def kept_in_fp32(self, module: torch.nn.Module) -> set[torch.Tensor]:
        """Return the weights that the engine will hold in fp32 because their model asks for it, such as sinks."""
        from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32

        pattern = keep_in_fp32_pattern(module, self._init.keep_in_fp32_modules, self._init.dtype)
        is_offloaded = self._init.remote_device != self._init.local_device
        if pattern is None or is_offloaded:
            return set()
        return {tensor for _, tensor, _ in tensors_to_keep_in_fp32(module, pattern)}


def gather_as_one(module: torch.nn.Module) -> None:
    """Have a built ZeRO-3 engine gather all of a module's weights once per call, however often it calls its submodules.

    DeepSpeed's own "leaf modules" do not serve: they reduce their gradients too early if their input is a keyword or
    needs no gradient.
    """
    from deepspeed.runtime.zero import register_external_parameter

    for child in module.children():
        for submodule in child.modules():
            _remove_deepspeed_hooks(submodule)
            for parameter in submodule.parameters(recurse=False):
                register_external_parameter(module, parameter)
    if _pass_input_by_position not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_pass_input_by_position, with_kwargs=True, prepend=True)


def _remove_deepspeed_hooks(module: torch.nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__module__", "").startswith("deepspeed."):
                del hooks[key]


def _pass_input_by_position(
    module: torch.nn.Module, args: tuple, kwargs: dict[str, object]
) -> tuple[tuple, dict[str, object]]:
    """Turn `hidden_states` into a positional argument.

    In backward, ZeRO-3 frees a module's weights at the gradient of a positional input, or else only at the very end.
    """
    keywords = dict(kwargs)
    if not args and "hidden_states" in keywords:
        args = (keywords.pop("hidden_states"),)
    return args, keywords


def using_zero_optimizer(strategy: DeepSpeedStrategy) -> AbstractContextManager:
    """Have ZeRO-1 use ZeRO's own optimizer, which can also sum bf16 gradients in fp32.

    For that case DeepSpeed would pick `BF16_Optimizer`, which cannot skip a step and has another checkpoint format.
    """
    return patch.object(strategy, "_setup_model_and_optimizer", partial(_setup_with_zero_optimizer, strategy))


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
    """Keep the engine from dividing the loss a second time, and from applying gradients that are not finite."""
    engine.backward = partial(engine.backward, scale_wrt_gas=False)  # Lightning has already divided the loss.
    if engine.zero_optimization_stage() < 3:
        engine.optimizer.check_grad_overflow = True  # Without this check, NaN reaches the weights.


def skip_next_step(engine: "DeepSpeedEngine") -> None:
    """Make ZeRO treat the next step as an overflow, which drops the gradients, but keep the fp16 loss scale."""
    optimizer = engine.optimizer

    def declare_overflow(has_overflow: bool = False) -> None:
        del optimizer._update_scale
        optimizer._update_scale(has_overflow)
        optimizer.overflow = True

    optimizer._update_scale = declare_overflow


def advance_cpu_adam(adam: object) -> None:
    """Bring the kernel of a resumed `DeepSpeedCPUAdam` to the saved step, by making that many updates on scratch data.

    The kernel builds `beta ** step` by one multiplication per step, and does not save it. Its fallback, `pow`, would
    round differently, so the resume would not be exact.
    """
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    if not isinstance(adam, DeepSpeedCPUAdam):
        return
    group = adam.param_groups[0]
    scratch = torch.zeros(4, 1)
    saved_step = max((int(state.get("step", 0)) for state in adam.state.values()), default=0)
    for step in range(1, saved_step + 1):
        adam.ds_opt_adam.adam_update(adam.opt_id, step, 0.0, *group["betas"], group["eps"], 0.0, True, *scratch)
