"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a stop at a point that all ranks agree on."""

import signal
import threading
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer

from lit_rlhf.runtime.autosave import save_and_report
from lit_rlhf.runtime.patches.lightning import requeue_signal
from lit_rlhf.strategies.heartbeat import Heartbeat, Interrupted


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
