import importlib.util
import logging
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader

from lit_rlhf._patches.console import NOISE, ignore_resume_warnings, quiet_console


def test_lightnings_tips_are_dropped_inside_only(caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    with quiet_console():
        Trainer(default_root_dir=tmp_path)
    assert "GPU available" in caplog.text
    assert "Tip:" not in caplog.text
    Trainer(default_root_dir=tmp_path)
    assert "Tip:" in caplog.text


def test_deepspeed_still_logs_the_line_that_is_dropped():
    """It is logged once, on import, so the source is read."""
    spec = importlib.util.find_spec("deepspeed") or pytest.skip("needs DeepSpeed")
    package = Path(spec.origin).parent
    assert NOISE["DeepSpeed"] in (package / "accelerator/real_accelerator.py").read_text("utf-8")
    assert 'name="DeepSpeed"' in (package / "utils/logging.py").read_text("utf-8")


def test_a_warning_is_one_line_and_lightnings_loaders_give_none():
    before = warnings.formatwarning
    with warnings.catch_warnings(action="error"), quiet_console():
        assert warnings.formatwarning("Mind this.", UserWarning, "file.py", 1) == "Warning: Mind this.\n"
        CombinedLoader([1, 2])
    assert warnings.formatwarning is before


@pytest.mark.parametrize("name", ["all_gather_into_tensor", "reduce_scatter_tensor"])
def test_the_collectives_that_zero3_calls_give_no_warning(name):
    with warnings.catch_warnings(action="error"), quiet_console(), pytest.raises(TypeError, match="missing"):
        getattr(torch.distributed, name)()  # The warning would come before the arguments are checked.


@pytest.mark.parametrize(("ignored", "shown"), [(False, 2), (True, 0)])
def test_a_resume_gives_none_of_the_two_warnings(tmp_path, ignored, shown):
    (tmp_path / "last.ckpt").touch()
    saver = ModelCheckpoint(tmp_path)
    trainer = Trainer(logger=False, callbacks=[saver])
    with warnings.catch_warnings(record=True, action="always") as caught:
        if ignored:
            ignore_resume_warnings()
        saver.setup(trainer, None, "fit")
        saver.load_state_dict({"dirpath": "elsewhere", "best_model_path": ""})
    assert len(caught) == shown
