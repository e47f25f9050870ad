"""`lit-rlhf rescore`, and `rewind` of a run that the command trained."""

import json
import random
from pathlib import Path

import pytest

from tests.agents.episodes import Client
from tests.cli.common import FIT, run
from tests.environments.common import call
from tests.history.common import assert_same_checkpoint
from tests.runs import never_ties

pytestmark = [pytest.mark.usefixtures("folder_with_config"), pytest.mark.lengthy]

RESCORE = ("rescore", "run", "--config", "run.yaml")


def overlay(model=None, data=None):
    parts = {"model": model, "data": data}
    return "--config", json.dumps({name: {"init_args": part} for name, part in parts.items() if part})


def lines_of(path="scores.jsonl"):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def negated(completion_ids):
    return [-score for score in never_ties(completion_ids)]


def drawn(sample_seeds, sample_groups, trainer_state, level):
    draws = [random.Random(seed).random() for seed in sample_seeds]
    return [sum(parts) + trainer_state.global_step for parts in zip(draws, sample_groups, level, strict=True)]


def of_level(level):
    return list(level)


def environment_state(environments):
    return [environment.state % 11 for environment in environments]


def result_length(agent_results):
    return [len(result or "") for result in agent_results]


def test_a_reversed_reward_reverses_every_pair(capsys):
    assert run(*FIT) is None
    assert run(*RESCORE, "--model.reward", f"{__name__}.negated", "--output", "scores.jsonl") is None
    printed = capsys.readouterr().out
    assert "Scored 8 samples again, from 2 of the 2 rounds." in printed
    assert "Of the 4 pairs of completions within a group, 0% keep their order, 100% are reversed" in printed
    assert "4 group(s) have another best completion now" in printed
    trained = [line for line in lines_of("run/lightning_logs/version_0/samples.jsonl") if line["stage"] == "train"]
    expected = [(line["round"], line["completion"], -line["reward"], line["reward"]) for line in trained]
    assert [
        (line["round"], line["completion"], line["reward"], line["logged_reward"]) for line in lines_of()
    ] == expected
    assert (
        f"{sum(line['reward'] for line in trained) / 8:.3f} -> {-sum(line['reward'] for line in trained) / 8:.3f}"
        in printed
    )


def test_the_runs_own_rewards_give_the_logged_scores_and_corrected_rows_are_used(capsys):
    def rows(*levels):
        return {"prompts": [{"prompt": f"p{index}", "level": level} for index, level in enumerate(levels)]}

    config = overlay({"reward": f"{__name__}.drawn"}, rows(1, 2) | {"val_prompts": None})
    assert run(*FIT, *config) is None
    assert run(*RESCORE, *config, "--rounds", "2", "--output", "scores.jsonl") is None
    assert [(line["round"], line["reward"]) for line in lines_of()] == [
        (2, line["logged_reward"]) for line in lines_of()
    ]

    for levels, expected in [((10, 20), {"p0": 10, "p1": 20}), ((10, 20, 30), {"p0": 1, "p1": 2})]:
        corrected = overlay({"reward": f"{__name__}.of_level"}, rows(*levels))
        assert run(*RESCORE, *config, *corrected, "--output", "scores.jsonl") is None
        assert {line["prompt"]: line["reward"] for line in lines_of()} == expected
    assert capsys.readouterr().out.count("they keep their logged columns") == 1


EPISODES = {
    "tools": {"tools": ["tests.environments.common.look_up"], "reward": "tests.environments.common.turn_count"},
    "environment": {"environment_factory": "tests.environments.common.Dice", "reward": f"{__name__}.environment_state"},
    "agent": {"agent": "tests.agents.episodes.researcher", "reward": f"{__name__}.result_length", "max_turns": 20},
    "roles": {"agent": "tests.agents.episodes.rivals", "reward": None, "max_turns": 20},
}


@pytest.mark.parametrize("name", EPISODES)
def test_episodes_get_their_logged_scores_again_and_are_rewound(caller, name):
    sampling = {"max_new_tokens": 2000 if "agent" in EPISODES[name] else 200}
    config = overlay({"policy": caller, "sampling": sampling, "max_turns": 3} | EPISODES[name], {"val_prompts": None})
    assert run(*FIT, *config) is None
    assert run(*RESCORE, *config, "--output", "scores.jsonl") is None
    assert len({line["reward"] for line in lines_of()}) > 1
    assert [line["reward"] for line in lines_of()] == [line["logged_reward"] for line in lines_of()]

    Path("run/lightning_logs/version_0/checkpoints/last.ckpt").rename("last")
    assert run("rewind", "run", "--round", "2", "--output", "2.ckpt") is None
    assert_same_checkpoint("2.ckpt", "last")


