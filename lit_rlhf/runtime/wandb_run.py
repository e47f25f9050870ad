"""Makes a resumed run go on in the Weights & Biases run that its checkpoint came from."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf._patches.lightning import requested_checkpoint, set_wandb_id
from lit_rlhf.checkpoints import files
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.redaction import command_without_secrets

STATE_KEY = "WandbRun"  # among a checkpoint's callbacks


def prepare(trainer: Trainer) -> None:
    """For `configure_callbacks`: Lightning starts the W&B run before `setup`, and reads the checkpoint after it."""
    logger = _logger(trainer)
    if logger and logger.version is None and trainer.state.fn == "fit" and (path := requested_checkpoint()):
        with suppress(UsageError):  # it is unusable, which loading it will report
            set_wandb_id(logger, _saved_id(files.outline(path)))
    if logger and command_without_secrets(sys.argv) != sys.argv:
        _start_without_secrets(logger)


def _start_without_secrets(logger: WandbLogger) -> None:
    """W&B records the command line as its run starts."""
    command = sys.argv
    sys.argv = command_without_secrets(command)
    try:
        logger.experiment  # noqa: B018
    finally:
        sys.argv = command


def current_id(trainer: Trainer) -> str | None:
    return logger.version if (logger := _logger(trainer)) else None


def report_other_run(current: str | None, checkpoint: Mapping[str, Any]) -> None:
    saved = _saved_id(checkpoint)
    if saved and current not in (None, saved):
        rank_zero_info(f"This is W&B run {current}. To continue the checkpoint's, give the logger `id={saved!r}`.")


def _logger(trainer: Trainer) -> WandbLogger | None:
    return next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)


def _saved_id(checkpoint: Mapping[str, Any]) -> str | None:
    return checkpoint.get("callbacks", {}).get(STATE_KEY, {}).get("id")
