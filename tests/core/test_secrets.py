"""Marked secrets are planted in a run's settings, and every file and line that the run writes is searched for them."""

import json
import logging
import os
import sys
import traceback
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import GRPO, ExperienceDataModule, UsageError
from lit_rlhf.cli import main
from lit_rlhf.core.redaction import SECRET, command_without_secrets, without_secrets
from lit_rlhf.rewards import Reward
from tests.runs import fit, make_module, never_ties

MARK = "PLANTED"


class Service:
    """A reward that is given secrets, and whose errors quote its URL."""

    def __init__(self, url: str, api_key: str = "", token: str = "default", options: dict | None = None):
        self.url = url
        self.token = token

    def __call__(self, completion_ids):
        if completion_ids[0][0] % 2:
            raise ConnectionError(f"No route to {self.url}")
        return never_ties(completion_ids)


def planted(version):
    """Return settings for `Service` that have a marked secret in every place where one is commonly put."""
    secret = f"{MARK}{version}"
    headers = {"Authorization": f"Basic {secret}", "Cookie": f"id={secret}", "X-Api-Key": secret}
    return {
        "url": f"https://user:{secret}@example.org/score?key={secret}&page=2",
        "api_key": secret,
        "token": secret,
        "options": {
            "accessToken": secret,
            "headers": headers,
            "pairs": [["Authorization", secret]],
            "db": [f"postgres://u:{secret}/b@host/db", f"Uid=sa;Pwd={secret}"],
            "api_key_2": secret,
            "db_pass": secret,
            "command": ["--api-key", secret, f"grader --token={secret}", f"OPENAI_API_KEY={secret}"],
        },
    }


@pytest.mark.lengthy
def test_no_file_and_no_line_of_a_run_holds_a_secret(base, tmp_path, monkeypatch, capfd, caplog, offline_wandb):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    caplog.set_level(logging.INFO)
    loggers = [
        {"class_path": f"lightning.pytorch.loggers.{name}Logger", "init_args": {"save_dir": "run"}}
        for name in ("CSV", "TensorBoard", "Wandb")
    ]
    for version in (1, 2):
        service = {"class_path": "tests.core.test_secrets.Service", "init_args": planted(version)}
        reward = {"class_path": "lit_rlhf.rewards.Reward", "init_args": {"fn": service, "on_error": "skip"}}
        model = {"policy": base, "reward": reward, "sampling": {"max_new_tokens": 2}, "model_kwargs": {"token": MARK}}
        data = {"prompts": ["a", "b"], "prompts_per_round": 2, "rounds_ahead": 1}
        trainer = {"max_epochs": version, "default_root_dir": "run", "logger": loggers, "enable_progress_bar": False}
        config = {
            "model": {"class_path": "lit_rlhf.GRPO", "init_args": model},
            "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": data},
            "trainer": trainer | {"callbacks": ["lit_rlhf.callbacks.ExportCallback"]},
        }
        arguments = ["fit", "--config", json.dumps(config), "--ckpt_path", "last"]
        monkeypatch.setattr(sys, "argv", ["lit-rlhf", *arguments])
        main(arguments)
        offline_wandb.finish()
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"config.yaml", "hparams.yaml", "last.ckpt", "README.md", "samples.jsonl"} <= {path.name for path in written}
    assert [path for path in written if MARK.encode() in path.read_bytes()] == []
    assert "No route to" in caplog.text
    assert MARK not in "".join([*capfd.readouterr(), caplog.text])

    with pytest.raises(SystemExit, match="holds no secrets. Give .*init_args.api_key`"):
        main(["fit", "--config", str(min(Path("run").rglob("config.yaml")))])
    with pytest.raises(UsageError, match="cannot store the secrets in .*init_args.token`.*reward=\\.\\.\\."):
        GRPO.load_from_checkpoint("run", allow=["tests"])
    assert GRPO.load_from_checkpoint("run", reward=never_ties).model_kwargs == {}


def test_ordinary_settings_are_left_as_they_are():
    settings = {
        "max_new_tokens": 5,
        "eos_token": "</s>",
        "answer_key": "solution",
        "key": "answer_text",
        "token": "Yes",
        "pass": "all",
        "ignore": ["token", "id"],
        "url": "http://127.0.0.1:8000/@someone",
        "api_key_env": "MY_KEY",
        "tokenizer": "gpt2",
        "author": "someone",
        "base_url": "http://127.0.0.1:8000/v1?page=2",
        "template": "Write to me@example.org. Use key=value. {prompt}",
        "secret": 7,
    }
    assert without_secrets(settings) == settings


def test_a_key_is_known_by_its_shape_or_its_variable(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "abcdefghijklmnop")
    for key in ("abcdefghijklmnop", "sk-" + "x" * 30, "hf_" + "y" * 34):
        assert without_secrets({"login": f"as {key}."}) == {"login": f"as {SECRET}."}
    assert MARK not in without_secrets(f"Got {{'api_key': '{MARK}'}} and Namespace(db_password='{MARK}')")
    command = ["fit", "--model.reward.api_key=a", "--model.reward.password", "b", "--model.lr", "1"]
    redacted = ["fit", f"--model.reward.api_key={SECRET}", "--model.reward.password", SECRET, "--model.lr", "1"]
    assert command_without_secrets(command) == redacted


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("error_class", [ValueError, UsageError])
def test_a_rewards_error_reaches_the_terminal_without_escape_codes(error_class, workers):
    def quoting(completions):
        raise error_class("It wrote " + "\x1b[2J")

    with pytest.raises(Exception, match="It wrote") as failure:
        fit(make_module(reward=Reward(quoting, workers=workers)))
    assert "\x1b" not in "".join(traceback.format_exception(failure.value))


def test_the_key_that_a_reward_holds_is_not_in_its_error():
    class Refused:
        def __init__(self):
            self.api_key = f"{MARK}-0123"

        def __call__(self, completions):
            raise ValueError(f"Incorrect key provided: {self.api_key}")

    with pytest.raises(Exception, match="Incorrect key provided") as failure:
        fit(make_module(reward=Refused()))
    assert f"{MARK}-0123" not in "".join(traceback.format_exception(failure.value))


def test_what_subclasses_save_as_hyperparameters_is_theirs_to_read_and_reaches_no_file(base, tmp_path):
    class Module(GRPO):
        def __init__(self, policy, slack_token):
            super().__init__(policy, never_ties, sampling={"max_new_tokens": 2})
            self.save_hyperparameters()

    class Data(ExperienceDataModule):
        def __init__(self, api_key, policy):
            super().__init__(["a"], prompts_per_round=1)
            self.save_hyperparameters()

    module = Module(base, MARK)
    fit(module, Data(MARK, "another"), logger=CSVLogger(tmp_path), enable_checkpointing=True)
    assert module.hparams.slack_token == MARK
    assert list(tmp_path.rglob("*.ckpt"))
    assert [path for path in tmp_path.rglob("*.*") if MARK.encode() in path.read_bytes()] == []
