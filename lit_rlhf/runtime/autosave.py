"""Saves a run whatever its callbacks would do: every half hour, at the end, and when a signal or an error stops it.

A stop saves first, and waits for no code of the user's. The clean-up comes afterwards, in `Runtime.teardown`.
"""

import logging
import signal
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf._patches.lightning import dump_checkpoint, mark_saved, requeue_signal
from lit_rlhf._patches.torch import count_of_writes
from lit_rlhf.checkpoints import storage
from lit_rlhf.core.errors import UsageError, is_out_of_memory
from lit_rlhf.data.steps import stepped_data
from lit_rlhf.distributed.failure import Role, after_failure
from lit_rlhf.distributed.ranks import Heartbeat, Interrupted, Ranks
from lit_rlhf.distributed.strategy import zero_stage
from lit_rlhf.runtime.guarded_io import GuardedIO
from lit_rlhf.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)
SECONDS_BETWEEN_SAVES = 30 * 60
_HALF_UPDATED = "interrupted-update"  # The name of a checkpoint whose optimizer step had begun.


class Autosave:
    """Saves periodically, at the end of a run, and after an error."""

    def __init__(self) -> None:
        self._first_step: int | None = None  # The step at which the `fit` that is training began.
        self._step_ended_at = 0.0
        self._update_step: int | None = None  # The step whose update began last.
        self._writes_before_update = 0
        self._may_save_again = False  # Whether callbacks can still save after an error.

    def start(self, trainer: Trainer) -> None:
        self._first_step = trainer.global_step
        self._step_ended_at = time.monotonic()
        self._update_step = None
        GuardedIO.of(trainer).start()

    def save_start_of_branch(self, trainer: Trainer) -> None:
        """Save a run that has gone back to an earlier state. Otherwise a kill would leave `last` on the old course."""
        if RunFolder.of(trainer).leaves_last_behind:
            _save_last(trainer)

    def before_update(self, trainer: Trainer) -> None:
        self._update_step = trainer.global_step
        if not zero_stage(trainer):
            self._writes_before_update = count_of_writes(trainer.optimizers)

    def after_step(self, trainer: Trainer) -> None:
        """Save if one more step like this one would leave half an hour unsaved. It runs on every rank."""
        if not RunFolder.of(trainer).saves:
            return
        now = time.monotonic()
        end_of_next_step = now + (now - self._step_ended_at)
        (is_due,) = Ranks.of(trainer).max(end_of_next_step - GuardedIO.of(trainer).saved_at >= SECONDS_BETWEEN_SAVES)
        if is_due:
            _save_last(trainer)
        self._step_ended_at = time.monotonic()

    def finish(self, trainer: Trainer) -> None:
        save_at_the_end(trainer)
        self._first_step = None

    def after_error(self, trainer: Trainer, heartbeat: Heartbeat, error: BaseException) -> None:
        """Save the last completed step. If that fails too, the first error is still the one that is raised."""
        has_trained = self._first_step is not None and trainer.global_step > self._first_step
        self._first_step = None
        self._may_save_again = False
        if has_trained and RunFolder.of(trainer).saves:
            self._try_to_save(trainer, heartbeat, error)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
                vars(callback)["on_exception"] = partial(_save_once_more, callback, self._may_save_again)

    def _try_to_save(self, trainer: Trainer, heartbeat: Heartbeat, error: BaseException) -> None:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
        try:
            with suppress(UsageError):  # A write in the background has failed, which the next one makes up for.
                GuardedIO.of(trainer).stop()
            is_half_updated = self._is_half_updated(trainer)
            meeting = str(RunFolder.of(trainer).started)
            with after_failure(Ranks.of(trainer), meeting, (trainer.global_step, is_half_updated)) as role:
                self._may_save_again = role is Role.TOGETHER and not is_half_updated
                if role is not Role.WAIT:
                    _save_after_error(trainer, heartbeat, f"by {type(error).__name__}", role, is_half_updated)
        except Exception as second_error:
            log.warning("\nOptimizer step %d could not be saved: %s", trainer.global_step, second_error)

    def _is_half_updated(self, trainer: Trainer) -> bool:
        """Return whether an optimizer step may have changed some of the weights and not finished."""
        if self._update_step != trainer.global_step:
            return False
        return bool(zero_stage(trainer)) or count_of_writes(trainer.optimizers) != self._writes_before_update


