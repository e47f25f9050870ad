"""Episodes from a config, and wherever samples are shown or saved."""

import csv
import json
import os
from pathlib import Path

import pytest
from lightning.pytorch.loggers import WandbLogger

from lit_rlhf import SFT, Environment, ExampleDataModule, Step
from lit_rlhf.callbacks import SampleLogger, ShowSamples
from tests.cli.common import run
from tests.environments.common import LOOK_UP, add, call, make_agent, says
from tests.runs import fit, make_data, make_trainer

HERE, COMMON = "tests.environments.test_using", "tests.environments.common"
CONFIG = ("--config", "run.yaml")


class Counter(Environment):
    def __init__(self, steps: int, pay: float = 1.0):
        self.left, self.pay = steps, pay

    def reset(self, seed):
        return f"Count from {seed % 1000}."

    def step(self, message):
        self.left -= 1
        return Step(f"<b>{self.left}</b> to go", self.pay, done=not self.left)


def calls_made(completions):
    return [float(sum(turn["role"] == "tool" for turn in turns)) for turns in completions]


@pytest.fixture
def configure(tmp_path, monkeypatch, caller):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it

    def write(model, data, algorithm="GRPO"):
        model = {"policy": caller, "group_size": 2, "sampling": {"max_new_tokens": 300}, "lr": 0.01, **model}
        config = {
            "model": {"class_path": f"lit_rlhf.{algorithm}", "init_args": model},
            "data": {"class_path": "lit_rlhf.ExperienceDataModule", "init_args": {"prompts_per_round": 2, **data}},
            "trainer": {"max_epochs": 1, "default_root_dir": "run", "accelerator": "cpu", "enable_progress_bar": False},
        }
        Path("run.yaml").write_text(json.dumps(config))

    return write


def logged(version=0):
    with open(f"run/lightning_logs/version_{version}/metrics.csv") as file:
        return {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}


def counter(steps, **more):
    return {"class_path": f"{HERE}.Counter", "init_args": {"steps": steps, **more}}


@pytest.mark.lengthy
@pytest.mark.parametrize("algorithm", ["GRPO", "PPO"])
def test_environments_with_arguments_supply_the_tasks_of_a_config_and_it_resumes(configure, algorithm, capsys):
    configure({"environment_factory": {"two": counter(2), "three": counter(3, pay=2)}}, {"val_prompts": 4}, algorithm)
    assert run("fit", *CONFIG) is None
    found = logged()
    assert found["train/two/reward/mean"] == found["val/two/reward/mean"] == 2
    assert found["train/three/reward/mean"] == found["val/three/reward/mean"] == 6
    saved = ("--config", "run/lightning_logs/version_0/config.yaml", "--ckpt_path", "last")
    assert run("fit", *saved, "--trainer.max_epochs=2") is None
    assert logged(1)["val/episode/turns"] == 2.5


@pytest.mark.lengthy
def test_compare_plays_whole_episodes_and_shows_them_as_text(configure, caller, capsys):
    configure({"environment_factory": counter(3)}, {"val_prompts": 3})
    assert run("compare", caller, caller, *CONFIG) is None
    page = Path("comparison.html").read_text()
    assert page.count("&lt;b&gt;1&lt;/b&gt; to go") == 6 and "<b>1" not in page and page.count("Count from") == 3
    assert "episode/turns" in capsys.readouterr().out


