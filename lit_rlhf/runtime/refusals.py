"""Refuses the parts of Lightning that cannot work with our modules, each with the reason."""

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from lit_rlhf._patches.lightning import tensor_parallel_size, use_only_data_parallelism
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.data.steps import SteppedData, stepped_data

_REFUSED_CALLBACKS: dict[type, str] = {
    callbacks.BatchSizeFinder: (
        "the size of a step defines the experiment, and micro-batches already fit the memory. `lit-rlhf plan` shows "
        "their size"
    ),
    callbacks.LearningRateFinder: (
        "it trains trial steps and then rewinds only Lightning's own state, and not the run's place in its data. "
        "Compare short runs with different values of `lr`"
    ),
    callbacks.GradientAccumulationScheduler: "`accumulate_grad_batches` does not change a step's size",
    callbacks.BaseFinetuning: (
        "a checkpoint leaves out frozen weights, so the weights that train cannot change during a run. Use "
        "`lr_multipliers` or `lora`"
    ),
    callbacks.ModelPruning: (
        "it replaces each weight by a mask and a hook, which the sampler, the packed pass and an export bypass"
    ),
    callbacks.StochasticWeightAveraging: (
        "it copies the module before its networks are loaded, and replaces the schedule by one that counts epochs. Use "
        "`WeightAveraging` or `EMAWeightAveraging`"
    ),
}


def require_usable_parts(trainer: Trainer, module: LightningModule) -> None:
    """Refuse a callback, strategy or optimizer that cannot work.

    Call it before any callback's `setup`, where some of them would fail with an error that blames the module.
    """
    if trainer.state.fn == "fit":
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for refused_class, reason in _REFUSED_CALLBACKS.items():
                if isinstance(callback, refused_class):
                    name = type(module).__name__
                    raise UsageError(f"`{type(callback).__name__}` does not work with {name}: {reason}.")
    require(not isinstance(trainer.strategy, FSDPStrategy), "For FSDP, use `ModelParallelStrategy`, which is FSDP2.")
    # For a top-level `optimizer`, LightningCLI replaces `configure_optimizers` by a partial with that keyword.
    require(
        "optimizer" not in getattr(module.configure_optimizers, "keywords", ()),
        "A top-level `optimizer` would lose parameter groups and offload: move it to `model.init_args.optimizer`.",
    )


def refuse_tensor_parallelism(trainer: Trainer) -> None:
    """Refuse a `tensor_parallel_size` above 1, and set "auto" to 1. Call it before the strategy builds its mesh."""
    strategy = trainer.strategy
    if not isinstance(strategy, ModelParallelStrategy):
        return
    size = tensor_parallel_size(strategy)
    require(
        size in ("auto", 1),
        f"`tensor_parallel_size` is {size}, but tensor parallelism is not supported. Leave it unset: FSDP2 shards the "
        "weights over all devices. To split long sequences over devices, set the module's `context_parallel_size`.",
    )
    use_only_data_parallelism(strategy)


def require_divisible_devices(trainer: Trainer, context_parallel_size: int) -> None:
    """Refuse to train on devices that do not form whole context-parallel groups. An evaluation uses smaller groups."""
    devices = trainer.num_nodes * trainer.num_devices
    require(
        devices % context_parallel_size == 0 or trainer.state.fn in ("validate", "test", "predict"),
        f"`context_parallel_size` is {context_parallel_size}, which does not divide the Trainer's {devices} device(s). "
        "Change it, or the Trainer's `devices`.",
    )


def require_whole_epochs(trainer: Trainer, data: SteppedData) -> None:
    """Refuse a `limit_train_batches` that would leave out part of an epoch."""
    limit = trainer.limit_train_batches
    whole_epoch = 1  # A float limit is a fraction of the epoch, and an int limit is a number of batches.
    if isinstance(limit, int):
        whole_epoch = data.steps_per_epoch() * trainer.accumulate_grad_batches
    require(
        limit >= whole_epoch or trainer.fast_dev_run,  # type: ignore[attr-defined]
        "`limit_train_batches` would cut an epoch short; shorten the run with `max_steps` or `max_epochs`.",
    )


def require_no_training_as_a_child(trainer: Trainer, module: LightningModule, *, is_loaded: bool) -> None:
    """Refuse to train our module as the child of another one. Once it is loaded, it may generate text for that one."""
    name = type(module).__name__
    require(
        trainer.state.fn != "fit" or (is_loaded and not stepped_data(trainer)),
        f"{type(trainer.lightning_module).__name__} holds a {name} as a child, but the Trainer calls only the hooks of "
        f"the outer module. Subclass it, as in `class MyModule({name})`, and pass that to `trainer.fit`. To use a "
        f"{name} only for `generate`, call its `configure_model()` first.",
    )
