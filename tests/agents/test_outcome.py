"""What an agent is given, and what rewards and scores make of its result."""

import math
import os

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import GRPO, PPO, ExperienceDataModule, UsageError
from lit_rlhf.callbacks.sample_logger import as_record
from lit_rlhf.rewards import Reward, ThinkFormatReward
from tests.agents.episodes import Client, play_agent, user, with_client, zero
from tests.environments.common import Echo, Player, add, make_agent, roll_out, says
from tests.runs import fit, make_data, make_trainer


def keywords_for(row, **data):
    given = {}

    def agent(base_url, api_key, **keywords):
        given.update(keywords)
        Client(base_url, api_key).ask("Go.")

    module = make_agent(says("Yes."), zero, agent=agent)
    prompts = ExperienceDataModule(**data).render([row], module.tokenizer, room=None, tasks=module.tasks)
    module.roll_out(prompts, key=("test",), group_size=1)
    return given


def test_an_agent_gets_the_rows_columns_and_the_prompt_as_the_data_options_shape_it():
    given = keywords_for({"question": "Why?", "answer": "So.", "level": 3})
    assert isinstance(given.pop("seed"), int)
    assert given == {
        "model": "policy",
        "prompt": "Why?",
        "question": "Why?",
        "answer": "So.",
        "ground_truth": "So.",
        "level": 3,
    }
    assert keywords_for({"prompt": "Why?"}, template="Q: {prompt}")["prompt"] == "Q: Why?"
    assert keywords_for([user("Why?")])["prompt"] == [user("Why?")]
    with_system = keywords_for("Why?", system_prompt="Be brief.")["prompt"]
    assert with_system == [{"role": "system", "content": "Be brief."}, user("Why?")]
    assert keywords_for({"width": 2, "seed": 7}) == {"model": "policy", "width": 2, "seed": 7}


def test_a_group_shares_its_seed_and_an_agent_that_needs_no_row_needs_no_data():
    def agent(base_url, api_key, seed):
        Client(base_url, api_key).ask("Go.")
        return seed % 1000

    recorder = fit(make_agent(says("Yes."), None, agent=agent), ExperienceDataModule(prompts_per_round=2))
    first, second, third, fourth = recorder.rounds[0].scores.tolist()
    assert first == second != third == fourth


def ask(base_url, api_key):
    return Client(base_url, api_key).ask("Go.")


def offsets(token_offsets):
    return [0.0] * len(token_offsets)


@pytest.mark.parametrize(
    ("module", "data", "message"),
    [
        ({"tools": [add]}, {}, "runs its own tools"),
        ({"environment_factory": Echo}, {}, "runs its own tools"),
        ({"max_reply_chars": 5}, {}, "runs its own tools"),
        ({"tool_workers": 2}, {}, "`tool_workers` runs the functions of `tools`"),
        ({"agent": lambda prompt: 0}, {}, "must take `base_url` and `api_key`"),
        ({"agent": lambda base_url, api_key, topic: 0}, {}, "The agent needs `topic`. Available: prompt, base_url"),
        ({"reward": offsets}, {}, "takes `token_offsets`"),
        ({"reward": None}, {}, "returned 'Yes.', which is no score"),
        ({}, {"prefill": "Well"}, "`prefill` would have no effect"),
        ({}, {"system_prompt": "Be brief."}, "`system_prompt` shapes the keyword `prompt`"),
        ({}, {"template": "Q: {prompt}"}, "`template` shapes the keyword `prompt`"),
    ],
)
def test_what_makes_no_sense_beside_an_agent_is_refused(module, data, message):
    with pytest.raises(UsageError, match=message):
        fit(make_agent(says("Yes."), **{"agent": ask, "reward": zero} | module), make_data(**data))


def completions_of(play):
    seen = []

    def reward(completions):
        seen.extend(completions)
        return [0.0]

    play_agent(play, Player(lambda text: "Summary." if "Sum up" in text else "Answer."), reward)
    return seen


def test_the_completion_is_the_result_or_the_only_last_reply_and_never_a_guess():
    assert completions_of(lambda client: client.ask("Sum up") + client.ask("Go.").lower()) == ["Summary.answer."]
    assert completions_of(lambda client: [client.ask("Go.")]) == ["Answer."]
    with pytest.raises(UsageError, match="has 2 branches, and the agent did not return which reply is its answer"):
        completions_of(lambda client: [client.ask("Sum up"), client.ask("Go.")])


def test_rewards_get_the_result_and_the_tokens_of_every_branch():
    def reward(agent_results, completion_ids):
        return [agent_results[0]["answer"] + len(completion_ids[0])]

    def play(client):
        client.ask("One.")
        client.ask("Two.")
        return {"answer": 100}

    sample = play_agent(play, says("Yes."), reward)
    assert (sample.score.total, sample.score.by_role, sample.turns.result) == (110, {}, "{'answer': 100}")
    with pytest.raises(UsageError, match="a score for each token, but the agent's episode has several"):
        play_agent(play, says("Yes."), lambda completion_ids: [[1.0] * len(completion_ids[0])])