@pytest.mark.lengthy
def test_sft_reads_the_best_episodes_as_they_were_sampled(configure, caller):
    model = {"tools": [f"{COMMON}.look_up"], "reward": f"{HERE}.calls_made", "max_turns": 3}
    configure(model, {"prompts": ["Go."], "val_prompts": [f"Find {number}." for number in range(12)]})
    assert run("preview", *CONFIG) is None and run("validate", *CONFIG) is None
    assert logged()["val/tools/calls"] == logged()["val/reward/mean"] > 0
    assert run("predict", *CONFIG, "--best_of=2", "--output=all.jsonl") is None
    every = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    least = sorted(row["reward"] for row in every)[6]
    assert run("predict", *CONFIG, "--best_of=2", f"--min_reward={least}", "--output=best.jsonl") is None
    best = [json.loads(line) for line in Path("best.jsonl").read_text().splitlines()]
    assert (
        best == [row for row in every if row["reward"] >= least and not row["truncated"]]
        and 0 < len(best) < len(every) == 12
    )

    data = ExampleDataModule("best.jsonl", examples_per_step=len(best))
    trainer, batches = make_trainer(), []
    module = SFT(caller)
    module.on_train_batch_start = lambda batch, _: batches.append(batch)
    trainer.fit(module, datamodule=data)
    (batch,) = batches
    trained, read = (module.tokenizer.decode(batch.ids[mask]) for mask in (batch.mask, ~batch.mask))
    assert trained.count(LOOK_UP) == sum(len(t.get("tool_calls", ())) for row in best for t in row["completion"])
    assert "Nothing." not in trained and read.count("Nothing.") == sum(row["reward"] for row in best)
    assert all("look_up" in module.tokenizer.decode(prompt) for prompt in batch.prompts)


@pytest.mark.lengthy
@pytest.mark.parametrize("task", ["", "two."])
def test_the_command_line_sets_an_environments_argument_and_preview_shows_its_task(configure, task, capsys):
    factory = counter(2, pay=3)
    configure({"environment_factory": {"two": factory, "one": counter(1)} if task else factory}, {"val_prompts": 2})
    assert run("preview", *CONFIG) is None and "Count from" in capsys.readouterr().out
    assert run("validate", *CONFIG, f"--model.environment_factory.{task}init_args.steps", "4") is None
    assert logged()["val/two/reward/mean" if task else "val/reward/mean"] == 12
    assert run("validate", *CONFIG, f"--model.environment_factory.{task}init_args={{pay: 5}}") is None
    assert logged(1)["val/two/reward/mean" if task else "val/reward/mean"] == 10
    assert run("validate", *CONFIG, f"--model.environment_factory={json.dumps(counter(7))}") is None
    assert logged(2)["val/reward/mean"] == 7


def test_the_terminal_shows_the_task_that_an_environment_supplies(capsys):
    module = make_agent(says("One."), None, environment_factory=lambda: Counter(2), kl_coef=0.0)
    fit(module, make_data(None, prompts_per_round=1), callbacks=[ShowSamples(1, shown=1)])
    terminal = capsys.readouterr().out
    assert "[user] Count from" in terminal and "\\n" not in terminal.partition("After round")[2]


def test_generate_gives_the_last_turn_or_the_transcript():
    module = make_agent(says(call("add", a=2, b=3), "Five."), tools=[add])
    assert module.generate(["2 + 3?"]) == ["Five."]
    ((question, asking, reply, answer),) = module.generate(["2 + 3?"], best_of=2, transcripts=True)
    assert question == {"role": "user", "content": "2 + 3?"}
    assert asking["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert (reply["role"], reply["content"], answer["content"]) == ("tool", "5", "Five.")


@pytest.mark.lengthy
@pytest.mark.parametrize("prompts", [None, ["Mine."]])
def test_the_tables_and_the_terminal_show_whole_transcripts(tmp_path, capsys, prompts):
    def shout() -> str:
        """Shouts."""
        return "[bold]Ha\x1b[2J"

    logger = WandbLogger(save_dir=tmp_path, offline=True)
    module = make_agent(says(call("shout"), "Done."), tools=[shout], kl_coef=0.0)
    callbacks = [SampleLogger(every_n_rounds=1), ShowSamples(1, prompts, shown=1)]
    try:
        fit(module, make_data(["Go."], prompts_per_round=1), callbacks=callbacks, logger=logger)
    finally:
        logger.experiment.finish()
    tables = [str(json.loads(path.read_text())["data"]) for path in tmp_path.rglob("*.table.json")]
    terminal = capsys.readouterr().out
    assert len(tables) >= 2 and "\x1b[2J" not in terminal
    for shown in (*tables, terminal):
        assert "shout" in shown and "[bold]Ha" in shown and "Done." in shown
