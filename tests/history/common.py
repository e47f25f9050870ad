"""Runs that keep a round log, and that also save every round outside their folder, for comparison."""

import json
import os
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import GRPO
from lit_rlhf.callbacks import HealthCheck
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import data_part
from tests.processes.jobs import make_strategy
from tests.runs import make_data, make_module, make_trainer


class SaveEachRound(L.Callback):
    """The names do not end in .ckpt, so that `rewind` cannot find the files."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"{self.folder}/{trainer.datamodule.rounds}")


def train(policy, strategy, folder, algorithm=GRPO, *, module=None, data=None, callbacks=(), ckpt_path=None, **options):
    """Train in `folder`/run, and save round N as `folder`/saved/N."""
    root = Path(folder, "run")
    if "max_steps" not in options:
        options.setdefault("max_epochs", 3)
    options.setdefault("logger", CSVLogger(root))
    trainer = make_trainer(
        default_root_dir=root,
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        strategy=make_strategy(strategy),
        callbacks=[*callbacks, HealthCheck(), SaveEachRound(Path(folder, "saved"))],
        **options,
    )
    model = make_module(algorithm, policy, **(module or {}))
    trainer.fit(model, datamodule=make_data(**(data or {})), ckpt_path=ckpt_path)


def state_of(path):
    """Return all of a checkpoint that a resumed run reads, but for the loop's counters and the file's own metadata."""
    checkpoint = files.read(path)
    checkpoint["state_dict"] = files.read_weights(path, checkpoint)
    del checkpoint["loops"]
    checkpoint["callbacks"] = {name: checkpoint["callbacks"][name] for name in ("RoundLog", "HealthCheck")}
    ours = checkpoint["lit_rlhf"]
    ours["run"] = {name: ours["run"][name] for name in ("lineage", "algorithm", "started", "sources", "resumable")}
    ours.pop("digests", None)
    ours.pop("files", None)
    data = data_part(checkpoint)
    data["ahead"] = [(json.loads(text), cursor) for text, cursor in data["ahead"]]
    return checkpoint


def differences(first, second, place=""):
    """Yield the places at which two nested values differ, down to a tensor's last bit."""
    if isinstance(first, dict) and isinstance(second, dict):
        yield from (f"{place}.{key} is missing" for key in first.keys() ^ second.keys())
        for key in first.keys() & second.keys():
            yield from differences(first[key], second[key], f"{place}.{key}")
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        for index, pair in enumerate(zip(first, second, strict=True)):
            yield from differences(*pair, f"{place}.{index}")
    elif isinstance(first, torch.Tensor):
        if first.dtype != second.dtype or not torch.equal(first, second):
            yield place
    elif first != second and (first == first or second == second):
        yield f"{place}: {first!r:.200} against {second!r:.200}"


def assert_same_checkpoint(found, expected):
    places = list(differences(state_of(found), state_of(expected)))
    assert not places, places
