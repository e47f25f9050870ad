"""Saves a run whatever its callbacks would do: every half hour, at the end, and when a signal or an error stops it."""

import logging
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf._patches.lightning import dump_checkpoint, mark_saved, requeue_signal
from lit_rlhf._patches.torch import count_of_writes
from lit_rlhf.checkpoints import storage
from lit_rlhf.core.errors import UsageError, is_out_of_memory
from lit_rlhf.data.experience import ExperienceDataModule
from lit_rlhf.data.steps import stepped_data
from lit_rlhf.distributed.failure import Role, after_failure
from lit_rlhf.distributed.ranks import Heartbeat, Interrupted, Ranks
from lit_rlhf.distributed.strategy import zero_stage
from lit_rlhf.runtime.guarded_io import GuardedIO
from lit_rlhf.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)
SECONDS_BETWEEN_SAVES = 30 * 60
_HALF_UPDATED = "interrupted-update"  # the name of a checkpoint whose optimizer step had begun


class Autosave:
    def __init__(self) -> None:
        self._first_step: int | None = None  # of the `fit` that is training
        self._step_ended_at = 0.0
        self._update: tuple[int, int] | None = None  # the step of the latest update, and the writes before it
        self._may_save_again = False  # after an error, for the callbacks that want to

    def start(self, trainer: Trainer) -> None:
        self._first_step = trainer.global_step
        self._step_ended_at = time.monotonic()
        self._update = None
        GuardedIO.of(trainer).start()

    def before_update(self, trainer: Trainer) -> None:
        self._update = trainer.global_step, 0 if zero_stage(trainer) else count_of_writes(trainer.optimizers)

    def after_step(self, trainer: Trainer) -> None:
        """Save if one more step like this one would leave half an hour unsaved. Runs on every rank."""
        if not RunFolder.of(trainer).saves:
            return
        now = time.monotonic()
        end_of_next_step = now + (now - self._step_ended_at)
        is_due = end_of_next_step - GuardedIO.of(trainer).saved_at >= SECONDS_BETWEEN_SAVES
        if Ranks.of(trainer).max(is_due)[0]:
            _save_last(trainer)
        self._step_ended_at = time.monotonic()

    def finish(self, trainer: Trainer) -> None:
        save_at_the_end(trainer)
        self._first_step = None

    def after_error(self, trainer: Trainer, error: BaseException) -> None:
        """Save the last completed step. If that fails too, the first error is still the one that is raised."""
        first_step, self._first_step = self._first_step, None
        self._may_save_again = False
        if first_step is not None and trainer.global_step > first_step and RunFolder.of(trainer).saves:
            self._try_to_save(trainer, error)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
                vars(callback)["on_exception"] = partial(_save_once_more, callback, self._may_save_again)
                if self._may_save_again:  # its hook comes after our teardown
                    getattr(stepped_data(trainer), "finish_rounds_ahead", list)()

    def _try_to_save(self, trainer: Trainer, error: BaseException) -> None:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the activations
        try:
            with suppress(UsageError):  # a write in the background has failed, which the next one makes up for
                GuardedIO.of(trainer).stop()
            self._save_after(trainer, f"by {type(error).__name__}")
        except Exception as second_error:
            log.warning("\nOptimizer step %d could not be saved: %s", trainer.global_step, second_error)

    def _save_after(self, trainer: Trainer, cause: str) -> None:
        folder = RunFolder.of(trainer)
        is_half_updated = self._is_half_updated(trainer)
        state = (trainer.global_step, is_half_updated)
        with after_failure(Ranks.of(trainer), str(folder.started), state) as role:
            self._may_save_again = role is Role.TOGETHER and not is_half_updated
            if role is Role.WAIT:
                return
            if role is Role.ALONE and not GuardedIO.of(trainer).writes_one_file:
                raise UsageError("a sharded run needs every rank to save, and they did not all stop at this point.")
            ranks = Ranks.of(trainer) if role is Role.TOGETHER else Ranks()
            if is_half_updated:
                path = folder.last_path(_HALF_UPDATED)
                _write_at_once(trainer, path, ranks, is_exact=False)
                outcome = f"the update had begun, so {path} holds a state between this step and the next"
            elif role is Role.TOGETHER:
                if not _is_saved(trainer, ranks):
                    save_and_report(trainer, cause)
                return
            elif _is_saved(trainer, ranks):
                return
            else:
                _write_at_once(trainer, folder.last_path(), ranks)
                outcome = f"resume with ckpt_path={folder.last_path()}"
            if ranks.rank == 0:
                log.warning("\nStopped %s at optimizer step %d; %s.", cause, trainer.global_step, outcome)

    def _is_half_updated(self, trainer: Trainer) -> bool:
        if self._update is None or self._update[0] != trainer.global_step:
            return False
        return bool(zero_stage(trainer)) or count_of_writes(trainer.optimizers) != self._update[1]


