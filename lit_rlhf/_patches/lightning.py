"""The private parts of Lightning that we rely on, and the stack of patches that end with a run."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from inspect import currentframe
from signal import Signals
from traceback import walk_stack
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, SpikeDetection, WeightAveraging
from lightning.pytorch.core.mixins.hparams_mixin import HyperparametersMixin
from lightning.pytorch.core.saving import CHECKPOINT_PAST_HPARAMS_KEYS, _load_state
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult, _AutomaticOptimization
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.optim import Optimizer

SplitBatch = Callable[[Any], Sequence[Any]]
AroundMicroBatch = Callable[[Any, bool], AbstractContextManager]  # It gets a micro-batch, and whether that is the last.

_TEARDOWN_STACK = "_lit_rlhf_teardown_stack"


# Patches that end with a run


def teardown_stack(trainer: Trainer) -> ExitStack:
    """Return the stack on which to enter a patch that lasts until the Trainer's current run ends.

    The Trainer holds it, because some patches are needed before the module has given the Trainer any callback.
    """
    return vars(trainer).setdefault(_TEARDOWN_STACK, ExitStack())


def undo_patches(trainer: Trainer) -> None:
    """Undo everything on the Trainer's `teardown_stack`, the latest patch first."""
    stack = vars(trainer).pop(_TEARDOWN_STACK, None)
    if stack is not None:
        stack.close()


# Modules and their hyperparameters


def trainer_of(module: LightningModule) -> Trainer | None:
    """Return the module's Trainer, or None. The public property raises if there is none."""
    return module._trainer


def set_hyperparameters(module: LightningModule, values: Mapping[str, Any]) -> None:
    """Set the module's `hparams`. `save_hyperparameters` would keep, and deep-copy, the models among the arguments."""
    vars(module).update(_hparams=module._to_hparams_dict(dict(values)), _hparams_initial=dict(values))
    module._log_hyperparams = True


def set_logged_hyperparameters(owner: HyperparametersMixin, values: Mapping[str, Any]) -> None:
    """Replace the settings that loggers get from a module or a data module. Its `hparams` stay as they are."""
    vars(owner)["_hparams_initial"] = dict(values)


def instantiate(cls: type[LightningModule], checkpoint: dict, strict: bool | None, arguments: Mapping) -> Any:
    """Do what `load_from_checkpoint` does, for a checkpoint that has been read already."""
    # Lightning would take further arguments from these keys, and nobody has checked those.
    unchecked_keys = (*CHECKPOINT_PAST_HPARAMS_KEYS, cls.CHECKPOINT_HYPER_PARAMS_NAME, cls.CHECKPOINT_HYPER_PARAMS_TYPE)
    checkpoint = {key: value for key, value in checkpoint.items() if key not in unchecked_keys}
    return _load_state(cls, checkpoint, strict=strict, **arguments)


# The training loop


def is_accumulating(trainer: Trainer) -> bool:
    """Return whether more batches follow before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


def training_in_micro_batches(trainer: Trainer, split: SplitBatch, around: AroundMicroBatch) -> AbstractContextManager:
    """Have Lightning run `training_step` and backward once for each micro-batch of a batch, and average over them."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    return patch.object(loop, "_make_closure", partial(_MicroBatchClosure, loop, split, around))


