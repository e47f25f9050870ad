"""Has Lightning's `WeightAveraging` average the weights that train, and no others.

By itself it would copy the whole module, round the frozen base and the reference as it averages them, and expect
them in the checkpoint.
"""

from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.sharding import shards_weights
from lit_rlhf.distributed.strategy import zero_stage
from lit_rlhf.runtime.autosave import save_at_the_end

_HOOKS = (
    *("on_train_batch_end", "on_train_epoch_end", "on_train_end", "on_load_checkpoint"),
    *("on_validation_epoch_start", "on_validation_epoch_end"),
)
_IS_SWAPPED = "_lit_rlhf_is_swapped"


class _TrainedWeights(LightningModule):
    """The tensors of a module's state dict, under the same names. They are shared, and not copied."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__()
        self._module_device = module.device
        for name, tensor in module.state_dict(keep_vars=True).items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if part not in dict(owner.named_children()):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(leaf, tensor)
            else:
                owner.register_buffer(leaf, tensor)

    @property
    def device(self) -> torch.device:
        return self._module_device


def _averagers(trainer: Trainer) -> list[WeightAveraging]:
    return [each for each in trainer.callbacks if isinstance(each, WeightAveraging)]  # type: ignore[attr-defined]


def adapt(trainer: Trainer, module: LightningModule) -> None:
    """Redirect the hooks of each such callback. Its own set-up waits until the networks are loaded."""
    for callback in _averagers(trainer):
        require(
            not zero_stage(trainer) and not shards_weights(trainer),
            f"`{type(callback).__name__}` needs whole weights on each rank, which DeepSpeed and FSDP2 do not keep.",
        )
        require(
            not hasattr(getattr(module, "sampler", None), "update_weights"),
            f"`{type(callback).__name__}` swaps the weights for validation, which the `sampler`'s own copy would miss.",
        )
        vars(callback)["setup"] = _set_up_later
        vars(callback).update({hook: partial(_call_hook, callback, hook) for hook in _HOOKS})


def set_up(trainer: Trainer, module: LightningModule, stage: str) -> None:
    for callback in _averagers(trainer):
        type(callback).setup(callback, trainer, _TrainedWeights(module), stage)


def use_average(trainer: Trainer) -> None:
    """End a `fit` with the average in place, also if the run was complete and so no training ended."""
    for callback in _averagers(trainer) if trainer.global_step else ():
        type(callback).on_train_end(callback, trainer, _TrainedWeights(trainer.lightning_module))


def swap_back(trainer: Trainer) -> None:
    """Undo the swap of a validation that was cut short, so that a checkpoint gets the right weights."""
    for callback in _averagers(trainer):
        if vars(callback).get(_IS_SWAPPED):
            callback.on_validation_epoch_end(trainer, trainer.lightning_module)


def _set_up_later(*arguments: object, **keywords: object) -> None:
    """Stand in for the callback's `setup`."""


def _call_hook(callback: WeightAveraging, hook: str, trainer: Trainer, module: LightningModule, *rest: object) -> None:
    if hook == "on_train_end":
        save_at_the_end(trainer)  # the average is about to replace the weights that a resume needs
    getattr(type(callback), hook)(callback, trainer, _TrainedWeights(module), *rest)
    vars(callback)[_IS_SWAPPED] = hook == "on_validation_epoch_start"