def test_a_run_is_rewound_after_its_reward_and_its_data_are_gone(capsys):
    Path("mine.py").write_text("def length(completions):\n    return [float(len(text)) for text in completions]\n")
    Path("prompts.txt").write_text("ab\ncd\nef\n")
    optimizer = {"class_path": "torch.optim.AdamW", "init_args": {"betas": [0.8, 0.9]}}
    model = {"reward": "mine.py:length", "optimizer": optimizer, "lr": None, "lora": {"r": 2}, "lr_decay": "linear"}
    assert run(*FIT, *overlay(model, {"prompts": "prompts.txt"}), "--seed_everything", "7") is None
    Path("run/lightning_logs/version_0/checkpoints/last.ckpt").rename("last")
    Path("mine.py").unlink()
    Path("prompts.txt").unlink()
    assert run("rewind", "run", "--round", "2", "--output", "out/2.ckpt") is None
    assert "In all 2 round(s), these equal the logged values exactly: loss" in capsys.readouterr().out
    assert_same_checkpoint("out/2.ckpt", "last")
    assert [path.name for path in Path("out").iterdir()] == ["2.ckpt"]


def test_a_missing_config_is_asked_for():
    assert "Give `--config`" in run("rescore", "run")


# The user's own completions


def score_file(name, text, *config):
    Path(name).write_text(text, "utf-8")
    return run("rescore", name, "--config", "run.yaml", *config, "--output", "scores.jsonl")


def as_lines(*rows):
    return "\n".join(map(json.dumps, rows))


def test_own_completions_are_scored_and_ranked_as_a_run_would(capsys):
    maths = {"class_path": "lit_rlhf.rewards.MathReward", "init_args": {"timeout": None}}
    config = overlay({"reward": maths, "sampling": {"max_new_tokens": 12, "stop": ["!"]}})
    table = (
        "Question,Answer,Completion,Note\n1+2?,3,It is 4,a\n1+2?,3,3! or 5,b\n1+2?,3,,\n2+2?,4,4 but cut off here,\n"
    )
    assert score_file("mine.csv", table, *config) is None
    found = [(line["group"], line["completion"], line["reward"], line["truncated"]) for line in lines_of()]
    assert found == [(0, "It is 4", 0, False), (0, "3!", 1, False), (0, "", 0, False), (1, "4 but cut of", 0, True)]
    printed = capsys.readouterr().out
    assert "1. total 1, MathReward 1 [mine.csv, line 3]\n     3!" in printed
    assert printed.count("2. total 0") == 2


def test_scripted_turns_get_real_replies(caller, capsys):
    model = {"policy": caller, "sampling": {"max_new_tokens": 400}, "reward": "tests.environments.common.turn_count"}
    config = overlay(model | {"tools": ["tests.environments.common.add"]})
    rows = [{"completion": [call("add", a=2, b=3), "five"]}, {"completion": ["no idea", "unused"]}]
    assert score_file("turns.jsonl", as_lines(*rows), *config) is None
    assert [line["reward"] for line in lines_of()] == [3, 1]
    printed = capsys.readouterr().out
    assert "[tool add] 5" in printed
    assert "The episode ended after 1 of its 2 turns." in printed

    message = score_file("turns.jsonl", as_lines({"completion": call("add", a=2)}), *config)
    assert "turns.jsonl, line 1: the episode goes on after its 1 turn(s). Add one that answers" in message

    agent = overlay(model | {"agent": f"{__name__}.asks_twice", "reward": f"{__name__}.result_length"})
    assert score_file("turns.jsonl", as_lines({"prompt": "hi", "completion": ["a", "bcd"]}), *agent) is None
    assert [(line["completion"], line["reward"]) for line in lines_of()] == [("a+bcd", 5)]


def asks_twice(base_url, api_key, model, prompt):
    client = Client(base_url, api_key, model)
    return client.ask(prompt) + "+" + client.ask("Again.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"prompt": "a", "reply": "b"}', "line 1: there is no column `completion`, only 'prompt', 'reply'"),
        ('{"prompt": "a", "completion": [{"role": "assistant"}]}', "line 1: `completion` must be a text, or a list"),
        ('{"completion": "a"}\n{"colour": 3, "size": 4, "completion": "b"}', "mine.jsonl, line 2: "),
        ("", "mine.jsonl"),
    ],
)
def test_a_mistake_in_the_file_names_its_line(text, message):
    assert message in score_file("mine.jsonl", text)
