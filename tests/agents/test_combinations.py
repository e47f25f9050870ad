"""An agent together with the other features of a run: each strategy, roles, refills, and models as rewards."""

import pytest

from lit_rlhf.rewards import RewardModel
from tests.agents.episodes import play_agent, rivals
from tests.agents.test_training import settings
from tests.environments.common import chatml_tokenizer, says
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.processes.launch import launch_shared
from tests.rewards.judge_server import serving
from tests.rewards.samples import sample, totals
from tests.rewards.test_judge import judge
from tests.rewards.test_models import classifier
from tests.rollout.common import assert_goes_on_as

ROLES = {"agent": rivals, "reward": None, "group_size": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "algorithm", "module"),
    [("zero2", "grpo", ROLES), ("zero2", "ppo", {}), ("fsdp2", "grpo", {}), ("fsdp2", "ppo", ROLES)],
)
def test_two_ranks_give_the_run_of_one(caller, strategy, algorithm, module):
    found = launch_shared(train, caller, strategy, algorithm, **settings(**module))
    expected = train(caller, "single", algorithm, **settings(**module))
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5


@pytest.mark.parametrize(("algorithm", "rounds_ahead"), [("grpo", 1), ("ppo", 0)])
def test_roles_resume_exactly_in_the_middle_of_a_round(caller, tmp_path, algorithm, rounds_ahead):
    options = settings(rounds_ahead, **ROLES)
    whole = train(caller, "single", algorithm, callbacks=[SaveEachStep(tmp_path)], **options)
    resumed = train(caller, "single", algorithm, ckpt_path=tmp_path / "step-1.ckpt", weights_only=True, **options)
    assert_goes_on_as(resumed, whole)
    assert whole["metrics"][0]["reward/role/right"] > 5 > whole["metrics"][0]["reward/role/left"]
    assert resumed["metrics"][-1]["reward/role/left"] == whole["metrics"][-1]["reward/role/left"]


def ties_on_e(base_url, api_key, model, prompt):
    scores = rivals(base_url, api_key, model, prompt)
    if prompt == "e":
        return {"left": 1.0, "right": 2.0}
    return scores


@pytest.mark.lengthy
def test_a_group_in_which_each_role_ties_is_refilled(caller, tmp_path):
    options = settings(1, **ROLES | {"agent": ties_on_e, "refill_tries": 3})
    whole = train(caller, callbacks=[SaveEachStep(tmp_path)], **options)
    *_, prompts_taken = whole["progress"]
    assert prompts_taken > 4
    assert_goes_on_as(train(caller, ckpt_path=tmp_path / "step-1.ckpt", **options), whole)


def plan_and_answer(client):
    return f"{client.ask('Plan.')} {client.ask('Answer.')}"


def test_a_reward_model_reads_the_rows_prompt_and_the_agents_answer():
    tokenizer = chatml_tokenizer()
    reward = RewardModel(classifier(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    played = play_agent(plan_and_answer, says("Yes."), reward)
    assert [played.score.total] == totals(reward, [sample("Yes. Yes.", "Go.")])


def test_so_does_a_judge(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with serving() as server:
        played = play_agent(plan_and_answer, says("Yes."), judge(server))
    assert server.requests[-1]["data"] == {"prompt": "Go.", "completion": "Yes. Yes."}
    assert played.score.total == len("Yes. Yes.")
