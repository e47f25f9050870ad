"""The private parts of Lightning that we rely on."""

import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from inspect import currentframe, getargvalues
from signal import Signals
from traceback import walk_stack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, SpikeDetection
from lightning.pytorch.core.mixins.hparams_mixin import HyperparametersMixin, _given_hyperparameters
from lightning.pytorch.core.saving import CHECKPOINT_PAST_HPARAMS_KEYS, _load_state
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult, _AutomaticOptimization
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.parsing import _get_init_args
from torch.optim import Optimizer


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


def constructor_arguments(module: LightningModule) -> Mapping[str, Any]:
    """During `__init__`: LightningCLI's settings, or else the arguments of the class that the user called."""
    if (given := _given_hyperparameters.get()) is not None:
        return given
    frames = [frame for frame, _ in walk_stack(currentframe()) if frame.f_code.co_name == "__init__"]
    own = [frame for frame in frames if any(each is module for each in frame.f_locals.values())]
    own = [frame for frame in own if _get_init_args(frame)[0] is module]
    arguments = dict(_get_init_args(own[-1])[1])
    # Lightning leaves out what the outermost constructor took as `*args`. A parent's constructor has names for those.
    outermost = getargvalues(own[-1])
    unnamed = list(outermost.locals.get(outermost.varargs or "", ()))
    for frame in reversed(own[:-1]):
        for name in frame.f_code.co_varnames[1 : frame.f_code.co_argcount]:
            if name not in arguments and unnamed and frame.f_locals.get(name) is unnamed[0]:
                arguments[name] = unnamed.pop(0)
    return arguments


def set_hyperparameters(module: LightningModule, values: Mapping[str, Any]) -> None:
    """`save_hyperparameters` would keep, and deep-copy, the models among the arguments."""
    vars(module).update(_hparams=module._to_hparams_dict(dict(values)), _hparams_initial=dict(values))
    module._log_hyperparams = True


def set_logged_hyperparameters(owner: HyperparametersMixin, values: Mapping[str, Any]) -> None:
    """Replace what loggers get of a module or a data module. Its `hparams` stay as they are."""
    vars(owner)["_hparams_initial"] = dict(values)


def instantiate(cls: type[LightningModule], checkpoint: dict, strict: bool | None, arguments: Mapping) -> Any:
    """`load_from_checkpoint`, for a checkpoint that has been read already."""
    other_arguments = (
        *CHECKPOINT_PAST_HPARAMS_KEYS,
        cls.CHECKPOINT_HYPER_PARAMS_NAME,
        cls.CHECKPOINT_HYPER_PARAMS_TYPE,
    )
    checkpoint = {key: value for key, value in checkpoint.items() if key not in other_arguments}  # none was checked
    return _load_state(cls, checkpoint, strict=strict, **arguments)


def is_accumulating(trainer: Trainer) -> bool:
    """Whether more micro-batches follow before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


Split = Callable[[Any], Sequence[Any]]
AroundPart = Callable[[Any, bool], AbstractContextManager]  # gets a part, and whether it is the batch's last


def train_in_parts(trainer: Trainer, split: Split, around: AroundPart) -> None:
    """Have Lightning run `training_step` and backward once for each part of a batch, and average over the parts."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    vars(loop)["_make_closure"] = partial(_ClosureOverParts, loop, split, around)


def train_on_whole_batches(trainer: Trainer) -> None:
    """Undo `train_in_parts`."""
    vars(trainer.fit_loop.epoch_loop.automatic_optimization).pop("_make_closure", None)


class _ClosureOverParts(Closure):
    def __init__(
        self,
        loop: _AutomaticOptimization,
        split: Split,
        around: AroundPart,
        kwargs: OrderedDict,
        optimizer: Optimizer,
        batch_idx: int,
    ) -> None:
        backward = loop._make_backward_fn(optimizer)
        super().__init__(loop._make_step_fn(kwargs), backward, loop._make_zero_grad_fn(batch_idx, optimizer))
        self._loop = loop
        self._kwargs = kwargs
        self._parts = split(kwargs["batch"])
        self._around = around

    def closure(self, *args: object, **kwargs: object) -> ClosureResult:
        losses = []
        for index, part in enumerate(self._parts):
            zero_grad = self._zero_grad_fn if index == 0 else None
            with self._around(part, index == len(self._parts) - 1):
                result = Closure(partial(self._step_on, part), self._backward_fn, zero_grad).closure()
            if result.loss is not None:
                losses.append(result.loss)
        return ClosureResult(torch.stack(losses).sum(0) if losses else None, extra=result.extra)

    def _step_on(self, part: object) -> ClosureResult:
        result = self._loop._training_step(OrderedDict(self._kwargs, batch=part))
        if result.closure_loss is None:
            return result
        return ClosureResult(result.closure_loss / len(self._parts), extra=result.extra)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return what `save_checkpoint` would write, without its barrier."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def requeue_signal(trainer: Trainer) -> Signals | None:
    """The signal on which Lightning requeues a SLURM job."""
    environment = getattr(trainer.strategy, "cluster_environment", trainer._accelerator_connector.cluster_environment)
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        return environment.requeue_signal
    return None


