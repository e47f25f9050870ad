"""Stored work keeps opening after our internal modules have moved. 71a96b9/ holds what that release wrote."""

import importlib
import os
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import yaml

from lit_rlhf import GRPO, Source, UsageError
from lit_rlhf.callbacks import RunProgress
from lit_rlhf.checkpoints.import_paths import PUBLIC_MODULES, public_path, yaml_with_public_paths
from lit_rlhf.cli import main
from lit_rlhf.strategies import DeepSpeedStrategy
from tests.checkpoints.common import messages
from tests.checkpoints.record_paths import prepare_working_folder, train_in_python

RECORD = Path(__file__).with_name("71a96b9")
CHANGED_SETTINGS = "differ from the checkpoint's"


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it.
    prepare_working_folder()


def our_paths(text):
    return set(re.findall(r"lit_rlhf\.[\w.:]+", text))


def stored_paths(checkpoint):
    return our_paths(str(torch.load(checkpoint)["hyper_parameters"]))


@pytest.mark.parametrize(
    ("stored", "public"),
    [
        ("lit_rlhf.data.sources.Source", Source),
        ("lit_rlhf.reading.sources.Source", Source),
        ("lit_rlhf.strategies.cpu_deepspeed.DeepSpeedStrategy", DeepSpeedStrategy),
        ("lit_rlhf.callbacks.run_progress:RunProgress", RunProgress),
    ],
)
def test_an_internal_path_is_read_as_the_public_one(stored, public):
    module, _, name = public_path(stored).rpartition(".")
    assert module in PUBLIC_MODULES
    assert getattr(importlib.import_module(module), name) is public


@pytest.mark.parametrize(
    "text",
    [
        "lit_rlhf.checkpoints.storage.remove",
        "lit_rlhf.tasks.MathReward",  # This mistake must still be reported.
        "lit_rlhf_plugins.data.Source",
        "mine.lit_rlhf.data.Source",
        "What is lit_rlhf.data.sources.Source",
    ],
)
def test_any_other_text_stays(text):
    assert public_path(text) == text


def test_no_public_name_has_two_meanings():
    """The rule goes by the name alone."""
    meanings = defaultdict(set)
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            meanings[name].add(getattr(module, name))
    assert [name for name, objects in meanings.items() if len(objects) > 1] == []


def test_only_the_paths_of_a_config_change():
    text = """# lit_rlhf.gone.GRPO
prompts: ["é😀", Explain lit_rlhf.gone.GRPO, 007]
model: {class_path: %s, reward: ['%s']}
"""
    stored = text % ("lit_rlhf.gone.GRPO", "lit_rlhf.gone:exact_match")
    assert yaml_with_public_paths(stored) == text % ("lit_rlhf.GRPO", "lit_rlhf.tasks.exact_match")


@pytest.mark.usefixtures("working_folder")
@pytest.mark.parametrize("name", ["python.ckpt", "command.ckpt"])
@pytest.mark.parametrize("has_moved", [False, True])
def test_a_released_checkpoint_loads_with_its_rewards(name, has_moved):
    assert "lit_rlhf.tasks.dates.exact_match" in stored_paths(RECORD / name)
    checkpoint = torch.load(RECORD / name)
    if has_moved:
        settings = yaml.safe_dump(checkpoint["hyper_parameters"])
        checkpoint["hyper_parameters"] = yaml.safe_load(re.sub(r"\.(dates|maths|grpo)\b", ".gone", settings))
    torch.save(checkpoint, "stored.ckpt")
    assert GRPO.load_from_checkpoint("stored.ckpt").scorer.names == ["exact_match", "MathReward"]


@pytest.mark.usefixtures("working_folder")
def test_an_old_path_gains_no_trust():
    checkpoint = torch.load(RECORD / "python.ckpt")
    checkpoint["hyper_parameters"]["reward"] = "lit_rlhf.gone.new_model"
    torch.save(checkpoint, "stored.ckpt")
    with pytest.raises(UsageError, match="`reward` names 'lit_rlhf.tasks.new_model'"):
        GRPO.load_from_checkpoint("stored.ckpt")


@pytest.mark.usefixtures("working_folder")
def test_a_released_run_resumes_in_python_and_stores_public_paths():
    with messages() as lines:
        trainer = train_in_python(2, RECORD / "python.ckpt")
    assert trainer.global_step == 2
    assert CHANGED_SETTINGS not in "".join(lines)
    trainer.save_checkpoint("new.ckpt")
    assert stored_paths("new.ckpt") == {"lit_rlhf.tasks.exact_match", "lit_rlhf.rewards.MathReward"}


@pytest.mark.usefixtures("working_folder")
@pytest.mark.parametrize(
    "options", [[], ["--model.class_path=lit_rlhf.algorithms.grpo.GRPO"]], ids=["as saved", "typed"]
)
def test_a_released_run_resumes_from_its_saved_config_and_stores_public_paths(options):
    assert "lit_rlhf.data.sources.Source" in our_paths((RECORD / "config.yaml").read_text())
    resume = [f"--config={RECORD / 'config.yaml'}", f"--ckpt_path={RECORD / 'command.ckpt'}", "--trainer.max_epochs=2"]
    with messages() as lines:
        main(["fit", *resume, *options])
    assert CHANGED_SETTINGS not in "".join(lines)

    logs = Path("run/lightning_logs/version_0")
    assert torch.load(logs / "checkpoints/last.ckpt")["global_step"] == 2
    of_module = {
        "lit_rlhf.GRPO",
        "lit_rlhf.tasks.exact_match",
        "lit_rlhf.rewards.Reward",
        "lit_rlhf.rewards.MathReward",
    }
    of_others = {"lit_rlhf.ExperienceDataModule", "lit_rlhf.callbacks.HealthCheck"}
    assert stored_paths(logs / "checkpoints/last.ckpt") == of_module
    config = (logs / "config.yaml").read_text()
    assert our_paths(config) == of_module | of_others
    assert yaml.safe_load(config)["data"]["init_args"]["prompts"]["path"] == "prompts.jsonl"  # It needs no class.
