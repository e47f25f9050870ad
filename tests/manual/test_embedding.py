"""Users who bring their own Lightning code. Their classes are those of the docs."""

import json
import os
import statistics
import subprocess
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

from lit_rlhf import GRPO, PPO, ExperienceDataModule, Sampling, UsageError
from tests.manual.pages import definition
from tests.runs import PROMPTS, Recorder, fit, letter_share, make_data, make_module, make_trainer
from tests.tiny import LETTERS, make_tokenizer, save_model

EXTENDING = "docs/extending.md"


def learn(module):
    """Each round's metrics on the toy task, which must have been learnt."""
    metrics = fit(module, max_epochs=12).metrics
    assert metrics[0]["reward/mean"] < 0.2 and metrics[-1]["reward/mean"] > 0.6
    return metrics


def test_the_new_algorithm_of_the_docs_learns():
    metrics = learn(make_module(definition(EXTENDING, "Regret"), reward=letter_share, group_size=8, kl_coef=0.001))
    assert metrics[0]["reward/regret"] > 0 and metrics[-1]["kl/reference"] > 0


def test_a_subclass_with_an_auxiliary_loss_and_callbacks_of_its_own():
    class Mine(definition(EXTENDING, "GRPOWithTexts")):
        def configure_callbacks(self):
            return [*super().configure_callbacks(), keeper]

    keeper = definition(EXTENDING, "KeepBest")()
    metrics = learn(make_module(Mine, reward=letter_share, group_size=8, texts=["klmklm"], text_weight=0.1))
    assert metrics[-1]["loss/text"] < metrics[0]["loss/text"] / 2
    assert set(keeper.best) == set(PROMPTS)


def test_an_outside_sampler():
    sampler = definition(EXTENDING, "PlainSampler")()
    metrics = learn(make_module(reward=letter_share, sampler=sampler, sampling=Sampling(max_new_tokens=6)))
    assert max(each["policy/sampler_gap"] for each in metrics) < 1e-4


def test_a_plain_module_learns_from_the_functions():
    rewards = []

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            rewards.append(float(trainer.callback_metrics["reward"]))

    with torch.random.fork_rng():
        torch.manual_seed(0)
        make_trainer(max_epochs=10, callbacks=[Watch()]).fit(definition("docs/embedding.md", "Bigram")())
    assert rewards[0] < 0.2 and statistics.fmean(rewards[-4:]) > 0.8


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_validate_test_and_predict_before_and_after_fit(algorithm):
    def make():
        module = make_module(algorithm, reward=letter_share, group_size=8, val_group_size=2, kl_coef=0.001)
        return module, make_data(val_prompts=PROMPTS[:4], test_prompts=PROMPTS[4:])

    def measure():
        (val,), (test,) = (stage(module, datamodule=data, verbose=False) for stage in (trainer.validate, trainer.test))
        (rows,) = trainer.predict(module, datamodule=data)
        assert [row["prompt"] for row in rows] == PROMPTS[4:] and "val/pass@2" in val
        return val["val/reward/mean"], test["test/reward/mean"], statistics.fmean(row["reward"] for row in rows)

    (module, data), recorder = make(), Recorder()
    trainer = make_trainer(max_epochs=6, check_val_every_n_epoch=6, callbacks=[recorder])
    before = measure()
    trainer.fit(module, datamodule=data)
    assert all(later > earlier for earlier, later in zip(before, measure(), strict=True))
    torch.testing.assert_close(recorder.gradients[:2], fit(*make(), max_epochs=2).gradients, rtol=0, atol=0)


def test_checkpoints_and_early_stopping_follow_validation(tmp_path):
    script = [0.1, 0.7, 0.5, 0.6, 0.9]

    def scripted(completions, trainer_state):
        return [script[int(trainer_state.epoch)]] * len(completions)

    best = ModelCheckpoint(tmp_path, "{epoch}", monitor="val/reward/mean", mode="max")
    stop = EarlyStopping("val/pass@1", mode="max", patience=2)
    module, data = make_module(reward=scripted, pass_score=0.65), make_data(val_prompts=["ab"])
    recorder = fit(module, data, callbacks=[best, stop], enable_checkpointing=True, max_epochs=5)
    assert len(recorder.rounds) == 4
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "last.ckpt"]
    assert best.best_model_score == pytest.approx(0.7)


def test_a_users_own_cli_takes_the_optimizer_in_the_module_only(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    policy = save_model(tmp_path / "model", tokenizer=make_tokenizer(LETTERS))
    settings = {"policy": policy, "reward": "tests.runs.never_ties", "sampling": {"max_new_tokens": 4}}
    trainer = {"max_epochs": 1, "accelerator": "cpu", "logger": False, "default_root_dir": str(tmp_path)}
    config = {"model": settings, "data": {"prompts": PROMPTS, "prompts_per_round": 2}, "trainer": trainer}
    sgd = json.dumps({"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5}})

    def run(*more):
        arguments = ["fit", f"--config={json.dumps(config)}", "--seed_everything=false", *more]
        return LightningCLI(PPO, ExperienceDataModule, args=arguments, save_config_callback=None)

    (optimizer,) = run(f"--model.optimizer={sgd}", "--model.critic_lr=0.1").trainer.optimizers
    assert isinstance(optimizer, torch.optim.SGD) and {group["lr"] for group in optimizer.param_groups} == {0.5, 0.1}
    with pytest.raises(UsageError, match="move it to `model.init_args.optimizer`"):
        run(f"--optimizer={sgd}")


IMPORT_EVERYTHING = """
import importlib, logging, os, pkgutil, random, signal, sys, warnings
import lit_rlhf.functional
assert "lightning" not in sys.modules and "lit_rlhf.algorithms" not in sys.modules

import numpy, torch, transformers
import lightning.pytorch.cli, torch.distributed.fsdp, torch.distributed.tensor, transformers.modeling_utils
from lightning.pytorch.strategies import StrategyRegistry

def state():
    loggers = [logging.getLogger(name) for name in ("", "lightning", "lightning.pytorch", "transformers")]
    return {
        "environment": dict(os.environ),
        "path": list(sys.path),
        "warnings": (list(warnings.filters), warnings.showwarning, warnings.formatwarning),
        "logging": [(each.level, list(each.handlers), list(each.filters)) for each in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "registries": (list(StrategyRegistry), list(transformers.AttentionInterface())),
    }

# The package imports none of these programs. The last is an agent on LangGraph, which sets filters for warnings.
programs = ("lit_rlhf.__main__", "lit_rlhf.environments.verifiers_script", "lit_rlhf.tasks.note_taker")
before, known = state(), set(sys.modules)
for module in pkgutil.walk_packages(lit_rlhf.__path__, "lit_rlhf."):
    if module.name not in programs:
        importlib.import_module(module.name)
print("changed:", [name for name, value in state().items() if value != before[name]])
optional = {"wandb", "matplotlib", "deepspeed", "datasets", "peft", "math_verify", "aiohttp", "langgraph"}
print("loaded:", sorted(optional & (set(sys.modules) - known)))
"""


@pytest.mark.slow
def test_importing_changes_no_global_state_and_loads_nothing_optional():
    done = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines()[-2:] == ["changed: []", "loaded: []"], done.stderr