class SaveOnSignal:
    """Turns Ctrl-C, SIGTERM and SIGUSR1 into a stop at a point that all ranks agree on."""

    def __init__(self) -> None:
        self._earlier_handlers: dict[int, Any] = {}

    def install(self, trainer: Trainer, heartbeat: Heartbeat) -> None:
        if self._earlier_handlers or threading.current_thread() is not threading.main_thread():
            return

        def handle(number: int, frame: FrameType | None) -> None:
            # A second Ctrl-C does not wait. With several ranks, a launcher may have relayed the first one twice.
            if number == heartbeat.signal == signal.SIGINT and trainer.world_size == 1:
                raise KeyboardInterrupt
            heartbeat.on_signal(number)  # No collective is safe inside a handler, so the heartbeat tells the others.

        numbers: set[int | None] = {signal.SIGTERM}
        if trainer.state.fn == "fit":
            numbers |= {signal.SIGINT, getattr(signal, "SIGUSR1", None), requeue_signal(trainer)}
        self._earlier_handlers = {number: signal.signal(number, handle) for number in numbers if number}
        if trainer.received_sigterm:  # Lightning's handler took it, and would end the run with exit code 0.
            heartbeat.signal = signal.SIGTERM

    def save(self, trainer: Trainer, interrupt: Interrupted) -> None:
        save_and_report(trainer, f"by {interrupt.signal.name}")
        lightnings_handler = self._earlier_handlers.get(interrupt.signal)
        if interrupt.signal == requeue_signal(trainer) and callable(lightnings_handler):
            with ExitStack() as patches:
                if RunFolder.of(trainer).resumes_from_last:  # Lightning's own copy would take as long again, unused.
                    patches.enter_context(patch.object(trainer, "save_checkpoint"))
                lightnings_handler(interrupt.signal, None)  # It requeues the job, which is safe now.
        if not trainer.is_global_zero:
            interrupt.code = 0  # Otherwise the launcher would kill rank 0 while that closes its loggers.

    def uninstall(self) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def save_at_the_end(trainer: Trainer) -> None:
    """Save this step, unless a callback has. It runs on every rank."""
    ranks = Ranks.of(trainer)
    with ranks.sharing_errors():
        GuardedIO.of(trainer).stop()
    folder = RunFolder.of(trainer)
    if folder.saves and trainer.global_step and not _is_saved(trainer, ranks):
        path = _save_last(trainer)
        if folder.keeper_of_last:
            mark_saved(folder.keeper_of_last, trainer, path)


def save_and_report(trainer: Trainer, cause: str) -> None:
    """Save for a stop that every rank knows of."""
    stopped = f"\nStopped {cause} at optimizer step {trainer.global_step}"
    if trainer.state.fn != "fit" or not trainer.global_step or trainer.fast_dev_run:  # type: ignore[attr-defined]
        rank_zero_info(f"{stopped}; there was nothing to save.")  # An earlier run in this folder stays the last.
        return
    if not RunFolder.of(trainer).saves:
        rank_zero_info(f"{stopped}; checkpointing is off, so nothing was saved.")
        return
    with suppress(UsageError):  # A write in the background has failed, which this one makes up for.
        GuardedIO.of(trainer).stop()
    data = stepped_data(trainer)
    is_still_sampling = data is not None and data.stop_waiting()  # A kill may follow, and the servers may be gone.
    rank_zero_info(f"{stopped}; resume with ckpt_path={_save_last(trainer)}.")
    if data is not None and is_still_sampling:
        rank_zero_info("Finishing the sampling that is under way, to save again with it. That makes a resume exact.")
        data.finish_sampling()
        rank_zero_info(f"Saved {_save_last(trainer)} with those samples.")


def _save_after_error(trainer: Trainer, heartbeat: Heartbeat, cause: str, role: Role, is_half_updated: bool) -> None:
    is_alone = role is Role.ALONE
    if is_alone and not GuardedIO.of(trainer).writes_one_file:
        raise UsageError("a sharded run needs every rank to save, and they did not all stop at this point.")
    ranks = Ranks() if is_alone else Ranks.of(trainer)
    if not is_half_updated and _is_saved(trainer, ranks):
        return
    if not is_half_updated and not is_alone:
        save_and_report(trainer, cause)
        return

    folder = RunFolder.of(trainer)
    path = folder.last_path()
    outcome = f"resume with ckpt_path={path}"
    if is_half_updated:
        path = folder.last_path(_HALF_UPDATED)
        outcome = f"the update had begun, so {path} holds a state between this step and the next"
    with ExitStack() as contexts:
        if ranks.size == 1:
            contexts.enter_context(heartbeat.no_sync())
        data = stepped_data(trainer)
        if data is not None:
            data.stop_waiting()
        checkpoint = dump_checkpoint(trainer)
    GuardedIO.of(trainer).write(checkpoint, path, ranks, is_exact=not is_half_updated)
    if ranks.rank == 0:
        log.warning("\nStopped %s at optimizer step %d; %s.", cause, trainer.global_step, outcome)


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


def _is_saved(trainer: Trainer, ranks: Ranks) -> bool:
    """Return whether this step is saved: in `last.ckpt` if one is kept, and otherwise in any of the run's files."""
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