def _save_once_more(
    callback: Callback, may_save: bool, trainer: Trainer, module: LightningModule, error: BaseException
) -> None:
    """Stand in for a callback's `on_exception`, which would wait for ranks that never come, or hide the first error."""
    del vars(callback)["on_exception"]
    try:
        if may_save:
            callback.on_exception(trainer, module, error)
    except Exception as second_error:
        log.warning("`%s` could not save: %s", type(callback).__name__, second_error)


def save_at_the_end(trainer: Trainer) -> None:
    """Save this step, unless a callback has. Runs on every rank."""
    ranks = Ranks.of(trainer)
    with ranks.sharing_errors():
        GuardedIO.of(trainer).stop()
    folder = RunFolder.of(trainer)
    if folder.saves and trainer.global_step and not _is_saved(trainer, ranks):
        path = _save_last(trainer)
        if keeper := folder.keeper_of_last:
            mark_saved(keeper, trainer, path)


def save_and_report(trainer: Trainer, cause: str) -> None:
    """Save for a stop that every rank knows of."""
    stopped = f"\nStopped {cause} at optimizer step {trainer.global_step}"
    if trainer.state.fn != "fit" or not trainer.global_step or trainer.fast_dev_run:  # type: ignore[attr-defined]
        rank_zero_info(f"{stopped}; there was nothing to save.")  # and an earlier run in this folder stays the last
        return
    if not RunFolder.of(trainer).saves:
        rank_zero_info(f"{stopped}; checkpointing is off, so nothing was saved.")
        return
    with suppress(UsageError):  # a write in the background has failed, which this one makes up for
        GuardedIO.of(trainer).stop()
    with _without_rounds_in_flight(trainer) as were_in_flight:  # a kill may follow, and the servers may be gone
        rank_zero_info(f"{stopped}; resume with ckpt_path={_save_last(trainer)}.")
    if were_in_flight:
        rank_zero_info("Finishing the rounds in flight, to save again with them. That makes a resume exact.")
        rank_zero_info(f"Saved {_save_last(trainer)} with those rounds.")


def _is_saved(trainer: Trainer, ranks: Ranks) -> bool:
    """Where a `last.ckpt` is kept, that file must hold this step. Otherwise any of the run's checkpoints may."""
    folder = RunFolder.of(trainer)
    is_saved = False
    if ranks.rank == 0:
        last = storage.as_path(folder.last_path())
        if folder.keeper_of_last or last.exists():
            is_saved = folder.saved_steps.get(last.resolve()) == trainer.global_step
        else:
            is_saved = trainer.global_step in folder.saved_steps.values()
    return ranks.gather(is_saved)[0]


def _save_last(trainer: Trainer) -> str:
    folder = RunFolder.of(trainer)
    path = folder.last_path()
    keeper = folder.keeper_of_last
    if keeper and keeper.save_last:
        keeper.last_model_path = path
    trainer.save_checkpoint(path, weights_only=False)
    return path


def _write_at_once(trainer: Trainer, path: str, ranks: Ranks, *, is_exact: bool = True) -> None:
    """Save with these ranks only, and wait for no round in flight."""
    heartbeat: Any = trainer.lightning_module.heartbeat
    with _without_rounds_in_flight(trainer), heartbeat.no_sync() if ranks.size == 1 else nullcontext():
        checkpoint = dump_checkpoint(trainer)
    GuardedIO.of(trainer).write(checkpoint, path, ranks, is_exact=is_exact)


@contextmanager
def _without_rounds_in_flight(trainer: Trainer) -> Iterator[bool]:
    """Have checkpoints leave out unfinished rounds. It gives whether there are any."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, ExperienceDataModule):
        yield False
        return
    data.saves_at_once = True
    try:
        yield data.has_rounds_in_flight
    finally:
        data.saves_at_once = False


class SaveOnSignal:
    def __init__(self) -> None:
        self._earlier_handlers: dict[int, Any] = {}

    def install(self, trainer: Trainer, heartbeat: Heartbeat) -> None:
        if self._earlier_handlers or threading.current_thread() is not threading.main_thread():
            return

        def note(number: int, frame: FrameType | None) -> None:  # no collective is safe inside a handler
            if number == heartbeat.signal == signal.SIGINT and trainer.world_size == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait. Launchers may relay one twice.
            heartbeat.signal = number

        numbers: set[int | None] = {signal.SIGTERM}
        if trainer.state.fn == "fit":
            numbers |= {signal.SIGINT, getattr(signal, "SIGUSR1", None), requeue_signal(trainer)}
        self._earlier_handlers = {number: signal.signal(number, note) for number in numbers if number}
        if trainer.received_sigterm:  # Lightning's handler took it, and would end the run with exit code 0
            heartbeat.signal = signal.SIGTERM

    def save(self, trainer: Trainer, interrupt: Interrupted) -> None:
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
