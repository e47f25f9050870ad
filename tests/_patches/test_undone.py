"""A run leaves the process, and Lightning's objects, as it found them."""

import csv
import logging
import os
import signal
import sys
import warnings

import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf._patches import forks
from lit_rlhf._patches.math_verify import silenced
from tests.runs import PROMPTS, make_data, make_module, make_trainer, never_ties

# These stay, so that the Trainer can save after a run.
LASTING_PATCHES = {
    "Trainer._lit_rlhf_folder",
    "SingleDeviceStrategy._lit_rlhf_io",
    "SingleDeviceStrategy.save_checkpoint",
    "SingleDeviceStrategy.remove_checkpoint",
    "ModelCheckpoint._link_checkpoint",
}


def process_state():
    """Return the settings that hold for the whole process."""
    loggers = [logging.getLogger(name) for name in logging.root.manager.loggerDict]
    attention_names = transformers.AttentionInterface().valid_keys()
    return {
        "environment": dict(os.environ),
        "working folder": os.getcwd(),
        "import path": list(sys.path),
        "command line": list(sys.argv),
        "warning filters": list(warnings.filters),
        "warning format": warnings.formatwarning,
        "log filters": {logger.name: list(logger.filters) for logger in loggers if logger.filters},
        "disabled loggers": {logger.name for logger in loggers if logger.disabled},
        "csv limit": csv.field_size_limit(),
        "signal handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "signal mask": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "fork hooks in force": set(forks._open_contexts),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "transformers' verbosity": transformers.logging.get_verbosity(),
        "attention functions": {name for name in attention_names if not name.startswith("lit_rlhf")},
    }


def patches_on(trainer):
    """Return the names of the replaced methods, and of our own attributes, on the Trainer and its parts."""
    loops = [trainer.fit_loop.epoch_loop.automatic_optimization, trainer.validate_loop]
    parts = [trainer, trainer.strategy, trainer._checkpoint_connector, *loops, *trainer.loggers, *trainer.callbacks]
    names = set()
    for part in parts:
        for name in vars(part):
            if name.startswith("_lit_rlhf") or callable(getattr(type(part), name, None)):
                names.add(f"{type(part).__name__}.{name}")
    return names


@pytest.mark.parametrize("failing_call", ["fit", "validate", "generate"])
def test_fit_validate_and_generate_leave_nothing_changed_even_if_one_fails(base, tmp_path, failing_call):
    is_failing = False

    def reward(completion_ids):
        if is_failing:
            raise KeyError("no such answer")
        with silenced():  # The maths reward checks its answers in this context.
            return never_ties(completion_ids)

    module = make_module(policy=base, reward=reward)
    spike_detection = callbacks.SpikeDetection()
    trainer = make_trainer(
        default_root_dir=tmp_path,
        logger=CSVLogger(tmp_path),
        enable_checkpointing=True,
        callbacks=[callbacks.WeightAveraging(), spike_detection],
    )
    calls = {
        "fit": lambda: trainer.fit(module, datamodule=make_data(), ckpt_path="last"),
        "validate": lambda: trainer.validate(module, datamodule=make_data(val_prompts=PROMPTS), verbose=False),
        "generate": lambda: module.generate(["ab"], best_of=2),
    }
    before = process_state()
    for name, call in calls.items():
        is_failing = name == failing_call
        if is_failing:
            with pytest.raises(Exception, match="no such answer"):
                call()
        else:
            call()
        assert process_state() == before, name
        assert patches_on(trainer) == LASTING_PATCHES, name
        assert trainer.limit_val_batches == 1.0
        assert not hasattr(spike_detection, "running")