class _MicroBatchClosure(Closure):
    """Replaces the closure that Lightning gives the optimizer, which makes a single forward and backward pass."""

    def __init__(
        self,
        loop: _AutomaticOptimization,
        split: SplitBatch,
        around: AroundMicroBatch,
        kwargs: OrderedDict,
        optimizer: Optimizer,
        batch_idx: int,
    ) -> None:
        backward = loop._make_backward_fn(optimizer)
        super().__init__(loop._make_step_fn(kwargs), backward, loop._make_zero_grad_fn(batch_idx, optimizer))
        self._loop = loop
        self._kwargs = kwargs
        self._micro_batches = split(kwargs["batch"])
        self._around = around

    def closure(self, *args: object, **kwargs: object) -> ClosureResult:
        losses = []
        zero_grad = self._zero_grad_fn
        for index, micro_batch in enumerate(self._micro_batches):
            is_last = index == len(self._micro_batches) - 1
            with self._around(micro_batch, is_last):
                result = Closure(partial(self._training_step, micro_batch), self._backward_fn, zero_grad).closure()
            zero_grad = None  # The later micro-batches add to the first one's gradients.
            if result.loss is not None:
                losses.append(result.loss)
        if not losses:
            return ClosureResult(None, extra=result.extra)
        return ClosureResult(torch.stack(losses).sum(0), extra=result.extra)

    def _training_step(self, micro_batch: object) -> ClosureResult:
        result = self._loop._training_step(OrderedDict(self._kwargs, batch=micro_batch))
        if result.closure_loss is None:
            return result
        return ClosureResult(result.closure_loss / len(self._micro_batches), extra=result.extra)


def tensor_parallel_size(strategy: ModelParallelStrategy) -> int | str:
    """Return the strategy's `tensor_parallel_size`, which is "auto" unless it has been set."""
    return strategy._tensor_parallel_size


def use_only_data_parallelism(strategy: ModelParallelStrategy) -> None:
    """Give the strategy's mesh a single dimension. By default, Lightning takes a node's devices as tensor-parallel."""
    strategy._tensor_parallel_size = 1
    strategy._data_parallel_size = strategy.num_nodes * strategy.num_processes


def requeue_signal(trainer: Trainer) -> Signals | None:
    """Return the signal on which Lightning requeues a SLURM job, or None if it requeues none."""
    environment = getattr(trainer.strategy, "cluster_environment", trainer._accelerator_connector.cluster_environment)
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        return environment.requeue_signal
    return None


# Resuming


def set_loop_progress(checkpoint: dict, *, epoch: int, steps_into_epoch: int, accumulation: int) -> None:
    """Rewrite a checkpoint's loop counters, so that training goes on from its last optimizer step.

    The counters that Lightning saved depend on the hook that saved them, and on the gradient accumulation at that time.
    """
    loop = checkpoint["loops"]["fit_loop"]
    step = checkpoint["global_step"]
    epochs_begun = epoch
    if steps_into_epoch > 0:
        epochs_begun += 1
    epochs = {"ready": epochs_begun, "started": epochs_begun, "processed": epoch, "completed": epoch}
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loop["epoch_loop.batch_progress"] = _batch_progress(step * accumulation, steps_into_epoch * accumulation)
    loop["epoch_loop.val_loop.batch_progress"] = _batch_progress(0, 0)
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def _batch_progress(total: int, in_this_epoch: int) -> dict[str, object]:
    stages = ("ready", "started", "processed", "completed")
    return {
        "total": dict.fromkeys(stages, total),
        "current": dict.fromkeys(stages, in_this_epoch),
        "is_last_batch": False,
    }


def start_a_new_epoch(trainer: Trainer) -> None:
    """Resume at the start of an epoch. Under `max_steps`, Lightning assumes that every resume is inside one."""
    trainer.fit_loop.restarting = False
    trainer.fit_loop.epoch_loop.restarting = False


@contextmanager
def letting_spike_detection_resume(trainer: Trainer) -> Iterator[None]:
    """Give each `SpikeDetection` the attribute `running`, by which its `load_state_dict` asks for the running mean."""
    with ExitStack() as patches:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, SpikeDetection) and "running" not in vars(callback):
                patches.enter_context(patch.object(callback, "running", callback.running_mean, create=True))
        yield


def requested_checkpoint() -> str | None:
    """Return the `ckpt_path` of the run that is starting. Before `setup`, only the frame of `Trainer._run` knows it."""
    return _local_of_caller(Trainer._run.__code__, "ckpt_path")