def playing(result):
    def play(client):
        client.ask("Move.", model="policy:x")
        client.ask("Move.", model="policy:o")
        return result

    return play


def test_scores_by_role_stand_alone_or_add_to_a_reward():
    alone = play_agent(playing({"x": 1, "o": -3}), says("Yes."), None).score
    assert (alone.total, alone.by_role) == (-1, {"x": 1, "o": -3})
    beside = play_agent(playing({"x": 1, "o": -3}), says("Yes."), lambda completions: [10.0]).score
    assert (beside.total, beside.by_role) == (9, {"x": 11, "o": 7})
    logged_only = play_agent(playing({"x": 1, "o": None}), says("Yes."), Reward(zero, weight=0)).score
    assert (logged_only.total, logged_only.by_role["x"]) == (1, 1)
    assert math.isnan(logged_only.by_role["o"])


@pytest.mark.parametrize(
    ("result", "reward", "message"),
    [
        ({"x": 1}, zero, "none for o, which called the model too"),
        ({"white": 1, "black": 0}, None, "which is no score"),
        ({"x": 1, "o": math.inf}, None, "Return a finite one"),
    ],
)
def test_scores_that_do_not_fit_the_roles_are_refused(result, reward, message):
    with pytest.raises(UsageError, match=message):
        play_agent(playing(result), says("Yes."), reward)


def scripted_by_row(results):
    """Return an agent of two roles that returns its row's results in turn. For "loop", it runs into `max_turns`."""
    remaining = {row: iter(values) for row, values in results.items()}

    def agent(base_url, api_key, prompt):
        result = next(remaining[prompt])
        client = Client(base_url, api_key)
        playing(None)(client)
        while result == "loop":
            client.ask("Again.", model="policy:x")
        return result

    return agent


@pytest.mark.parametrize(
    ("results", "reward", "expected"),
    [
        ([1.0, 0.5], None, 0.0),
        ([-2.0, -5.0], None, -5.0),
        ([{"x": 1, "o": -1}, {"x": 0, "o": 0}], None, -1.0),
        ([{"x": 1, "o": -1}, {"x": 0, "o": 0}], lambda agent_results: [3.0] * 3, 2.0),
        ([-2.0, -5.0], lambda agent_results: [3.0] * 3, 3.0),
    ],
)
def test_running_into_a_limit_never_scores_better_than_finishing(results, reward, expected):
    agent = scripted_by_row({"a": results[:1], "b": results[1:], "c": ["loop"]})
    groups = roll_out(make_agent(says("Yes."), reward, agent=agent, max_turns=3), ["a", "b", "c"])
    assert groups[2][0].score.total == expected


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_a_zero_sum_group_is_not_a_zero_variance_group_and_each_role_has_its_metric(algorithm):
    win, loss = {"x": 1, "o": -1}, {"x": -1, "o": 1}
    agent = scripted_by_row({"same": [win, win], "mixed": [win, loss]})
    module = make_agent(says("Yes."), None, agent=agent, algorithm=algorithm, refill_tries=1)
    recorder = fit(module, make_data(["same", "mixed"], prompts_per_round=1, shuffle=False))
    metrics = recorder.metrics[0]
    assert (metrics["completion/tied"], metrics["reward/role/x"], metrics["reward/role/o"]) == (0.5, 0.5, -0.5)
    assert sorted(recorder.rounds[0].scores.tolist()) == [-1, -1, 1, 1]


def test_an_agent_cannot_call_its_own_modules_generate():
    modules = []
    modules.append(make_agent(says("Yes."), zero, agent=with_client(lambda _: modules[0].generate(["Go."]))))
    assert "or inside its agent" in roll_out(modules[0])[0][0].fault


def dislikes_long_texts(completion_texts):
    return [-float(len(text)) for text in completion_texts]


def length(completion_texts):
    return [float(len(text)) for text in completion_texts]


def knows_of_limits(completion_texts, agent_results):
    return dislikes_long_texts(completion_texts)


@pytest.mark.parametrize(
    ("reward", "at_the_limit"),
    [(dislikes_long_texts, -9.0), (Reward(length, weight=-1.0), -9.0), (knows_of_limits, 0.0)],
)
def test_an_episode_without_an_answer_gains_nothing_from_a_reward_that_likes_an_empty_text(reward, at_the_limit):
    answers = {"a": ["Yes.", "Very bad.", None], "b": ["Much worse than that.", "No.", "No."]}

    def agent(base_url, api_key, prompt):
        answer = answers[prompt].pop()
        while answer is None:
            Client(base_url, api_key).ask("Go.")
        Client(base_url, api_key).ask("Go.")
        return answer

    module = make_agent(says("Yes."), reward, agent=agent, max_turns=2, group_size=3)
    recorder = fit(module, make_data(["a", "b"], prompts_per_round=2, shuffle=False))
    assert sorted(recorder.rounds[0].scores[:3].tolist()) == sorted([-4.0, -9.0, at_the_limit])
    assert recorder.metrics[0]["ended/max_turns"] == pytest.approx(1 / 6)


