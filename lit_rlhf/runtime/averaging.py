"""Has Lightning's `WeightAveraging` average the weights that train, and no others.

By itself it would copy the whole module, round the frozen base and the reference as it averages them, and expect
them in the checkpoint.
"""

import inspect
from collections.abc import Iterable
from functools import partial
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lit_rlhf._patches.lightning import averaging_functions, teardown_stack
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.strategy import shards_weights, zero_stage
from lit_rlhf.rewards.state import settings_of
from lit_rlhf.runtime.autosave import save_at_the_end

_REDIRECTED_HOOKS = (
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_train_end",
    "on_load_checkpoint",
    "on_validation_epoch_start",
    "on_validation_epoch_end",
)
_IS_SWAPPED = "_lit_rlhf_is_swapped"  # This flag on a callback says that the average is in the module, for validation.


def adapt(trainer: Trainer, module: LightningModule) -> None:
    """Until the run ends, give the hooks of each averaging callback the trained weights in place of the module.

    The callback's own `setup` is put off until `set_up`, because the networks are not loaded yet.
    """
    for callback in _averaging_callbacks(trainer):
        name = type(callback).__name__
        require(
            not zero_stage(trainer) and not shards_weights(trainer),
            f"`{name}` needs whole weights on each rank, which DeepSpeed and FSDP2 do not keep.",
        )
        require(
            not hasattr(getattr(module, "sampler", None), "update_weights"),
            f"`{name}` swaps the weights for validation, which the `sampler`'s own copy would miss.",
        )
        patches = teardown_stack(trainer)
        patches.enter_context(patch.object(callback, "setup", _skip_setup))
        patches.enter_context(patch.object(callback, _IS_SWAPPED, False, create=True))
        for hook in _REDIRECTED_HOOKS:
            patches.enter_context(patch.object(callback, hook, partial(_call_hook, callback, hook)))


def set_up(trainer: Trainer, module: LightningModule, stage: str) -> None:
    """Run each averaging callback's own `setup`, now that the networks are loaded."""
    for callback in _averaging_callbacks(trainer):
        type(callback).setup(callback, trainer, _TrainedWeights(module), stage)


def describe_averaging(callbacks: Iterable[Callback]) -> list[str]:
    """Return each averaging callback's class with the numbers that it was given, such as an EMA's decay."""
    descriptions = []
    for callback in callbacks:
        if isinstance(callback, WeightAveraging):
            settings = dict(vars(callback))
            for function in averaging_functions(callback):
                settings |= settings_of(inspect.unwrap(function))
            numbers = [f"{name}={value}" for name, value in settings.items() if _is_setting(name, value)]
            descriptions.append(f"{type(callback).__name__}({', '.join(sorted(numbers))})")
    return descriptions


def _is_setting(name: str, value: object) -> bool:
    return not name.startswith("_") and isinstance(value, int | float)


def use_average(trainer: Trainer) -> None:
    """End a `fit` with the average in the module, also if a resumed run was complete and `on_train_end` never came."""
    if not trainer.global_step:
        return
    for callback in _averaging_callbacks(trainer):
        type(callback).on_train_end(callback, trainer, _TrainedWeights(trainer.lightning_module))


def swap_back(trainer: Trainer) -> None:
    """Undo the swap of a validation that was cut short, so that a checkpoint gets the right weights."""
    for callback in _averaging_callbacks(trainer):
        if getattr(callback, _IS_SWAPPED, False):
            callback.on_validation_epoch_end(trainer, trainer.lightning_module)


class _TrainedWeights(LightningModule):
    """A module that holds just the tensors of another one's state dict, under the same names and without copying."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__()
        self._module_device = module.device
        for name, tensor in module.state_dict(keep_vars=True).items():
            *path, leaf = name.split(".")
            owner = self._submodule_at(path)
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(leaf, tensor)
            else:
                owner.register_buffer(leaf, tensor)

    @property
    def device(self) -> torch.device:
        return self._module_device

    def _submodule_at(self, path: list[str]) -> nn.Module:
        """Return the submodule that these names lead to, and create the missing ones on the way."""
        owner: nn.Module = self
        for name in path:
            if name not in dict(owner.named_children()):
                owner.add_module(name, nn.Module())
            owner = owner.get_submodule(name)
        return owner


def _averaging_callbacks(trainer: Trainer) -> list[WeightAveraging]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if isinstance(callback, WeightAveraging)]


def _skip_setup(*args: object, **kwargs: object) -> None:
    """Stand in for a callback's `setup`, and do nothing."""


def _call_hook(callback: WeightAveraging, hook: str, trainer: Trainer, module: LightningModule, *args: object) -> None:
    if hook == "on_train_end":
        save_at_the_end(trainer)  # The average is about to replace the weights that a resume needs.
    getattr(type(callback), hook)(callback, trainer, _TrainedWeights(module), *args)
    setattr(callback, _IS_SWAPPED, hook == "on_validation_epoch_start")
