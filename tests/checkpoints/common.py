"""Small runs that save checkpoints, and helpers that inspect what they saved."""

import logging
import os
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM

from lit_rlhf import Sampling
from lit_rlhf.checkpoints import files
from tests.processes.jobs import set_up
from tests.processes.launch import launch_shared

IDS = torch.tensor([[3, 9, 4, 12, 7, 5]])
SCORE_BY_STEP = {1: 0.2, 2: 0.9, 3: 0.4, 4: 0.5, 5: 0.1}


@torch.no_grad()
def logits(model):
    """Return the logits of a model, or of the model in a folder, on fixed ids."""
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model)
    return model(IDS).logits


def keeps_last(dirpath=None):
    return ModelCheckpoint(dirpath, filename="last", enable_version_counter=False)


class StopAt(L.Callback):
    """Presses Ctrl-C once this many optimizer steps are done."""

    def __init__(self, step):
        self.step = step

    def on_train_epoch_start(self, trainer, module):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGINT)


class Scored(L.Callback):
    """Logs a metric that is best at step 2: highest, or with a `sign` of -1 lowest."""

    def __init__(self, sign=1):
        self.sign = sign

    def on_train_epoch_end(self, trainer, module):
        module.log("score", self.sign * SCORE_BY_STEP[trainer.global_step])


def prepared(base, root, steps, strategy="single", *, callbacks=None, module=None, data=None, **trainer):
    """Return a Trainer, a module and data, with one optimizer step to a round."""
    module = {
        "optimizer": torch.optim.SGD,
        "lr": 0.1,
        "kl_coef": 0,
        "sampling": Sampling(max_new_tokens=3),
        **(module or {}),
    }
    data = {"updates_per_round": 1, "prompts_per_round": 2, **(data or {})}
    trainer = {"default_root_dir": root, "enable_checkpointing": True, "accumulate_grad_batches": 1, **trainer}
    if callbacks is None:
        callbacks = [keeps_last()]
    return set_up(base, strategy, module=module, data=data, callbacks=callbacks, max_epochs=steps, **trainer)[:3]


def run(*arguments, ckpt_path=None, **options):
    """Train what `prepared` gives for these arguments, and return the module. Ctrl-C may end the run early."""
    trainer, model, data = prepared(*arguments, **options)
    try:
        with mock.patch.dict(os.environ):  # Lightning takes WORLD_SIZE away when a run ends
            trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGINT
    return model


def on_strategy(strategy, function, base, *arguments):
    """Call `function(base, strategy, *arguments)` in this process for "single", and otherwise on two ranks."""
    if strategy == "single":
        return function(base, strategy, *arguments)
    return launch_shared(function, base, strategy, *arguments)


def saved_states(folder):
    """Return the run and the step of each checkpoint anywhere below a folder."""
    found = (files.read_metadata(path) for path in Path(folder).rglob("*.ckpt") if not path.is_symlink())
    return sorted((metadata.run, metadata.step) for metadata in found)


def remove_metadata(folder):
    """Remove the run metadata from each checkpoint below a folder. The release a71feed saved none."""
    for path in Path(folder).rglob("*.ckpt"):
        checkpoint = torch.load(path)
        del checkpoint["lit_rlhf"]["run"]
        torch.save(checkpoint, path)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def messages():
    """Yield a list that collects the messages given to Lightning's `rank_zero_info`."""
    lines = []
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