def requested_weights_only() -> bool | None:
    """Return the `weights_only` argument of the run that is starting."""
    return _local_of_caller(Trainer._run.__code__, "weights_only")


def incoming_checkpoint() -> str | Mapping | None:
    """Return the checkpoint that will be loaded once the module has built its networks.

    Under `load_from_checkpoint` that is its content, and under a Trainer its path.
    """
    return _local_of_caller(_load_state.__code__, "checkpoint") or requested_checkpoint()


def _local_of_caller(code: CodeType, name: str) -> Any:
    """Return a local variable of the innermost running call to `code`, or None if there is no such call."""
    for frame, _ in walk_stack(currentframe()):
        if frame.f_code is code:
            return frame.f_locals[name]
    return None


def resolving_checkpoint_names(trainer: Trainer, resolve: Callable[[object], object]) -> AbstractContextManager:
    """Have the Trainer ask `resolve` what a `ckpt_path` stands for.

    `resolve` returns a path, or None for no checkpoint, or else the name itself, which Lightning then resolves.
    """
    connector = trainer._checkpoint_connector
    return patch.object(connector, "_parse_ckpt_path", partial(_parse_ckpt_path, connector, resolve))


def is_resolving_checkpoint_names(trainer: Trainer) -> bool:
    """Return whether `resolving_checkpoint_names` is in force."""
    return "_parse_ckpt_path" in vars(trainer._checkpoint_connector)


def _parse_ckpt_path(connector: Any, resolve: Callable, state_fn: object, ckpt_path: object, **flags: bool) -> object:
    resolved = resolve(ckpt_path)
    if resolved is None and ckpt_path is not None:
        return None
    return type(connector)._parse_ckpt_path(connector, state_fn, resolved, **flags)


def averaging_functions(callback: WeightAveraging) -> list[Callable]:
    """Return the functions with which a callback averages, such as the one that holds an EMA's decay."""
    return [value for value in callback._kwargs.values() if callable(value)]


# Saving


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return what `save_checkpoint` would write, without its barrier."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def mark_saved(saver: ModelCheckpoint, trainer: Trainer, path: str) -> None:
    """Tell a callback that this step is saved, so that it does not save it again."""
    saver._last_global_step_saved = trainer.global_step
    saver._last_checkpoint_saved = saver._last_checkpoint_saved or path


def before_linking(saver: ModelCheckpoint, make_room: Callable[[str], None]) -> None:
    """Have the callback call `make_room` with a link's path, before `save_last="link"` deletes whatever is there.

    That deletion does not go through the strategy. This patch stays, because `save_on_exception` links after our
    teardown.
    """
    vars(saver)["_link_checkpoint"] = partial(_link_checkpoint, make_room, type(saver)._link_checkpoint)


def _link_checkpoint(make_room: Callable, link: Callable, trainer: Trainer, filepath: str, linkpath: str) -> None:
    if os.path.abspath(filepath) != os.path.abspath(linkpath):
        make_room(linkpath)
    link(trainer, filepath, linkpath)


# Loggers


def logged_metrics(trainer: Trainer) -> dict[str, float]:
    """Return `callback_metrics` as they stand. Reading that property may compute some, which is a collective."""
    logged = trainer._logger_connector._callback_metrics
    return {name: float(value) for name, value in logged.items() if value.numel() == 1}


def named_version(logger: Logger) -> str | None:
    """Return the folder name of the version that the user gave, if any. Reading `version` makes a logger choose one."""
    version = getattr(logger, "_version", getattr(logger, "_id", None))
    if isinstance(version, int):
        return f"version_{version}"
    return version


def has_opened_its_file(logger: CSVLogger) -> bool:
    return logger._experiment is not None


def set_wandb_id(logger: WandbLogger, run_id: str | None) -> None:
    """Choose the W&B run that a logger will start or continue, as its `id` argument does."""
    logger._id = run_id
    logger._wandb_init["id"] = run_id
