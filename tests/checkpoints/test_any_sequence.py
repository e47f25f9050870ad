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
SAVERS = [
    keeps_last,
    lambda dirpath: ModelCheckpoint(dirpath, "{step}", save_last=True, enable_version_counter=False),
    lambda dirpath: ModelCheckpoint(dirpath, "{step}", save_last="link"),
]


def mark(weight):
    return weight.detach().numpy().tobytes()


def mark_of(module):
    return mark(module.policy.model.get_parameter(WEIGHT))


class NoteStart(L.Callback):
    def on_train_start(self, trainer, module):
        self.start = mark_of(module) if trainer.global_step else None


@pytest.mark.lengthy
@pytest.mark.parametrize("seed", range(9))
def test_the_furthest_state_of_every_run_can_still_be_loaded(base, tmp_path, seed):
    choose, layout = random.Random(seed), ("one dirpath", "one logger", "own folders")[seed % 3]
    tips, exports, latest = set(), set(), {}  # states that nothing has continued; exported ones; by folder

    def fit(name, ckpt_path=None, *, stopped=False, **options):
        dirpath, note = tmp_path / "shared" if layout == "one dirpath" else None, NoteStart()
        callbacks = [SAVERS[seed // 3](dirpath), note, ExportCallback(str(tmp_path / "export"))]
        start = torch.load(ckpt_path)["global_step"] if ckpt_path not in (None, "last") else 0
        start = latest.get(dirpath or name, (None, 0))[1] if ckpt_path == "last" else start
        callbacks += [StopAt(start + choose.randint(0, 1))] if stopped else []
        logger = layout == "one logger" and CSVLogger(tmp_path / "logs")
        options |= {"module": {"seed": choose.randrange(2**30), "entropy_coef": 0.1}, "logger": logger}
        module = run(base, tmp_path / name, start + 2, callbacks=callbacks, ckpt_path=ckpt_path, **options)
        if ckpt_path == "last":
            assert note.start == latest.get(dirpath or name, (None, 0))[0]
        if module.global_step and "fast_dev_run" not in options:
            tips.discard(note.start)
            tips.add(mark_of(module))
            latest[dirpath or name] = mark_of(module), module.global_step
            exports.update([] if stopped else [mark_of(module)])

    for _ in range(10):
        name, saved = choose.choice("ab"), sorted(path for path in tmp_path.rglob("*.ckpt") if path.exists())
        command = choose.choice(["fit", "stop", "resume", "resume and stop", "go back", "try", "export"])
        if command == "export" and saved:
            export_checkpoint(choose.choice(saved), tmp_path / "export")
            exports.add(mark(load_file(tmp_path / "export/model.safetensors")[WEIGHT]))
        elif command == "go back" and saved:
            fit(name, choose.choice(saved))
        elif command == "try":
            fit(name, fast_dev_run=True)
        else:
            fit(name, "last" if "resume" in command else None, stopped="stop" in command)
        on_disk = {
            mark(torch.load(path)["state_dict"][f"policy.model.{WEIGHT}"]): path for path in tmp_path.rglob("*.ckpt")
        }
        assert tips <= on_disk.keys(), command
    assert tips and all(mark_of(GRPO.load_from_checkpoint(on_disk[tip])) == tip for tip in tips)
    assert exports & tips <= {mark(load_file(path)[WEIGHT]) for path in tmp_path.rglob("model.safetensors")}
