"""Runs that 71a96b9 began on its defaults, beside the weights that it reached when it was not stopped."""

import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.compatibility.record_defaults import LAST_STEP, RUNS, SAVED_AT, train


@pytest.fixture(autouse=True)
def in_the_record(monkeypatch):
    monkeypatch.chdir(Path(__file__).with_name("71a96b9"))


@pytest.mark.parametrize("run", RUNS)
def test_it_keeps_its_defaults_through_two_resumes(run, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        train(run, SAVED_AT + 1, f"{run}.ckpt")[1].save_checkpoint(tmp_path / "new.ckpt")
        module, _ = train(run, LAST_STEP, tmp_path / "new.ckpt")
    assert "differ from the checkpoint's" not in caplog.text
    saved, expected = torch.load(f"{run}.ckpt", weights_only=True)["state_dict"], load_file(f"{run}.safetensors")
    for name, weight in module.state_dict().items():  # the default rates are tiny, so compare how far each has moved
        moved = float((expected[name] - saved[name]).abs().max())
        assert float((weight - expected[name]).abs().max()) <= 0.05 * moved, name
    if hasattr(module, "sampling"):
        assert module.sampling.max_new_tokens == module.val_sampling.max_new_tokens == 128
    if run == "DPO-simpo":
        assert module.beta == 0.1
