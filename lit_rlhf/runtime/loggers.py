"""What Lightning's loggers need in order to keep all of a run's metrics."""

import csv
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf._patches.lightning import has_opened_its_file, requested_checkpoint, set_logged_hyperparameters
from lit_rlhf.checkpoints import storage
from lit_rlhf.checkpoints.settings import storable

_BELOW_A_METRIC = re.compile(r"((?:^|/)(?:reward/[^/]+|pass_at_\d+))/(?!reward/)")


def adapt(trainer: Trainer) -> None:
    """Runs before Lightning opens the loggers."""
    _prepare_settings(trainer)
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and trainer.local_rank == 0:  # a spawned rank does not know its global one yet
            _keep_earlier_metrics(logger, is_new_run=trainer.state.fn == "fit" and not requested_checkpoint())
        elif isinstance(logger, MLFlowLogger) and "log_metrics" not in vars(logger):
            vars(logger)["log_metrics"] = partial(_log_to_mlflow, logger, logger.log_metrics, set())
            vars(logger)["log_hyperparams"] = partial(_log_new_params, logger, logger.log_hyperparams)


def _prepare_settings(trainer: Trainer) -> None:
    """Take out the secrets. Lightning also refuses a name that the module and the data module give different values."""
    module = trainer.lightning_module
    settings = {name: value for name, value in storable(module.hparams_initial).items() if not name.startswith("_")}
    set_logged_hyperparameters(module, settings)
    if data := getattr(trainer, "datamodule", None):
        of_data = storable(data.hparams_initial).items()
        set_logged_hyperparameters(data, {f"data.{name}" if name in settings else name: each for name, each in of_data})


@rank_zero_only
def _keep_earlier_metrics(logger: CSVLogger, *, is_new_run: bool) -> None:
    """Under a version that exists already, Lightning would delete `metrics.csv`."""
    metrics = storage.as_path(logger.log_dir) / "metrics.csv"
    if has_opened_its_file(logger) or not metrics.is_file():
        return
    with metrics.open(encoding="utf-8", newline="") as file:
        columns = next(csv.reader(file), [])
    backup = storage.back_up(metrics, None)
    if is_new_run or not columns:
        rank_zero_info(f"{metrics} held the metrics of an earlier run. They are now in {backup}.")
        return
    logger.experiment.metrics_keys = sorted(columns)
    storage.restore(backup, metrics)


def _log_to_mlflow(
    logger: MLFlowLogger, log: Callable, seen: set[str], metrics: Mapping[str, float], step: int | None = None
) -> None:
    """MLflow takes no `@`. Its file store keeps each metric in a file, so no name may also be a folder."""
    renamed = {name.replace("@", "_at_"): value for name, value in metrics.items()}
    if logger.save_dir is not None:
        seen.update(renamed)
        renamed = {_not_below_a_metric(name, seen): value for name, value in renamed.items()}
    log(renamed, step)


def _not_below_a_metric(name: str, seen: set[str]) -> str:
    name = _BELOW_A_METRIC.sub(r"\1.", name)
    parent, _, leaf = name.rpartition("/")
    return f"{parent}.{leaf}" if parent in seen else name


@rank_zero_only
def _log_new_params(logger: MLFlowLogger, log: Callable, params: Mapping[str, Any]) -> None:
    """MLflow refuses to change a parameter, so a run that is continued keeps those of its start."""
    known = {name.partition("/")[0] for name in logger.experiment.get_run(logger.run_id).data.params}
    log({name: value for name, value in params.items() if name not in known})


def log_skipped_step(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Log an epoch's last step where `log_every_n_steps` passes over it, so that a short run has metrics too."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    if interval and trainer.global_step % interval and not trainer.should_stop:
        for logger in trainer.loggers:
            logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, step=trainer.global_step - 1)