def set_loop_progress(checkpoint: dict, *, epoch: int, steps_into_epoch: int, accumulation: int) -> None:
    """Lightning's counters depend on the hook that saved, and on the accumulation then. These do not."""
    loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
    begun = epoch + (steps_into_epoch > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    for name, total, current in (("batch_progress", step, steps_into_epoch), ("val_loop.batch_progress", 0, 0)):
        loop[f"epoch_loop.{name}"] = {
            "total": dict.fromkeys(epochs, total * accumulation),
            "current": dict.fromkeys(epochs, current * accumulation),
            "is_last_batch": False,
        }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step


def start_a_new_epoch(trainer: Trainer) -> None:
    """Under `max_steps`, Lightning takes every resume for one inside an epoch."""
    trainer.fit_loop.restarting = trainer.fit_loop.epoch_loop.restarting = False


def requested_checkpoint() -> str | None:
    """The `ckpt_path` of the run that is starting. Before `setup`, only the frame of `Trainer._run` knows it."""
    return _argument_of_run("ckpt_path")


def requested_weights_only() -> bool | None:
    return _argument_of_run("weights_only")


def _argument_of_run(name: str) -> Any:
    frames = (frame for frame, _ in walk_stack(currentframe()) if frame.f_code is Trainer._run.__code__)
    return next((frame.f_locals[name] for frame in frames), None)


def incoming_checkpoint() -> str | Mapping | None:
    """The path, or else the content, of the checkpoint that will be loaded once the module has built its networks."""
    frames = (frame for frame, _ in walk_stack(currentframe()) if frame.f_code is _load_state.__code__)
    return next((frame.f_locals["checkpoint"] for frame in frames), None) or requested_checkpoint()


def set_wandb_id(logger: WandbLogger, run_id: str | None) -> None:
    logger._id = logger._wandb_init["id"] = run_id


def resolve_checkpoint_names(trainer: Trainer, resolve: Callable[[object], object]) -> None:
    """`resolve` turns a `ckpt_path` into a path, or into None for no checkpoint, or returns it for Lightning."""
    connector = trainer._checkpoint_connector
    vars(connector)["_parse_ckpt_path"] = partial(_parse_ckpt_path, connector, resolve)


def _parse_ckpt_path(connector: Any, resolve: Callable, state_fn: object, ckpt_path: object, **known: bool) -> object:
    resolved = resolve(ckpt_path)
    if resolved is None and ckpt_path is not None:
        return None
    return type(connector)._parse_ckpt_path(connector, state_fn, resolved, **known)


def before_linking(saver: ModelCheckpoint, make_way: Callable[[str], None]) -> None:
    """`save_last="link"` deletes whatever is where the link goes, and not through the strategy."""
    vars(saver)["_link_checkpoint"] = partial(_link_checkpoint, make_way, type(saver)._link_checkpoint)


def _link_checkpoint(make_way: Callable, link: Callable, trainer: Trainer, filepath: str, linkpath: str) -> None:
    if os.path.abspath(filepath) != os.path.abspath(linkpath):
        make_way(linkpath)
    link(trainer, filepath, linkpath)


def named_version(logger: Logger) -> str | None:
    """The folder of the version that the user named. Asking a logger for its `version` makes it choose one."""
    version = getattr(logger, "_version", getattr(logger, "_id", None))
    return f"version_{version}" if isinstance(version, int) else version


def logged_metrics(trainer: Trainer) -> dict[str, float]:
    """`callback_metrics` as they stand. Reading that property may compute some, which is a collective."""
    logged = trainer._logger_connector._callback_metrics
    return {name: float(value) for name, value in logged.items() if value.numel() == 1}


def mark_saved(saver: ModelCheckpoint, trainer: Trainer, path: str) -> None:
    """Tell a callback that this step is saved, so that it does not save it again."""
    saver._last_global_step_saved = trainer.global_step
    saver._last_checkpoint_saved = saver._last_checkpoint_saved or path


def has_opened_its_file(logger: CSVLogger) -> bool:
    return logger._experiment is not None


def let_spike_detection_resume(trainer: Trainer) -> None:
    """Its `load_state_dict` asks for the running mean by a name that it does not have."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, SpikeDetection):
            vars(callback).setdefault("running", callback.running_mean)
