"""Saves on Ctrl-C, SIGTERM and SIGUSR1, at a point that all ranks agree on; and when training ends."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.data.experience import ExperienceDataModule
from lit_rlhf.runtime.patches.lightning import has_saved_this_step, mark_saved, requeue_signal
from lit_rlhf.runtime.run_folder import savers
from lit_rlhf.strategies.heartbeat import Heartbeat, Interrupted

BESIDE_THE_BEST = "last-step"  # for the last checkpoint, where `last.ckpt` follows a monitored metric


class SaveOnSignal:
    def __init__(self) -> None:
        self._earlier_handlers: dict[int, Any] = {}

    def install(self, trainer: Trainer, heartbeat: Heartbeat) -> None:
        if threading.current_thread() is not threading.main_thread():
            return

        def note(number: int, frame: FrameType | None) -> None:  # no collective is safe inside a handler
            if number == heartbeat.signal == signal.SIGINT and trainer.world_size == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait. Launchers may relay one twice.
            heartbeat.signal = number

        numbers = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGUSR1", None), requeue_signal(trainer)}
        self._earlier_handlers = {number: signal.signal(number, note) for number in numbers if number}

    def save(self, trainer: Trainer, interrupt: Interrupted) -> None:
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, ExperienceDataModule) and data.has_rounds_in_flight and trainer.global_step:
            data.saves_at_once = True  # a kill may follow, and the servers may have got the signal too
            try:
                save_and_report(trainer, f"by {interrupt.signal.name}")
            finally:
                data.saves_at_once = False
            if trainer.checkpoint_callback:
                rank_zero_info("Finishing the rounds in flight, to save again with them. That makes a resume exact.")
                save_and_report(trainer, "with those rounds")
        else:
            save_and_report(trainer, f"by {interrupt.signal.name}")
        requeue = self._earlier_handlers.get(interrupt.signal)
        if interrupt.signal == requeue_signal(trainer) and callable(requeue):
            requeue(interrupt.signal, None)  # Lightning's, which is safe now
        if not trainer.is_global_zero:
            interrupt.code = 0  # or the launcher would kill rank 0 while it closes its loggers

    def uninstall(self) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def save_and_report(trainer: Trainer, cause: str) -> None:
    """For a stop that every rank knows of."""
    saver = _saver_of_last(trainer) or trainer.checkpoint_callback
    if not trainer.global_step or trainer.fast_dev_run:  # type: ignore[attr-defined]
        where = "there was nothing to save"  # and an earlier run in this folder stays the last
    elif isinstance(saver, ModelCheckpoint):
        where = f"resume with ckpt_path={_save_last(trainer, saver)}"
    else:
        where = "checkpointing is off, so nothing was saved"
    rank_zero_info(f"\nStopped {cause} at optimizer step {trainer.global_step}; {where}.")


def save_at_the_end(trainer: Trainer) -> None:
    saver = _saver_of_last(trainer)
    if saver and not trainer.fast_dev_run and not has_saved_this_step(saver, trainer):  # type: ignore[attr-defined]
        _save_last(trainer, saver)
        mark_saved(saver, trainer)


def _saver_of_last(trainer: Trainer) -> ModelCheckpoint | None:
    """The callback that keeps a `last.ckpt`. One with a `monitor` keeps the best, whatever it calls it."""
    named = (each for each in savers(trainer) if _is_named_last(each))
    return next(named, None) or next((each for each in savers(trainer) if each.save_last), None)


def _is_named_last(saver: ModelCheckpoint) -> bool:
    return not saver.monitor and saver.filename in (saver.CHECKPOINT_NAME_LAST, BESIDE_THE_BEST)


def last_path(trainer: Trainer, saver: ModelCheckpoint | None = None) -> str | None:
    saver = saver or _saver_of_last(trainer)
    if saver is None:
        return None
    named = saver.last_model_path or (_is_named_last(saver) and saver.best_model_path)
    if named and os.path.dirname(named) == saver.dirpath:
        return named
    is_taken = saver.filename == (saver.CHECKPOINT_NAME_LAST if saver.monitor else BESIDE_THE_BEST)
    name = BESIDE_THE_BEST if is_taken else saver.CHECKPOINT_NAME_LAST
    return os.path.join(saver.dirpath or trainer.default_root_dir, name + saver.FILE_EXTENSION)


def _save_last(trainer: Trainer, saver: ModelCheckpoint) -> str:
    path = last_path(trainer, saver)
    assert path is not None
    if saver.save_last:
        saver.last_model_path = path
    trainer.save_checkpoint(path, weights_only=False)
    return path
