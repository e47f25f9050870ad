"""Small runs that save, for the tests of what is kept."""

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

IDS = torch.tensor([[3, 9, 4, 12, 7, 5]])


@torch.no_grad()
def logits(model):
    loaded = model if isinstance(model, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(model)
    return loaded(IDS).logits


def keeps_last(dirpath=None):
    return ModelCheckpoint(dirpath, filename="last", enable_version_counter=False)


class StopAt(L.Callback):
    """Ctrl-C, once this many optimizer steps are done."""

    def __init__(self, step):
        self.step = step

    def on_train_epoch_start(self, trainer, module):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGINT)


def prepared(base, root, steps, strategy="single", *, callbacks=None, module=None, data=None, **trainer):
    """A Trainer, a module and data, with one optimizer step to a round."""
    module = {
        "optimizer": torch.optim.SGD,
        "lr": 0.1,
        "kl_coef": 0,
        "sampling": Sampling(max_new_tokens=3),
        **(module or {}),
    }
    data = {"updates_per_round": 1, "prompts_per_round": 2, **(data or {})}
    trainer = {"default_root_dir": root, "enable_checkpointing": True, "accumulate_grad_batches": 1, **trainer}
    callbacks = [keeps_last()] if callbacks is None else callbacks
    return set_up(base, strategy, module=module, data=data, callbacks=callbacks, max_epochs=steps, **trainer)[:3]


def run(*arguments, ckpt_path=None, **options):
    trainer, model, data = prepared(*arguments, **options)
    try:
        with mock.patch.dict(os.environ):  # Lightning takes WORLD_SIZE away when a run ends
            trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGINT
    return model


def saved_states(folder):
    """The run and the step of each checkpoint anywhere below a folder."""
    found = (files.read_metadata(path) for path in Path(folder).rglob("*.ckpt") if not path.is_symlink())
    return sorted((metadata.run, metadata.step) for metadata in found)


def remove_metadata(folder):
    """As a71feed saved them."""
    for path in Path(folder).rglob("*.ckpt"):
        checkpoint = torch.load(path)
        del checkpoint["lit_rlhf"]["run"]
        torch.save(checkpoint, path)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def messages():
    """What Lightning's `rank_zero_info` is given."""
    lines, logger = [], logging.getLogger("lightning.pytorch.utilities.rank_zero")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
