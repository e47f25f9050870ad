"""An agent from a config, and wherever samples are shown or saved."""

import json
import re
from pathlib import Path

import pytest
import torch

from lit_rlhf import GRPO, UsageError
from lit_rlhf.chat.conversation import shown
from tests.agents.episodes import Client, assistant, play_agent, user, with_client, zero
from tests.cli.common import run
from tests.environments.common import make_agent, says
from tests.environments.test_using import CONFIG, configure, logged  # noqa: F401
from tests.runs import make_data, make_trainer


def two_steps(base_url, api_key, question):
    client = Client(base_url, api_key)
    note = client.ask(f"Note {question}", max_tokens=3)
    return len(client.ask(f"Answer from {note}", max_tokens=3))


ROWS = [{"question": "one?"}, {"question": "two?"}]


@pytest.mark.lengthy
def test_every_command_works_with_an_agent(configure, caller, capsys):  # noqa: F811
    data = {"prompts": ROWS, "val_prompts": ROWS, "test_prompts": ROWS}
    configure({"agent": "tests.agents.test_using.two_steps", "sampling": {}}, data)
    assert run("preview", *CONFIG) is None
    assert "question: 'one?'" in capsys.readouterr().out
    assert run("plan", *CONFIG) is None
    assert "Longest sequence: 1,024 tokens, for the agent's longest branch" in capsys.readouterr().out
    assert run("plan", *CONFIG, "--model.objective=gspo") is None
    assert "Longest sequence: 6,144 tokens, for the agent's largest episode" in capsys.readouterr().out

    assert run("fit", *CONFIG) is None
    assert logged()["episode/branches"] == logged()["val/episode/turns"] == 2
    lines = Path("run/lightning_logs/version_0/samples.jsonl").read_text().splitlines()
    record = json.loads(lines[0])
    assert [branch["messages"][0]["content"][:4] for branch in record["branches"]] == ["Note", "Answ"]
    assert record["agent_result"] == str(int(record["reward"]))

    for command in ("validate", "test", "predict"):
        assert run(command, *CONFIG, "--ckpt_path", "last") is None
    (predictions,) = Path("run").rglob("predictions.jsonl")
    assert [len(json.loads(line)["branches"]) for line in predictions.read_text().splitlines()] == [2, 2]
    assert run("compare", caller, caller, *CONFIG) is None
    page = Path("comparison.html").read_text()
    assert "[branch 2 of 2]" in page
    assert "[user] Note two?" in page
    counts = [int(count) for count in re.findall(r"(\d+) tokens", page)]
    assert f"completion/length</th><td>{sum(counts) / len(counts):.3f}</td>" in page  # Both count every branch.


EPISODES = []


def costs_less_at_first(base_url, api_key):
    """The first model finishes one episode, and the second none."""
    EPISODES.append(api_key)
    for _ in range(1 if EPISODES[0] == api_key else 2):
        Client(base_url, api_key).ask("Go.", max_tokens=2)
    return -5.0


def test_compare_does_not_favour_a_model_that_never_finishes(configure, caller, capsys):  # noqa: F811
    EPISODES.clear()
    model = {"agent": "tests.agents.test_using.costs_less_at_first", "max_turns": 1, "sampling": {}}
    configure(model, {"prompts": ROWS, "val_prompts": ROWS, "test_prompts": ROWS})
    assert run("compare", caller, caller, *CONFIG) is None
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.lstrip().startswith("reward/mean")]
    assert [float(cell) for cell in line.split()[1:3]] == [-5.0, -5.0]


def summarise(client):
    start = [user("A long question.")]
    reply = client.chat(start)
    client.chat([*start, reply, user("Left?")])
    client.chat([*start, reply, user("Right?")], model="policy:critic")
    return client.ask("Sum.")


def test_generate_returns_the_result_or_every_branch():
    module = make_agent(says("One.", "Two."), zero, agent=with_client(summarise))
    assert module.generate(["Go."]) == ["One."]
    (messages,) = module.generate(["Go."], transcripts=True)
    assert messages[:2] == [user("Sum.") | {"branch": 0}, assistant("One.") | {"branch": 0}]
    assert [message["branch"] for message in messages] == [0, 0, 1, 1, 1, 1, 2, 2, 2, 2]


def test_people_see_the_branches_in_the_order_of_time_and_a_shared_start_once():
    assert shown(play_agent(summarise, says("One.", "Two."))).splitlines() == [
        "[branch 1 of 3]",
        "[user] A long question.",
        "[assistant] One.",
        "[user] Left?",
        "[assistant] Two.",
        "[branch 2 of 3] as critic after the first 2 message(s) of branch 1",
        "[user] Right?",
        "[assistant] Two.",
        "[branch 3 of 3]",
        "[user] Sum.",
        "[assistant] One.",
        "[result] One.",
        "[ended: answer]",
    ]


def test_a_checkpoint_cannot_choose_a_command_to_run(caller, tmp_path):
    trainer = make_trainer()
    trainer.fit(GRPO(caller, agent=two_steps, group_size=2), datamodule=make_data(ROWS, prompts_per_round=1))
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    module = GRPO.load_from_checkpoint(tmp_path / "run.ckpt", allow=["tests.agents.test_using"])
    assert module.agent is two_steps

    checkpoint = torch.load(tmp_path / "run.ckpt")
    command = {"class_path": "lit_rlhf.environments.AgentCommand", "init_args": {"command": ["true"]}}
    checkpoint["hyper_parameters"]["agent"] = command
    torch.save(checkpoint, tmp_path / "changed.ckpt")
    with pytest.raises(UsageError, match=r"names 'lit_rlhf\.environments\.AgentCommand'"):
        GRPO.load_from_checkpoint(tmp_path / "changed.ckpt")
