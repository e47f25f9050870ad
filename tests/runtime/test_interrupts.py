"""Signals and kills leave a checkpoint from which the run ends as if nothing had happened."""

import functools
import os
import random
import signal
import time

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf.checkpoints import files, storage
from tests.processes.jobs import largest_difference, set_up, train
from tests.processes.launch import Job, launch, launch_shared

pytestmark = pytest.mark.slow

STATEFUL = {"kl_target": 0.01, "kl_horizon": 20, "normalize_rewards": True}


class SignalOnRankOne(L.Callback):
    """In the second round: between two tokens of its sampling, or between two micro-batches of its second step."""

    def __init__(self, number, during):
        self.number, self.during = number, during

    def on_train_epoch_start(self, trainer, module):
        if self.during == "sampling" and trainer.current_epoch == 1 and trainer.global_rank == 1:
            tick = module.sampler.on_forward

            def signal_and_tick(finished, total):
                os.kill(os.getpid(), self.number)
                time.sleep(0.6)  # as long as a real model's sampling would take to reach the next meeting
                tick(finished, total)

            module.sampler.on_forward = signal_and_tick

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.during == "accumulation" and (trainer.current_epoch, batch_idx, trainer.global_rank) == (1, 2, 1):
            os.kill(os.getpid(), self.number)


def keep_last(folder, **options):
    return ModelCheckpoint(folder, filename="last", enable_version_counter=False, **options)


def saving(base, strategy, folder, *callbacks, every=None, **options):
    saver = keep_last(folder, every_n_train_steps=every) if every else keep_last(folder, every_n_epochs=100)
    return train(base, strategy, module=STATEFUL, callbacks=[saver, *callbacks], enable_checkpointing=True, **options)


@functools.cache
def without_a_stop(base, strategy, **options):
    return launch_shared(train, base, strategy, module=STATEFUL, **options)


@pytest.mark.parametrize(
    ("strategy", "number", "during"),
    [
        ("ddp", signal.SIGINT, "sampling"),
        ("ddp", signal.SIGTERM, "accumulation"),
        ("zero2", signal.SIGUSR1, "accumulation"),
        ("zero3", signal.SIGTERM, "sampling"),
        ("zero3", signal.SIGINT, "accumulation"),
        ("fsdp2", signal.SIGUSR1, "sampling"),
        ("fsdp2", signal.SIGTERM, "accumulation"),
    ],
)
def test_a_signal_on_one_rank_saves_both_at_an_optimizer_step(base, tmp_path, strategy, number, during):
    outcomes = Job(saving, 2, base, strategy, tmp_path, SignalOnRankOne(number, during)).outcomes()
    assert [kind for kind, _ in outcomes] == ["Interrupted"] * 2, outcomes
    assert files.read(tmp_path / "last.ckpt")["global_step"] == {"sampling": 2, "accumulation": 3}[during]
    resumed = launch(saving, 2, base, strategy, tmp_path, ckpt_path="last")
    unbroken = without_a_stop(base, strategy)
    assert largest_difference(resumed, unbroken) == 0 and resumed["state"] == unbroken["state"]
    assert files.read(tmp_path / "last.ckpt")["global_step"] == 4  # the end of a run is saved too


def under_slurm(base, folder, ckpt_path):
    rank = os.environ.pop("LOCAL_RANK")
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_NAME="job", SLURM_JOB_ID="77")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", PATH=f"{folder}:{os.environ['PATH']}")
    signal_on_rank_one = SignalOnRankOne(signal.SIGUSR1, "accumulation")
    return saving(base, "ddp", folder, signal_on_rank_one, default_root_dir=folder, ckpt_path=ckpt_path)


@pytest.mark.parametrize(("ckpt_path", "saved"), [(None, ["hpc_ckpt_1", "last"]), ("last", ["last"])])
def test_under_slurm_the_job_is_requeued_after_the_save(base, tmp_path, ckpt_path, saved):
    """Without a `ckpt_path`, Lightning resumes from a copy of its own."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/called\n')
    scontrol.chmod(0o755)
    outcomes = Job(under_slurm, 2, base, tmp_path, ckpt_path).outcomes()
    assert [kind for kind, _ in outcomes] == ["Interrupted"] * 2, outcomes
    assert (tmp_path / "called").read_text() == "requeue 77\n"
    assert {path.stem: files.read(path)["global_step"] for path in tmp_path.glob("*.ckpt")} == dict.fromkeys(saved, 3)


def wait_for(condition, job, interval=0.0005):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end and job.running()
        time.sleep(interval)


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp2"])
def test_kill_9_at_any_moment_leaves_a_checkpoint_that_resumes(base, tmp_path, strategy):
    moments, last, options = (
        random.Random(0),
        tmp_path / "last.ckpt",
        {"every": 1, "max_epochs": 6, "ckpt_path": "last"},
    )
    for during_save in (True, False, True):
        before = last.stat().st_mtime_ns if last.exists() else None
        job = Job(saving, 2, base, strategy, tmp_path, **options)
        try:
            wait_for(lambda: last.exists() and last.stat().st_mtime_ns != before, job, 0.01)  # noqa: B023
            if during_save:
                wait_for(lambda: not storage.staging_path(last).exists(), job)
                wait_for(storage.staging_path(last).exists, job)
            time.sleep(moments.uniform(0, 0.002 if during_save else 0.1))
        finally:
            job.kill()
        assert files.read(last)["global_step"] < 12
    resumed = launch(saving, 2, base, strategy, tmp_path, **options)
    assert largest_difference(resumed, without_a_stop(base, strategy, max_epochs=6)) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]


def test_without_an_atomic_swap_a_folder_is_still_never_absent(tmp_path, monkeypatch):
    staged, target = storage.staging_path(tmp_path / "last.ckpt"), tmp_path / "last.ckpt"
    for folder, text in ((staged, "new"), (target, "old")):
        folder.mkdir()
        (folder / "shard").write_text(text)
    replace, found = os.replace, []

    def replace_and_look(source, destination):
        replace(source, destination)
        found.append([(path / "shard").read_text() for path in sorted(tmp_path.glob("last*.ckpt"))])

    monkeypatch.setattr(storage, "_exchange", lambda first, second: False)
    monkeypatch.setattr(os, "replace", replace_and_look)
    storage.publish(staged, target)
    assert found == [["old"], ["new", "old"], ["new"]] and list(tmp_path.iterdir()) == [target]


def test_signal_handlers_are_given_back(base):
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = [signal.getsignal(number) for number in numbers]
    trainer, model, data, _ = set_up(base, max_epochs=1)
    trainer.fit(model, datamodule=data)
    assert [signal.getsignal(number) for number in numbers] == before
