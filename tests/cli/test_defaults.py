"""The optimizer of a config, and the precision that the command picks on a GPU."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.cli import LightningCLI

from lit_rlhf import GRPO, UsageError
from lit_rlhf.cli import CLI
from tests.runs import make_data, make_trainer
from tests.tiny import save_model

FIT = ["fit", "--config", "run.yaml"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    monkeypatch.setattr("sys.argv", ["lit-rlhf"])
    save_model("model", intermediate_size=128)  # bitsandbytes keeps the state of under 4,096 weights in fp32


def write_config(optimizer=None, **options):
    model = {"policy": "model", "reward": "tests.runs.never_ties", "sampling": {"max_new_tokens": 4}, **options}
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": {**model, "optimizer": optimizer}},
        "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": {"prompts": ["ab", "cd"]}},
        "trainer": {"max_epochs": 2, "default_root_dir": "run", "enable_progress_bar": False},
    }
    Path("run.yaml").write_text(json.dumps(config))


def rate_of(trainer):
    (group,) = trainer.optimizers[0].param_groups
    return group["lr"]


@pytest.mark.parametrize(
    ("own", "of_module", "expected"), [({}, None, 1e-6), ({}, 3e-5, 3e-5), ({"lr": 1e-3}, None, 1e-3)]
)
def test_the_rate_of_a_configs_optimizer_is_the_same_from_the_saved_config_and_the_checkpoint(own, of_module, expected):
    write_config({"class_path": "torch.optim.AdamW", "init_args": own}, lr=of_module)
    assert rate_of(CLI(FIT).trainer) == expected
    saved = Path("run/lightning_logs/version_0")
    assert (
        rate_of(CLI(["fit", f"--config={saved / 'config.yaml'}", "--trainer.default_root_dir=b"]).trainer) == expected
    )
    trainer = make_trainer()
    trainer.fit(GRPO.load_from_checkpoint(saved / "checkpoints/last.ckpt"), datamodule=make_data())
    assert rate_of(trainer) == expected


def test_two_rates_are_refused_even_if_one_is_the_default_of_the_class():
    write_config({"class_path": "torch.optim.AdamW", "init_args": {"lr": 1e-3}}, lr=1e-5)
    with pytest.raises(UsageError, match="one place only"):
        CLI(FIT)


def test_the_modules_decay_holds_again_from_the_saved_config():
    write_config({"class_path": "torch.optim.AdamW"}, weight_decay=0.2)
    CLI(FIT)
    again = CLI(["fit", "--config=run/lightning_logs/version_0/config.yaml", "--trainer.default_root_dir=b"])
    assert again.trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.2


def test_a_resume_with_another_optimizer_is_refused_unless_it_has_the_same_state():
    write_config()
    CLI(FIT)
    resume = [*FIT, "--ckpt_path=last", "--trainer.max_epochs=3"]
    with pytest.raises(UsageError, match="state of AdamW, which the `optimizer` AdamW8bit cannot use"):
        CLI([*resume, "--model.optimizer=bitsandbytes.optim.AdamW8bit"])
    assert CLI([*resume, "--model.optimizer=torch.optim.Adam"]).trainer.global_step == 3


def test_under_lightnings_own_cli_a_filled_in_rate_gives_way_or_is_refused():
    write_config({"class_path": "torch.optim.AdamW"})
    assert rate_of(LightningCLI(args=[*FIT, "--model.lr=3e-5"], save_config_callback=None).trainer) == 3e-5
    with pytest.raises(UsageError, match="default `lr` of 0.001.*Set the module's `lr`"):
        LightningCLI(args=FIT, save_config_callback=None)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit", "Lion8bit"])
def test_an_8_bit_optimizer_trains_and_resumes_exactly(name):
    write_config({"class_path": f"bitsandbytes.optim.{name}"}, lr=1e-4)
    whole = CLI([*FIT, "--trainer.max_epochs=4", "--trainer.default_root_dir=whole"])
    weight = whole.model.policy.model.model.layers[0].mlp.up_proj.weight
    assert whole.trainer.optimizers[0].state[weight]["state1"].dtype == torch.uint8
    assert whole.model.memory_plan.job.optimizer_bytes == 2
    moved = (weight - whole.model.reference.model.model.layers[0].mlp.up_proj.weight).detach().abs()
    assert 1e-4 < moved.max() < 5e-4
    CLI(FIT)
    resumed = CLI([*FIT, "--trainer.max_epochs=4", "--ckpt_path=last"])
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def precision_on_a_gpu(monkeypatch, *arguments, has_bf16=True):
    """Return the precision that the command would give the Trainer."""

    def stop(cli, **config):
        raise StopIteration(config["precision"])

    with monkeypatch.context() as patch, pytest.raises(StopIteration) as stopped:
        patch.setattr(CUDAAccelerator, "is_available", lambda: True)
        patch.setattr(CUDAAccelerator, "parse_devices", lambda devices: [0])
        patch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: has_bf16 or including_emulation)
        patch.setattr(LightningCLI, "instantiate_trainer", stop)
        CLI([*FIT, *arguments])
    return stopped.value.value


def test_the_command_picks_the_mixed_precision_of_the_card_unless_the_config_sets_one(monkeypatch):
    write_config()
    assert precision_on_a_gpu(monkeypatch) == "bf16-mixed"
    assert precision_on_a_gpu(monkeypatch, "--ckpt_path=last") == "bf16-mixed"
    assert precision_on_a_gpu(monkeypatch, has_bf16=False) == "16-mixed"
    assert precision_on_a_gpu(monkeypatch, "--trainer.precision=32-true") == "32-true"
    assert precision_on_a_gpu(monkeypatch, "--trainer.accelerator=cpu") is None


def test_a_run_that_began_in_fp32_by_default_resumes_in_it(monkeypatch):
    write_config()
    CLI(FIT)
    assert precision_on_a_gpu(monkeypatch, "--ckpt_path=last") == "bf16-mixed"
    old = Path(__file__).parents[1] / "compatibility/71a96b9/GRPO-lora.ckpt"
    assert precision_on_a_gpu(monkeypatch, f"--ckpt_path={old}") is None
    shutil.copy(old, "run/lightning_logs/version_0/checkpoints/last.ckpt")
    assert precision_on_a_gpu(monkeypatch, "--ckpt_path=last") is None


def test_under_slurm_the_time_limits_signal_is_handled_during_fit_and_ignored_after_it(monkeypatch):
    os.environ.update(SLURM_NTASKS="1", SLURM_JOB_NAME="job", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    during_fit = []
    monkeypatch.setattr(GRPO, "on_train_end", lambda _: during_fit.append(signal.getsignal(signal.SIGUSR1)))
    write_config()
    before = signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    try:
        CLI([*FIT, "--trainer.max_epochs=1"])
    finally:
        after_fit = signal.signal(signal.SIGUSR1, before)
    assert callable(during_fit[0])
    assert after_fit == signal.SIG_IGN
