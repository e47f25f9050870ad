"""The reward and the callback of a run that records its samples, and that pauses where the environment says."""

import json
import os
import time
from pathlib import Path

import lightning as L
import torch

from lit_rlhf.distributed import hosts
from lit_rlhf.distributed.ranks import Heartbeat
from tests.runs import never_ties

PAUSED = "paused"  # A rank that has paused creates this file in the working folder,
GO_ON = "go-on"  # and waits for this one.
SHORT_SILENCE = 2  # With `SHORT_LIMITS` in the environment, a host is lost after this many seconds.


def is_due(phase, round_index):
    return os.environ.get("PAUSE") == f"{phase} {round_index}"


def pause():
    Path(PAUSED).touch()
    while not Path(GO_ON).exists():
        time.sleep(0.02)


def recording_reward(prompts, completion_ids, trainer_state):
    with open(f"samples-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        for sample in zip(prompts, completion_ids, strict=True):
            print(json.dumps([trainer_state.epoch, *sample]), file=file)
    if is_due("reward", trainer_state.epoch):
        pause()
        time.sleep(3600)
    return never_ties(completion_ids)


class Pauses(L.Callback):
    """Pauses in the middle of sampling, of an optimizer step or of a save. Its patches last until the process ends."""

    def __init__(self):
        if os.environ.get("SHORT_LIMITS"):
            hosts._SECONDS_BETWEEN_PROBES = 1
            hosts._UNANSWERED_PROBES = SHORT_SILENCE - 1

    def on_train_start(self, trainer, module):
        if "PAUSE" in os.environ:
            Heartbeat.on_forward = _then_pausing(Heartbeat.on_forward, "sampling", trainer)
            torch.save = _then_pausing(torch.save, "save", trainer)

    def on_before_backward(self, trainer, module, loss):
        if is_due("training", trainer.current_epoch) and trainer.global_step % 2:  # It is the round's second step.
            pause()


def _then_pausing(function, phase, trainer):
    def call(*arguments, **options):
        result = function(*arguments, **options)
        if is_due(phase, trainer.current_epoch):
            pause()
        return result

    return call
