"""tests/rewards has what a user sees of these: timeouts, orphans, and `terminate()` during a run."""

import multiprocessing
import os
import signal
import time

import pytest
from lightning.pytorch import Trainer

from lit_rlhf._patches.forks import detach_from_parent, kill_with_descendants, killable_forks

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def own_handler():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def keeps_its_handler_in_a_fork():
    child = FORK.Process(target=lambda: os._exit(callable(signal.getsignal(signal.SIGTERM))))
    child.start()
    child.join()
    return bool(child.exitcode)


def test_a_fork_drops_lightnings_sigterm_handler_and_keeps_any_other():
    with killable_forks():
        signal.signal(signal.SIGTERM, lambda *_: None)
        assert keeps_its_handler_in_a_fork()
        Trainer(logger=False)._signal_connector.register_signal_handlers()
        assert not keeps_its_handler_in_a_fork()
    assert keeps_its_handler_in_a_fork()  # The hooks are still registered, and do nothing.
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_a_detached_worker_leads_a_group_may_have_children_and_is_killed_only_by_its_parent():
    receiver, sender = FORK.Pipe()

    def work():
        detach_from_parent()
        sender.send((os.getpgrp(), multiprocessing.current_process().daemon))
        time.sleep(30)

    worker = FORK.Process(target=work, daemon=True)
    worker.start()
    assert receiver.poll(20)
    assert receiver.recv() == (worker.pid, False)
    kill_with_descendants(worker, os.getppid())
    assert worker.is_alive()
    kill_with_descendants(worker, os.getpid())
    assert worker.exitcode == -signal.SIGKILL
