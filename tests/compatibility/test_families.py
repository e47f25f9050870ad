"""Runs on multimodal models and mixtures of experts that began on a71feed keep the parameters that they had."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_rlhf import GRPO
from tests.checkpoints.common import logits
from tests.cli.common import export
from tests.compatibility.record_families import LAST_STEP, RUNS, a_and_length, train
from tests.families import load_as_named

pytestmark = [pytest.mark.lengthy, pytest.mark.parametrize("run", RUNS)]


@pytest.fixture(autouse=True)
def in_the_record(monkeypatch):
    monkeypatch.chdir(Path(__file__).with_name("a71feed") / "families")


def test_it_resumes_to_the_same_weights_also_by_way_of_a_new_checkpoint(run, tmp_path):
    train(run, 2, f"{run}.ckpt")[1].save_checkpoint(tmp_path / "new.ckpt")
    module, _ = train(run, LAST_STEP, tmp_path / "new.ckpt")
    expected = load_file(f"{run}.safetensors")
    saved = torch.load(f"{run}.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(dict(module.state_dict()), expected, rtol=0, atol=1e-5)
    assert max((expected[name] - saved[name]).abs().max() for name in expected) > 1e-3
    export(tmp_path / "new.ckpt", tmp_path / "export")
    loaded = GRPO.load_from_checkpoint(tmp_path / "new.ckpt", reward=a_and_length)
    torch.testing.assert_close(logits(load_as_named(tmp_path / "export")), logits(loaded.policy.model))


def test_it_loads_and_exports(run, tmp_path):
    module = GRPO.load_from_checkpoint(f"{run}.ckpt", reward=a_and_length)
    saved = torch.load(f"{run}.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(module.state_dict(), saved, rtol=0, atol=0)
    export(f"{run}.ckpt", tmp_path / "export")
    torch.testing.assert_close(logits(load_as_named(tmp_path / "export")), logits(module.policy.model))
