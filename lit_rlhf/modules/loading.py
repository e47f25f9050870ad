"""Records how a module was built, and builds it again from a checkpoint."""

import inspect
import os
from collections.abc import Collection, Mapping
from traceback import walk_stack
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.mixins import HyperparametersMixin
from torch import Tensor, nn

from lit_rlhf._patches.lightning import instantiate, set_hyperparameters
from lit_rlhf.checkpoints.settings import plain, require_stored
from lit_rlhf.checkpoints.store import locate, read_checkpoint
from lit_rlhf.checkpoints.trust import require_allowed
from lit_rlhf.core.options import constructor_arguments
from lit_rlhf.models.lora import from_peft_config


def record_hyperparameters(module: LightningModule) -> None:
    """During `__init__`, set `hparams` to LightningCLI's settings, or else to the arguments that the user passed."""
    arguments = _settings_from_cli() or constructor_arguments(module)
    set_hyperparameters(module, _as_stored(arguments))


def _as_stored(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: plain(from_peft_config(value)) for name, value in arguments.items()}


def _settings_from_cli() -> Mapping[str, Any]:
    """Return the config from which LightningCLI is building a module. It is empty in any other call."""
    # `save_hyperparameters` takes that config, or else the arguments of the constructors that called `frame`.
    # Nothing called the outermost frame.
    *_, (outermost_frame, _) = walk_stack(inspect.currentframe())
    recorder = HyperparametersMixin()
    recorder.save_hyperparameters(frame=outermost_frame)
    return recorder.hparams


def load_module(
    module_class: type[LightningModule],
    path: str | os.PathLike,
    arguments: Mapping[str, object],
    strict: bool | None,
    weights_only: bool | None,
    allow: Collection[str],
    trust_remote_code: bool,
) -> Any:
    """Do the work of `load_from_checkpoint`. The caller's `arguments` replace the saved ones."""
    checkpoint = read_checkpoint(locate(path), weights_only=weights_only, trust_remote_code=trust_remote_code)
    saved = plain(checkpoint.get(module_class.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    checkpoint[module_class.CHECKPOINT_HYPER_PARAMS_KEY] = saved
    reused = {name: value for name, value in saved.items() if name not in arguments}
    require_stored(reused, module_class.__name__)
    if weights_only is not False:
        allowed = [allow] if isinstance(allow, str) else allow
        require_allowed(reused, allowed, module_class.__name__)
    module = instantiate(module_class, checkpoint, strict, arguments)
    if "_instantiator" in saved:  # A config's classes are objects now, which the next checkpoint could not store.
        set_hyperparameters(module, saved | _as_stored(arguments))
    return module


def copy_fp32_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return copies of the fp32 buffers that no checkpoint holds, before a strategy casts the module to 16 bits.

    Rotary frequencies are such buffers. In bf16 they would blur long positions.
    """
    stored = nn.Module.state_dict(module)
    copies = {}
    for name, buffer in module.named_buffers():
        if name not in stored and buffer.dtype == torch.float32:
            copies[name] = buffer.clone()
    return copies


def restore_buffers(module: nn.Module, copies: Mapping[str, Tensor]) -> None:
    """Put back what `copy_fp32_buffers` returned, on the devices where the buffers are now."""
    for name, copy in copies.items():
        owner, _, attribute = name.rpartition(".")
        device = module.get_buffer(name).device
        setattr(module.get_submodule(owner), attribute, copy.to(device))
