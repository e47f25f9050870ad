"""Random sequences of ordinary commands over two experiments. The test keeps its own books, and reads no metadata."""

import random

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from lit_rlhf import GRPO
from lit_rlhf.callbacks import ExportCallback
from lit_rlhf.checkpoints.export import export_checkpoint
from tests.checkpoints.common import StopAt, keeps_last, run

WEIGHT = "model.layers.0.mlp.up_proj.weight"
LAYOUTS = ("one dirpath", "one logger", "own folders")
SAVERS = [
    keeps_last,
    lambda dirpath: ModelCheckpoint(dirpath, "{step}", save_last=True, enable_version_counter=False),
    lambda dirpath: ModelCheckpoint(dirpath, "{step}", save_last="link"),
]


def mark(weight):
    """Return a value that tells one state of training from every other."""
    return weight.detach().numpy().tobytes()


def mark_of_module(module):
    return mark(module.policy.model.get_parameter(WEIGHT))


def mark_of_checkpoint(path):
    return mark(torch.load(path)["state_dict"][f"policy.model.{WEIGHT}"])


def mark_of_export(file):
    return mark(load_file(file)[WEIGHT])


class NoteStart(L.Callback):
    """Notes the state that a run resumed from. For a new run it notes None."""

    def on_train_start(self, trainer, module):
        self.start = mark_of_module(module) if trainer.global_step else None


class User:
    """Gives random commands, and keeps track of what they should have left on the disk.

    Attributes:
        tips: The marks of the trained states that no run has continued.
        exports: The marks of the states that were exported.
        latest: For each checkpoint folder, the mark and the step of its latest state.
    """

    def __init__(self, base, root, seed):
        self.base = base
        self.root = root
        self.random = random.Random(seed)
        self.layout = LAYOUTS[seed % 3]
        self.make_saver = SAVERS[seed // 3]
        self.tips = set()
        self.exports = set()
        self.latest = {}

    def give_a_command(self):
        experiment = self.random.choice("ab")
        saved = sorted(path for path in self.root.rglob("*.ckpt") if path.exists())
        command = self.random.choice(["fit", "stop", "resume", "resume and stop", "go back", "try", "export"])
        if command == "export" and saved:
            export_checkpoint(self.random.choice(saved), self.root / "export")
            self.exports.add(mark_of_export(self.root / "export/model.safetensors"))
        elif command == "go back" and saved:
            self.fit(experiment, self.random.choice(saved))
        elif command == "try":
            self.fit(experiment, fast_dev_run=True)
        else:
            self.fit(experiment, "last" if "resume" in command else None, stopped="stop" in command)
        return command

    def fit(self, experiment, ckpt_path=None, *, stopped=False, **options):
        dirpath = self.root / "shared" if self.layout == "one dirpath" else None
        folder = dirpath or experiment
        latest_mark, latest_step = self.latest.get(folder, (None, 0))
        start = 0
        if ckpt_path == "last":
            start = latest_step
        elif ckpt_path:
            start = torch.load(ckpt_path)["global_step"]

        note = NoteStart()
        callbacks = [self.make_saver(dirpath), note, ExportCallback(str(self.root / "export"))]
        if stopped:
            callbacks.append(StopAt(start + self.random.randint(0, 1)))
        options["logger"] = CSVLogger(self.root / "logs") if self.layout == "one logger" else False
        options["module"] = {"seed": self.random.randrange(2**30), "entropy_coef": 0.1}
        module = run(self.base, self.root / experiment, start + 2, callbacks=callbacks, ckpt_path=ckpt_path, **options)

        if ckpt_path == "last":
            assert note.start == latest_mark
        if module.global_step and "fast_dev_run" not in options:
            reached = mark_of_module(module)
            self.tips.discard(note.start)
            self.tips.add(reached)
            self.latest[folder] = (reached, module.global_step)
            if not stopped:
                self.exports.add(reached)


@pytest.mark.lengthy
@pytest.mark.parametrize("seed", range(9))
def test_the_furthest_state_of_every_run_can_still_be_loaded(base, tmp_path, seed):
    user = User(base, tmp_path, seed)
    for _ in range(10):
        command = user.give_a_command()
        on_disk = {mark_of_checkpoint(path): path for path in tmp_path.rglob("*.ckpt")}
        assert user.tips <= on_disk.keys(), command
    assert user.tips
    for tip in user.tips:
        assert mark_of_module(GRPO.load_from_checkpoint(on_disk[tip])) == tip
    assert user.exports & user.tips <= {mark_of_export(file) for file in tmp_path.rglob("model.safetensors")}
