"""Saves on Ctrl-C, SIGTERM and SIGUSR1, at a point that all ranks agree on; and when training ends."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.strategies.pace import Interrupted


class KeepLast(Callback):
    def __init__(self) -> None:
        self._earlier_handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        pace = pl_module.pace

        def note(number: int, frame: FrameType | None) -> None:  # no collective is safe inside a handler
            if number == pace.signal == signal.SIGINT and trainer.world_size == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait. Launchers may relay one twice.
            pace.signal = number

        numbers = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGUSR1", None), _requeue_signal(trainer)}
        self._earlier_handlers = {number: signal.signal(number, note) for number in numbers if number}

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        pl_module.pace.meet()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        try:
            if isinstance(exception, Interrupted):
                self._save_interrupted(trainer, exception)
        finally:
            self._restore_handlers()

    def _save_interrupted(self, trainer: Trainer, interrupt: Interrupted) -> None:
        saver = _keeper(trainer) or trainer.checkpoint_callback
        path = _save_last(trainer, saver) if isinstance(saver, ModelCheckpoint) else None
        where = f"resume with ckpt_path={path}" if path else "checkpointing is off, so nothing was saved"
        rank_zero_info(f"\nStopped by {interrupt.signal.name} at optimizer step {trainer.global_step}; {where}.")
        requeue = self._earlier_handlers.get(interrupt.signal)
        if interrupt.signal == _requeue_signal(trainer) and callable(requeue):
            requeue(interrupt.signal, None)  # Lightning's, which is safe now
        if not trainer.is_global_zero:
            interrupt.code = 0  # or the launcher would kill rank 0 while it closes its loggers

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        saver = _keeper(trainer)
        if saver and not trainer.fast_dev_run and saver._last_global_step_saved != trainer.global_step:  # type: ignore[attr-defined]
            _save_last(trainer, saver)
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _requeue_signal(trainer: Trainer) -> signal.Signals | None:
    environment = getattr(trainer.strategy, "cluster_environment", trainer._accelerator_connector.cluster_environment)
    return (
        environment.requeue_signal if isinstance(environment, SLURMEnvironment) and environment.auto_requeue else None
    )


def _keeper(trainer: Trainer) -> ModelCheckpoint | None:
    """The callback that keeps a `last.ckpt`."""
    savers = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    return next((saver for saver in savers if saver.save_last or saver.filename == saver.CHECKPOINT_NAME_LAST), None)


def last_path(trainer: Trainer, saver: ModelCheckpoint | None = None) -> str | None:
    saver = saver or _keeper(trainer)
    if saver is None:
        return None
    named = saver.last_model_path or (saver.filename == saver.CHECKPOINT_NAME_LAST and saver.best_model_path)
    if named and os.path.dirname(named) == saver.dirpath:
        return named
    return os.path.join(saver.dirpath or trainer.default_root_dir, saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION)


def _save_last(trainer: Trainer, saver: ModelCheckpoint) -> str:
    path = last_path(trainer, saver)
    assert path is not None
    if saver.save_last:
        saver.last_model_path = path
    trainer.save_checkpoint(path, weights_only=False)
    return path
