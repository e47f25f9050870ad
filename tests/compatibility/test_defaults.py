"""Runs that 71a96b9 began on its defaults, beside the weights that it reached when it was not stopped."""

import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_rlhf import GRPO, PPO, LoRA, UsageError
from lit_rlhf.rewards import LengthReward
from tests.compatibility import record_templates
from tests.compatibility.record import a_and_length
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
    saved = torch.load(f"{run}.ckpt", weights_only=True)["state_dict"]
    expected = load_file(f"{run}.safetensors")
    for name, weight in module.state_dict().items():  # the default rates are tiny, so compare how far each has moved
        moved = float((expected[name] - saved[name]).abs().max())
        assert float((weight - expected[name]).abs().max()) <= 0.05 * moved, name
    if hasattr(module, "sampling"):
        assert module.sampling.max_new_tokens == module.val_sampling.max_new_tokens == 128
    if run == "DPO-simpo":
        assert module.beta == 0.1


def test_it_goes_on_sampling_every_prompt(tmp_path):
    train("GRPO-lora", SAVED_AT + 1, "GRPO-lora.ckpt")[1].save_checkpoint(tmp_path / "new.ckpt")
    assert train("GRPO-lora", LAST_STEP, tmp_path / "new.ckpt")[1].datamodule.selection == "uniform"
    assert train("GRPO-lora", 1)[1].datamodule.selection == "adaptive"


def test_it_keeps_its_kl_term_with_a_rule_based_reward(monkeypatch, tmp_path, caplog):
    def resumed(steps, checkpoint, is_built=False, **options):
        module = GRPO("base", LengthReward(128), group_size=2, lora=LoRA(r=2), seed=1, **options)
        if is_built:
            module.configure_model()
        monkeypatch.setitem(RUNS, "GRPO-lora", lambda: module)
        return train("GRPO-lora", steps, checkpoint)

    with caplog.at_level(logging.INFO):
        resumed(SAVED_AT + 1, "GRPO-lora.ckpt")[1].save_checkpoint(tmp_path / "new.ckpt")
        module, trainer = resumed(LAST_STEP, tmp_path / "new.ckpt")
    assert "kl_coef 0.04 ->" not in caplog.text and "as it did when this run began" in caplog.text
    assert module.kl_coef == 0.04 and "kl/reference" in trainer.callback_metrics
    expected, _ = resumed(LAST_STEP, "GRPO-lora.ckpt", kl_coef=0.04)
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(UsageError, match="Give it `kl_coef=0.04`"):
        resumed(LAST_STEP, "GRPO-lora.ckpt", is_built=True)

    loaded = GRPO.load_from_checkpoint(tmp_path / "new.ckpt", reward=LengthReward(128))
    monkeypatch.setitem(RUNS, "GRPO-lora", lambda: loaded)
    train("GRPO-lora", 1)[1].save_checkpoint(tmp_path / "another.ckpt")
    assert resumed(2, tmp_path / "another.ckpt")[0].kl_coef == loaded.kl_coef


def test_it_resumes_with_the_critic_lr_that_keeps_the_earlier_behaviour(monkeypatch):
    """The changelog's upgrade step, which some shipped configs have taken."""
    expected, _ = train("PPO", LAST_STEP, "PPO.ckpt")
    monkeypatch.setitem(RUNS, "PPO", lambda: PPO("base", a_and_length, seed=1, lr=1e-6, critic_lr=1e-6))
    found, _ = train("PPO", LAST_STEP, "PPO.ckpt")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("upgrade_step", [{}, {"chat": False}])
@pytest.mark.parametrize("run", record_templates.RUNS)
def test_its_template_stays_a_raw_format_through_two_resumes(run, upgrade_step, tmp_path):
    record_templates.train(run, 2, f"{run}.ckpt", **upgrade_step)[1].save_checkpoint(tmp_path / "new.ckpt")
    module, _ = record_templates.train(run, 4, tmp_path / "new.ckpt", **upgrade_step)
    torch.testing.assert_close(dict(module.state_dict()), load_file(f"{run}.safetensors"))
    loaded = record_templates.make_module(run)
    loaded.configure_model()
    loaded.on_load_checkpoint(torch.load(f"{run}.ckpt"))
    assert loaded.prompt_format["chat"] is False, "`generate` would apply the chat template"
