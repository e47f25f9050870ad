"""Makes a resumed run go on in the Weights & Biases run that its checkpoint came from."""

import inspect
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints import files
from lit_rlhf.errors import UsageError


class WandbRun(Callback):
    def __init__(self) -> None:
        self._id: str | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        logger = _wandb_logger(trainer)
        self._id = logger.version if logger else None

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id} if self._id else {}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = _saved_id(checkpoint)
        if trainer.state.fn == "fit" and saved and self._id not in (None, saved):
            rank_zero_info(f"This is W&B run {self._id}. To continue the checkpoint's, give the logger `id={saved!r}`.")


def rejoin_wandb_run(trainer: Trainer) -> None:
    """For `configure_callbacks`: Lightning starts the W&B run before `setup`, and reads the checkpoint after it."""
    logger = _wandb_logger(trainer)
    path = _checkpoint_path() if logger and logger.version is None and trainer.state.fn == "fit" else None
    if logger and path:
        try:
            logger._id = logger._wandb_init["id"] = _saved_id(files.read(path))
        except UsageError:  # remote, or unusable, which loading it will report
            return


def _checkpoint_path() -> Any:
    """At this point only `Trainer._run`, which is calling us, knows it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Trainer._run.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["ckpt_path"]


def _wandb_logger(trainer: Trainer) -> WandbLogger | None:
    return next((logger for logger in trainer.loggers if isinstance(logger, WandbLogger)), None)


def _saved_id(checkpoint: dict[str, Any]) -> str | None:
    return checkpoint.get("callbacks", {}).get(WandbRun.__qualname__, {}).get("id")
