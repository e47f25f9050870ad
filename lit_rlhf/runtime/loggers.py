"""Adapts Lightning's loggers, so that they keep all of a run's metrics, get no secrets, and continue a resumed run."""

import csv
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf._patches.lightning import (
    has_opened_its_file,
    requested_checkpoint,
    set_logged_hyperparameters,
    set_wandb_id,
    teardown_stack,
)
from lit_rlhf.checkpoints import files, storage
from lit_rlhf.checkpoints.settings import storable
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.redaction import command_without_secrets

WANDB_STATE_KEY = "WandbRun"  # A checkpoint stores the W&B run's id under this key, among its callbacks' states.

# This matches the start of a name such as `reward/exact/unscored`, whose parent is a metric too.
_PARENT_METRIC = re.compile(r"((?:^|/)(?:reward/[^/]+|pass_at_\d+))/(?!reward/)")
_mlflow_metric_names: WeakKeyDictionary[MLFlowLogger, set[str]] = WeakKeyDictionary()


def adapt(trainer: Trainer) -> None:
    """Prepare the loggers for a run. Call it before Lightning opens them."""
    _prepare_hyperparameters(trainer)
    for logger in trainer.loggers:
        # The local rank is used, because a spawned process does not know its global rank yet.
        if isinstance(logger, CSVLogger) and trainer.local_rank == 0:
            _keep_earlier_metrics(logger, is_new_run=trainer.state.fn == "fit" and not requested_checkpoint())
        elif isinstance(logger, MLFlowLogger):
            _patch_mlflow(trainer, logger)


def log_skipped_step(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Log an epoch's last step where `log_every_n_steps` passes over it, so that a short run has metrics too."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    if interval and trainer.global_step % interval != 0 and not trainer.should_stop:
        for logger in trainer.loggers:
            logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, step=trainer.global_step - 1)


def _prepare_hyperparameters(trainer: Trainer) -> None:
    """Take the secrets out of the logged settings, and rename the data module's where the module has the same name.

    Lightning refuses a name to which the module and the data module give different values.
    """
    module = trainer.lightning_module
    settings = {name: value for name, value in storable(module.hparams_initial).items() if not name.startswith("_")}
    set_logged_hyperparameters(module, settings)
    data = getattr(trainer, "datamodule", None)
    if not data:
        return
    data_settings = {}
    for name, value in storable(data.hparams_initial).items():
        if name in settings:
            name = f"data.{name}"
        data_settings[name] = value
    set_logged_hyperparameters(data, data_settings)


# CSV


@rank_zero_only
def _keep_earlier_metrics(logger: CSVLogger, *, is_new_run: bool) -> None:
    """Back up an existing `metrics.csv`, or have a resumed run append to it. Lightning would delete the file."""
    metrics_file = storage.as_path(logger.log_dir) / "metrics.csv"
    if has_opened_its_file(logger) or not metrics_file.is_file():
        return
    with metrics_file.open(encoding="utf-8", newline="") as file:
        columns = next(csv.reader(file), [])
    backup = storage.back_up(metrics_file, None)
    if is_new_run or not columns:
        rank_zero_info(f"{metrics_file} held the metrics of an earlier run. They are now in {backup}.")
        return
    logger.experiment.metrics_keys = sorted(columns)  # This opens the logger while the file is out of its way.
    storage.restore(backup, metrics_file)


# MLflow


def _patch_mlflow(trainer: Trainer, logger: MLFlowLogger) -> None:
    """Until the run ends, give MLflow only the metric names and parameters that it accepts."""
    log_metrics = partial(_log_mlflow_metrics, logger, logger.log_metrics)
    log_hyperparams = partial(_log_new_mlflow_params, logger, logger.log_hyperparams)
    patches = teardown_stack(trainer)
    patches.enter_context(patch.object(logger, "log_metrics", log_metrics))
    patches.enter_context(patch.object(logger, "log_hyperparams", log_hyperparams))


def _log_mlflow_metrics(
    logger: MLFlowLogger, log: Callable, metrics: Mapping[str, float], step: int | None = None
) -> None:
    """Log metrics under names that MLflow accepts.

    It takes no `@`. Its file store keeps each metric in a file, so there no metric's name may also be a folder.
    """
    renamed = {name.replace("@", "_at_"): value for name, value in metrics.items()}
    if logger.save_dir is not None:
        known_names = _mlflow_metric_names.setdefault(logger, set())
        known_names.update(renamed)
        renamed = {_beside_its_parent(name, known_names): value for name, value in renamed.items()}
    log(renamed, step)


def _beside_its_parent(name: str, known_names: set[str]) -> str:
    """Return `parent.leaf` for a name `parent/leaf` whose parent is a metric, and any other name as it is."""
    name = _PARENT_METRIC.sub(r"\1.", name)
    parent, _, leaf = name.rpartition("/")
    if parent in known_names:
        return f"{parent}.{leaf}"
    return name


@rank_zero_only
def _log_new_mlflow_params(logger: MLFlowLogger, log: Callable, params: Mapping[str, Any]) -> None:
    """Log the parameters that the run lacks. MLflow refuses to change one, so a continued run keeps its first ones."""
    logged = logger.experiment.get_run(logger.run_id).data.params
    known_names = {name.partition("/")[0] for name in logged}
    log({name: value for name, value in params.items() if name not in known_names})


# Weights & Biases


def prepare_wandb(trainer: Trainer) -> None:
    """Have a resumed run continue its checkpoint's W&B run, and keep secrets on the command line from W&B.

    Call it in `configure_callbacks`. Lightning starts the W&B run before `setup`, and reads the checkpoint after it.
    """
    logger = _wandb_logger(trainer)
    if logger is None:
        return
    path = requested_checkpoint()
    if logger.version is None and trainer.state.fn == "fit" and path:
        with suppress(UsageError):  # Loading an unusable checkpoint will report it.
            set_wandb_id(logger, _saved_wandb_id(files.outline(path)))
    redacted_command = command_without_secrets(sys.argv)
    if redacted_command != sys.argv:
        with patch.object(sys, "argv", redacted_command):
            _ = logger.experiment  # This starts the W&B run, which records the command line.


def wandb_id(trainer: Trainer) -> str | None:
    """Return the id of the Trainer's W&B run, or None without one."""
    logger = _wandb_logger(trainer)
    if logger is None:
        return None
    return logger.version


def report_other_wandb_run(current_id: str | None, checkpoint: Mapping[str, Any]) -> None:
    """Say so if the checkpoint came from another W&B run than the one that is logging."""
    saved_id = _saved_wandb_id(checkpoint)
    if saved_id and current_id not in (None, saved_id):
        rank_zero_info(
            f"This is W&B run {current_id}. To continue the checkpoint's, give the logger `id={saved_id!r}`."
        )


def _wandb_logger(trainer: Trainer) -> WandbLogger | None:
    return next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)


def _saved_wandb_id(checkpoint: Mapping[str, Any]) -> str | None:
    return checkpoint.get("callbacks", {}).get(WANDB_STATE_KEY, {}).get("id")
