"""A tiny model, and a working folder with a config that trains it."""

import json
import os
from pathlib import Path

import pytest

from tests.tiny import save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture
def folder_with_config(tmp_path, monkeypatch, model):
    """Change to an empty folder, and write run.yaml there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    settings = {"policy": model, "reward": "tests.runs.never_ties", "group_size": 2, "sampling": {"max_new_tokens": 4}}
    data = {"prompts": ["ab", "cd"], "val_prompts": ["x", "y", "z"], "prompts_per_round": 2}
    config = {
        "model": {"class_path": "lit_rlhf.GRPO", "init_args": {**settings, "lr": 0.01}},
        "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": data},
        "trainer": {"max_epochs": 2, "default_root_dir": "run", "accelerator": "cpu", "enable_progress_bar": False},
    }
    Path("run.yaml").write_text(json.dumps(config))