def test_ppo_compares_such_an_episode_with_the_other_prompts_of_its_round():
    module = make_agent(
        says("Yes."), dislikes_long_texts, algorithm=PPO, agent=answers_unless_endless, max_turns=2, group_size=1
    )
    recorder = fit(module, make_data(["ab", "endless", "abcd"], prompts_per_round=3, shuffle=False))
    assert recorder.rounds[0].scores.tolist() == [-2.0, -4.0, -4.0]


def test_a_round_without_any_answer_is_scored_like_the_worst_answer_of_the_run():
    module = make_agent(says("Yes."), dislikes_long_texts, agent=answers_unless_endless, max_turns=2)
    data = make_data(["abcd", "ab", "endless"], prompts_per_round=1, shuffle=False, val_prompts=["endless"])
    recorder = fit(module, data, max_epochs=3, limit_val_batches=1, check_val_every_n_epoch=3)
    assert [metrics["reward/mean"] for metrics in recorder.metrics] == [-4.0, -2.0, -4.0]
    assert module.trainer.callback_metrics["val/reward/mean"] == -4.0


def answers_unless_endless(base_url, api_key, prompt):
    for _ in range(3 if prompt == "endless" else 1):
        Client(base_url, api_key).ask("Go.")
    return prompt


def scores_unless_endless(base_url, api_key, prompt):
    return -len(answers_unless_endless(base_url, api_key, prompt))


def validated(reward, rows, agent=answers_unless_endless):
    module = make_agent(says("Yes."), reward, agent=agent, max_turns=2)
    (metrics,) = make_trainer().validate(module, datamodule=make_data(None, val_prompts=rows), verbose=False)
    return metrics


@pytest.mark.parametrize(
    ("reward", "agent", "expected"),
    [
        (dislikes_long_texts, answers_unless_endless, -math.inf),
        (Reward(length, weight=-1.0), answers_unless_endless, -math.inf),
        (None, scores_unless_endless, -math.inf),
        (ThinkFormatReward(), answers_unless_endless, 0.0),
        (knows_of_limits, answers_unless_endless, 0.0),
    ],
)
@pytest.mark.lengthy
def test_a_model_that_never_answers_validates_below_any_that_does(reward, agent, expected):
    assert validated(reward, ["endless"], agent)["val/reward/mean"] == expected


@pytest.mark.parametrize(
    ("reward", "agent"), [(dislikes_long_texts, answers_unless_endless), (None, scores_unless_endless)]
)
@pytest.mark.lengthy
def test_the_worst_answer_of_any_batch_bounds_a_validation(reward, agent, monkeypatch):
    monkeypatch.setattr("lit_rlhf.datamodules.experience.HELD_OUT_PROMPTS_PER_DEVICE", 2)
    metrics = validated(reward, ["endless", "endless", "ab", "endless", "abcdef"], agent)
    assert metrics["val/reward/mean"] == pytest.approx((-6 - 6 - 2 - 6 - 6) / 5)


@pytest.mark.lengthy
def test_the_best_checkpoint_is_one_that_answers(tmp_path):
    def agent(base_url, api_key):
        return answers_unless_endless(base_url, api_key, ["endless", "abc"][module.current_epoch])

    module = make_agent(says("Yes."), dislikes_long_texts, agent=agent, max_turns=2)
    saver = ModelCheckpoint(tmp_path, "{epoch}", monitor="val/reward/mean", mode="max")
    data = make_data(["a"], prompts_per_round=1, val_prompts=["b"])
    options = {"max_epochs": 2, "enable_checkpointing": True, "num_sanity_val_steps": 1}
    fit(module, data, callbacks=[saver], default_root_dir=tmp_path, **options)
    assert (saver.best_model_score, saver.best_model_path) == (-3, str(tmp_path / "epoch=1.ckpt"))


def test_a_stopped_episode_is_logged_with_the_scores_of_its_roles():
    agent = scripted_by_row({"a": [{"x": 1, "o": -3}], "b": ["loop"]})
    (_, (stopped,)) = roll_out(make_agent(says("Yes."), None, agent=agent, max_turns=3), ["a", "b"])
    played = {sequence.role for sequence in stopped.trajectory.sequences}
    assert as_record(stopped)["reward_by_role"] == dict.fromkeys(played, -3)


SHARED_CLIENT = None


def with_a_global_client(base_url, api_key):
    global SHARED_CLIENT
    SHARED_CLIENT = Client(base_url, api_key)
    SHARED_CLIENT.ask("Go.")


class WithItsOwnClient:
    def __call__(self, base_url, api_key):
        self.client = Client(base_url, api_key)
        self.client.ask("Go.")


def with_a_variable(base_url, api_key):
    os.environ["OPENAI_API_KEY"] = api_key
    Client(base_url, api_key).ask("Go.")


@pytest.mark.parametrize(
    ("agent", "name"),
    [(with_a_global_client, "SHARED_CLIENT"), (WithItsOwnClient(), "client"), (with_a_variable, "OPENAI_API_KEY")],
)
def test_a_key_that_each_episode_leaves_for_the_others_stops_the_run(agent, name, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "")
    with pytest.raises(UsageError, match=f"keeps an episode's key in `{name}`, which all episodes share"):
        roll_out(make_agent(says("Yes."), zero, agent=agent))
